"""`Out`, `_5` and `_`. A result is kept if it is a variable too, or is small and plain. No other is worth a notice.

The small ones are pickled here, and not with the variables, so that none can fail a save.
"""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from typing import Any

from eg_proxies.in_kernel.settings import Reading

MAX_RESULT = 64 * 1024  # bytes
MAX_RESULTS = 16 * MAX_RESULT
MAX_CELLS = 5_000  # of an array or a frame
LATEST = ("_", "__", "___")

_PLAIN = ("builtins", "datetime", "decimal", "fractions", "collections", "pathlib", "copyreg")
_DATA = ("numpy", "pandas", "pyarrow")  # which are slow to pickle, so only the latest are


class Small(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_RESULT:
            raise OverflowError
        return super().write(data)


def _pickled(value: Any, packages: tuple[str, ...]) -> bytes | None:
    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            module = getattr(part, "__module__", None) if callable(part) else type(part).__module__
            is_large = not callable(part) and getattr(part, "size", 0) > MAX_CELLS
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
    for key, value in results.items():
        if id(value) not in kept and room > 0:
            kept[id(value)] = names.get(id(value)) or _pickled(value, _PLAIN + _DATA if key in LATEST else _PLAIN)
            room -= len(kept[id(value)] or "")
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
