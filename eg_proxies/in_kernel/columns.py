"""Takes plain data apart by columns, thousands of objects at a time, so that Python runs no code for each object.

Pickle remembers every object that it has met, which costs as much memory as small objects do and most of its time. But
an object whose reference count shows a single holder cannot be met twice. So only the others need an identity. They are
called *nodes*, and `graph.py` keeps track of them. All that a node holds alone is taken apart here, level by level.

`steps` yields what `tables.py` puts together again: each step adds a column to a stack, or joins some on top of it.
"""

from __future__ import annotations

import copyreg
import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache
from itertools import chain, groupby, islice, repeat
from operator import attrgetter, is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Container, Iterator, Tuple

from eg_proxies.in_kernel.pickling import is_plain

Step = Tuple[Any, ...]

CHUNK = 4096  # objects in a column
WIDE = 64  # in a narrower column, a number or a short text is simply written again
WORTH_SHARING = 256  # the length of a text that is not short
MAX_FIELDS = 64  # longer rows are written one after another, and not field by field

TEXTS = (str, bytes)
_SINGLETONS = (type(None), bool)
_NUMBERS = (int, float, complex)
_CLOCKS = ("datetime.date", "datetime.timedelta", "decimal.Decimal")  # which hold no other object
_ZONES = ("builtins.NoneType", "datetime.timezone", "zoneinfo.ZoneInfo")
_ALONE = sum(map(sys.getrefcount, [object()])) + 1  # the count of a column's member that has one other holder
_CHANGED = "a container changed size during iteration"


class Items:
    """Stands for a list of all that a sequence holds, such as an array of objects.

    A real list would be a second holder of each item, and would so make each a node. Give the same one each time.
    """

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def __len__(self) -> int:
        return len(self._sequence)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sequence)  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        return list, (), None, iter(self)


_SEQUENCES = {list: "list", Items: "list", tuple: "tuple", set: "set", frozenset: "frozenset", deque: "deque"}
_MAPPINGS = {dict: "dict", Counter: "Counter", OrderedDict: "OrderedDict", defaultdict: "defaultdict"}
_SHAPES: dict[Any, str] = dict([*_SEQUENCES.items(), *_MAPPINGS.items()])
_EXTRAS: dict[str, Any] = {
    "deque": attrgetter("maxlen"),
    "defaultdict": attrgetter("default_factory"),
    "namedtuple": type,
}


def steps(roots: list[Any], live: Container[int]) -> Iterator[Step]:
    """The steps for some nodes of one type. `live` has the ids of the objects that must never be copied.

    These steps have a column, and are left to the caller: "nodes", "atoms", "pickled", and "layouts" for sets.
    """
    pending: list[Iterator[Any]] = [_taken_apart(type(roots[0]), roots)]  # no recursion, since data may be very deep
    while pending:
        each = next(pending[-1], None)
        if each is None:
            pending.pop()
        elif type(each) is list:
            pending.append(_sorted(each, live))
        else:
            yield each


def cycle_steps(nodes: list[Any], live: Container[int]) -> Iterator[Step]:
    """The steps for nodes that hold each other: all are made empty, and then filled. Each must be `fillable`."""
    runs = [list(run) for _, run in groupby(nodes, type)]
    for run in runs:
        kind: Any = type(run[0])
        yield "nodes", [kind]
        yield "blanks", len(run), () if kind in (list, dict) else _attribute_names(run[0])
    yield "share", len(runs)
    done = 0
    for run in runs:
        for start in range(0, len(run), CHUNK):
            yield from steps(run[start : start + CHUNK], live)
            yield "fill", done + start
        done += len(run)


def is_fillable(value: object) -> bool:
    """Whether it can be made empty, and be held by others before it is filled."""
    kind: Any = type(value)
    return kind in (list, dict) or (_shape(kind) == "instance" and not hasattr(kind, "__del__"))


@lru_cache(maxsize=None)
def is_atom(kind: type) -> bool:
    """Whether its values cannot change, hold nothing else, and always load."""
    return kind in (*_SINGLETONS, *_NUMBERS, *TEXTS) or _name(kind) in _CLOCKS


def _name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}.{kind.__name__}"


def _sorted(column: list[Any], live: Container[int]) -> Iterator[Any]:
    """Divide a column by type, and into nodes and others. Nothing but the column and their holders may hold them."""
    size = len(column)
    if size > 1 and column[0] is column[-1] and all(map(is_, column, repeat(column[0]))):
        yield column[:1]
        yield "repeat", size
        return
    is_wide, has_nodes = size >= WIDE, sum(map(sys.getrefcount, column)) != size * _ALONE
    if len(set(map(type, column))) == 1 and not (has_nodes and min(map(sys.getrefcount, column)) <= _ALONE):
        yield from _group(column, has_nodes, is_wide, live)
        return
    are_nodes = list(map(_ALONE.__lt__, map(sys.getrefcount, column)))
    groups, order = _grouped(column, zip(map(type, column), are_nodes))
    for (_, is_node), members in groups.items():
        yield from _group(members, is_node, is_wide, live)
    yield "merge", len(groups), order


def _grouped(column: list[Any], keys: Any) -> tuple[dict[Any, list[Any]], list[int]]:
    """The members by their keys, and the position of each one's group."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    keys = list(keys)
    deque(map(list.append, map(groups.__getitem__, keys), column), 0)
    positions = {key: position for position, key in enumerate(groups)}
    return groups, list(map(positions.__getitem__, keys))


def _group(members: list[Any], are_nodes: bool, is_wide: bool, live: Container[int]) -> Iterator[Any]:
    kind: Any = type(members[0])
    if are_nodes and not (is_atom(kind) and _may_be_copied(kind, members, is_wide, live)):
        return iter([("nodes", members)])
    return _taken_apart(kind, members)


def _may_be_copied(kind: type, atoms: list[Any], is_wide: bool, live: Container[int]) -> bool:
    if kind in _SINGLETONS or (kind is int and min(atoms) >= -5 and max(atoms) <= 256):  # Python has one of each
        return True
    if is_wide or (kind in TEXTS and max(map(len, atoms)) >= WORTH_SHARING):
        return False
    return not any(id(each) in live for each in atoms)


def _taken_apart(kind: type, members: list[Any]) -> Iterator[Any]:
    """Yield the columns that the members are made of, and then the step that makes them."""
    if is_atom(kind) or (_name(kind) == "datetime.datetime" and _have_common_zones(members)):
        return iter([("atoms", members)])
    shape = _shape(kind)
    if shape == "instance":
        return _instances(kind, members)
    if not shape or (kind in (Counter, OrderedDict) and any(map(vars, members))):
        return iter([("pickled", members)])
    return _containers(shape, members, kind in _MAPPINGS)


def _have_common_zones(times: list[Any]) -> bool:
    return all(_name(kind) in _ZONES for kind in set(map(type, map(attrgetter("tzinfo"), times))))


@lru_cache(maxsize=None)
def _shape(kind: Any) -> str:
    if kind in _SHAPES:
        return _SHAPES[kind]
    if issubclass(kind, tuple):
        hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__iter__", "__len__")
        is_bare = all(getattr(kind, name, None) is getattr(tuple, name, None) for name in hooks)
        return "namedtuple" if is_bare and hasattr(kind, "_fields") and not kind.__dictoffset__ else ""
    return "instance" if kind is SimpleNamespace or is_plain(kind) else ""


def _containers(shape: str, members: list[Any], is_mapping: bool) -> Iterator[Any]:
    kind, lengths = type(members[0]), list(map(len, members))
    if is_mapping and 1 < len(set(lengths)) <= len(members) // WIDE and max(lengths) <= MAX_FIELDS:
        groups, order = _grouped(members, lengths)  # records, of which some lack a field
        for alike in groups.values():
            yield from _containers(shape, alike, is_mapping)
        yield "merge", len(groups), order
        return
    views = (kind.keys, kind.values) if is_mapping else (iter,)
    if shape in ("set", "frozenset"):
        yield "layouts", members
    elif shape in _EXTRAS:
        yield list(map(_EXTRAS[shape], members))
    fields, total = lengths[0], sum(lengths)
    is_even = 0 < fields <= min(MAX_FIELDS, len(members)) and lengths.count(fields) == len(members)
    # A list that another thread adds to is cut at the length that it had, as pickle may do.
    rows = [map(view, members) if is_even else map(islice, map(view, members), lengths) for view in views]
    sources = list(map(chain.from_iterable, rows))
    if is_even:
        columns = [each[field::fields] for each in _take(sources, total + 1) for field in range(fields)][::-1]
        if sum(map(len, columns)) != total * len(views) or list(map(len, members)) != lengths:
            raise RuntimeError(_CHANGED)
        while columns:
            yield columns.pop()
        yield "fields", shape, fields
        return
    yield "empty", len(views)
    while total:
        columns = _take(sources, CHUNK)[::-1]
        if not columns[0]:
            raise RuntimeError(_CHANGED)
        total -= len(columns[0])
        while columns:
            yield columns.pop()
        yield "extend", len(views)
    yield "rows", shape, lengths


def _take(sources: list[Any], count: int) -> list[list[Any]]:
    """In one call, so that no other thread changes a dict between its keys and its values."""
    return list(map(list, map(islice, sources, repeat(count))))


def _instances(kind: Any, members: list[Any]) -> Iterator[Any]:
    if (names := _common_attributes(kind, members)) is not None:
        yield from _attributes(kind, members, names)
        return
    groups, order = _grouped(members, map(_attribute_names, members))
    for names, alike in groups.items():
        if names is not None and _are_plain_attributes(kind, names):
            yield from _attributes(kind, alike, names)
        else:
            yield "pickled", alike
    yield "merge", len(groups), order


def _attributes(kind: type, members: list[Any], names: tuple[str, ...]) -> Iterator[Any]:
    yield [kind]
    for name in names:
        yield list(map(getattr, members, repeat(name)))
    yield "instances", names, len(members)


def _attribute_names(instance: Any) -> tuple[str, ...] | None:
    """None if something else holds its `__dict__`."""
    kind: Any = type(instance)
    names = tuple(name for name, slot in _slots(kind) if _is_set(slot, instance))
    if not kind.__dictoffset__:
        return names
    return (*names, *vars(instance)) if sum(map(sys.getrefcount, [vars(instance)])) == _ALONE else None


def _is_set(slot: Any, instance: Any) -> bool:
    try:
        slot.__get__(instance)
    except AttributeError:
        return False
    return True


@lru_cache(maxsize=None)
def _slots(kind: Any) -> list[tuple[str, Any]]:
    return [(name, getattr(kind, name)) for name in dict.fromkeys(copyreg._slotnames(kind))]  # type: ignore[attr-defined]


@lru_cache(maxsize=None)
def _are_plain_attributes(kind: Any, names: tuple[Any, ...]) -> bool:
    """Whether getting and setting those does just that. A property of the same name would come first."""
    found = (vars(base)[name] for base in kind.__mro__ for name in names if name in vars(base))
    are_free = all(type(each) is MemberDescriptorType or not hasattr(type(each), "__set__") for each in found)
    return are_free and all(type(name) is str for name in names) and len(set(names)) == len(names)


def _common_attributes(kind: Any, members: list[Any]) -> tuple[str, ...] | None:
    """The names of their attributes, if it can be seen quickly that all have the same."""
    names, others = _attribute_names(members[0]), members[1:]
    if names is None or not _are_plain_attributes(kind, names):
        return None
    if not others or _hold_just(kind, names, others):
        return names
    if _slots(kind) or not kind.__dictoffset__:
        return None
    dicts = list(map(vars, others))
    are_private = sum(map(sys.getrefcount, dicts)) == len(dicts) * _ALONE
    return names if are_private and list(map(tuple, dicts)).count(names) == len(dicts) else None


def _hold_just(kind: Any, names: tuple[str, ...], members: list[Any]) -> bool:
    """Whether each holds those attributes in itself, and no others.

    It spares `vars`, which from Python 3.11 gives an instance a dict that it did not need, for good.
    """
    held, step = gc.get_referents(*members), len(names) + 1  # each one's values, and then its class
    if len(held) != step * len(members):
        return False
    if not kind.__dictoffset__:
        return len(names) == len(_slots(kind))
    fields = getattr(kind, "__dataclass_fields__", ())  # which have defaults in the class, but are always set
    if _slots(kind) or any(hasattr(kind, x) and x not in fields for x in names):
        return False
    columns = [*(map(getattr, members, repeat(name), repeat(names)) for name in names), repeat(kind)]
    return all(all(map(is_, held[at::step], column)) for at, column in enumerate(columns))
