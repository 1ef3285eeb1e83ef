"""Finds out which objects the variables share, and which variables cannot be saved. It visits each object once.

A *unit* is one node of `columns.py`, or a batch of nodes of one type that were met side by side, with all that they
hold alone. A unit *needs* the units whose nodes it refers to. So the graph is small even where the data is huge.
"""

from __future__ import annotations

import heapq
import sys
import time
from functools import partial
from itertools import compress, count, repeat
from operator import not_
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from eg_proxies.in_kernel.columns import TEXTS, WIDE, Step, is_atom, steps
from eg_proxies.in_kernel.numbering import Numbering
from eg_proxies.in_kernel.pickling import ValuePickler
from eg_proxies.in_kernel.reasons import is_by_nature
from eg_proxies.in_kernel.regions import Regions
from eg_proxies.in_kernel.watchdog import TICK, Watchdog

SHARE_OF_TIME = 1 / 3  # a value that takes longer to try out could not be written in the rest either
MAX_SPLIT = 50_000  # nodes of failed batches that are looked at one by one, to see which variables hold the culprit
BYTES_PER_OBJECT = 5  # an estimate

_NOTHING: dict[str, None] = {}
_NO_CLASSES: frozenset[type] = frozenset()


class Failure(NamedTuple):
    error: BaseException
    culprit: object  # the last object that the pickler met


class Unit:
    __slots__ = (
        "caveats",
        "classes",
        "failure",
        "has_private",
        "is_due",
        "is_plain",
        "members",
        "needed_by",
        "needs",
        "size",
        "weight",
    )

    def __init__(self, members: list[Any]) -> None:
        self.members = members
        self.needs: dict[Unit, bool] = {}  # each with whether a reducer has asked for it
        self.needed_by: list[Unit] = []
        self.size = 0  # an estimate of its bytes
        self.weight = 0  # how many objects `columns.py` takes apart in it
        self.has_private = False  # whether it holds alone an object that can change
        self.is_plain = True  # whether `columns.py` takes apart all of its nodes
        self.is_due = False  # whether it has been walked, or is waiting for that
        self.failure: Failure | None = None
        self.classes = _NO_CLASSES  # of the instances in it
        self.caveats = _NOTHING  # the words for what it comes back without


class Counter:
    """A file that keeps only its size."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._told_at = 0.0
        self.size = 0

    def write(self, data: Any) -> None:
        self.size += len(data) if type(data) is bytes else memoryview(data).nbytes
        if (now := time.monotonic()) > self._told_at + TICK:
            with self._watchdog.moving_bytes():
                self._told_at = now


def explore(values: list[Any], namespace: dict[str, Any], live: dict[int, str], watchdog: Watchdog) -> Graph:
    """A batch fails as a whole. So where its nodes are held from several places, they are tried again one by one."""
    singles = set(live)
    while True:
        graph = Graph(values, namespace, live, singles, watchdog)
        doubtful = set(map(id, graph.doubtful_nodes()))
        if not doubtful or len(singles) + len(doubtful) > len(live) + MAX_SPLIT:
            return graph
        singles |= doubtful
        graph.close()
        del graph


class Graph:
    """`roots` has a unit for each value. `singles` are the ids of nodes that must not be put in a batch."""

    def __init__(
        self, values: list[Any], namespace: dict[str, Any], live: dict[int, str], singles: set[int], watchdog: Watchdog
    ) -> None:
        self.regions = Regions()
        self.roots = [Unit([[value]]) for value in values]
        self._live = live
        self._singles = singles
        self._watchdog = watchdog
        self._units: list[Any] = [None]
        self._numbers = Numbering()  # of each node's unit
        self._buffers: list[Any] = []  # the nodes that are bytes, since arrays may lie in them
        self._due: list[tuple[int, int, Unit]] = []
        self._turns = count()
        self._walked: list[Unit] = []
        self._stale = 0  # how many of those were walked before a reducer last revealed a node
        self._failed: list[Unit] = []
        self._children: list[Any] | None = None
        self._counter = Counter(watchdog)
        self._pickler = ValuePickler(self._counter, namespace, self._note_child, self.regions)

        for root in self.roots:
            self._try(root, self._walk)
        self._try_due()
        for unit in self._walked[: self._stale]:
            if unit.has_private and not unit.failure:
                self._try(unit, self._link_again)
        self._try_due()
        self._add_regions()
        del self._numbers, self._pickler, self._buffers

    def close(self) -> None:
        """Break the cycles among the units, which would keep the notebook's objects from being freed by `del`."""
        for unit in self._walked:
            unit.needs.clear()
            unit.needed_by.clear()

    def doubtful_nodes(self) -> Iterator[Any]:
        for unit in self._failed:
            assert unit.failure
            is_shared = len(unit.members) > 1 and any(each not in (unit, unit.needed_by[0]) for each in unit.needed_by)
            if is_shared and _is_the_values_fault(unit.failure.error):
                yield from unit.members

    def _try_due(self) -> None:
        """The shortest first, in case the time or the memory runs out."""
        while self._due:
            unit = heapq.heappop(self._due)[2]
            unit.is_due = not all(each.failure for each in unit.needed_by)
            if unit.is_due:
                self._try(unit, self._walk)

    def _try(self, unit: Unit, visit: Callable[[Unit], None]) -> None:
        self._pickler.last_met = None
        if error := self._watchdog.attempt(partial(visit, unit), SHARE_OF_TIME):
            self._children = None
            self._pickler.clear_memo()
            self._fail(unit, explained(error, self._pickler.last_met, self._watchdog))
        elif failure := next((each.failure for each in unit.needs if each.failure), None):
            self._fail(unit, failure)

    def _fail(self, first: Unit, failure: Failure) -> None:
        pending = [first]
        while pending:
            if not (unit := pending.pop()).failure:
                unit.failure = failure
                self._failed.append(unit)
                pending += unit.needed_by

    def _walk(self, unit: Unit) -> None:
        """What a reducer returns is walked too. Of that, only what it has just made belongs to this unit."""
        self._walked.append(unit)
        if id(unit.members[0]) in self._live:
            return
        pending: list[Iterator[Step]] = [steps(unit.members, self._live)]
        made = 0  # steps that make something which can change
        while pending:
            is_reduced = len(pending) > 1
            if (step := next(pending[-1], None)) is None:
                pending.pop()
                continue
            kind, column = step[:2]
            objects = len(column) if kind in ("nodes", "atoms", "pickled") else column if kind == "repeat" else 1
            unit.size += BYTES_PER_OBJECT * objects
            if not is_reduced:
                unit.weight += objects
                made += kind in ("fields", "rows", "instances", "pickled")
            if kind == "nodes":
                self._link(unit, column, is_reduced)
                if issubclass(type(column[0]), type):
                    unit.classes = unit.classes.union(column)
            elif kind == "pickled":
                unit.classes |= {type(column[0])}
                unit.is_plain &= type(column[0]) is not type(unit.members[0])
                pending.append(steps([self._reduced(unit, column)], self._live))
            elif kind == "atoms" and type(column[0]) in TEXTS:
                unit.size += sum(map(len, column))
        unit.has_private = made > 1

    def _link_again(self, unit: Unit) -> None:
        """A reducer may hand out what it does not hold, as a weak reference's does. Only then is that a node."""
        for kind, column, *_ in steps(unit.members, self._live):
            if kind == "nodes":
                self._link(unit, column, False)

    def _reduced(self, unit: Unit, column: list[Any]) -> list[Any]:
        """All that the pickler would go on to from those objects."""
        children: list[Any] = []
        began, self.regions.user = self._counter.size, unit
        for value in column:
            self._pickler.dump(value)
            self._pickler.clear_memo()
            children += self._children or ()
            self._children = None
        unit.size += self._counter.size - began
        return children

    def _note_child(self, value: object) -> int | None:
        """The pickler's `persistent_id`, which keeps it to the first object."""
        if self._children is None:
            self._children = []
            return None
        self._children.append(value)
        return 0

    def _link(self, unit: Unit, nodes: list[Any], is_reduced: bool) -> None:
        kind: Any = type(nodes[0])
        found = self._numbers.find(nodes)
        needed = dict.fromkeys(found)
        if needed.pop(0, True) is None:
            unknown = list(compress(nodes, map(not_, found)))
            needed.update(dict.fromkeys(self._add(kind, dict(zip(map(id, unknown), unknown)))))
            if is_reduced and not is_atom(kind):
                self._stale = len(self._walked)
        for each in map(self._units.__getitem__, needed):
            _connect(unit, each, is_reduced)
            if not each.is_due:
                each.is_due = True
                heapq.heappush(self._due, (_length(each), next(self._turns), each))

    def _add(self, kind: type, nodes: dict[int, Any]) -> range:
        """Make units of those nodes, and return their numbers."""
        self._buffers += nodes.values() if kind in (bytes, bytearray) else ()
        is_batch = len(nodes) >= WIDE or is_atom(kind)
        alone = self._singles.intersection(nodes) if is_batch else list(nodes)
        units = [Unit([nodes.pop(key)]) for key in alone]
        units += [Unit(list(nodes.values()))] if nodes else []
        for unit in units:
            self._units.append(unit)
            self._numbers.add(unit.members, repeat(len(self._units) - 1))
        return range(len(self._units) - len(units), len(self._units))

    def _add_regions(self) -> None:
        for region, users, size in self.regions.merge(self._buffers):
            if region is None:
                users[0].size += size
                continue
            unit = self._units[self._numbers.get(region)] or Unit([region])
            unit.size = max(unit.size, size)
            for user in users:
                if user is not unit:
                    _connect(user, unit, True)
        for user, words in self.regions.changed:
            user.caveats = {**user.caveats, words: None}


def components(roots: Iterable[Unit]) -> list[list[Unit]]:
    """The units that the roots reach, with those of a cycle together. Each list comes after all that it needs.

    It is Tarjan's algorithm, with a stack in place of recursion.
    """
    found: list[list[Unit]] = []
    lowest: dict[Unit, float] = {}  # the earliest place in `unplaced` that each reaches
    unplaced: list[Unit] = []
    path: list[tuple[Unit | None, int, Iterator[Unit]]] = [(None, 0, iter(roots))]
    while path:
        unit, place, others = path[-1]
        for other in others:
            if other not in lowest:
                lowest[other] = len(unplaced)
                path.append((other, len(unplaced), iter(other.needs)))
                unplaced.append(other)
                break
            if unit:
                lowest[unit] = min(lowest[unit], lowest[other])
        else:
            path.pop()
            if unit and lowest[unit] == place:
                found.append(unplaced[place:])
                lowest.update(dict.fromkeys(found[-1], float("inf")))
                del unplaced[place:]
            elif unit and (parent := path[-1][0]):
                lowest[parent] = min(lowest[parent], lowest[unit])
    return found


def explained(error: BaseException, culprit: Any, watchdog: Watchdog) -> Failure:
    """See whether the last attempt failed for memory. torch and polars turn a refused copy into errors of their own."""
    if not isinstance(error, Exception) or is_by_nature(error):
        return Failure(error, culprit)
    if watchdog.was_short_of_memory(0):
        return Failure(MemoryError(), culprit)
    sizes = [0]
    watchdog.attempt(lambda: sizes.append(sys.getsizeof(culprit)))
    watchdog.attempt(lambda: sizes.append(int(culprit.nbytes)))
    watchdog.attempt(lambda: sizes.append(int(culprit.estimated_size())))
    return Failure(MemoryError() if watchdog.was_short_of_memory(max(sizes)) else error, culprit)


def _is_the_values_fault(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, MemoryError)


def _connect(unit: Unit, needed: Unit, is_reduced: bool) -> None:
    if needed not in unit.needs:
        needed.needed_by.append(unit)
    unit.needs[needed] = is_reduced or unit.needs.get(needed, False)


def _length(unit: Unit) -> int:
    first = unit.members[0]
    return len(unit.members) * (1 + len(first) if type(first) in (list, tuple, dict, set) else 1)
