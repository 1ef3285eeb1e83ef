"""Has a set iterate in the same order after a wake, so that `list(labels)[n]` is still the same label.

The order is that of the slots in the set's hash table, which depends on all that was ever added or removed. No way of
adding the members again is sure to give it. So a *layout* records the slots, and the loaded set's table is arranged to
match. That holds only while the hashes are the same, which is why each pod gets the same PYTHONHASHSEED.

Saved bytes call `arranged`, so its name and arguments are part of the saved format.
"""

from __future__ import annotations

import ctypes
import struct
from collections import deque
from functools import lru_cache
from itertools import compress, count, repeat
from operator import add, attrgetter, is_
from typing import Any, Iterator, Sequence

_WORD = struct.calcsize("n")
_USED, _REMOVED = bytes([0, 1, 0]).ljust(256), bytes([0, 0, 1]).ljust(256)  # each picks that mark from a layout


class _Head(ctypes.Structure):
    """The start of CPython's PySetObject. The table has an address and a hash for each slot."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table")]


def layouts(sets: list[Any]) -> Iterator[bytes]:
    """For each, a mark for every slot: 0 if it is free, 1 if it is used, and 2 if its member was removed."""
    heads = list(map(_head, sets))
    sizes = map((2 * _WORD).__mul__, map((1).__add__, map(attrgetter("mask"), heads)))
    # No Python code runs between finding a table and copying it, so no other thread can have it moved meanwhile.
    copies = map(_copy, map(attrgetter("table"), heads), sizes)
    for head in heads:
        if not _is_understood():
            yield b""
            continue
        table = _words(next(copies))
        marks = map(bool, table[::2])
        yield bytes(marks if head.fill == head.used else map(add, marks, map((-1).__eq__, table[1::2])))


def arranged(kind: Any, layout: bytes, members: Sequence[Any]) -> Any:
    """A set or a frozenset of those members, in that order if their hashes allow it."""
    made = kind(members)
    if all(map(is_, made, members)):
        return made
    fits = layout.count(1) == len(members) == len(made) and 0 in layout and bin(len(layout)).count("1") == 1
    if not (fits and _is_understood()):
        return made
    new = _allocate(len(layout), 2 * _WORD)
    if not new:
        raise MemoryError
    table = _words((ctypes.c_char * (2 * _WORD * len(layout))).from_address(new))
    removed = ctypes.c_void_p.in_dll(ctypes.pythonapi, "_PySet_Dummy").value if 2 in layout else 0
    for mark, ids, hashes in ((_USED, map(id, members), map(hash, members)), (_REMOVED, repeat(removed), repeat(-1))):
        slots = list(compress(count(0, 2), layout.translate(mark)))
        deque(map(table.__setitem__, slots, ids), 0)
        deque(map(table[1:].__setitem__, slots, hashes), 0)
    head = _head(made)
    old, head.fill, head.mask, head.table = head.table, len(layout) - layout.count(0), len(layout) - 1, new
    if not id(made) < old < id(made) + kind.__basicsize__:  # a small table lies within its set
        _free(old)
    return made if all(map(made.__contains__, members)) else kind(members)


def _words(memory: Any) -> Any:
    return memoryview(memory).cast("B").cast("n")  # type: ignore[call-overload]


def _head(members: Any) -> _Head:
    return _Head.from_address(id(members) + object.__basicsize__)


@lru_cache(maxsize=None)
def _is_understood() -> bool:
    """Whether this Python's sets are built as `_Head` says."""
    probe = set(range(1, 21))
    probe.remove(2)
    head = _head(probe)
    return (head.fill, head.used, head.mask) == (20, 19, 127) and hasattr(ctypes.pythonapi, "_PySet_Dummy")


def _function(name: str, result: Any, arguments: int) -> Any:
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_ssize_t] * arguments)((name, ctypes.pythonapi))


_allocate = _function("PyMem_Calloc", ctypes.c_ssize_t, 2)
_free = _function("PyMem_Free", None, 1)
_copy = _function("PyBytes_FromStringAndSize", ctypes.py_object, 2)
