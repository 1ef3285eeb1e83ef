"""Gives objects numbers by their identity, in far less memory than a dict of their ids.

A dict takes over 100 bytes for each, which is more than a short string does. So beyond the first few, a number lies at
the object's own address, divided by eight, in memory that is mapped for the purpose and goes back to Linux whole.
"""

from __future__ import annotations

import mmap
from collections import defaultdict, deque
from itertools import repeat
from operator import and_, getitem, or_, rshift, setitem
from typing import Any, Iterable, Iterator

FEW = 50_000  # that are kept in a dict, which is quicker
CELL_BITS = 5  # two objects of over 16 bytes never begin within the same 32
BLOCK_BITS = 17  # cells that are mapped together

_SMALLEST = 2 ** (CELL_BITS - 1)
_IN_BLOCK = 2**BLOCK_BITS - 1


class Numbering:
    """A number is at least 1, and 0 stands for none. The caller keeps the objects alive."""

    def __init__(self) -> None:
        self._few: dict[int, int] = {}
        self._blocks: dict[int, memoryview] = defaultdict(_block)

    def add(self, objects: list[Any], numbers: Iterable[int]) -> None:
        if len(self._few) + len(objects) <= FEW or not all(map(_has_own_cell, set(map(type, objects)))):
            self._few.update(zip(map(id, objects), numbers))
        else:
            deque(map(setitem, *self._places(objects), numbers), 0)

    def find(self, objects: list[Any]) -> list[int]:
        """The numbers of some objects of one type."""
        found = map(self._few.get, map(id, objects), repeat(0))
        if self._blocks and _has_own_cell(type(objects[0])):
            return list(map(or_, found, map(getitem, *self._places(objects))))
        return list(found)

    def get(self, value: object) -> int:
        if (key := id(value)) in self._few:
            return self._few[key]
        block = self._blocks.get(key >> CELL_BITS + BLOCK_BITS)
        number = block[key >> CELL_BITS & _IN_BLOCK] if block else 0
        return number if number and _has_own_cell(type(value)) else 0

    def clear(self) -> None:
        self._few.clear()
        self._blocks.clear()

    def _places(self, objects: list[Any]) -> tuple[Iterator[Any], Iterator[int]]:
        cells = list(map(rshift, map(id, objects), repeat(CELL_BITS)))
        blocks = map(self._blocks.__getitem__, map(rshift, cells, repeat(BLOCK_BITS)))
        return blocks, map(and_, cells, repeat(_IN_BLOCK))


def _block() -> memoryview:
    return memoryview(mmap.mmap(-1, 4 << BLOCK_BITS, mmap.MAP_PRIVATE)).cast("I")


def _has_own_cell(kind: type) -> bool:
    is_tracked = kind.__flags__ & 1 << 14  # Py_TPFLAGS_HAVE_GC, for which 16 more bytes come before it
    return bool(kind.__basicsize__ > _SMALLEST or is_tracked)
