"""The functions that saved bytes call as they are loaded. Keep their names and arguments: old saves rely on them."""

from __future__ import annotations

import functools
import gc
import importlib
import marshal
import typing
import weakref
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType
from typing import Any, Callable, Literal

from eg_proxies.in_kernel.reasons import LeftOut


def code(magic: bytes, data: bytes) -> Any:
    if magic != MAGIC_NUMBER:
        raise LeftOut("its code is for another version of Python")
    return marshal.loads(data)


def function(body: CodeType, scope: dict[str, Any] | str, closure: tuple[CellType, ...] | None) -> FunctionType:
    """`scope` is the notebook's live globals, or the name of a module."""
    return FunctionType(
        body, vars(importlib.import_module(scope)) if isinstance(scope, str) else scope, None, None, closure
    )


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
    return kind.__new__(kind, *arguments)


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
