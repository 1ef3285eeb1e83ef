"""What a notebook has set up besides its variables: each item, with how to read it and how to put it back."""

from __future__ import annotations

import importlib
import linecache
import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NamedTuple

# A variable that is one of these is bound to the new kernel's own, and never to a copy.
LIVE_OBJECTS = (
    *("os:environ", "sys:path", "sys:modules", "sys:stdin", "sys:stdout", "sys:stderr"),
    *("builtins:__dict__", "matplotlib:rcParams", "__main__:__dict__"),
)
SHELL = "shell"


class Item(NamedTuple):
    read: Callable[[Any], Any]  # each takes the IPython shell first
    write: Callable[[Any, Any], None]


def live_names(shell: Any, values: list[Any]) -> dict[int, str]:
    """By `id`: the above, and those of `values` that a module uses as markers, whose copies would match nothing."""
    names = {id(shell): SHELL}
    for name in LIVE_OBJECTS:
        module, _, attribute = name.partition(":")
        if hasattr(sys.modules.get(module), attribute):
            names[id(getattr(sys.modules[module], attribute))] = name
    if markers := {id(value) for value in values if type(value) is object}:
        for module, found in list(sys.modules.items()):
            members = (
                list(vars(found).items()) if type(found) is ModuleType and vars(found) is not shell.user_ns else ()
            )
            names.update({id(value): f"{module}:{name}" for name, value in members if id(value) in markers})
    return names


def live_object(shell: Any, name: str) -> Any:
    module, _, attribute = name.partition(":")
    return shell if name == SHELL else getattr(importlib.import_module(module), attribute)


def _write_count(shell: Any, count: int) -> None:
    shell.execution_count = count


def _read_environ(shell: Any) -> dict[str, str | None]:
    """Only what differs from the start of the process. The rest belongs to the pod, and differs in the next."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    first = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {name: os.environ.get(name) for name in {*first, *os.environ} if first.get(name) != os.environ.get(name)}


def _write_environ(shell: Any, changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _write_path(shell: Any, path: list[str]) -> None:
    sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    importlib.invalidate_caches()


def _write_folder(shell: Any, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)  # unless it is on a volume, it went with the old pod
    os.chdir(folder)


def _read_submodules(shell: Any) -> list[str]:
    """`import xml.dom` binds only `xml`, and importing that again does not bring `xml.dom` back."""
    bound = tuple(f"{value.__name__}." for value in list(shell.user_ns.values()) if type(value) is ModuleType)
    return [name for name in list(sys.modules) if name.startswith(bound) and not name.endswith(".__main__")]


def _write_submodules(shell: Any, names: list[str]) -> None:
    for name in names:
        with suppress(ImportError):  # the variable that names its package has been reported
            importlib.import_module(name)


def _read_generators(shell: Any) -> tuple[Any, Any]:
    return random.getstate(), sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None


def _write_generators(shell: Any, states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    if states[1]:
        importlib.import_module("numpy.random").set_state(states[1])


def _read_cells(shell: Any) -> tuple[list[str], list[str], dict[str, Any]]:
    """For `In`, and for the source lines that tracebacks and `inspect` show. A cell's lines have no time of change."""
    lines = {name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}
    return shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw, lines


def _write_cells(shell: Any, cells: tuple[list[str], list[str], dict[str, Any]]) -> None:
    shell.history_manager.input_hist_parsed[:], shell.history_manager.input_hist_raw[:], lines = cells
    linecache.cache.update(lines)


# The names are part of the saved format. Variables may need the first group in order to load.
BEFORE_VARIABLES = {
    "the execution count": Item(lambda shell: shell.execution_count, _write_count),
    "os.environ": Item(_read_environ, _write_environ),
    "sys.path": Item(lambda shell: list(sys.path), _write_path),
    "the working directory": Item(lambda shell: str(Path.cwd()), _write_folder),
}
AFTER_VARIABLES = {
    "imported submodules": Item(_read_submodules, _write_submodules),
    "the state of the random generators": Item(_read_generators, _write_generators),
    "the text of earlier cells": Item(_read_cells, _write_cells),
}
