"""The state of libraries and of the process, one module for each subject. `environment.py` says when each is read.

A module's `read` hands what it finds to a `Reading`, with the function that puts it back. The name of that function
and its arguments are part of the saved format. Reading changes nothing and imports no library.

Nothing is noted while cells run, so there is no earlier state to compare with. What tells the notebook's doing from
the pod's is a library's own record of its defaults, the text of the cells, or that an object's code is the notebook's.
"""

from __future__ import annotations

import gc
import json
import linecache
import os
import re
import sys
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterator, NamedTuple

from eg_proxies.in_kernel.reasons import LeftOut, Losses, why_not_saved

BEFORE_WAKE = "eg_proxies_before_wake"  # in `shell.meta`: the history that was restored, and the cells' file names
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
MAX_WRAPPED = 30  # the parts of an object that is taken for a wrapper, and not for a collection

# A name for something that is true only of one process, such as `_initialized` or `server_pid`.
OF_THE_PROCESS = re.compile(
    r"(?i)(^|_)(init|inited|initiali[sz]ed|ready|started|running|configured|set_?up|loaded|connected|patched"
    r"|registered|installed|pid|fd)(_|$)"
)
_CELL_FILE = re.compile(r"^<ipython-input-|/ipykernel_\d+/\d+\.py$")
_SCRIPT = re.compile(r"""run_line_magic\('run', ['"](?:-\w+ )*["']?([^'"]+?\.(?:py|ipy|ipynb))\b""")


class Setting(NamedTuple):
    """A piece of the notebook's setup, as it is saved. Its value may share objects with the variables."""

    kind: str  # which `write_setting` gets back, so it is part of the saved format
    label: str  # what a notice calls it
    value: Any
    is_early: bool = False  # variables may need it in order to load


class Reading:
    """The notebook as one save sees it, and the settings that have been found so far."""

    def __init__(self, shell: Any, losses: Losses) -> None:
        self.shell = shell
        self.settings: list[Setting] = []
        self.skipped: list[tuple[ModuleType, list[Any]]] = []  # modules' statements that the wake will not run
        self.renewed: set[str] = set()  # the user's modules that will wake with newer code
        self.cells, self.new_cells = _cells(shell)  # what the new ones lose has not been named yet
        self.text = "\n".join(code for cell in dict.fromkeys(self.cells) for code in self.with_scripts(cell))
        self._kernels_own = {*map(id, (shell, shell.user_ns, *shell._orig_sys_module_state.values()))}
        self._losses = losses

    def keep(self, label: str, write: Callable[..., object], *arguments: Any, is_early: bool = False) -> None:
        """Have the wake call `write` with the shell and those arguments."""
        kind = f"{write.__module__.rpartition('.')[2]}.{write.__name__}"
        self.settings.append(Setting(kind, label, arguments, is_early))

    def lose(self, label: str, why: str) -> None:
        self._losses.add([label], why, LeftOut(why))

    @contextmanager
    def apart(self, label: str) -> Iterator[None]:
        """If the reading inside fails, that costs only what the label names."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            self.lose(label, why_not_saved(error, None, None))

    def with_scripts(self, cell: str) -> list[str]:
        """The code of the scripts and notebooks that a cell has given to `%run`, and then its own."""
        codes = []
        for name in _SCRIPT.findall(cell) if "'run'" in cell else ():
            with suppress(OSError, ValueError, KeyError):
                text = Path(name).expanduser().read_text("utf-8")
                cells = (
                    json.loads(text)["cells"] if name.endswith(".ipynb") else [{"cell_type": "code", "source": text}]
                )
                codes += ["".join(each["source"]) for each in cells if each["cell_type"] == "code"]
        return [*map(self.shell.transform_cell, codes), cell]

    def mentions(self, *words: str) -> bool:
        """Whether any of them occurs in a cell, or in one of the user's own modules."""
        return any(word in self.text for word in words) or any(
            word in source for source in self.own_sources.values() for word in words
        )

    def is_notebooks(self, value: Any) -> bool:
        """Whether it is a function or a class that a cell has defined, or an instance of such a class."""
        kind = type(value)
        if id(value) in self._kernels_own:
            return False
        if kind is FunctionType:
            return value.__globals__ is self.shell.user_global_ns
        if kind is MethodType:
            return self.is_notebooks(value.__func__) or self.is_notebooks(value.__self__)
        return getattr(value if issubclass(kind, type) else kind, "__module__", None) == "__main__"

    def notebooks_in(self, value: Any, depth: int = 3) -> Iterator[Any]:
        """The value if it is one of those, or those that it is a small wrapper of, as a property or a partial is."""
        kind = type(value)
        if kind in SCALARS or issubclass(kind, ModuleType) or id(value) in self._kernels_own:
            return
        if self.is_notebooks(value):
            yield value
        elif depth and not issubclass(kind, type):
            parts = (value.__closure__ or ()) if kind is FunctionType else gc.get_referents(value)
            for part in parts if len(parts) <= MAX_WRAPPED else ():
                yield from self.notebooks_in(part, depth - 1)

    def wraps_notebooks(self, value: Any) -> bool:
        return any(True for _ in self.notebooks_in(value))

    @cached_property
    def own_sources(self) -> dict[str, str]:
        """The text of each imported module that was neither installed nor put on the path by the image."""
        foreign = (*_image_folders(), f"{Path(os.__file__).parent}/")
        sources = {}
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if type(file) is str and "-packages/" not in file and file.endswith(".py") and not file.startswith(foreign):
                is_importable = module.__name__ == name and not name.startswith("__")
                if is_importable and (text := _own_text(name, Path(file))) is not None:
                    sources[name] = text
        return sources


def _cells(shell: Any) -> tuple[list[str], list[str]]:
    """The code of all the cells, in which magics have become calls, and of those that have run in this pod.

    Only the cache of source lines has a cell that a client kept out of the history, or that `%reset` took from it.
    """
    history, (old_history, old_files) = shell.history_manager.input_hist_parsed, shell.meta.get(BEFORE_WAKE, ([], ()))
    entries = ((name, entry) for name, entry in list(linecache.cache.items()) if _CELL_FILE.search(name))
    listed = {cell.strip() for cell in history}
    texts = {name: "".join(entry[2]).strip() for name, entry in entries if len(entry) == 4}
    unlisted = {name: text for name, text in texts.items() if text not in listed}
    latest = history[len(old_history) :] if history[: len(old_history)] == old_history else history
    return [*unlisted.values(), *history], [
        *(text for name, text in unlisted.items() if name not in old_files),
        *latest,
    ]


def first_environ() -> dict[str, str]:
    """The environment as it was when the process started."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes())
    return dict(entry.split("=", 1) for entry in entries.split("\0") if "=" in entry)


def _image_folders() -> list[str]:
    return [entry.rstrip("/") + "/" for entry in first_environ().get("PYTHONPATH", "").split(":") if entry[:1] == "/"]


def _own_text(name: str, file: Path) -> str | None:
    """A package that `pip install --target` has left, or that Spark has, is not the user's own."""
    package = name.partition(".")[0]
    try:
        folder = file.parents[name.count(".") + (file.name == "__init__.py")]
        is_installed = package in ("pyspark", "py4j") or package in _installed_in(folder)
        return None if is_installed else file.read_text("utf-8", "replace")
    except (OSError, IndexError):
        return None


@lru_cache(maxsize=None)
def _installed_in(folder: Path) -> set[str]:
    records = (each.read_text("utf-8", "replace") for each in folder.glob("*.dist-info/RECORD"))
    return {name for record in records for name in re.findall(r"(?m)^(\w+)(?:/|\.py,)", record)}
