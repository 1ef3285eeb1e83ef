"""Pickles instances of classes that have no reducer of ours, so that they come back with all that they held.

Pickle runs much of a class's code on a half-made instance: `__new__`, `__setitem__`, `__getattr__`, `__hash__`.
So an instance with no pickling code of its own is saved *bare*, as its contents, and loading it runs none of that code.
One with such code is left to it, and then gets the attributes which that code has forgotten.
"""

from __future__ import annotations

import copyreg
import io
import sys
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any, Callable, Hashable, Iterator, Protocol, Sequence, TypeVar

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.reasons import MAX_NAME, LeftOut

T = TypeVar("T")

PROTOCOL = 5  # which writes an array's memory as it is

_FIXED = (tuple, frozenset, str, bytes, int, float, complex)
_STREAMS: tuple[Any, ...] = tuple(each.__base__ for each in (io.IOBase, io.RawIOBase, io.BufferedIOBase, io.TextIOBase))
_NATIVE = frozenset({object, dict, OrderedDict, defaultdict, list, set, deque, *_FIXED, *_STREAMS})
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_REDUCERS = ("__reduce_ex__", "__reduce__")
_HOOKS = (*_REDUCERS, "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_MADE_AT_RUN_TIME = 1 << 9  # among the flags of a class


class Saving(Protocol):
    """What a reducer may ask of the pickler."""

    namespace: dict[str, Any]
    dispatch_table: Any
    _dynamic_function_reduce: Callable[[FunctionType], Any]

    def once(self, key: Hashable, compute: Callable[[], T]) -> T: ...
    def can_save(self, content: object, owner: object, key: Any) -> bool: ...
    def lacks(self, words: str) -> None: ...


class Call:
    """Loads as the result of that call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def is_imported(kind: type) -> bool:
    """Whether that class is a library's, and not one that is saved with the notebook."""
    with suppress(Exception):
        if kind.__module__ != "__main__" and rebuild.member(sys.modules[kind.__module__], kind.__qualname__) is kind:
            return True
    return is_compiled(kind)


def is_compiled(value: Any) -> bool:
    """Whether it is a function or a class that is not written in Python."""
    if not issubclass(type(value), type):
        return type(value) is BuiltinFunctionType
    methods = (each for each in vars(value).values() if type(each) in (MethodDescriptorType, WrapperDescriptorType))
    return not value.__flags__ & _MADE_AT_RUN_TIME or any(each.__objclass__ is value for each in methods)


def _defined(kind: type, name: str) -> Any:
    """As `getattr`, but it asks no metaclass."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


@lru_cache(maxsize=None)
def native_base(kind: Any) -> Any:
    """The builtin type whose contents are all that an instance has besides its attributes. None if there is none."""
    native = kind
    while native not in _NATIVE:
        native = native.__base__
    new_pointers = (kind.__dictoffset__ > 0 >= native.__dictoffset__) + (
        kind.__weakrefoffset__ > 0 >= native.__weakrefoffset__
    )
    new_pointers += len(_slots(kind)) + bool(native.__itemsize__ and kind.__dictoffset__)
    is_larger = kind.__basicsize__ > native.__basicsize__ + new_pointers * tuple.__itemsize__
    compiled = next((base for base in kind.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType), object)
    has_own_dict = type(_defined(kind, "__dict__")) not in (type(None), GetSetDescriptorType, MemberDescriptorType)
    return None if is_larger or has_own_dict or compiled not in native.__mro__ else native


@lru_cache(maxsize=None)
def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__[::-1] if "__slots__" in vars(base) for each in vars(base).items())
    return {name: each for name, each in members if type(each) is MemberDescriptorType}


def _own_hooks(kind: type) -> list[str]:
    """The names of its pickling code. What a named tuple or a data class is given only copies its fields."""
    native = native_base(kind) or object
    hooks = [name for name in _HOOKS if _defined(kind, name) is not _defined(native, name)]
    is_named_tuple = hooks == ["__getnewargs__"] and _defined(kind, "_fields") is not None
    is_data_class = all(getattr(_defined(kind, name), "__module__", "") == "dataclasses" for name in hooks)
    return [] if is_named_tuple or is_data_class else hooks


def is_bare(kind: type) -> bool:
    """Whether pickle itself would make an instance by `object.__new__`, and run none of its class's code."""
    is_asked = _defined(kind, "__getattr__") or _defined(kind, "__getattribute__") is not object.__getattribute__
    is_made = _defined(kind, "__new__") is not object.__new__
    return native_base(kind) is object and not (_own_hooks(kind) or is_asked or is_made)


def general_reducer(kind: Any) -> Callable[[Any, Saving], Any] | None:
    """None leaves its instances to pickle."""
    if kind in _NATIVE:
        return None
    if issubclass(kind, Enum):
        return None if is_imported(kind) else _reduce_member
    if issubclass(kind, BaseException) and all(_is_builtin(kind, name) for name in ("__new__", *_own_hooks(kind))):
        return _reduce_exception
    if _own_hooks(kind) or kind in copyreg.dispatch_table:
        return _OwnCode(kind) if kind.__dictoffset__ or not is_imported(kind) else None
    if native_base(kind) is None or _may_give_its_modules_own(kind):
        return None
    is_hashed = type(_defined(kind, "__hash__")) is FunctionType
    is_guarded = _slots(kind) and _defined(kind, "__setattr__") is not object.__setattr__
    if is_hashed or is_guarded or not (is_bare(kind) or _only_adds_to_builtin(kind)):
        return lambda value, saving: reduce_bare(value)
    return _reduce_plain if kind.__dictoffset__ else None


def _only_adds_to_builtin(kind: type) -> bool:
    """Whether it replaces no method that pickle would call to read or to fill an instance."""
    called = "__new__", "__getattr__", "__getattribute__", "__iter__", "__setitem__", "items", "append", "extend"
    native = native_base(kind)
    return native in (dict, list, *_FIXED) and all(_defined(kind, x) is _defined(native, x) for x in called)


def _is_builtin(kind: type, name: str) -> bool:
    """Whether that method is a builtin type's. The `__new__` of a class in Python is passed over."""
    bases = (base for base in kind.__mro__ if name in vars(base) and type(vars(base)[name]) is not staticmethod)
    return next(bases, object).__module__ == "builtins"


def _may_give_its_modules_own(kind: type) -> bool:
    """Whether a library's `__new__` needs no arguments, as that of a singleton, which must then be called."""
    new = getattr(_defined(kind, "__new__"), "__func__", None)
    if type(new) is not FunctionType or native_base(kind) is not object or not is_imported(kind):
        return False
    return new.__code__.co_argcount - len(new.__defaults__ or ()) <= 1


def _holders(value: Any) -> int:
    return sys.getrefcount(value.__dict__)


_ALONE = _holders(Call(int))


def _reduce_plain(value: Any, saving: Saving) -> Any:
    """Pickle copies a `__dict__`, which parts it from its other holders, as after `options = vars(arguments)`."""
    return NotImplemented if _holders(value) == _ALONE else reduce_bare(value)


def attributes_of(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def reduce_bare(value: Any, attributes: dict[str, Any] | None = None, *, native: Any = None) -> Any:
    """Save it as its contents, whatever code its class has. `attributes` take the place of its `__dict__`."""
    kind: Any = type(value)
    native = native or native_base(kind) or object
    slots = {}
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            slots[name] = slot.__get__(value)
    if native is defaultdict:
        slots["default_factory"] = value.default_factory
    if attributes is None and kind.__dictoffset__:
        attributes = attributes_of(value)
    is_hashed = type(_defined(kind, "__hash__")) is FunctionType
    early = [{k: v for k, v in each.items() if is_hashed and _is_atomic(v)} for each in (attributes or {}, slots)]
    made = kind, native, _arguments(value, native), *(early if any(early) else ())
    if (state := (attributes, slots, _contents(value, native))) == (None, {}, ()):
        return rebuild.bare, made
    return rebuild.bare, made, (native, *state), None, None, rebuild.fill


def _is_atomic(value: Any) -> bool:
    """Whether it cannot lead back to its holder. Hashes are made of such, and a set in a cycle hashes early."""
    return type(value) in _ATOMS or (type(value) is tuple and all(map(_is_atomic, value)))


def _arguments(value: Any, native: Any) -> tuple[Any, ...]:
    if native in (tuple, frozenset):
        return (tuple(native.__iter__(value)),)
    if native in _NATIVE:
        return native.__getnewargs__(value) if native in _FIXED else ()
    arguments: tuple[Any, ...] = native.__reduce__(value)[1]
    return arguments


def _contents(value: Any, native: Any) -> tuple[Any, ...]:
    if issubclass(native, dict):
        return list(native.keys(value)), list(native.values(value))
    if native in (list, set, deque):
        return list(native.__iter__(value)), *([value.maxlen] if native is deque else [])
    return ()


def _reduce_member(member: Any, saving: Saving) -> Any:
    """A member of the notebook's enum is among what its class holds, so it cannot be asked of that class."""
    kind: Any = type(member)
    return reduce_bare(member, native=native_base(kind) or kind._member_type_)


@lru_cache(maxsize=None)
def _fields_of_exception(kind: Any) -> list[str]:
    """Such as `errno`. Whether its context is hidden comes last, since setting a cause changes that."""
    members = (each for base in kind.__mro__ if base.__module__ == "builtins" for each in vars(base).items())
    names = [name for name, each in members if type(each) is MemberDescriptorType and name[0] != "_"]
    return ["args", *names, *_slots(kind), "__traceback__", "__context__", "__cause__", "__suppress_context__"]


def _reduce_exception(error: Any, saving: Saving) -> Any:
    """Pickle would call its own `__init__` with what that had passed on to its base, and drop what led to it."""
    kind: Any = type(error)
    fields = {x: each for x in _fields_of_exception(kind) if (each := getattr(error, x, None)) is not None}
    if len(fields) == 2 and not (vars(error) or error.__suppress_context__) and kind.__module__ == "builtins":
        return NotImplemented
    for name in fields.keys() & {"__cause__", "__context__", "obj"}:
        if not saving.can_save(fields[name], error, (id(error), name)):
            del fields[name]
    return rebuild.exception, (kind, error.args), (vars(error), fields), None, None, rebuild.finish_exception


class _OwnCode:
    """The reducer for one class that has pickling code of its own."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._is_notebooks = not is_imported(kind)
        self._known = _known_names(kind)
        # Pickle would ask its `__getattr__` for `__setstate__` while it is still empty.
        self._is_asked = type(_defined(kind, "__getattr__")) is FunctionType and not _defined(kind, "__setstate__")
        self._needing_no_help: set[tuple[Any, ...]] = set()  # the names and types of such instances' attributes

    def __call__(self, value: Any, saving: Saving) -> Any:
        attributes = attributes_of(value)
        if (layout := (*attributes, *map(type, attributes.values()))) in self._needing_no_help:
            return NotImplemented
        is_notebooks = self._is_notebooks or attributes.get("__module__") == "__main__"  # as a decorator's result is
        names = [x for x in attributes if type(x) is str and x not in self._known and (is_notebooks or x[:1] != "_")]
        reduced = self._helped(value, names, is_notebooks, saving) if names or is_notebooks or self._is_asked else None
        if reduced is None and "__module__" not in attributes:
            self._needing_no_help.add(layout)
        return NotImplemented if reduced is None else reduced

    def _helped(self, value: Any, names: list[str], is_notebooks: bool, saving: Saving) -> Any:
        """None if its code does all that is needed. `names` are the attributes that it may forget."""
        kind, attributes = self._kind, attributes_of(value)
        reduced = saving.dispatch_table[kind](value) if kind in saving.dispatch_table else value.__reduce_ex__(PROTOCOL)
        if isinstance(reduced, str):  # the name of a global, which a notebook that is loading does not have yet
            if is_notebooks and not native_base(kind):
                raise LeftOut(f"a {kind.__name__[:MAX_NAME]}")
            return reduce_bare(value) if is_notebooks else reduced
        made = _past_own_constructor(kind, *reduced[:2]) if self._is_notebooks else reduced[:2]
        state, items, pairs, setter = (*reduced[2:], None, None, None, None)[:4]
        dicts = [each for each in (state if type(state) is tuple else [state]) if isinstance(each, dict)]
        dicts += [each["__dict__"] for each in dicts if "__dict__" in each]
        dropped = [name for name in names if not any(name in each for each in dicts)]
        if not (dropped or self._is_asked) and made[0] is reduced[0]:
            return None
        forgotten = {}
        for name in dropped:
            if saving.can_save(attributes[name], value, (kind, name, type(attributes[name]))):
                forgotten[name] = attributes[name]
            else:
                saving.lacks(f"the attribute {name[:MAX_NAME]}")
        return (*made, (setter, state, forgotten), items, pairs, rebuild.finish_with_forgotten)


def _past_own_constructor(kind: Any, make: Any, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Pickling code may call a constructor of the notebook's that it was not written for, as a `Counter`'s does."""
    is_inherited = all(map(is_imported, _hook_owners(kind).values()))
    if make is kind and is_inherited:
        return rebuild.as_base, (kind, next(filter(_has_constructor, kind.__mro__)), arguments)
    is_default = getattr(make, "__name__", "") == "__newobj__" and len(arguments) == 1 and native_base(kind)
    is_default = is_default and not is_imported(next(base for base in kind.__mro__ if "__new__" in vars(base)))
    return (rebuild.bare, (kind, native_base(kind), ())) if is_default else (make, arguments)


def _has_constructor(base: type) -> bool:
    return is_imported(base) and ("__new__" in vars(base) or "__init__" in vars(base))


@lru_cache(maxsize=None)
def _hook_owners(kind: type) -> dict[str, type]:
    return {name: base for base in kind.__mro__[::-1] for name in _own_hooks(kind) if name in vars(base)}


def _known_names(kind: type) -> frozenset[str]:
    """The attributes that its pickling code can be trusted with, which are all that the code around it mentions.

    But a notebook's lone `__getstate__` makes nothing again that it drops.
    """
    is_own = not all(map(is_imported, _hook_owners(kind).values()))
    if is_own and list(_hook_owners(kind)) == ["__getstate__"]:
        return frozenset()
    unknown_to_it = [base for base in kind.__mro__ if not (is_own or is_imported(base))]
    return _names_in(kind.__mro__) - _names_in(unknown_to_it)


def _names_in(classes: Sequence[type]) -> frozenset[str]:
    members = [each for base in classes for each in vars(base).values()]
    members += [each.__func__ for each in members if type(each) in (classmethod, staticmethod)]
    members += [part for each in members if type(each) is property for part in (each.fget, each.fset)]
    mentioned = (name for each in members if type(each) is FunctionType for name in _mentioned(each.__code__))
    return frozenset({*mentioned, *(name for base in classes for name in vars(base))})


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _mentioned(constant)
        elif type(constant) is str:
            yield constant
