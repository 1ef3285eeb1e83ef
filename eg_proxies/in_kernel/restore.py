"""Loads a save that the gateway streams, one part after another. The files come first.

A first restore fills a kernel that has run no cell. A late one brings the parts that an earlier one could not load into
a kernel that is in use. It changes no name that is bound, and nothing of the notebook's setup.

The objects that a missing part shares with the loaded ones are held meanwhile, as its variable would have held them.
So a late value shares them still. They outlast a later save if they are variables themselves.
"""

from __future__ import annotations

import io
import os
import pickle
from functools import partial
from itertools import compress, repeat
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterable

from IPython import get_ipython

from eg_proxies.in_kernel.environment import after_wake, write_setting
from eg_proxies.in_kernel.held import held_objects, still_held
from eg_proxies.in_kernel.module_objects import live_object
from eg_proxies.in_kernel.parts import FrameReader
from eg_proxies.in_kernel.reasons import MAX_NAME, LeftOut, why_not_loaded
from eg_proxies.in_kernel.restoration import Restoration, serves
from eg_proxies.in_kernel.tables import Table

if TYPE_CHECKING:  # Saved bytes import these. Naming them here has the gateway send them.
    from eg_proxies.in_kernel import cloudpickle, libraries, rebuild  # noqa: F401
    from eg_proxies.in_kernel.files.unpacking import Unpacker

_IMPORTABLE = (ModuleType, type, FunctionType, BuiltinFunctionType)
_ABSENT = object()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, resolve: Callable[[Any], Any]) -> None:
        self.persistent_load = resolve  # type: ignore[method-assign]
        super().__init__(file)


class _PythonRestoration(Restoration):
    def __init__(self, shell: Any, save: str, only: list[int] | None, image: str, only_files: bool) -> None:
        super().__init__(os.getpid(), save, only, image, only_files)
        self._shell = shell
        self._held = still_held(shell, save) if self._is_late else {}
        self._shared: list[Any] = []  # by number
        self._lost: dict[range, BaseException] = {}  # the numbers of each shared part that did not load, and why
        self._shared_parts: list[tuple[dict[str, Any], int]] = []  # each header, and the size that was loaded
        self._sizes: dict[int, int] = {}  # of each variable's part that was loaded
        self._bound: dict[str, Any] = {}

    def _undo(self) -> None:
        for name in self._bound:
            self._shell.user_ns.pop(name, None)

    def _finish(self) -> tuple[int, int, list[str]]:
        self._hold_shared()
        loaded = set(self._sizes)
        shared_size = sum(size for header, size in self._shared_parts if serves(header, loaded))
        remarks = [] if self._only_files else after_wake(self._shell, self._watchdog, is_late=self._is_late)
        count = sum(type(value) is not ModuleType for value in self._bound.values())
        return count, sum(self._sizes.values()) + shared_size, remarks

    def _read_part(self, header: dict[str, Any], reader: FrameReader) -> None:
        is_wanted = self._wants(header)
        error = self._watchdog.attempt(partial(self._load, header, reader)) if is_wanted else None
        if "shared" in header and (error or not is_wanted):
            self._share(header, repeat(_ABSENT))
        if not reader.skip_rest():
            return
        if "shared" in header:
            self._shared_parts.append((header, reader.size if is_wanted else 0))
            if error:
                self._lost[range(*header["shared"])] = error
        elif error:
            self._losses.add(header.get("names") or [header.get("label", header["item"])], why_not_loaded(error), error)
            if "names" in header:
                self._missing.add(header["part"])
        elif is_wanted and "names" in header:
            self._sizes[header["part"]] = reader.size

    def _unpack(self, reader: FrameReader, is_same_image: bool) -> Unpacker:
        from eg_proxies.in_kernel.files.imports import refresh_imports

        files = super()._unpack(reader, is_same_image)
        refresh_imports(files.written, files.removed, None if self._is_late else self._losses)
        return files

    def _wants(self, header: dict[str, Any]) -> bool:
        if self._only_files:
            return False
        if not self._is_late or "item" in header:
            return not self._is_late
        is_held = "shared" in header and all(number in self._held for number in range(*header["shared"]))
        return not is_held and self._is_asked_for(header)

    def _load(self, header: dict[str, Any], reader: FrameReader) -> None:
        file = io.BufferedReader(reader)

        def load() -> Any:
            return _Unpickler(file, self._resolve).load()

        if "shared" in header:
            share = partial(self._share, header)
            share(Table(self._resolve_all, share).load(load) if header.get("is_table") else load())
        elif "item" in header:
            write_setting(self._shell, header["item"], load())
        else:
            namespace = self._shell.user_ns
            taken = [name for name in header["names"] if self._is_late and self._is_bound(name)]
            # A name that the user has imported again is no obstacle.
            can_match = all(isinstance(namespace[name], _IMPORTABLE) for name in taken)
            value = load() if can_match else None
            for name in taken:
                if namespace[name] is not value or not can_match:
                    raise LeftOut(f"the name {name[:MAX_NAME]} is in use: rename or delete it")
            values = dict.fromkeys((name for name in header["names"] if name not in taken), value)
            self._bound.update(values)
            namespace.update(values)

    def _is_bound(self, name: str) -> bool:
        namespace, hidden = self._shell.user_ns, self._shell.user_ns_hidden
        return name in namespace and not (name in hidden and hidden[name] is namespace[name])

    def _share(self, header: dict[str, Any], values: Iterable[Any]) -> None:
        """An object that the kernel has held since an earlier restore stays in use."""
        first, end = header["shared"]
        self._shared += repeat(_ABSENT, end - len(self._shared))
        self._shared[first:end] = map(self._held.get, range(first, end), values)

    def _resolve(self, reference: int | str | set[Any] | frozenset[Any]) -> Any:
        if isinstance(reference, (set, frozenset)):  # which took this way only to keep its order
            return reference
        if isinstance(reference, str):
            return live_object(self._shell, reference)
        value = self._shared[reference]
        return self._resolve_all([reference]) if value is _ABSENT else value

    def _resolve_all(self, numbers: list[int]) -> list[Any]:
        values = list(map(self._shared.__getitem__, numbers))
        for number in compress(numbers, map(is_, values, repeat(_ABSENT))):
            errors = (error for lost, error in self._lost.items() if number in lost)
            raise next(errors, LeftOut("something that it holds was not saved"))
        return values

    def _hold_shared(self) -> None:
        held = held_objects(self._shell)
        held.pop(self._save, None)
        if self._missing:
            needed = (header["shared"] for header, _ in self._shared_parts if serves(header, self._missing))
            numbers = (number for bounds in needed for number in range(*bounds))
            held[self._save] = {
                number: self._shared[number] for number in numbers if self._shared[number] is not _ABSENT
            }


def main(
    token: str, seconds: float, memory_limit: int, save: str, only: list[int] | None, image: str, only_files: bool
) -> None:
    _PythonRestoration(get_ipython(), save, only, image, only_files).run(token, seconds, memory_limit)
