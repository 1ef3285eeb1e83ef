"""`Out`, `_5` and `_`. A result is kept if it is a variable too, or is small and plain. No other is worth a notice.

The small ones are pickled here, and not with the variables, so that none can fail a save.
"""

from __future__ import annotations

import io
import math
import pickle
from contextlib import suppress
from typing import Any

from eg_proxies.in_kernel.settings import Reading

MAX_RESULT = 256 * 1024  # bytes
MAX_RESULTS = 8 * MAX_RESULT
MAX_CELLS = MAX_RESULT // 8  # of an array or a frame, which may be copied before its first byte is written
LATEST = ("_", "__", "___")

_PLAIN = (
    *("builtins", "datetime", "zoneinfo", "decimal", "fractions", "collections", "pathlib", "uuid", "copyreg", "types"),
    *("__main__", "numpy", "pandas", "pytz", "dateutil", "pyarrow", "polars", "scipy", "sympy", "torch"),
)


class Small(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_RESULT:
            raise OverflowError
        return super().write(data)


def _cells(value: Any) -> int:
    """A tensor's storage has no shape, and may be far larger than the tensor."""
    if type(value).__module__ == "torch.storage":
        return int(value.size())
    shape = getattr(value, "shape", ()) if type(value).__module__ != "__main__" else ()
    return math.prod(shape) if isinstance(shape, tuple) else 0


def _pickled(value: Any, packages: tuple[str, ...]) -> bytes | None:
    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            module = getattr(part, "__module__", None) if callable(part) else type(part).__module__
            is_large = not callable(part) and _cells(part) > MAX_CELLS
            if is_large or str(module).partition(".")[0] not in packages:
                raise OverflowError
            return NotImplemented

    is_large = type(value) in (str, bytes) and len(value) > MAX_RESULT
    if not is_large and type(value).__module__.partition(".")[0] in packages:
        with suppress(Exception):
            Pickler(file := Small(), 4).dump(value)
            return file.getvalue()
    return None


def read(reading: Reading) -> None:
    shell, room = reading.shell, MAX_RESULTS
    names = {id(value): name for name, value in shell.user_ns.items() if name not in shell.user_ns_hidden}
    latest = {name: getattr(shell.displayhook, name) for name in LATEST}
    kept: dict[int, str | bytes | None] = {}  # each result's name as a variable, or its pickle, by `id`
    results = {**latest, **dict(reversed(list(shell.history_manager.output_hist.items())))}
    packages = (*_PLAIN, *reading.own_sources)
    for value in results.values():  # the newest first
        if id(value) in names:
            kept[id(value)] = names[id(value)]
        elif id(value) not in kept:
            kept[id(value)] = data = _pickled(value, packages) if room > 0 else None
            room -= len(data or b"")
    found = {key: id(value) for key, value in results.items() if kept.get(id(value))}
    reading.keep("the results of earlier cells", put_back, found, kept)


def put_back(shell: Any, found: dict[str | int, int], kept: dict[int, str | bytes | None]) -> None:
    values = {}
    for number, each in kept.items():
        with suppress(Exception):
            values[number] = pickle.loads(each) if isinstance(each, bytes) else shell.user_ns[each]
    for key, number in reversed(list(found.items())):
        if number in values:
            name, value = key if isinstance(key, str) else f"_{key}", values[number]
            if key in LATEST:
                setattr(shell.displayhook, name, value)
            else:
                shell.history_manager.output_hist[key] = value
            if name not in shell.user_ns or shell.user_ns[name] is shell.user_ns_hidden.get(name, shell):
                shell.push({name: value}, interactive=False)
