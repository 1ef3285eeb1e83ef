"""Tries out each variable before anything is written, and divides those that can be saved into parts.

Each part is a pickle of its own, so that one that fails costs no other. Objects that several variables reach go into a
shared part, one for each such set of variables, and the pickles after it refer to them by number. Whatever an object
reaches is reached by the same variables or by more. So a cycle stays within one part, and the parts can be written
in order of how many variables use them.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from types import ModuleType
from typing import Any, Callable

from eg_proxies.in_kernel.environment import Setting
from eg_proxies.in_kernel.module_objects import live_names
from eg_proxies.in_kernel.pickling import ValuePickler
from eg_proxies.in_kernel.reasons import Losses, NoRoom, is_by_nature, is_closed_file, why_not_saved
from eg_proxies.in_kernel.regions import Regions
from eg_proxies.in_kernel.watchdog import Watchdog

SHARE_OF_TIME = 1 / 3  # a value that takes longer to try out could not be written in the rest either
MAX_LISTED_USERS = 10_000  # in a shared part's header, which is one frame
WORTH_SHARING = 1024  # a shorter string or tuple is simply written again

_SCALARS = frozenset({type(None), bool, int, float})
_IMMUTABLE = frozenset({str, bytes, tuple})


@dataclass(eq=False)
class Variable:
    """One value, with all the names that are bound to it."""

    value: Any
    bit: int  # a set of variables is the sum of their bits
    names: list[str] = field(default_factory=list)
    size: int = 0  # of its pickle, with all that it shares
    is_kept: bool = True
    setting: Setting | None = None  # if it is one, and not a variable

    @property
    def is_import(self) -> bool:
        return type(self.value) is ModuleType


@dataclass(eq=False)
class Part:
    header: dict[str, Any]
    content: Any
    users: int  # the variables that need it
    size: int = 0  # an estimate, until it has been written


class Counter:
    """A file that keeps only its size."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.size = 0

    def write(self, data: Any) -> None:
        with self._watchdog.moving_bytes():
            self.size += memoryview(data).nbytes


class Survey:
    def __init__(self, shell: Any, settings: list[Setting], watchdog: Watchdog, losses: Losses) -> None:
        self._losses = losses
        self._namespace = shell.user_ns
        self._watchdog = watchdog
        self._regions = Regions()
        self.variables = _variables(shell)
        for each in settings:
            self.variables.append(Variable(each.value, 1 << len(self.variables), [each.label], setting=each))
        self.kept_bits = sum(each.bit for each in self.variables)
        self._live = live_names(shell)
        self._shared: dict[int, tuple[int, int]] = {}  # each such object's number and users, by `id`
        self.parts = self._divide(*self._try_out())

    @property
    def size(self) -> int:
        """An estimate for all that is kept, in which a shared object counts once."""
        return sum(part.size for part in self.parts if part.users & self.kept_bits)

    @property
    def kept(self) -> list[Variable]:
        return [each for each in self.variables if each.is_kept]

    def leave_out(self, users: int, why: str, error: BaseException) -> None:
        lost = [variable for variable in self.kept if variable.bit & users]
        self.kept_bits &= ~users
        for variable in lost:
            variable.is_kept = False
        if lost:
            self._losses.add((name for variable in lost for name in variable.names), why, error)

    def dump(self, part: Part, file: Any) -> bool:
        """Returns whether it worked. If not, the variables that need the part are left out."""
        live, shared, own = self._live, self._shared, part.users

        def reference(value: object) -> object:
            if (key := id(value)) not in shared:
                return live.get(key)
            # Pickling can add to an object, as it does to a class. So not all that is met now is sure to come earlier.
            number, users = shared[key]
            return number if users != own and users & own == own else None

        began = file.size
        is_whole = self._pickle(part.content, part.users, file, reference, 1)
        part.size = file.size - began
        return is_whole

    def fit(self, room: int, why: str) -> None:
        """Leave out the largest variables until the rest take no more than that."""
        for largest in sorted(self.kept, key=lambda each: -each.size):
            if self.size <= room:
                return
            self.leave_out(largest.bit, why, NoRoom())

    def _try_out(self) -> tuple[dict[int, Any], dict[int, int]]:
        """The objects that were met, and the variables that reach each, by `id`. Holding them keeps ids unique."""
        large = (each for each in self.variables if type(each.value) in _IMMUTABLE and len(each.value) >= WORTH_SHARING)
        objects = {id(each.value): each.value for each in large}
        users: dict[int, int] = {}
        live = self._live

        def note(bit: int, value: object) -> object:
            if (kind := type(value)) in _SCALARS or (kind in _IMMUTABLE and id(value) not in objects):
                return None
            if (key := id(value)) in live:
                return live[key]
            objects[key], users[key] = value, users[key] | bit if key in users else bit
            return None

        for variable in self.variables:
            counter, known = Counter(self._watchdog), len(objects)
            if not self._pickle(variable.value, variable.bit, counter, partial(note, variable.bit), SHARE_OF_TIME):
                while len(objects) > known:  # or a value that used up the memory would cost those after it
                    users.pop(objects.popitem()[0], None)
            variable.size = counter.size
        for region, spans in self._regions.merge():
            objects[id(region)] = region
            users[id(region)] = reduce(or_, (users.get(id(span), 0) for span in spans), 0)
        return objects, users

    def _divide(self, objects: dict[int, Any], users: dict[int, int]) -> list[Part]:
        """Imports come first, as a value's own loading code may use them. Then the smallest, in case time runs out."""
        groups = defaultdict(list)
        for key, bits in users.items():
            if (bits := bits & self.kept_bits) & (bits - 1):
                groups[bits].append(objects[key])
        shared = []
        for bits in sorted(groups, key=lambda bits: -bin(bits).count("1")):
            first = len(self._shared)
            self._shared.update((id(value), (number, bits)) for number, value in enumerate(groups[bits], first))
            shared.append(Part({"shared": [first, len(self._shared)]}, groups[bits], bits))
        for part in shared:
            self.dump(part, Counter(self._watchdog))
        parts: dict[Part, None] = {}  # in order, and each once
        for number, variable in enumerate(sorted(self.kept, key=_turn)):
            needed = [part for part in shared if part.users & variable.bit]
            for part in needed:
                part.header.setdefault("users", []).append(number)
            size = max(0, variable.size - sum(part.size for part in needed))
            what = {"item": each.kind, "label": each.label} if (each := variable.setting) else {"names": variable.names}
            own = Part({**what, "part": number}, variable.value, variable.bit, size)
            parts.update(dict.fromkeys([*needed, own]))
        for part in parts:
            if len(part.header.get("users", ())) > MAX_LISTED_USERS:
                del part.header["users"]
        return list(parts)

    def _pickle(self, content: Any, users: int, file: Any, reference: Callable[[Any], object], share: float) -> bool:
        pickler = ValuePickler(file, self._namespace, reference, self._regions)
        if error := self._watchdog.attempt(partial(pickler.dump, content), share):
            if isinstance(error, Exception) and not is_by_nature(error) and self._lacked_memory(pickler.last_met):
                error = MemoryError()
            self.leave_out(users, why_not_saved(error, content, pickler.last_met), error)
        return error is None

    def _lacked_memory(self, culprit: Any) -> bool:
        """Whether the last failure was for memory. torch and polars turn a refused copy into errors of their own."""
        if self._watchdog.was_short_of_memory(0):
            return True
        sizes = [0]
        self._watchdog.attempt(lambda: sizes.append(sys.getsizeof(culprit)))
        self._watchdog.attempt(lambda: sizes.append(int(culprit.nbytes)))
        self._watchdog.attempt(lambda: sizes.append(int(culprit.estimated_size())))
        return self._watchdog.was_short_of_memory(max(sizes))


def _turn(variable: Variable) -> tuple[int, int]:
    if variable.setting:
        return 0 if variable.setting.is_early else 3, 0
    return 1 if variable.is_import else 2, variable.size


def _variables(shell: Any) -> list[Variable]:
    """Without IPython's own names, such as `Out` and `_`, and those that the kernel's start defines anew."""
    hidden = shell.user_ns_hidden
    found: dict[int, Variable] = {}
    for name, value in list(shell.user_ns.items()):
        is_special = not isinstance(name, str) or (name.startswith("__") and name.endswith("__"))
        if not (is_special or (name in hidden and hidden[name] is value) or is_closed_file(value)):
            found.setdefault(id(value), Variable(value, 1 << len(found))).names.append(name)
    return list(found.values())
