"""Tells which code one of the user's modules is running, since its file may have been edited after the import."""

from __future__ import annotations

import marshal
import os
import sys
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Iterator

RAN = "eg_proxies_ran"  # what a wake has imported, on the module's spec. A reload replaces the spec.
_HEADER = 16  # bytes of a file of bytecode


def running_version(module: Any) -> tuple[bytes | None, bytes | None]:
    """Its source, or else the bytecode that Python has cached for it. Neither, if the old code cannot be had."""
    if ran := getattr(module.__spec__, RAN, None):
        return ran  # type: ignore[no-any-return]
    source, bytecode = Path(module.__file__).read_bytes(), _cached(module)
    cached, current = from_bytecode(bytecode), None
    with suppress(SyntaxError, ValueError):
        current = compile(source, module.__file__, "exec", dont_inherit=True)
    if cached and cached != current and has_made(cached, module):
        return None, bytecode
    return source if current and has_made(current, module) else None, None


def from_bytecode(data: bytes | None) -> CodeType | None:
    with suppress(EOFError, ValueError):
        return marshal.loads(data[_HEADER:]) if data and data.startswith(MAGIC_NUMBER) else None
    return None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from codes_in(each)


def _cached(module: Any) -> bytes | None:
    """Where Python does not write bytecode, what is there may be older than the import."""
    with suppress(OSError, TypeError, AttributeError):
        if not sys.dont_write_bytecode and os.access((file := Path(module.__spec__.cached)).parent, os.W_OK):
            return file.read_bytes()
    return None


def has_made(code: CodeType, module: Any) -> bool:
    """Whether the module's functions are that code's. Another process may have cached a later text."""
    defined = list(codes_in(code))
    names, shapes = {each.co_name for each in defined}, set(map(_shape, defined))
    values = list(vars(module).values())
    classes = [each for each in values if issubclass(type(each), type) and each.__module__ == module.__name__]
    values += (member for each in classes for member in vars(each).values())
    running = (each.__code__ for each in map(inner_function, values) if type(each) is FunctionType)
    own = (each for each in running if each.co_filename == module.__file__ and each.co_name in names)
    return all(_shape(each) in shapes for each in own)


def inner_function(value: Any) -> Any:
    """The function within a property, a static or class method, or a decorator's wrapper."""
    if type(value) in (staticmethod, classmethod, property):
        value = value.fget if type(value) is property else value.__func__
    is_wrapper = type(value) is FunctionType or type(value).__module__ == "functools"
    return getattr(value, "__wrapped__", value) if is_wrapper else value


def _shape(code: CodeType) -> tuple[Any, ...]:
    """What it does, on whichever lines."""
    constants = (_shape(each) if type(each) is CodeType else marshal.dumps(each, 2) for each in _ordered(code))
    return code.co_name, code.co_code, code.co_names, *constants


def _ordered(code: CodeType) -> Iterator[Any]:
    return (sorted(map(repr, each)) if type(each) is frozenset else each for each in code.co_consts)
