"""A pickler for a notebook's values. It corrects cloudpickle wherever a value would come back changed."""

from __future__ import annotations

import copyreg
import functools
import gc
import marshal
import sys
import typing
from enum import Enum
from importlib.util import MAGIC_NUMBER
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Callable, ForwardRef, NamedTuple

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.arrays import reducer_for
from eg_proxies.in_kernel.cloudpickle import Pickler, _should_pickle_by_reference
from eg_proxies.in_kernel.reasons import LeftOut, unsaveable
from eg_proxies.in_kernel.regions import Regions

PROTOCOL = 5  # which writes an array's memory as it is

_FUNCTION_PARTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_HOOKS = (
    *("__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"),
)
_DICT_VIEWS: dict[type, Any] = {type(view({})): view for view in (dict.keys, dict.values, dict.items)}
_TYPE_ALIAS = getattr(typing, "TypeAliasType", None)  # from Python 3.12
_STARS = {getattr(typing, "TypeVarTuple", None): "*", getattr(typing, "ParamSpec", None): "**"}
_CACHED_FUNCTION = type(functools.lru_cache()(id))

_unsaveable: Callable[[type], str] = functools.lru_cache(maxsize=None)(unsaveable)


class ValuePickler(Pickler):  # type: ignore[misc]
    """`reference` is pickle's `persistent_id`. It must take the namespace itself out of the pickle."""

    def __init__(
        self, file: Any, namespace: dict[str, Any], reference: Callable[[Any], object], regions: Regions
    ) -> None:
        self.persistent_id = reference
        self._namespace = namespace
        self._regions = regions
        self.last_met: object = None
        super().__init__(file, PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        self.last_met, kind = value, type(value)
        if words := _unsaveable(kind):
            raise LeftOut(words)
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if reduce := reducer_for(kind):  # type: ignore[arg-type]
            return reduce(value, self._regions)
        return _reduce_other(value, kind)

    def _reduce_function(self, function: FunctionType) -> Any:
        """cloudpickle would give it a copy of its globals, and closure cells that no other function shares."""
        scope = function.__globals__
        module = scope.get("__name__", "")
        is_live = scope is self._namespace or getattr(sys.modules.get(module), "__dict__", None) is scope
        if not is_live or _should_pickle_by_reference(function):
            return super().reducer_override(function)
        made = function.__code__, scope if scope is self._namespace else module, _closure(function)
        parts = {name: getattr(function, name) for name in (*_FUNCTION_PARTS, *_typing_parts(function))}
        return rebuild.function, made, parts, None, None, rebuild.set_attributes

    def _reduce_class(self, kind: type) -> Any:
        """cloudpickle sets `__slots__` once the class is made, when it has no effect."""
        if (reduced := super().reducer_override(kind)) is NotImplemented:
            return reduced
        module = sys.modules.get(kind.__module__)
        if kind.__name__ == "TypedDict" and getattr(module, "_TypedDict", None) is kind:  # which annotations refer to
            return getattr, (module, "_TypedDict")
        if "__annotate_func__" in vars(kind):  # cloudpickle drops it, and with it the annotations of Python 3.14
            reduced[2][0]["__annotate_func__"] = vars(kind)["__annotate_func__"]
        if issubclass(kind, Enum):
            return _with_whole_members(kind, reduced)
        if "__slots__" in vars(kind) and NamedTuple not in vars(kind).get("__orig_bases__", ()):  # which sets its own
            for body in (argument for argument in reduced[1] if isinstance(argument, dict)):
                body["__slots__"] = vars(kind)["__slots__"]
        return reduced


@functools.lru_cache(maxsize=None)
def is_plain(kind: type) -> bool:
    """Whether an instance is saved as `object.__new__(kind)` plus its `__dict__` and slots, by no reducer at all."""
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in _HOOKS):
        return False
    pointers = len(copyreg._slotnames(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)  # type: ignore[attr-defined]
    has_state_in_c = kind.__basicsize__ > object.__basicsize__ + pointers * tuple.__itemsize__
    is_special = kind in (ForwardRef, functools.cached_property, *_STARS) or kind in Pickler.dispatch_table
    return not (has_state_in_c or is_special or _unsaveable(kind) or reducer_for(kind))


def _typing_parts(function: Any) -> list[str]:
    """From Python 3.14, annotations are evaluated when they are first read. That may fail, so a save must not do it."""
    others = (function.__globals__, getattr(function, "__builtins__", None), function.__kwdefaults__, vars(function))
    dicts = (each for each in gc.get_referents(function) if type(each) is dict)
    is_unread = getattr(function, "__annotate__", None) and all(any(each is x for x in others) for each in dicts)
    generic = ["__type_params__"] if getattr(function, "__type_params__", ()) else []
    return ["__annotate__" if is_unread else "__annotations__", *generic]


def _closure(function: FunctionType) -> tuple[CellType, ...] | None:
    """Code for annotations in a class holds that class's very dict, parts of which no pickle could hold."""
    code, cells = function.__code__, function.__closure__
    if not cells or "__classdict__" not in code.co_freevars:
        return cells
    at = code.co_freevars.index("__classdict__")
    used = {name: value for name, value in cells[at].cell_contents.items() if name in code.co_names + code.co_freevars}
    return (*cells[:at], CellType(used), *cells[at + 1 :])


def _reduce_alias(alias: Any) -> Any:
    """Pickle saves only the name of a `type` statement's alias. Its value is evaluated late, and may hold the alias."""
    evaluate = next((each for each in gc.get_referents(alias) if type(each) is FunctionType), None)
    if evaluate is None:
        return rebuild.made_alias, (alias.__name__, alias.__value__, alias.__type_params__)
    given: list[Any] = evaluate.__globals__.get("__given__", [evaluate])[:1]  # which one that was restored has

    def source(value: Any) -> str:
        given.append(value)
        return f"__given__[{len(given) - 1}]"

    def declared(parameter: Any) -> str:
        text = f"{_STARS.get(type(parameter), '')}{parameter.__name__}"
        if getattr(parameter, "__constraints__", ()):
            text += f": ({', '.join(map(source, parameter.__constraints__))})"
        elif type(parameter) is typing.TypeVar and parameter.__bound__ is not None:
            text += f": {source(parameter.__bound__)}"
        has_default = hasattr(parameter, "has_default") and parameter.has_default()
        return f"{text} = {source(parameter.__default__)}" if has_default else text

    parameters = ", ".join(map(declared, alias.__type_params__))
    declaration = alias.__name__ + (parameters and f"[{parameters}]")
    return rebuild.alias, (declaration,), given, None, None, rebuild.finish_alias


def _with_whole_members(kind: type[Enum], reduced: Any) -> Any:
    """cloudpickle fails on an enum's aliases, and drops the attributes of its members."""
    make, arguments, state, _, _, finish = reduced
    values = next(argument for argument in arguments if isinstance(argument, dict))
    for name, member in kind.__members__.items():
        values[name] = member.value
        state[0].pop(name, None)
    attributes = {name: dict(vars(member)) for name, member in kind.__members__.items()}
    return make, arguments, (finish, state, attributes), None, None, rebuild.finish_enum


def _reduce_other(value: Any, kind: type) -> Any:
    if kind is CodeType:
        return rebuild.code, (MAGIC_NUMBER, marshal.dumps(value))
    if kind is CellType:
        contents = dict(zip(["cell_contents"], gc.get_referents(value)))  # none, if it is empty
        return rebuild.cell, (), contents, None, None, rebuild.set_attributes
    if kind is _TYPE_ALIAS and value.__module__ == "__main__":
        return _reduce_alias(value)
    if kind is ForwardRef and isinstance(cells := getattr(value, "__cell__", None), dict):
        reduced = value.__reduce_ex__(PROTOCOL)  # it finds the names of its class through `__owner__` too
        reduced[2][1]["__cell__"] = {name: cell for name, cell in cells.items() if name != "__classdict__"}
        return reduced
    if kind in _STARS and getattr(sys.modules.get(value.__module__), value.__name__, None) is not value:
        return kind, (value.__name__,)
    if kind in _DICT_VIEWS:
        return _DICT_VIEWS[kind], tuple(gc.get_referents(value))
    if kind is MappingProxyType:
        return kind, tuple(gc.get_referents(value))
    if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
        options = value.cache_parameters() if hasattr(value, "cache_parameters") else {"maxsize": value.cache_info()[2]}
        return rebuild.cached, (value.__wrapped__, options)
    if kind is functools.cached_property:  # whose lock is made anew
        return kind, (value.func,), {"attrname": value.attrname}
    if issubclass(kind, dict) and kind.__dictoffset__ and vars(value) is value:
        return rebuild.attribute_dict, (kind,), dict(value), None, None, rebuild.update_dict
    if kind in (MethodType, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
        # After `from random import randint`, the method must still draw from the module's own generator.
        module = sys.modules.get(type(value.__self__).__module__)
        name = getattr(value, "__name__", "")
        if module and module.__name__ != "__main__" and vars(module).get(name) is value:
            return getattr, (module, name)
    # Pickle would call an exception's own `__init__` with what that had passed on to its base.
    if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__ and _has_own_init(kind):
        return rebuild.exception, (kind, value.args), vars(value), None, None, rebuild.update_dict
    return _reduce_wrapper(value) if _is_wrapper(kind) else NotImplemented


def _passes_attributes_on(kind: type) -> bool:
    is_plain = all(getattr(kind, name) is getattr(object, name) for name in ("__reduce_ex__", "__reduce__"))
    is_plain = is_plain and kind not in Pickler.dispatch_table and not hasattr(kind, "__setstate__")
    return is_plain and hasattr(kind, "__getattr__")


_is_wrapper: Callable[[type], bool] = functools.lru_cache(maxsize=None)(_passes_attributes_on)


def _reduce_wrapper(value: Any) -> Any:
    """Loading would ask its `__getattr__` for `__setstate__`, while it is still empty."""
    reduced = value.__reduce_ex__(PROTOCOL)
    return (*reduced, rebuild.update_dict) if isinstance(reduced[2], dict) else reduced


def _has_own_init(kind: type) -> bool:
    return any(isinstance(vars(base).get("__init__"), FunctionType) for base in kind.__mro__)
