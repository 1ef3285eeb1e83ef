"""Turns the names in a piece of source into the places that they mean in this process, without running any of it."""

from __future__ import annotations

import ast
import re
import sys
from contextlib import suppress
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterator, NamedTuple

from eg_proxies.in_kernel.module_objects import name_of
from eg_proxies.in_kernel.settings import places

MAX_CELL = 100_000  # letters. A longer cell holds data, whose syntax tree would take a hundred times its size.
MISSING: Any = object()


class Place(NamedTuple):
    """As `places.py` describes it, with the words that a cell has for it, and what is there now."""

    root: Any
    steps: tuple[tuple[str, Any], ...]
    label: str
    value: Any

    @classmethod
    def of(cls, root: Any, label: str) -> Place:
        return cls(root, (), label, root)

    def step(self, kind: str, key: Any) -> Place:
        """Its value is `MISSING` if nothing is there. A submodule becomes the root, so that the wake imports it."""
        value = MISSING
        with suppress(Exception):
            if kind == ".":
                value = getattr(self.value, key)
            elif not isinstance(self.value, dict) or key in self.value:  # a defaultdict would make it
                value = self.value[key]
        root, steps = (self.value, ()) if is_module(self.value) else (self.root, self.steps)
        label = f"{self.label}.{key}" if kind == "." else f"{self.label}[{key!r}]"
        return Place(root, (*steps, (kind, key)), label, value)

    @property
    def owner(self) -> Place:
        """What it is an attribute or an item of."""
        value = MISSING
        with suppress(Exception):
            value = places.follow(self.root, self.steps[:-1]) if self.steps else MISSING
        return Place(self.root, self.steps[:-1], re.sub(r"\.\w+$|\[.*\]$", "", self.label), value)


class Scope(NamedTuple):
    """Where a piece of code finds its names."""

    module: Any  # None in a cell
    bound: dict[str, Place | None]  # its imports and its `self`, and None for each of its own variables
    is_users: bool  # and not a library's
    is_new: bool  # it has run in this pod, so what it loses has not been named yet
    depth: int = 0  # of calls from a cell
    has_run: bool = False  # it is at the top level of a cell, and not in a branch or a function

    def within(self, function: Any) -> Scope:
        """A function's own variables hide the outer ones."""
        own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        if self.module is not None:
            nodes = list(ast.walk(function))
            own.update(each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
            own.difference_update(name for each in nodes if isinstance(each, ast.Global) for name in each.names)
        return self._replace(bound={**self.bound, **dict.fromkeys(own)})


def imported(node: Any) -> Iterator[tuple[str, Place]]:
    """The names that an import statement binds, if it has been run."""
    is_from = isinstance(node, ast.ImportFrom)
    for each in node.names:
        name = node.module if is_from else each.name if each.asname else each.name.partition(".")[0]
        if is_module(module := sys.modules.get(name or "")) and not getattr(node, "level", 0):
            place = Place.of(module, name)
            if is_from:
                members = list(vars(module)) if each.name == "*" else [each.name]
                yield from ((each.asname or member, place.step(".", member)) for member in members)
            else:
                yield each.asname or name, place


def parse(code: str) -> list[Any]:
    if len(code) > MAX_CELL:
        return [node for line in re.findall(r"(?m)^[a-zA-Z_].{0,500}$", code) for node in parse(line)]
    try:
        return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def literal(node: Any) -> Any:
    with suppress(Exception):
        return ast.literal_eval(node.value if type(node).__name__ == "Index" else node)  # which Python 3.8 has
    return MISSING


def called_name(call: ast.Call) -> str:
    """The last word of what is called."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def is_module(value: Any) -> bool:
    """Whether it is a module that the wake can import."""
    return issubclass(type(value), ModuleType) and sys.modules.get(vars(value).get("__name__", "")) is value


def is_code(value: Any) -> bool:
    return issubclass(type(value), (type, FunctionType, BuiltinFunctionType))


def by_own_name(value: Any) -> Any:
    """What is found under the name that a function or a class gives itself."""
    module, _, path = name_of(value).partition(":")
    with suppress(KeyError, AttributeError):
        return attrgetter(path)(sys.modules[module])
    return None
