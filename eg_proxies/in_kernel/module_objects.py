"""Objects that belong to a module as well as to the notebook. A copy would part from the new kernel's own."""

from __future__ import annotations

import gc
import importlib
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterator

# Wherever one of these is met, it is bound to the new kernel's own. A set counts two copies of `nan` as two values.
LIVE_OBJECTS = (
    *("os:environ", "sys:path", "sys:modules", "sys:stdin", "sys:stdout", "sys:stderr", "builtins:__dict__"),
    *("math:nan", "numpy:nan", "numpy.random.mtrand:_rand", "matplotlib:rcParams", "__main__:__dict__"),
)
SHELL = "shell"

# A copy of one of these does as well, or pickle finds the module's own by its name.
_NEEDS_NO_CARE = frozenset(
    {type(None), bool, int, float, str, bytes, tuple, frozenset, type, FunctionType, BuiltinFunctionType, ModuleType}
)


def live_names(shell: Any) -> dict[int, str]:
    """By `id`: the above, and markers such as `dataclasses.MISSING`, whose copies would match nothing."""
    names = {id(shell): SHELL}
    for name in LIVE_OBJECTS:
        module, _, attribute = name.partition(":")
        if hasattr(sys.modules.get(module), attribute):
            names.setdefault(id(getattr(sys.modules[module], attribute)), name)
    for module, attribute, value in _members(shell):
        if _is_marker(value):
            names.setdefault(id(value), f"{module}:{attribute}")
    return names


def live_object(shell: Any, name: str) -> Any:
    module, _, attribute = name.partition(":")
    return shell if name == SHELL else getattr(importlib.import_module(module), attribute)


def variables_in_modules(shell: Any) -> dict[str, list[tuple[str, str]]]:
    """Each variable's modules and its names there, as after `from settings import CONFIG`."""
    hidden = shell.user_ns_hidden
    names = {id(value): name for name, value in list(shell.user_ns.items()) if hidden.get(name) is not value}
    places: dict[str, list[tuple[str, str]]] = {}
    for module, attribute, value in _members(shell):
        if id(value) in names:
            places.setdefault(names[id(value)], []).append((module, attribute))
    return places


def put_back(shell: Any, places: dict[str, list[tuple[str, str]]]) -> None:
    """The restored value replaces the module's fresh one, since the notebook may have changed it."""
    for name in places.keys() & shell.user_ns.keys():
        with suppress(ImportError):
            importlib.import_module(places[name][0][0])  # those that are imported later take it from there
        for module, attribute in places[name]:
            if module in sys.modules:
                setattr(sys.modules[module], attribute, shell.user_ns[name])


def _members(shell: Any) -> Iterator[tuple[str, str, Any]]:
    """A module comes before those that import from it. `sys` and `builtins` hold what the last cell has left."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and vars(module) is not shell.user_ns and name not in ("sys", "builtins"):
            for attribute, value in list(vars(module).items()):
                if type(value) not in _NEEDS_NO_CARE and not str(attribute).startswith("__"):
                    yield name, attribute, value


def _is_marker(value: object) -> bool:
    """It has no state, so only its identity can matter."""
    kind = type(value)
    if kind.__new__ is not object.__new__ or getattr(kind, "__module__", "") == "__main__":
        return False
    return all(part is kind or (type(part) is dict and not part) for part in gc.get_referents(value))
