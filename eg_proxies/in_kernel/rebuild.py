"""The functions that saved bytes call as they are loaded. Keep their names and arguments: old saves rely on them."""

from __future__ import annotations

import functools
import gc
import importlib
import marshal
import sys
import typing
import weakref
from abc import ABCMeta
from contextlib import contextmanager, suppress
from importlib.util import MAGIC_NUMBER, module_from_spec, spec_from_file_location
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, Callable, Iterator, Literal

from eg_proxies.in_kernel.reasons import LeftOut

_places: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def code(magic: bytes, data: bytes) -> Any:
    if magic != MAGIC_NUMBER:
        raise LeftOut("its code is for another version of Python")
    return marshal.loads(data)


def function(body: CodeType, scope: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    """`scope` is its globals, or their module, or that module's name."""
    scope = importlib.import_module(scope) if isinstance(scope, str) else scope
    return FunctionType(body, scope if isinstance(scope, dict) else vars(scope), None, None, closure)


def module(name: str, is_listed: bool) -> ModuleType:
    made = ModuleType(name)
    vars(made)["__builtins__"] = __builtins__
    if is_listed:
        sys.modules[name] = made
    return made


def module_from_file(name: str, file: str) -> ModuleType:
    """`file` is that of its outermost package, which is not on the path."""
    if (package := name.partition(".")[0]) not in sys.modules:
        spec: Any = spec_from_file_location(package, file)
        sys.modules[package] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[package])
        except BaseException:
            del sys.modules[package]
            raise
    return importlib.import_module(name)


def member(holder: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), holder)


def empty_class(
    meta: Any, at: int, name: str, bases: tuple[type, ...], body: dict[str, Any], silent: list[type]
) -> Any:
    """The code of the base at that place in its metaclass's order runs. The silent bases' hooks do not."""
    maker = meta.__mro__[at]
    with suppress(Exception), _without_hooks(silent):  # That code may need the arguments or the body that it once had.
        namespace = maker.__prepare__(name, bases)
        namespace.update(body)
        made = maker.__new__(meta, name, bases, namespace)
        maker.__init__(made, name, bases, namespace)
        return made
    with _without_hooks([each for base in bases for each in base.__mro__]):
        return (ABCMeta if issubclass(meta, ABCMeta) else type).__new__(meta, name, bases, body)


@contextmanager
def _without_hooks(bases: list[type]) -> Iterator[None]:
    name = "__init_subclass__"
    hooks = {base: vars(base)[name] for base in bases if type(vars(base).get(name)) is classmethod}
    for base in hooks:
        type.__delattr__(base, name)
    try:
        yield
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, name, hook)


def fill_class(kind: type, at: int, members: dict[str, Any]) -> None:
    """What it holds already is moved, since the order of a class's members can matter."""
    for name, value in members.items():
        if type(vars(kind).get(name)) in (FunctionType, property):
            type.__delattr__(kind, name)
        type(kind).__mro__[at].__setattr__(kind, name, value)  # type: ignore[call-arg, arg-type]


def finish_class(kind: type, state: tuple[None, int, dict[str, Any], list[tuple[Any, type]], list[None]]) -> None:
    _, at, members, registrations, _ = state
    fill_class(kind, at, members)
    for base, subclass in registrations:
        ABCMeta.register(base, subclass)


def take_place(kind: type, place: int) -> None:
    """Keep the order of `__subclasses__()`. Setting a class's bases moves it to the end of that list."""
    _places[kind] = place
    siblings: list[type] = type.__subclasses__(kind.__bases__[0])
    later = [each for each in siblings if _places.get(each, -1) >= place]
    for each in sorted(later, key=_places.__getitem__) if len(later) > 1 else ():
        with suppress(TypeError):
            type.__setattr__(each, "__bases__", each.__bases__)


def bare(kind: type, native: Any, arguments: tuple[Any, ...], *early: dict[str, Any]) -> Any:
    """An instance for which no code of its class has run. `early` has some of its attributes, and some of its slots."""
    made = native.__new__(kind, *arguments)
    if early:
        fill(made, (native, early[0] or None, early[1], ()))
    return made


def as_base(kind: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    """An instance that is made by the constructor of that base class."""
    made = object.__new__(kind) if base.__new__ is object.__new__ else base.__new__(kind, *arguments)
    if base.__init__ is not object.__init__:
        base.__init__(made, *arguments)
    return made


def fill(target: Any, state: tuple[Any, dict[str, Any] | None, dict[str, Any], tuple[Any, ...]]) -> None:
    native, attributes, slots, contents = state
    if attributes is not None:
        try:
            object.__setattr__(target, "__dict__", attributes)
        except AttributeError:  # as for a stream
            update_dict(target, attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)
    if issubclass(native, dict):
        for key, value in zip(*contents):
            native.__setitem__(target, key, value)
    elif contents:
        native.__init__(target, *contents)


def set_state(target: Any, state: Any) -> None:
    """Do what pickle does with a state."""
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        update_dict(target, attributes or {})
        set_attributes(target, slots or {})


def finish_with_forgotten(target: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    setter, own_state, forgotten = state
    if own_state is not None:
        (setter or set_state)(target, own_state)
    for name, value in forgotten.items():
        vars(target).setdefault(name, value)


def finish_exception(error: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    update_dict(error, state[0])
    for name, value in state[1].items():
        with suppress(AttributeError):  # as for the members of a group, which it was made with
            object.__setattr__(error, name, value)


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def update_dict(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def attribute_dict(kind: type[dict[Any, Any]]) -> dict[Any, Any]:
    """One whose keys are its attributes, by `self.__dict__ = self`."""
    made = dict.__new__(kind)
    object.__setattr__(made, "__dict__", made)
    return made


def finish_enum(kind: Any, state: tuple[Callable[[Any, Any], object], Any, dict[str, dict[str, Any]]]) -> None:
    finish_class, class_state, members = state
    finish_class(kind, class_state)
    for name, attributes in members.items():
        update_dict(kind[name], attributes)


def alias(declaration: str) -> Any:
    """Only a `type` statement makes an alias whose value is evaluated late. `finish_alias` gives it that value."""
    made: dict[str, Any] = {}
    exec(f"type {declaration} = __given__[0]()", {"__name__": "__main__"}, made)
    return made.popitem()[1]


def finish_alias(target: Any, given: list[Any]) -> None:
    """`given` has the function for its value, and then the bounds and defaults of its parameters."""
    next(each for each in gc.get_referents(target) if type(each) is FunctionType).__globals__["__given__"] = given
    cells = dict(zip(given[0].__code__.co_freevars, given[0].__closure__ or ()))
    for parameter in target.__type_params__:
        if parameter.__name__ in cells:
            cells[parameter.__name__].cell_contents = parameter


def made_alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    """An alias takes its module from the code that makes it."""
    scope = {"__name__": "__main__", "typing": typing, "name": name, "value": value, "parameters": parameters}
    return eval("typing.TypeAliasType(name, value, type_params=parameters)", scope)


def cell() -> CellType:
    return CellType()


def cached(wrapped: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(wrapped)


def exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    makers = (vars(base).get("__new__") for base in kind.__mro__)
    made: BaseException = next(each for each in makers if type(each) is BuiltinFunctionType)(kind, *arguments)
    return made


def array(data: bytearray, kind: type, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> Any:
    """It takes over the bytes that were read, so loading needs no second copy."""
    import numpy as np

    return np.ndarray.__new__(kind, shape, dtype, data, order=order)


def empty_array(kind: type, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> Any:
    import numpy as np

    return np.ndarray.__new__(kind, shape, dtype, order=order)


def finish_array(target: Any, state: tuple[list[Any], dict[str, Any], bool]) -> None:
    import numpy as np

    items, attributes, is_writable = state
    if items:
        flat = np.asarray(target).reshape(-1, order="A")
        for position, item in enumerate(items):
            flat[position] = item
    if attributes:
        update_dict(target, attributes)
    target.flags.writeable = is_writable


def view(owner: Any, kind: type, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    import numpy as np

    if not owner.dtype.hasobject:
        return np.ndarray.__new__(kind, shape, dtype, owner, offset, strides)
    start = np.asarray(owner).reshape(-1, order="A")[offset // owner.itemsize :]
    return np.lib.stride_tricks.as_strided(start, shape, strides).view(kind)


def finish_lazy_copy(frame: Any, state: object) -> None:
    """pandas copies a column before writing to it only while it knows of another user, so it is given one."""
    frame.__setstate__(state)
    weakref.finalize(frame, id, frame.copy(deep=False))
