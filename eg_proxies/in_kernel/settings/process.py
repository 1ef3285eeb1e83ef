"""The process's own settings. Each is saved only if the user's code names it, since the rest are the pod's."""

from __future__ import annotations

import gc
import locale
import os
import re
import resource
import signal
import sys
from typing import Any

from eg_proxies.in_kernel.own import OWN
from eg_proxies.in_kernel.settings import Reading, first_environ, places

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")


def read(reading: Reading) -> None:
    def keep_call(label: str, module: Any, name: str, *arguments: Any, **keywords: Any) -> None:
        reading.keep(label, places.call, module, [(".", name)], arguments, keywords)

    if reading.mentions("umask"):
        os.umask(mask := os.umask(0o077))
        keep_call("the umask", os, "umask", mask)
    if reading.mentions("nice(", "setpriority"):
        keep_call("the priority", os, "setpriority", os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, 0))
    if reading.mentions("setlocale"):
        keep_call("the locale", locale, "setlocale", locale.LC_ALL, locale.setlocale(locale.LC_ALL))
    if reading.mentions("sched_setaffinity") and len(os.sched_getaffinity(0)) < len(os.sched_getaffinity(os.getppid())):
        reading.lose("the CPU affinity", "the new pod has other cores")
    if _has_hashed(reading) and first_environ().get("PYTHONHASHSEED", "random") == "random":
        reading.lose("hash() of strings", "it differs in each pod: use hashlib")
    if reading.mentions("tracemalloc") and "tracemalloc" in sys.modules and sys.modules["tracemalloc"].is_tracing():
        reading.lose("tracemalloc's traces", "they are of the old process")
    for patch in sys.modules["unittest.mock"]._patch._active_patches if "unittest.mock" in sys.modules else ():
        reading.lose(f"the mock of {getattr(patch, 'attribute', 'a dict')}", "start it again in on_wake()")
    if reading.mentions("setrecursionlimit"):
        reading.keep("the recursion limit", set_recursion_limit, OWN.recursion_limit)
    if reading.mentions("gc.", "from gc"):
        reading.keep("the settings of gc", set_collector, OWN.collects, gc.get_threshold(), gc.get_debug())
    if reading.mentions("setrlimit", "prlimit"):
        for name in (name for name in dir(resource) if name.startswith("RLIMIT_") and reading.mentions(name)):
            kind = getattr(resource, name)
            reading.keep(f"the limit {name}", set_limit, kind, OWN.limits.get(kind) or resource.getrlimit(kind))
    if reading.mentions("signal("):
        for number in signal.Signals:
            handler = OWN.handlers.get(number, signal.getsignal(number))
            is_named = isinstance(handler, int) and re.search(rf"signal\([\w.]*{number.name}\b", reading.text)
            if number != signal.SIGINT and (is_named or reading.wraps_notebooks(handler)):  # each cell resets that
                reading.keep(f"the handler of {number.name}", set_handler, number, handler)
    if (module := sys.modules.get("multiprocessing")) and reading.mentions("set_start_method"):
        keep_call("the start method", module, "set_start_method", module.get_start_method(True), force=True)
    if (module := sys.modules.get("csv")) and reading.mentions("register_dialect", "field_size_limit"):
        keep_call("csv's field size limit", module, "field_size_limit", module.field_size_limit())
        for name in module.list_dialects():
            options = {each: getattr(module.get_dialect(name), each) for each in (*_DIALECT, "strict")}
            keep_call(f"the csv dialect {name}", module, "register_dialect", name, **options)


def _has_hashed(reading: Reading) -> bool:
    """A `__hash__` method does no harm, since sets and dicts are filled anew."""
    cells = (cell for cell in reading.new_cells if "__hash__" not in cell)
    return any(re.search(r"""(?<![\w.'"])hash\(""", cell) for cell in cells)


def set_recursion_limit(shell: Any, limit: int) -> None:
    OWN.recursion_limit = limit


def set_collector(shell: Any, is_enabled: bool, thresholds: tuple[int, int, int], flags: int) -> None:
    OWN.collects = is_enabled
    gc.set_threshold(*thresholds)
    gc.set_debug(flags)


def set_limit(shell: Any, kind: int, limits: tuple[int, int]) -> None:
    if kind not in OWN.limits:
        resource.setrlimit(kind, limits)
    elif OWN.limits[kind][1] != resource.RLIM_INFINITY and not 0 <= limits[1] <= OWN.limits[kind][1]:
        raise PermissionError
    else:
        OWN.limits[kind] = limits


def set_handler(shell: Any, number: int, handler: Any) -> None:
    if number in OWN.handlers:
        OWN.handlers[number] = handler
    else:
        signal.signal(number, handler)
