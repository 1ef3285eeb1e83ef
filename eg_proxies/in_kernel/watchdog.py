"""Stops the pickling or loading of one value before it costs the others, by hanging or by using up the memory."""

from __future__ import annotations

import resource
import signal
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from eg_proxies.in_kernel.frames import Disconnected

TICK = 0.05
RESERVE = 32 * 2**20  # for the pod's other processes
LEAST_HEADROOM = 8 * 2**20


class OutOfTime(BaseException):
    pass


class Hung(BaseException):
    pass


class Watchdog:
    """A value has hung if for `patience` seconds it moves no bytes and imports no module."""

    def __init__(self, seconds: float, patience: float, memory_limit: int, is_cancelled: Callable[[], bool]) -> None:
        self._deadline = time.monotonic() + seconds
        self._patience = patience
        self._is_cancelled = is_cancelled
        self._most_memory = max(memory_limit - RESERVE, _memory()[0] + LEAST_HEADROOM) if memory_limit else 0
        self._is_armed = False
        self._ends = self._hung_at = self._checked = 0.0
        self._modules = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """The gateway cancels by hanging up, so an interrupt can only be one that was meant for an earlier cell."""
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_alarm = signal.signal(signal.SIGALRM, lambda *_: self._check())
        timer = signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, on_alarm)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGINT, on_interrupt)

    @contextmanager
    def refusing_large_allocations(self) -> Iterator[None]:
        """One copy of a large value would be killed between two ticks, so Linux is made to refuse it.

        It does not suit loading, where an import may reserve much more address space than it uses.
        """
        before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if self._most_memory and soft == resource.RLIM_INFINITY:
            used, reserved = _memory()
            resource.setrlimit(resource.RLIMIT_DATA, (reserved + self._most_memory - used + LEAST_HEADROOM, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    def attempt(self, work: Callable[[], object], share: float = 1) -> BaseException | None:
        """Give it that share of the time that is left. Returns what stopped it, if anything did."""
        now = time.monotonic()
        if now >= self._deadline:
            return OutOfTime()
        self._ends, self._hung_at = now + share * (self._deadline - now), now + self._patience
        try:
            self._is_armed = True
            work()
            self._is_armed = False
        except BaseException as error:
            self._is_armed = False
            if isinstance(error, Disconnected):
                raise
            return error.with_traceback(None)  # whose frames hold all that the work had allocated
        return None

    @contextmanager
    def moving_bytes(self) -> Iterator[None]:
        """An exception in the middle of a frame would garble those after it, so the checks wait until after this."""
        was_armed, self._is_armed = self._is_armed, False
        yield
        now = time.monotonic()
        self._hung_at, self._is_armed = now + self._patience, was_armed
        if now - self._checked > TICK / 10:
            self._check()

    def _check(self) -> None:
        if not self._is_armed:
            return
        now = self._checked = time.monotonic()
        if len(sys.modules) != self._modules:
            self._modules, self._hung_at = len(sys.modules), now + self._patience
        if self._is_cancelled():
            raise Disconnected
        if now > self._hung_at:
            raise Hung
        if now > self._ends:
            raise OutOfTime
        if self._most_memory and _memory()[0] > self._most_memory:
            raise MemoryError


def _memory() -> tuple[int, int]:
    """What this process uses, without mapped files, and the address space that RLIMIT_DATA counts."""
    _, resident, files, _, _, data, _ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - files) * resource.getpagesize(), data * resource.getpagesize()
