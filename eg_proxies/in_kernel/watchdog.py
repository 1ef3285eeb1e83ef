"""Stops the pickling or loading of one value before it costs the others, by hanging or using up memory or stack."""

from __future__ import annotations

import errno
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
GROWTH = 2**20  # bytes of memory, which show that a value's own code is getting on
MAX_GAP = 0.5  # what a gap between two checks counts for: one long call into a library, or a starved process
MAX_DEPTH = 6_000  # an endless __getattr__ still fits 8 MiB, for a sandbox whose stack does not grow
STACK_PER_CALL = 5_500  # the most that was measured on CPython 3.8 to 3.13, in a sort whose key sorts


class OutOfTime(BaseException):
    pass


class Hung(BaseException):
    pass


class Watchdog:
    """A value has hung if for `patience` seconds it moves no bytes, imports no module and takes no more memory."""

    def __init__(
        self,
        seconds: float,
        patience: float,
        memory_limit: int,
        is_cancelled: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._deadline = clock() + seconds
        self._patience = patience
        self._is_cancelled = is_cancelled
        self._used = self._peak = _memory()[0]  # at the last check, and the most in this attempt
        self._max_memory = max(memory_limit - RESERVE, self._used + LEAST_HEADROOM) if memory_limit else 0
        self._is_armed = False
        self._ends = self._checked = self._quiet = 0.0
        self._modules = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """The gateway cancels by hanging up, so an interrupt can only be one that was meant for an earlier cell."""
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_alarm = signal.signal(signal.SIGALRM, lambda *_: self._check())
        timer = signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        try:
            with _room_to_recurse(), warnings.catch_warnings():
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
        if self._max_memory and soft == resource.RLIM_INFINITY:
            used, reserved = _memory()
            resource.setrlimit(resource.RLIMIT_DATA, (reserved + self._max_memory - used + LEAST_HEADROOM, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    def attempt(self, work: Callable[[], object], share: float = 1) -> BaseException | None:
        """Give it that share of the time that is left. Returns what stopped it, if anything did."""
        now = self._checked = self._clock()
        if now >= self._deadline:
            return OutOfTime()
        self._ends, self._quiet, self._peak = now + share * (self._deadline - now), 0, 0
        try:
            self._is_armed = True
            work()
            self._is_armed = False
        except BaseException as error:
            self._is_armed = False
            if isinstance(error, Disconnected):
                raise
            self._peak = max(self._peak, _memory()[0])
            # A traceback's frames hold all that the work had allocated.
            return MemoryError() if _is_for_memory(error) else error.with_traceback(None)
        return None

    def extend(self, seconds: float) -> None:
        self._deadline, self._ends = self._deadline + seconds, self._ends + seconds

    def was_short_of_memory(self, wanted: int) -> bool:
        """Whether the last attempt neared the bound, or would have by taking that many bytes.

        A buffer that doubles is refused once it has taken half of what was left.
        """
        self._used = _memory()[0]
        taken = max(self._peak - self._used, wanted)
        return bool(self._max_memory) and 2 * taken > max(self._max_memory - self._used, LEAST_HEADROOM)

    @contextmanager
    def moving_bytes(self) -> Iterator[None]:
        """An exception in the middle of a frame would garble those after it, so the checks wait until after this."""
        was_armed, self._is_armed = self._is_armed, False
        yield
        self._quiet, self._is_armed = (
            -min(self._clock() - self._checked, MAX_GAP),
            was_armed,
        )  # the next check adds that
        if self._clock() - self._checked > TICK / 10:
            self._check()

    def _check(self) -> None:
        if not self._is_armed:
            return
        now, self._used = self._clock(), _memory()[0]
        self._quiet, self._checked = self._quiet + min(now - self._checked, MAX_GAP), now
        if len(sys.modules) != self._modules or self._used > self._peak + GROWTH:
            self._modules, self._peak, self._quiet = len(sys.modules), max(self._peak, self._used), 0
        if self._is_cancelled():
            raise Disconnected
        if self._quiet > self._patience:
            raise Hung
        if now > self._ends:
            raise OutOfTime
        if self._max_memory and self._used > self._max_memory:
            raise MemoryError


def _is_for_memory(error: BaseException | None) -> bool:
    """Whether it says that memory ran out, or was raised over an error that does."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        error = error.__context__
    return False


@contextmanager
def _room_to_recurse() -> Iterator[None]:
    """Pickle recurses along each link of a graph, so Python's default limit is too low.

    A value's own code may recurse without end, and must meet the limit before the stack ends, or the kernel crashes.
    """
    depth, limits = sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK)
    stack, hard = MAX_DEPTH * STACK_PER_CALL, limits[1]
    if hard != resource.RLIM_INFINITY:
        stack = min(stack, hard)
    resource.setrlimit(resource.RLIMIT_STACK, (stack, hard))
    sys.setrecursionlimit(stack // STACK_PER_CALL)
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        resource.setrlimit(resource.RLIMIT_STACK, limits)


def _memory() -> tuple[int, int]:
    """What this process uses, without mapped files, and the address space that RLIMIT_DATA counts."""
    _, resident, files, _, _, data, _ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - files) * resource.getpagesize(), data * resource.getpagesize()
