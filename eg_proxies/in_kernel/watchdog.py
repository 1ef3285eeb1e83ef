"""Stops the pickling or loading of one value before it costs the others, by hanging or using up memory or stack."""

from __future__ import annotations

import errno
import re
import resource
import signal
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Callable, ContextManager, Iterator, NamedTuple

from eg_proxies.in_kernel.frames import Disconnected
from eg_proxies.in_kernel.own import set_aside
from eg_proxies.in_kernel.usage import memory_use

TICK = 0.05
RESERVE = 32 * 2**20  # for what is taken between two checks, and for Linux's own buffers
LEAST_HEADROOM = 8 * 2**20
GROWTH = 2**20  # bytes of memory, which show that a value's own code is getting on
MAX_GAP = 0.5  # what a gap between two checks counts for: one long call into a library, or a starved process
MAX_DEPTH = 6_000  # an endless __getattr__ still fits 8 MiB, for a sandbox whose stack does not grow
STACK_PER_CALL = 5_500  # the most that was measured on CPython 3.8 to 3.13, in a sort whose key sorts

# How libraries word a refused allocation, in errors of other types. A thread's stack is an allocation too.
_NO_MEMORY = re.compile(r"can(no|')t allocate memory|not enough memory|bad_alloc|can't start new thread", re.IGNORECASE)

_running: list[Watchdog] = []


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
        self._memory_limit = memory_limit
        self._process: _Process
        self._measure()
        self._peak = self._process.used  # the most in this attempt
        self._max_memory = max(memory_limit - RESERVE, self._used + LEAST_HEADROOM) if memory_limit else 0
        self._own_limits: tuple[int, int] | None = None  # the notebook's, while large allocations are refused
        self._is_armed = False
        self._ends = self._checked = self._quiet = 0.0
        self._modules = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """The gateway cancels by hanging up, so an interrupt can only be one that was meant for an earlier cell."""
        with set_aside():
            warnings.simplefilter("ignore")
            _make_room_to_recurse()
            on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
            on_alarm = signal.signal(signal.SIGALRM, lambda *_: self._check())
            timer = signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
            _running.append(self)
            try:
                yield
            finally:
                _running.pop()
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, on_alarm)
                signal.setitimer(signal.ITIMER_REAL, *timer)
                signal.signal(signal.SIGINT, on_interrupt)

    @contextmanager
    def refusing_large_allocations(self) -> Iterator[None]:
        """One copy of a large value would be killed between two ticks, so Linux is made to refuse it.

        It does not suit loading, where an import may reserve much more address space than it uses.
        """
        self._own_limits = resource.getrlimit(self._process.bound) if self._max_memory else None
        self._measure()
        self._refuse()
        try:
            yield
        finally:
            self._stop_refusing()

    @contextmanager
    def unrefused(self, size: int) -> Iterator[None]:
        """See the function of this name."""
        if size and self._max_memory:
            self._measure()
            if size > self._max_memory - self._used:
                raise MemoryError
        own_limits = self._own_limits
        try:
            self._stop_refusing()
            yield
        finally:
            if own_limits:
                self._own_limits, self._process = own_limits, process_memory()
                self._refuse()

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
            self._peak = max(self._peak, process_memory().used)
            # A traceback's frames hold all that the work had allocated.
            return MemoryError() if _is_for_memory(error) else error.with_traceback(None)
        return None

    def extend(self, seconds: float) -> None:
        self._deadline, self._ends = self._deadline + seconds, self._ends + seconds

    def was_short_of_memory(self, wanted: int) -> bool:
        """Whether the last attempt neared the bound, or would have by taking that many bytes.

        A buffer that doubles is refused once it has taken half of what was left.
        """
        self._measure()
        taken, left = max(self._peak - self._process.used, wanted), self._max_memory - self._used
        return bool(self._max_memory) and (2 * taken > left or left <= 2 * LEAST_HEADROOM)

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

    @property
    def _used(self) -> int:
        return self._process.used + self._others

    def _measure(self) -> None:
        """A cgroup with a higher limit than the kernel's is not its container's, and holds more than the kernel."""
        self._process, self._others = process_memory(), 0
        if self._memory_limit and (container := memory_use()) and container[1] <= self._memory_limit:
            self._others = max(0, container[0] - self._process.used)

    def _refuse(self) -> None:
        """Allow as much more address space as there is memory left. Space that is never touched thus costs nothing."""
        if self._own_limits:
            soft, hard = self._own_limits
            allowed = self._process.reserved + max(0, self._max_memory - self._used) + LEAST_HEADROOM
            resource.setrlimit(self._process.bound, (min(allowed, soft) if soft >= 0 else allowed, hard))

    def _stop_refusing(self) -> None:
        own_limits, self._own_limits = self._own_limits, None
        if own_limits:
            resource.setrlimit(self._process.bound, own_limits)

    def _check(self) -> None:
        if not self._is_armed:
            return
        self._measure()
        self._refuse()
        now, own = self._clock(), self._process.used
        self._quiet, self._checked = self._quiet + min(now - self._checked, MAX_GAP), now
        if len(sys.modules) != self._modules or own > self._peak + GROWTH:
            self._modules, self._peak, self._quiet = len(sys.modules), max(self._peak, own), 0
        if self._is_cancelled():
            raise Disconnected
        if self._quiet > self._patience:
            raise Hung
        if now > self._ends:
            raise OutOfTime
        if self._max_memory and self._used > self._max_memory:
            raise MemoryError


def unrefused(size: int) -> ContextManager[None]:
    """For a call into a library that ends the process when it is refused memory or a thread, as Rust and OpenMP do.

    `size` is the most that the call may take. If there is less room than that, MemoryError is raised beforehand.
    """
    return _running[-1].unrefused(size) if _running else nullcontext()


def _is_for_memory(error: BaseException | None) -> bool:
    """Whether it says that memory ran out, or was raised over an error that does."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if any(type(each) is str and _NO_MEMORY.search(each) for each in error.args):
            return True
        error = error.__context__
    return False


def _make_room_to_recurse() -> None:
    """Pickle recurses along each link of a graph, so Python's default limit is too low.

    A value's own code may recurse without end, and must meet the limit before the stack ends, or the kernel crashes.
    """
    stack, hard = MAX_DEPTH * STACK_PER_CALL, resource.getrlimit(resource.RLIMIT_STACK)[1]
    if hard != resource.RLIM_INFINITY:
        stack = min(stack, hard)
    resource.setrlimit(resource.RLIMIT_STACK, (stack, hard))
    sys.setrecursionlimit(stack // STACK_PER_CALL)


class _Process(NamedTuple):
    used: int  # bytes of memory, without mapped files
    reserved: int  # bytes of address space
    bound: int  # the resource limit that applies to those


def process_memory() -> _Process:
    """gVisor shows no size of data, and applies RLIMIT_DATA to `brk` alone. It does enforce RLIMIT_AS."""
    size, resident, files, _, _, data, _ = map(int, Path("/proc/self/statm").read_bytes().split())
    page, bound = resource.getpagesize(), resource.RLIMIT_DATA if data else resource.RLIMIT_AS
    return _Process((resident - files) * page, (data or size) * page, bound)
