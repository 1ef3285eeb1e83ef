"""Imports the user's own modules at a wake as they were once imported: the same code, file, folder and constants.

An import must not undo what has happened since. So it leaves out the statements that `top_level.py` has found, and
any file that it still empties, such as a log, gets its contents back. If it would still remove one, it is stopped.
"""

from __future__ import annotations

import ast
import importlib
import os
import shutil
import sys
import tempfile
import time
from collections import ChainMap
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Container, Iterator

from eg_proxies.in_kernel.reasons import MAX_NAME, LeftOut
from eg_proxies.in_kernel.settings import places
from eg_proxies.in_kernel.settings.versions import RAN, from_bytecode

CLOCK_GRAIN = 0.02  # by which the time of a new file may lag

_GIVEN = "__eg_proxies_given__"
_PODS_OWN: set[str] = set()  # the modules that the new kernel had imported by itself
_RENEWED: set[str] = set()  # those that run other code than was saved
_REFUSED: dict[str, str] = {}  # those that were stopped, and why
_REMOVALS = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree", "shutil.move")  # as audit events are called


def import_all(shell: Any, origins: dict[str, dict[str, Any]]) -> None:
    """`own_modules.py` makes the origins. They hold until `finish`, since a variable tries a failed import again."""
    _PODS_OWN.update(origins.keys() & sys.modules.keys())
    folder, path, environ = Path.cwd(), list(sys.path), dict(os.environ)
    sys.meta_path.insert(0, importer := _Importer(origins))
    try:
        with shell.builtin_trap, _sparing_files(origins):
            for name in origins:
                with suppress(Exception):  # the variables that need it are named when they fail to load
                    importer.load(name)
    finally:
        os.chdir(folder)
        os.environ.update(environ)
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]


def finish(shell: Any) -> None:
    sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "eg_proxies_origins")]


def put_variables(shell: Any, name: str, changed: dict[tuple[str, ...], Any], made: dict[tuple[str, ...], Any]) -> None:
    """Each key is a dotted name, in pieces. What the import `made` is replaced only if it now differs."""
    module = importlib.import_module(name)
    if name in _RENEWED:
        return
    for key, value in {**({} if name in _PODS_OWN else made), **changed}.items():
        owner = places.follow(module, [(".", each) for each in key[:-1]])
        if key in changed or not _is_same(vars(owner).get(key[-1]), value):
            setattr(owner, key[-1], value)


def _is_same(one: Any, other: Any) -> bool:
    with suppress(Exception):  # as when arrays are compared
        return type(one) is type(other) and (one == other) is True
    return False


class _Importer:
    def __init__(self, origins: dict[str, dict[str, Any]]) -> None:
        self.eg_proxies_origins = origins

    def load(self, name: str) -> None:
        """Nothing has noted the working directory of the first import. A file that is not found rules one out."""
        *likely, last = [each for each in self.eg_proxies_origins[name]["folders"] if Path(each).is_dir()]
        for folder in likely:
            with suppress(FileNotFoundError, ModuleNotFoundError):
                return self._load_in(folder, name)
        return self._load_in(last, name)

    def _load_in(self, folder: str, name: str) -> None:
        os.chdir(folder)
        importlib.import_module(name)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.eg_proxies_origins or not Path(file := self.eg_proxies_origins[name]["file"]).is_file():
            return None
        spec: Any = spec_from_file_location(name, file)
        spec.loader = self
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, names = module.__name__, vars(module)
        if name in _REFUSED:
            raise LeftOut(_REFUSED[name])
        origin, spec = self.eg_proxies_origins[name], names["__spec__"]
        file, source, constants = origin["file"], origin["source"], origin["constants"]
        loader = names["__loader__"] = spec.loader = SourceFileLoader(name, file)
        is_as_saved, code = loader.get_data(file) == source, from_bytecode(origin["bytecode"])
        if source is not None and (is_as_saved or not origin["is_reloaded"]):
            is_whole = is_as_saved and not origin["skipped"]
            tree: Any = None if is_whole else _Skipping(origin["skipped"]).visit(ast.parse(source, file))
            code = loader.get_code(name) if is_whole else compile(tree, file, "exec", dont_inherit=True)
        if code is None:
            _RENEWED.add(name)
            code, constants = loader.get_code(name), {}
        elif not origin["is_reloaded"]:
            setattr(spec, RAN, (source, origin["bytecode"]))
        assert code
        names[_GIVEN] = lambda each: deepcopy(origin["data"].get(each))  # The lines below it may change it once more.
        try:
            exec(code, names, _Pinned(names, constants) if constants else names)
        finally:
            del names[_GIVEN]
        names.update(constants)


class _Skipping(ast.NodeTransformer):
    """Replaces each of those statements with one that only binds its names."""

    def __init__(self, skipped: dict[tuple[int, int], list[str]]) -> None:
        self._skipped = skipped

    def visit(self, node: Any) -> Any:
        if not isinstance(node, ast.stmt) or (bound := self._skipped.get((node.lineno, node.col_offset))) is None:
            return self.generic_visit(node)
        return ast.parse("; ".join(["pass", *(f"{name} = {_GIVEN}({name!r})" for name in bound)])).body


class _Pinned(ChainMap):  # type: ignore[type-arg]
    """A module's names. Each constant gets its old value as it is assigned, so that the lines below it use that."""

    def __init__(self, names: dict[str, Any], constants: dict[str, Any] | None = None) -> None:
        super().__init__(names)
        self._constants = constants or {}

    def __setitem__(self, name: str, value: Any) -> None:
        self.maps[0][name] = self._constants.get(name, value)


@contextmanager
def _sparing_files(own: Container[str]) -> Iterator[None]:
    """Each file that is truncated inside gets its contents back, and whoever has it open writes on at its end."""
    copies: dict[Path, IO[bytes]] = {}
    watched, began = ["open", *_REMOVALS], time.time()

    def copy_first(event: str, arguments: Any) -> None:  # an audit hook cannot be removed, only left idle
        if event not in watched:
            return
        if event in _REMOVALS:
            _refuse_removal(arguments[0], own, began)
        elif arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
            file = Path(os.fsdecode(arguments[0])).resolve()
            if file not in copies and file.is_file():
                with file.open("rb") as source:
                    shutil.copyfileobj(source, copies.setdefault(file, tempfile.TemporaryFile()))  # noqa: SIM115

    sys.addaudithook(copy_first)
    try:
        yield
    finally:
        watched.clear()
        while copies:
            _put_back(*copies.popitem())


def _refuse_removal(path: Any, own: Container[str], began: float) -> None:
    """Stop an own module's top level from removing what was there before. A library's import is left alone."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame.f_globals.get("__name__", "") if frame else ""
    with suppress(OSError, TypeError):
        if name in own and (status := os.lstat(path)).st_mtime < began - CLOCK_GRAIN and status.st_size:
            _REFUSED[name] = f"importing {name} again would remove {Path(os.fsdecode(path)).name[:MAX_NAME]}"
            raise LeftOut(_REFUSED[name])


def _put_back(file: Path, copy: IO[bytes]) -> None:
    from eg_proxies.in_kernel.files.open_files import flush_open_files, open_for_writing

    flush_open_files()
    with copy, file.open("wb") as target:
        copy.seek(0)
        shutil.copyfileobj(copy, target)
    for number in open_for_writing(os.getpid()):
        if os.path.samestat(os.fstat(number), file.stat()):
            os.lseek(number, 0, os.SEEK_END)
