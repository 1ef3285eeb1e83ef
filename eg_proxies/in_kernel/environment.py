"""What a notebook has set up besides its variables: each item, with how to read it and how to put it back."""

from __future__ import annotations

import importlib
import linecache
import os
import random
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NamedTuple

from eg_proxies.in_kernel.held import read_held, write_held
from eg_proxies.in_kernel.module_objects import put_back, variables_in_modules
from eg_proxies.in_kernel.reasons import Losses, why_not_saved
from eg_proxies.in_kernel.watchdog import Watchdog


class Setting(NamedTuple):
    """A piece of the notebook's setup, as it is saved. Its value may share objects with the variables."""

    kind: str  # which `write_setting` gets back, so it is part of the saved format
    label: str  # what a notice calls it
    value: Any
    is_early: bool = False  # variables may need it in order to load


class Item(NamedTuple):
    read: Callable[[Any], Any]  # each takes the IPython shell first
    write: Callable[[Any, Any], None]


def _write_count(shell: Any, count: int) -> None:
    shell.execution_count = count


def _read_environ(shell: Any) -> dict[str, str | None]:
    """Only what differs from the start of the process. The rest belongs to the pod, and differs in the next."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    first = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    first.update(shell.meta.get("eg_proxies_environ", {}))  # which claim.py has set, in a pod from the warm pool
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


def _read_backend(shell: Any) -> str | None:
    return sys.modules["matplotlib.pyplot"].get_backend() if "matplotlib.pyplot" in sys.modules else None


def _write_backend(shell: Any, backend: str | None) -> None:
    """IPython shows a figure as a picture only once the backend is loaded, which unpickling a figure does not do."""
    if backend:
        importlib.import_module("matplotlib.pyplot").switch_backend(backend)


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
    """For `In`, and for the source lines that tracebacks and `inspect` show.

    A cell's lines have no time of change, except in IPython 7, which lists them in a cache of its own.
    """
    lines = {name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}
    lines.update((name, (size, None, text, name)) for name, (size, _, text, _) in _ipython_7_lines().items())
    return shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw, lines


def _write_cells(shell: Any, cells: tuple[list[str], list[str], dict[str, Any]]) -> None:
    shell.history_manager.input_hist_parsed[:], shell.history_manager.input_hist_raw[:], lines = cells
    linecache.cache.update(lines)
    _ipython_7_lines().update(lines)


def _ipython_7_lines() -> dict[str, Any]:
    return getattr(linecache, "_ipython_cache", {})


# The names are part of the saved format. Variables may need the first group in order to load.
BEFORE_VARIABLES = {
    "the execution count": Item(lambda shell: shell.execution_count, _write_count),
    "os.environ": Item(_read_environ, _write_environ),
    "sys.path": Item(lambda shell: list(sys.path), _write_path),
    "the working directory": Item(lambda shell: str(Path.cwd()), _write_folder),
    "matplotlib's backend": Item(_read_backend, _write_backend),
}
AFTER_VARIABLES = {
    "imported submodules": Item(_read_submodules, _write_submodules),
    "the variables that modules hold too": Item(variables_in_modules, put_back),
    "the state of the random generators": Item(_read_generators, _write_generators),
    "the text of earlier cells": Item(_read_cells, _write_cells),
    "the links to variables that are still saved": Item(read_held, write_held),
}


def read_settings(shell: Any, watchdog: Watchdog, losses: Losses) -> list[Setting]:
    """All of the setup, in the order in which it is put back. It changes nothing, since `%kernel` calls it too."""
    settings = []

    def read(name: str, item: Item) -> None:
        settings.append(Setting(name, name, item.read(shell), name in BEFORE_VARIABLES))

    for name, item in {**BEFORE_VARIABLES, **AFTER_VARIABLES}.items():
        if error := watchdog.attempt(partial(read, name, item)):
            losses.add([name], why_not_saved(error, None, None), error)
    return settings


def write_setting(shell: Any, kind: str, value: Any) -> None:
    {**BEFORE_VARIABLES, **AFTER_VARIABLES}[kind].write(shell, value)


def after_wake(shell: Any, watchdog: Watchdog, *, is_late: bool) -> list[str]:
    """The last step of a restore. Returns sentences for the user."""
    return []
