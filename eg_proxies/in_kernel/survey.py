"""Tries out each variable before anything is written, and divides those that can be saved into parts.

Each part loads by itself, so that one that fails costs only the variables that need it. What a single part refers to
lies within that part. What several refer to goes into a *shared* part before them, and they refer to it by number. A
cycle stays within one part. Large plain data goes into a *table*, which is much quicker than a pickle.
"""

from __future__ import annotations

import pickle
from bisect import bisect
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, repeat
from types import FunctionType, ModuleType
from typing import Any, Callable, Container, Iterable, Iterator

from eg_proxies.in_kernel.columns import Step, cycle_steps, is_atom, is_fillable, steps
from eg_proxies.in_kernel.environment import Setting
from eg_proxies.in_kernel.graph import Counter, Failure, Unit, components, explained, explore
from eg_proxies.in_kernel.loading_code import has_loading_code, names_read_by, rebuilds_itself
from eg_proxies.in_kernel.module_objects import live_names
from eg_proxies.in_kernel.numbering import Numbering
from eg_proxies.in_kernel.pickling import PROTOCOL, ValuePickler
from eg_proxies.in_kernel.reasons import Losses, NoRoom, is_closed_file, why_not_saved
from eg_proxies.in_kernel.regions import Call
from eg_proxies.in_kernel.set_order import arranged, layouts
from eg_proxies.in_kernel.watchdog import Watchdog

TABLE_WEIGHT = 512  # objects. Fewer are not worth a part of their own.
MAX_LISTED_USERS = 64  # in a shared part's header
SMALL_WRITE = 2**16
TEXT_AT_ONCE = 2**20  # characters

# What Python, IPython and ipykernel keep among the variables. A notebook's own `__version__` or `__file__` is saved.
_OF_THE_MODULE = {
    *("__name__", "__doc__", "__package__", "__loader__", "__spec__", "__cached__", "__builtin__", "__builtins__"),
    *("__annotations__", "__annotate__", "__conditional_annotations__"),
    *("__warningregistry__", "__nonzero__", "__session__"),
}


@dataclass(eq=False)
class Variable:
    """One value, with all the names that are bound to it."""

    value: Any
    names: list[str] = field(default_factory=list)
    setting: Setting | None = None  # if it is one, and not a variable
    size: int = 0  # an estimate, with all that it shares
    is_kept: bool = True

    @property
    def is_import(self) -> bool:
        return type(self.value) is ModuleType


@dataclass(eq=False)
class Part:
    variable: Variable | None = None  # None for a shared part
    steps: Callable[[list[Any], Container[int]], Iterator[Step]] | None = None  # of a table
    header: dict[str, Any] = field(default_factory=dict)
    objects: list[Any] = field(default_factory=list)  # of a shared part: those that others refer to
    needs: dict[Part, None] = field(default_factory=dict)
    needed_by: dict[Part, None] = field(default_factory=dict)  # of those that are kept
    classes: set[type] = field(default_factory=set)  # the notebook's, whose own code runs when it is loaded
    caveats: dict[str, None] = field(default_factory=dict)  # what its values come back without
    size: int = 0  # an estimate, until it has been written
    is_kept: bool = True


class Survey:
    """`parts` are in the order for writing. `size` is an estimate for all that is kept."""

    def __init__(self, shell: Any, settings: list[Setting], watchdog: Watchdog, losses: Losses) -> None:
        self._losses = losses
        self._namespace = shell.user_ns
        self._watchdog = watchdog
        self._live = live_names(shell)
        self.variables = [*_variables(shell), *(Variable(each.value, [each.label], each) for each in settings)]
        graph = explore([each.value for each in self.variables], self._namespace, self._live, watchdog)
        self._regions = graph.regions
        with closing(graph):
            for variable, root in zip(self.variables, graph.roots):
                if root.failure:
                    self._lose(variable, root.failure)
            roots = {root: Part(variable) for variable, root in zip(self.variables, graph.roots) if variable.is_kept}
            _inherit(_divide(roots))
        self._own = {part.variable: part for part in roots.values()}
        self.parts = list(_in_order(_by_turn(self._own, self._namespace)))
        self.size = sum(part.size for part in self.parts)
        self._shared = [part for part in self.parts if not part.variable]
        self._numbers = Numbering()  # of the shared objects that have been written
        self._starts: list[int] = []  # each shared part's first number
        self._label()

    def close(self) -> None:
        """Give the memory back, and break the cycles among the parts, as `Graph.close` does."""
        for part in self.parts:
            part.needs.clear()
            part.objects.clear()
        self._numbers.clear()

    @property
    def kept(self) -> list[Variable]:
        return [each for each in self.variables if each.is_kept]

    @property
    def size_of_variables(self) -> int:
        """Without what only the settings take."""
        own = (self._own[each] for each in self.kept if not each.setting)
        return sum(part.size for part in _in_order(own))

    @property
    def kept_in_part(self) -> Iterator[tuple[list[str], str]]:
        """The names of each variable that comes back without something, and the words for that."""
        for variable in self.kept:
            if caveats := self._own[variable].caveats:
                yield variable.names, f"kept without {' and '.join(caveats)}"

    @property
    def untried(self) -> list[str]:
        """The variables that the notebook's own code rebuilds. Running that beforehand could change something."""
        values = (each for each in self.kept if not (each.setting or type(each.value) is FunctionType))
        instances = (each for each in values if not issubclass(type(each.value), type))
        return [each.names[0] for each in instances if any(map(rebuilds_itself, self._own[each].classes))]

    def leave_out(self, part: Part, failure: Failure) -> None:
        """Drop the variables that need it, and then the parts that only they needed."""
        dropped = [part] if part.is_kept else []
        part.is_kept = False
        for each in dropped:
            self.size -= each.size
            for needed in each.needs:
                del needed.needed_by[each]
            for other in (*each.needed_by, *(needed for needed in each.needs if not needed.needed_by)):
                if other.is_kept:
                    other.is_kept = False
                    dropped.append(other)
        for each in dropped:
            if each.variable:
                self._lose(each.variable, failure)

    def dump(self, part: Part, file: Any) -> bool:
        """Returns whether it worked. If not, the variables that need the part are left out."""
        live, numbers, starts, shared, needs = self._live, self._numbers, self._starts, self._shared, part.needs
        sets: dict[int, tuple[Any, Call]] = {}

        def reference(value: object) -> object:
            if (key := id(value)) in live:
                return live[key]
            # Pickling can add to an object, as it does to a class. So not all that is met now is sure to come earlier.
            if (number := numbers.get(value)) and shared[bisect(starts, number) - 1] in needs:
                return number
            return _in_its_order(value, sets) if type(value) in (set, frozenset) else None

        began, buffer = file.size, _Buffer(file)
        pickler = ValuePickler(buffer, self._namespace, reference, self._regions)

        def write() -> None:
            if part.objects:
                numbers.add(part.objects, count(part.header["shared"][0]))
            if part.steps:
                self._write_table(part, buffer, pickler)
            else:
                pickler.dump(part.variable.value if part.variable else part.objects)
            buffer.flush()

        if error := self._watchdog.attempt(write):
            culprit, pickler = pickler.last_met, None  # type: ignore[assignment]
            self.leave_out(part, explained(error, culprit, self._watchdog))
        else:
            self.size, part.size = self.size - part.size + file.size - began, file.size - began
        return error is None

    def rehearse(self) -> None:
        """Write every part to nowhere, which gives the true sizes, and shows what fails only as a whole."""
        for part in self.parts:
            if part.is_kept:
                self.dump(part, Counter(self._watchdog))

    def fit(self, room: int, why: str) -> None:
        """Leave out the largest variables until the rest take no more than that."""
        for largest in sorted(self.kept, key=lambda each: -each.size):
            if self.size <= room:
                return
            self.leave_out(self._own[largest], Failure(NoRoom(why), None))

    def _lose(self, variable: Variable, failure: Failure) -> None:
        variable.is_kept = False
        self._losses.add(variable.names, why_not_saved(failure.error, variable.value, failure.culprit), failure.error)

    def _label(self) -> None:
        """Give each part its header. A late restore learns from `users` which shared parts it needs."""
        users: dict[Part, set[int] | None] = {}
        for number, (part, variable) in enumerate((part, part.variable) for part in self.parts if part.variable):
            what = {"item": each.kind, "label": each.label} if (each := variable.setting) else {"names": variable.names}
            part.header, users[part] = {**what, "part": number}, {number}
        for part in reversed(self._shared):
            theirs = [users[each] for each in part.needed_by]
            all_users = None if None in theirs else set().union(*filter(None, theirs))
            users[part] = all_users if all_users and len(all_users) <= MAX_LISTED_USERS else None
        end = 1
        for part in self._shared:
            self._starts.append(first := end)
            part.header = {"shared": [first, end := first + len(part.objects)], "is_table": bool(part.steps)}
            if listed := users[part]:
                part.header["users"] = sorted(listed)

    def _write_table(self, part: Part, file: _Buffer, pickler: ValuePickler) -> None:
        assert part.steps
        write = partial(pickle.dump, file=file, protocol=PROTOCOL)
        for step in part.steps(part.objects, self._live):
            kind, column = step[:2]
            if kind == "nodes" and all(numbers := self._numbers.find(column)):
                write(("numbers", numbers))
            elif kind in ("nodes", "pickled"):
                pickler.dump(("column", column))
                pickler.clear_memo()
            elif kind == "layouts":
                write(("column", list(layouts(column))))
            elif kind != "atoms":
                write(step)
            elif type(column[0]) is not str or all(map(str.isascii, column)):
                write(("column", column))
            else:
                for each in _text_steps(column):
                    write(each)
        write(("end",))


class _Buffer:
    """Joins small writes, each of which would be a frame."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._waiting = bytearray()

    def write(self, data: Any) -> None:
        is_small = type(data) is bytes and len(data) < SMALL_WRITE
        if is_small:
            self._waiting += data
        if not is_small or len(self._waiting) >= 4 * SMALL_WRITE:
            self.flush()
        if not is_small:
            self._file.write(data)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, bytearray()
        self._file.write(waiting)


def _in_its_order(members: Any, known: dict[int, tuple[Any, Call]]) -> Call | None:
    """What loads as that set. Pickle shows a set to no reducer. One of other objects has new hashes in any case."""
    if id(members) not in known:
        if len(members) < 2 or not all(kind is tuple or is_atom(kind) for kind in set(map(type, members))):
            return None
        known[id(members)] = members, Call(arranged, type(members), next(layouts([members])), list(members))
    return known[id(members)][1]


def _text_steps(texts: list[str]) -> Iterator[tuple[Any, ...]]:
    """Pickle would leave a copy in UTF-8 attached to each text that is not ASCII, for as long as that lives."""
    at_once = max(1, len(texts) * TEXT_AT_ONCE // sum(map(len, texts)))
    yield "empty", 1
    for start in range(0, len(texts), at_once):
        yield "texts", list(map(str.encode, texts[start : start + at_once], repeat("utf-8"), repeat("surrogatepass")))
        yield "extend", 1


def _divide(roots: dict[Unit, Part]) -> list[Part]:
    """Give each unit its part. Returns the parts, each before all that it needs."""
    parts, part_of = list(roots.values()), dict(roots)
    shared: dict[frozenset[Part], Part] = {}  # by the parts that refer to it
    for units in reversed(components(roots)):
        if (part := roots.get(units[0])) is None:
            users = dict.fromkeys(part_of[each] for unit in units for each in unit.needed_by if each in part_of)
            part = next(iter(users))
            is_cycle = len(units) > 1 or units[0] in units[0].needs
            if sum(unit.weight for unit in units) >= TABLE_WEIGHT and (not is_cycle or _can_be_filled(units)):
                parts.append(part := Part(steps=cycle_steps if is_cycle else steps))
            elif len(users) > 1 or part.steps:
                if frozenset(users) not in shared:
                    parts.append(shared.setdefault(frozenset(users), Part()))
                part = shared[frozenset(users)]
            if part not in users:
                entries = [unit for unit in units if part.steps or any(each in part_of for each in unit.needed_by)]
                entries.sort(key=lambda unit: id(type(unit.members[0])) if part.steps else 0)  # for long columns
                part.objects += (member for unit in entries for member in unit.members)
                part.needed_by.update(users)
                for user in users:
                    user.needs[part] = None
        part_of.update(dict.fromkeys(units, part))
        for unit in units:
            part.size += unit.size
            part.caveats.update(unit.caveats)
            part.classes.update(filter(has_loading_code, unit.classes))
    return parts


def _can_be_filled(cycle: list[Unit]) -> bool:
    """Whether no code would see one of these nodes while it is still empty."""
    reduced = {needed for unit in cycle for needed, is_reduced in unit.needs.items() if is_reduced}
    classes = (kind for unit in cycle for kind in unit.classes)
    if not reduced.isdisjoint(cycle) or any(type(kind.__hash__) is FunctionType for kind in classes):
        return False
    return all(unit.is_plain and is_fillable(unit.members[0]) for unit in cycle)


def _inherit(parts: list[Part]) -> None:
    """Add to each part what holds for those that it needs. A size may count some of them twice."""
    everything, sizes = sum(part.size for part in parts), {}
    for part in reversed(parts):
        sizes[part] = part.size
        for needed in part.needs:
            sizes[part] = min(everything, sizes[part] + sizes[needed])
            part.classes |= needed.classes
            part.caveats.update(needed.caveats)
        if part.variable:
            part.variable.size = sizes[part]


def _by_turn(own: dict[Any, Part], namespace: dict[str, Any]) -> Iterator[Part]:
    """Imports come first, and then the smallest, in case time runs out. But a value follows those that it reads."""

    def turn(variable: Variable) -> tuple[int, int]:
        if variable.setting:
            return 0 if variable.setting.is_early else 3, 0
        return 1 if variable.is_import else 2, variable.size

    variables = sorted(own, key=turn)
    by_name = {name: own[each] for each in variables if not each.setting for name in each.names}
    read: dict[type, Iterator[Part]] = {}  # each is used up by the first value of its class

    def first(part: Part) -> Iterator[Part]:
        for kind in part.classes:
            if kind not in read:
                names = names_read_by(kind, namespace)
                read[kind] = (by_name[name] for name in (by_name if names is None else names) if name in by_name)
            yield from read[kind]

    return _after(first, map(own.__getitem__, variables))


def _in_order(variables: Iterable[Part]) -> Iterator[Part]:
    return _after(lambda part: iter(part.needs), variables)


def _after(earlier: Callable[[Part], Iterator[Part]], parts: Iterable[Part]) -> Iterator[Part]:
    """Each part once, after those that `earlier` gives for it, unless they in turn wait for it."""
    seen: set[Part] = set()
    path: list[tuple[Part | None, Iterator[Part]]] = [(None, iter(parts))]
    while path:
        if other := next((each for each in path[-1][1] if each not in seen), None):
            seen.add(other)
            path.append((other, earlier(other)))
        elif part := path.pop()[0]:
            yield part


def _variables(shell: Any) -> list[Variable]:
    """Without IPython's own names, such as `Out` and `_`, and those that the kernel's start defines anew."""
    hidden = shell.user_ns_hidden
    found: dict[int, Variable] = {}
    for name, value in list(shell.user_ns.items()):
        is_special = not isinstance(name, str) or name in _OF_THE_MODULE
        if not (is_special or (name in hidden and hidden[name] is value) or is_closed_file(value)):
            found.setdefault(id(value), Variable(value)).names.append(name)
    return list(found.values())
