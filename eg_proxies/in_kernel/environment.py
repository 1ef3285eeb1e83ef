"""What a notebook has set up besides its variables: how it is read for a save, and put back at the wake.

The items here are those that every notebook has. The other subjects are in `settings/`. Each of those is compiled
only for a notebook that may have touched it, since that time is paid at every sleep.
"""

from __future__ import annotations

import importlib
import linecache
import os
import pkgutil
import random
import re
import sys
import time
from contextlib import suppress
from functools import partial
from importlib.machinery import FileFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NamedTuple

from eg_proxies.in_kernel import settings
from eg_proxies.in_kernel.held import read_held, write_held
from eg_proxies.in_kernel.module_objects import put_back, variables_in_modules
from eg_proxies.in_kernel.own import OWN
from eg_proxies.in_kernel.reasons import Losses, why_not_saved
from eg_proxies.in_kernel.settings import BEFORE_WAKE, Reading, Setting, first_environ
from eg_proxies.in_kernel.watchdog import Watchdog

__all__ = ["Setting", "after_wake", "read_settings", "write_setting"]

_IMPORT = re.compile(r"""\b(?:import +|from +(?=[\w.]+ +import)|import_module\(['"])([\w.]+)(?: +import +(\w+))?""")


class Item(NamedTuple):
    read: Callable[[Reading], Any]
    write: Callable[[Any, Any], None]  # it takes the IPython shell first


def _write_count(shell: Any, count: int) -> None:
    shell.execution_count = count


def _read_environ(reading: Reading) -> dict[str, str | None]:
    """Only what differs from the start of the process. The rest belongs to the pod, and differs in the next."""
    first = first_environ()
    first.update(reading.shell.meta.get("eg_proxies_environ", {}))  # which claim.py has set, in a warm pod
    return {name: os.environ.get(name) for name in {*first, *os.environ} if first.get(name) != os.environ.get(name)}


def _write_environ(shell: Any, changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()


def _write_path(shell: Any, path: list[str]) -> None:
    sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    importlib.invalidate_caches()


def _read_searched(reading: Reading) -> dict[str, str]:
    """A relative entry of `sys.path` goes on meaning the folder in which it was first searched."""
    finders = (each for each in list(sys.path_importer_cache.items()) if not Path(each[0]).is_absolute())
    return {entry: finder.path for entry, finder in finders if type(finder) is FileFinder}


def _write_searched(shell: Any, folders: dict[str, str]) -> None:
    sys.path_importer_cache.update({entry: pkgutil.get_importer(folder) for entry, folder in folders.items()})


def _write_folder(shell: Any, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)  # unless it is on a volume, it went with the old pod
    os.chdir(folder)


def _read_backend(reading: Reading) -> str | None:
    """Only one that has been loaded. Asking for it sooner would load it."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.get_backend() if pyplot and getattr(pyplot, "_backend_mod", True) else None


def _write_backend(shell: Any, backend: str | None) -> None:
    """IPython shows a figure as a picture only once the backend is loaded, which unpickling a figure does not do."""
    if backend:
        importlib.import_module("matplotlib.pyplot").switch_backend(backend)


def _read_submodules(reading: Reading) -> list[str]:
    """The modules that no variable brings back, although importing one may have registered or enabled something.

    `import xml.dom` binds only `xml`, and an import within a function binds no variable at all.
    """
    bound = tuple(f"{each.__name__}." for each in list(reading.shell.user_ns.values()) if type(each) is ModuleType)
    named = {each for module, name in _IMPORT.findall(reading.text) for each in (module, f"{module}.{name}")}
    named -= reading.own_sources.keys()  # which `settings/imports.py` imports with more care
    found = (name for name in list(sys.modules) if name.startswith(bound) or name in named)
    return [name for name in found if name.rpartition(".")[2] != "__main__"]


def _write_submodules(shell: Any, names: list[str]) -> None:
    for name in names:
        with suppress(ImportError):  # the variable that names its package has been reported
            importlib.import_module(name)


def _read_generators(reading: Reading) -> tuple[Any, Any]:
    uses_numpy = "numpy.random" in sys.modules and reading.mentions("numpy", "random", "seed", "Seed")
    return random.getstate(), sys.modules["numpy.random"].get_state(legacy=False) if uses_numpy else None


def _write_generators(shell: Any, states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    if states[1]:
        module = importlib.import_module("numpy.random")
        if isinstance(states[1], dict) and states[1]["bit_generator"] != "MT19937":
            module.set_bit_generator(getattr(module, states[1]["bit_generator"])())
        module.set_state(states[1])


def _read_cells(reading: Reading) -> tuple[list[str], list[str], dict[str, Any]]:
    """For `In`, and for the source lines that tracebacks and `inspect` show.

    A cell's lines have no time of change, except in IPython 7, which lists them in a cache of its own.
    """
    lines = {name: entry for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}
    lines.update((name, (size, None, text, name)) for name, (size, _, text, _) in _ipython_7_lines().items())
    history = reading.shell.history_manager
    return history.input_hist_parsed, history.input_hist_raw, lines


def _write_cells(shell: Any, cells: tuple[list[str], list[str], dict[str, Any]]) -> None:
    shell.history_manager.input_hist_parsed[:], shell.history_manager.input_hist_raw[:], lines = cells
    shell.push({f"_i{number}": text for number, text in enumerate(cells[1]) if number}, interactive=False)
    shell.meta[BEFORE_WAKE] = list(cells[0]), set(lines)
    linecache.cache.update(lines)
    _ipython_7_lines().update(lines)


def _ipython_7_lines() -> dict[str, Any]:
    return getattr(linecache, "_ipython_cache", {})


def _read_filters(reading: Reading) -> list[tuple[Any, ...]]:
    """A library's category goes by its name, or the wake would import each library that has ever added a filter."""

    def category(kind: type) -> Any:
        is_wanted = kind.__module__ in ("builtins", "__main__") or kind.__name__ in reading.text
        return kind if is_wanted else (kind.__module__, kind.__name__)

    return [(action, message, category(kind), *rest) for action, message, kind, *rest in OWN.filters]


def _write_filters(shell: Any, filters: list[tuple[Any, ...]]) -> None:
    OWN.filters = []
    for action, message, kind, *rest in filters:
        if found := getattr(sys.modules.get(kind[0]), kind[1], None) if type(kind) is tuple else kind:
            OWN.filters.append((action, message, found, *rest))


# The names are part of the saved format. Variables may need the first group in order to load.
BEFORE_VARIABLES = {
    "the execution count": Item(lambda reading: reading.shell.execution_count, _write_count),
    "os.environ": Item(_read_environ, _write_environ),
    "sys.path": Item(lambda reading: list(sys.path), _write_path),
    "the working directory": Item(lambda reading: str(Path.cwd()), _write_folder),
    "the relative entries of sys.path": Item(_read_searched, _write_searched),
    "matplotlib's backend": Item(_read_backend, _write_backend),
}
AFTER_VARIABLES = {
    "imported submodules": Item(_read_submodules, _write_submodules),
    "the variables that modules hold too": Item(lambda reading: variables_in_modules(reading.shell), put_back),
    "the text of earlier cells": Item(_read_cells, _write_cells),
    "the links to variables that are still saved": Item(lambda reading: read_held(reading.shell), write_held),
}
AFTER_ALL_IMPORTS = {  # any of which may add a filter or draw a number
    "the warning filters": Item(_read_filters, _write_filters),
    "the state of the random generators": Item(_read_generators, _write_generators),
}
ITEMS = {**BEFORE_VARIABLES, **AFTER_VARIABLES, **AFTER_ALL_IMPORTS}

_IPYTHON_WORDS = ("ipython", "IPython", "matplotlib", "sympy", "__future__")
_PROCESS_WORDS = (
    *("umask", "recursionlimit", "rlimit", "nice(", "setpriority", "setaffinity", "setlocale", "gc.", "from gc"),
    *("signal(", "set_start_method", "register_dialect", "field_size_limit", "hash(", "tracemalloc", "mock"),
)


def _uses_library(reading: Reading) -> bool:
    """Whether `options.py` may find something. pandas and matplotlib import numpy."""
    is_imported = not sys.modules.keys().isdisjoint({"numpy", "polars", "pyarrow", "duckdb", "torch"})
    return is_imported or reading.mentions("context", "nest_asyncio")


# Each module of `settings`, what a notice calls its subject, and whether the notebook may have touched that.
SUBJECTS: list[tuple[str, str, Callable[[Reading], object]]] = [
    ("own_modules", "the variables of your modules", lambda reading: reading.own_sources),
    ("upgrades", "the versions of packages", lambda reading: reading.mentions("pip", "install", "conda", "uv ")),
    ("ipython", "IPython's settings", lambda reading: reading.mentions(*_IPYTHON_WORDS)),
    ("results", "the results of earlier cells", lambda reading: reading.shell.history_manager.output_hist),
    ("changes", "changes to modules", lambda reading: reading.mentions(".", "(")),
    ("options", "the options of libraries", _uses_library),
    ("logs", "the settings of logging", lambda reading: reading.mentions("logg", "Logg", "verbosity")),
    ("process", "the process's settings", lambda reading: reading.mentions(*_PROCESS_WORDS)),
]


def read_settings(shell: Any, watchdog: Watchdog, losses: Losses) -> list[Setting]:
    """All of the setup, in the order in which it is put back. It changes nothing, since `%kernel` calls it too."""
    reading = Reading(shell, losses)

    def read_item(name: str) -> None:
        reading.settings.append(Setting(name, name, ITEMS[name].read(reading), name in BEFORE_VARIABLES))

    def read_subject(name: str, is_touched: Callable[[Reading], object]) -> None:
        if is_touched(reading):
            _subject(name).read(reading)

    steps = [
        *((name, partial(read_item, name)) for name in (*BEFORE_VARIABLES, *AFTER_VARIABLES)),
        *((label, partial(read_subject, name, is_touched)) for name, label, is_touched in SUBJECTS),
        *((name, partial(read_item, name)) for name in AFTER_ALL_IMPORTS),
    ]
    for label, step in steps:
        if error := watchdog.attempt(step):
            losses.add([label], why_not_saved(error, None, None), error)
    return reading.settings


def write_setting(shell: Any, kind: str, value: Any) -> None:
    if kind in ITEMS:
        ITEMS[kind].write(shell, value)
    else:
        name, _, function = kind.partition(".")
        with shell.builtin_trap:  # by which libraries find `get_ipython`, as in a cell
            getattr(_subject(name), function)(shell, *value)


def after_wake(shell: Any, watchdog: Watchdog, *, is_late: bool) -> list[str]:
    """Call the notebook's `on_wake`, as the last step of a restore. Returns sentences for the user.

    A late restore does not, since it must change no name that is in use.
    """
    if is_late or not callable(on_wake := shell.user_ns.get("on_wake")):
        return []
    remarks: list[str] = _subject("on_wake").call(shell, watchdog, on_wake)
    return remarks


def _subject(name: str) -> Any:
    return importlib.import_module(f"{settings.__name__}.{name}")
