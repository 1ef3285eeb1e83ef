"""The notebook's own values of the settings that the watchdog replaces while it runs.

A save reads them here and not from the process, and a restore writes them here.
"""

from __future__ import annotations

import gc
import resource
import signal
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Iterator

OWN = SimpleNamespace(filters=[], recursion_limit=0, collects=True, limits={}, handlers={})


@contextmanager
def set_aside() -> Iterator[None]:
    """Note those settings in `OWN`, and at the end give the process what `OWN` then holds."""
    OWN.filters, OWN.recursion_limit = list(warnings.filters), sys.getrecursionlimit()
    OWN.limits = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_STACK, resource.RLIMIT_DATA)}
    OWN.handlers = {signal.SIGALRM: signal.getsignal(signal.SIGALRM)}
    OWN.collects = gc.isenabled()
    try:
        yield
    finally:
        _use_filters()
        (gc.enable if OWN.collects else gc.disable)()
        sys.setrecursionlimit(OWN.recursion_limit)
        for kind, limits in OWN.limits.items():
            resource.setrlimit(kind, limits)
        for number, handler in OWN.handlers.items():
            signal.signal(number, handler)


@contextmanager
def own_filters() -> Iterator[None]:
    """Run the notebook's code under its own warning filters, and keep what it makes of them."""
    _use_filters()
    try:
        yield
    finally:
        OWN.filters = list(warnings.filters)
        warnings.simplefilter("ignore")


def _use_filters() -> None:
    warnings.resetwarnings()  # which also tells Python that they have changed
    warnings.filters[:] = OWN.filters  # type: ignore[index]
