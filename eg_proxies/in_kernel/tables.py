"""Loads a *table*: a part that holds plain data as the steps of `columns.py`, each a small pickle of its own.

The steps' names and arguments are part of the saved format. No step leaves anything behind but the data, so that takes
no more memory than it did before the save.
"""

from __future__ import annotations

import copyreg
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from itertools import accumulate, chain, repeat
from types import SimpleNamespace
from typing import Any, Callable, Iterable

from eg_proxies.in_kernel.set_order import arranged

_MAKERS: dict[str, Callable[..., Any]] = {
    "list": list,
    "tuple": tuple,
    "set": lambda layout, members: arranged(set, layout, members),
    "frozenset": lambda layout, members: arranged(frozenset, layout, members),
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "OrderedDict": OrderedDict,
    "defaultdict": defaultdict,
    "deque": lambda maxlen, items: deque(items, maxlen),
    "namedtuple": tuple.__new__,
}
_MAPPINGS = ("dict", "Counter", "OrderedDict", "defaultdict")
_WITH_EXTRA = ("set", "frozenset", "defaultdict", "deque", "namedtuple")  # whose first argument is a column of its own


class Table:
    """`shared` gives objects by their numbers. `share` gives this part's their numbers before they are complete."""

    def __init__(self, shared: Callable[[list[int]], list[Any]], share: Callable[[list[Any]], None]) -> None:
        self._shared = shared
        self._share_early = share
        self._stack: list[list[Any]] = []

    def load(self, next_step: Callable[[], tuple[Any, ...]]) -> list[Any]:
        while (step := next_step())[0] != "end":
            getattr(self, f"_{step[0]}")(*step[1:])
        return self._stack.pop()

    def _pop(self, count: int) -> list[list[Any]]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _column(self, values: list[Any]) -> None:
        self._stack.append(values)

    def _texts(self, encoded: list[bytes]) -> None:
        self._column(list(map(bytes.decode, encoded, repeat("utf-8"), repeat("surrogatepass"))))

    def _numbers(self, numbers: list[int]) -> None:
        self._column(self._shared(numbers))

    def _repeat(self, count: int) -> None:
        self._stack[-1] *= count

    def _merge(self, count: int, order: list[int]) -> None:
        groups = list(map(iter, self._pop(count)))
        self._column(list(map(next, map(groups.__getitem__, order))))

    def _empty(self, count: int) -> None:
        self._stack += ([] for _ in range(count))

    def _extend(self, count: int) -> None:
        for more, column in zip(self._pop(count), self._stack[-count:]):
            column += more

    def _fields(self, shape: str, count: int) -> None:
        self._make(shape, [zip(*self._pop(count)) for _ in range(1 + (shape in _MAPPINGS))][::-1])

    def _rows(self, shape: str, lengths: list[int]) -> None:
        flat = self._pop(1 + (shape in _MAPPINGS))
        if len(lengths) == 1:  # which may be huge, and needs no copy
            self._column(flat) if shape == "list" else self._make(shape, [[each] for each in flat])
            return
        ends = list(accumulate(lengths))
        self._make(shape, [map(each.__getitem__, map(slice, [0, *ends], ends)) for each in flat])

    def _make(self, shape: str, rows: list[Any]) -> None:
        contents: Iterable[Any] = map(zip, *rows) if shape in _MAPPINGS else rows[0]
        self._column(list(map(_MAKERS[shape], *self._pop(shape in _WITH_EXTRA), contents)))

    def _instances(self, names: tuple[str, ...], count: int) -> None:
        [kind], *columns = self._pop(1 + len(names))
        made = [_blank(kind)(kind)]
        # Instances share their attributes' names only if one has set them before many others are made.
        for name, column in zip(names, columns):
            object.__setattr__(made[0], name, column[0])
        made += map(_blank(kind), repeat(kind, count - 1))
        for name, column in zip(names, columns):
            deque(map(object.__setattr__, made, repeat(name), column), 0)
        self._column(made)

    def _blanks(self, count: int, names: tuple[str, ...]) -> None:
        [kind] = self._stack.pop()
        first = _blank(kind)(kind)
        for name in names:  # as in `_instances`
            object.__setattr__(first, name, None)
        self._column(list(map(_blank(kind), repeat(kind, count))))

    def _share(self, count: int) -> None:
        self._column(list(chain.from_iterable(self._pop(count))))
        self._share_early(self._stack[-1])

    def _fill(self, start: int) -> None:
        """Move the contents of the top column's values into the blanks, from that one on."""
        copies = self._stack.pop()
        blanks, kind = self._stack[-1][start : start + len(copies)], type(copies[0])
        if kind in (list, dict):
            deque(map(list.extend if kind is list else dict.update, blanks, copies), 0)
            return
        slots = [getattr(kind, name) for name in copyreg._slotnames(kind)]  # type: ignore[attr-defined]
        for blank, copy in zip(blanks, copies):
            for slot in slots:
                with suppress(AttributeError):
                    slot.__set__(blank, slot.__get__(copy))
            for name, value in vars(copy).items() if kind.__dictoffset__ else ():
                object.__setattr__(blank, name, value)


def _blank(kind: Any) -> Callable[[Any], Any]:
    """What makes an empty one, with none of the class's own code."""
    return kind.__new__ if kind in (list, dict, SimpleNamespace) else object.__new__
