"""Objects that belong to a module as well as to the notebook. A copy would part from the new kernel's own."""

from __future__ import annotations

import gc
import importlib
import sys
from contextlib import suppress
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterator

# Wherever one of these is met, it is bound to the new kernel's own. A set counts two copies of `nan` as two values.
LIVE_OBJECTS = (
    *("sys:stdin", "sys:stdout", "sys:stderr", "sys:__stdin__", "sys:__stdout__", "sys:__stderr__"),
    *("os:environ", "sys:path", "sys:modules", "builtins:__dict__", "argparse:SUPPRESS"),
    *("math:nan", "numpy:nan", "numpy.random.mtrand:_rand", "matplotlib:rcParams", "__main__:__dict__"),
)
SHELL = "shell"

# More such names by `id`, which reading the settings finds: the functions and classes that the notebook has replaced
# and still uses, and the objects that it has imported from a library.
FOUND_LIVE: dict[int, str] = {}

# A copy of one of these does as well, or pickle finds the module's own by its name.
_NEEDS_NO_CARE = frozenset(
    {type(None), bool, int, float, str, bytes, tuple, frozenset, type, FunctionType, BuiltinFunctionType, ModuleType}
)


def live_names(shell: Any) -> dict[int, str]:
    """By `id`: the above, and markers such as `dataclasses.MISSING`, whose copies would match nothing."""
    names = {id(shell): SHELL, **FOUND_LIVE}
    for name in LIVE_OBJECTS:
        module, _, attribute = name.partition(":")
        if getattr(sys.modules.get(module), attribute, None) is not None:
            names.setdefault(id(live_object(shell, name)), name)
    for name, value in list(sys.modules.items()):
        if type(value) is not ModuleType and issubclass(type(value), ModuleType):  # which pickle refuses
            names.setdefault(id(value), f"{name}:")
    stateful = set(_NEEDS_NO_CARE)  # the types that are known to make no markers
    for module, members in _modules(shell):
        for attribute, value in members.copy().items():
            if type(value) in stateful:
                continue
            if type(value).__new__ is not object.__new__:  # type: ignore[comparison-overlap]
                stateful.add(type(value))
            elif _is_marker(value) and not str(attribute).startswith("__"):
                names.setdefault(id(value), f"{module}:{attribute}")
    return names


def live_object(shell: Any, name: str) -> Any:
    """The kernel's own object of that name, and not what the notebook has put in its place."""
    module, _, attribute = name.partition(":")
    if name == SHELL:
        return shell
    if module == "sys" and attribute in shell._orig_sys_module_state:
        return shell._orig_sys_module_state[attribute]
    if name in originals(shell):
        return originals(shell)[name]
    return attrgetter(attribute)(importlib.import_module(module)) if attribute else importlib.import_module(module)


def originals(shell: Any) -> dict[str, Any]:
    """The functions and classes that a restore has replaced with the notebook's, by name."""
    found: dict[str, Any] = shell.meta.setdefault("eg_proxies_originals", {})
    return found


def name_of(value: Any) -> str:
    """The name that a function or a class gives itself."""
    return f"{getattr(value, '__module__', None)}:{getattr(value, '__qualname__', '')}"


def variables_in_modules(shell: Any) -> dict[str, list[tuple[str, str]]]:
    """Each variable's modules and its names there, as after `from settings import CONFIG`."""
    hidden = shell.user_ns_hidden
    variables = ((name, value) for name, value in list(shell.user_ns.items()) if hidden.get(name) is not value)
    names = {id(value): name for name, value in variables if type(value) not in _NEEDS_NO_CARE}
    places: dict[str, list[tuple[str, str]]] = {}
    for module, members in _modules(shell):
        if not names.keys().isdisjoint(map(id, list(members.values()))):
            for attribute, value in list(members.items()):
                if id(value) in names and not str(attribute).startswith("__"):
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


def _modules(shell: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A module comes before those that import from it. `sys` and `builtins` hold what the last cell has left."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and vars(module) is not shell.user_ns and name not in ("sys", "builtins"):
            yield name, vars(module)


def _is_marker(value: object) -> bool:
    """It has no state, so only its identity can matter."""
    kind = type(value)
    if getattr(kind, "__module__", "") == "__main__":
        return False
    return all(part is kind or (type(part) is dict and not part) for part in gc.get_referents(value))
