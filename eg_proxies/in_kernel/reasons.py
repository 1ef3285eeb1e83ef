"""Which values cannot come back true, and the few words that tell the user why a variable was left out."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, Iterable

from eg_proxies.in_kernel.watchdog import Hung, OutOfTime

MAX_WORDS = 100
MAX_NAMED = 200
MAX_NAME = 60

# By the name of a class, or of its module or package. Most of these would pickle without complaint, and come back as
# something else or tied to what no longer exists. The others would get a reason that says little.
_UNSAVEABLE = {
    "a socket": "_socket.socket",
    "a generator": "builtins.async_generator",
    "a compressed stream": "zlib.Compress zlib.Decompress zlib._ZlibDecompressor _bz2 _lzma",
    "a digest in progress": "_hashlib.HASH _hashlib.HMAC _blake2",
    "a widget": "ipywidgets comm",
    "a link to another process": "multiprocessing",
    "a duckdb relation": "_duckdb.DuckDBPyRelation duckdb.duckdb.DuckDBPyRelation",
    "a duckdb query of a Python object": "_duckdb.SourceHandle",
    "a database session": "sqlalchemy.orm.session.Session",
    "a database connection": "sqlalchemy.pool sqlalchemy.engine.interfaces.Dialect",
    "the result of a query": "sqlalchemy.engine.cursor.CursorResult",
    "an xgboost QuantileDMatrix": "xgboost.core.QuantileDMatrix",
}
_WORDS = {name: words for words, names in _UNSAVEABLE.items() for name in names.split()}
_REFUSAL = re.compile(r"(?!.*(memory|alloc)).*(pickl|serializ|__reduce__)", re.IGNORECASE | re.DOTALL)


class LeftOut(Exception):
    """Its message is the reason."""


class NoRoom(BaseException):
    """Its message is the reason, as the gateway has worded it."""


class NotWhole(BaseException):
    """A save that had to be whole has met a shortfall."""


class Losses:
    """What was left out and why, and the first thing that fell short. A value's own nature is no shortfall."""

    def __init__(self, *, must_be_whole: bool = False) -> None:
        self.must_be_whole = must_be_whole
        self._reasons: dict[str, str] = {}
        self._shortfall: str | None = None

    def add(self, names: Iterable[str], why: str, error: BaseException) -> None:
        self._reasons.update(dict.fromkeys(names, why))
        self._shortfall = self._shortfall or _shortfall(error)
        if self._shortfall and self.must_be_whole:
            raise NotWhole

    def summary(self) -> dict[str, Any]:
        named = [[name[:MAX_NAME], why] for name, why in list(self._reasons.items())[:MAX_NAMED]]
        return {"left_out": named, "unnamed": len(self._reasons) - len(named), "shortfall": self._shortfall}


def _shortfall(error: BaseException) -> str | None:
    if isinstance(error, Hung) or _is_too_deep(error) or _has_changed(error):
        return "value"
    return {MemoryError: "memory", OutOfTime: "time", NoRoom: "room"}.get(type(error))


def _is_too_deep(error: BaseException) -> bool:
    return isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError)


def _has_changed(error: BaseException) -> bool:
    """Whether another thread has changed a dict, a set or a deque under the pickler. No type of error says so."""
    return type(error) is RuntimeError and str(error).endswith("during iteration")


def is_closed_file(value: Any) -> bool:
    """Whether it is a file with nothing left to lose, as the `f` of a `with` block is, or a reader of one."""
    with suppress(Exception):  # as when a text file has been detached from its buffer
        if type(value).__name__ == "TextFileReader":  # pandas'
            return is_closed_file(value.handles.handle)
        if type(value).__name__ == "ScandirIterator":  # which tells only by giving up an entry
            return not any(map(Path.is_dir, list(Path("/proc/self/fd").iterdir())))
        return issubclass(type(value), io.IOBase) and bool(value.closed)
    return False


def unsaveable(kind: type) -> str:
    """What to call a value of this type if it must not be saved, and "" otherwise."""
    paths = (f"{base.__module__}.{base.__name__}".split(".") for base in kind.__mro__)
    names = (name for path in paths for name in accumulate(path, "{}.{}".format))
    return next(filter(None, map(_WORDS.get, names)), "")


def is_by_nature(error: BaseException) -> bool:
    """Whether the error shows that the value could never be pickled. Libraries say so with errors of any type."""
    is_refusal = isinstance(error, Exception) and any(type(each) is str and _REFUSAL.match(each) for each in error.args)
    return isinstance(error, LeftOut) or (is_refusal and not _is_too_deep(error) and not isinstance(error, OSError))


def why_not_saved(error: BaseException, value: object, culprit: object) -> str:
    """`culprit` is the last object that the pickler met."""
    if isinstance(error, LeftOut):
        what = str(error)
    elif is_by_nature(error):
        kind = type(culprit)
        is_plain = kind.__module__ == "builtins" or kind.__module__.startswith("_")
        name = kind.__name__ if is_plain else f"{kind.__module__}.{kind.__name__}"
        what = f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"[:MAX_WORDS]
    else:
        return _what_went_wrong(error, "saving")
    return what if culprit is value else f"holds {what}"


def why_not_loaded(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"module {error.name[:MAX_WORDS]} is not in the new pod"
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"the file {str(error.filename)[-MAX_WORDS:]} is not in the new pod"
    return str(error) if isinstance(error, LeftOut) else _what_went_wrong(error, "loading")


def _what_went_wrong(error: BaseException, doing: str) -> str:
    if isinstance(error, NoRoom):
        return str(error)
    if isinstance(error, Hung):
        return f"{doing} it hung"
    if isinstance(error, OutOfTime):
        return f"{doing} it took too long"
    if isinstance(error, MemoryError):
        return f"{doing} it needs more memory"
    if _is_too_deep(error):
        return "nested too deeply"
    if _has_changed(error):
        return "a thread keeps changing it"
    return f"{doing} it raised {type(error).__name__[:MAX_WORDS]}"
