"""Samples a Python kernel's memory, to show it to operators, to warn its user or to have its limit doubled."""

import asyncio
from collections.abc import Callable

from eg_proxies.config.parsing.quantities import MIB
from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.host import KernelOptions
from eg_proxies.messaging import notices
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.memory import MemorySample, latest_of
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import KernelRecord

# A resize takes up to a second, in which the kernel goes on growing. So it begins early, and is measured more often.
GROW_AT = 0.75
MEASURE_EVERY, MEASURE_FOR_GROWTH_EVERY = 1.0, 0.25
AGAIN_BELOW = 0.75  # of the use that was acted on, as when a file that was mapped is closed

_Limit = tuple[str, int | None]  # a pod's name, and its limit at the time


class MemoryWatch:
    def __init__(
        self,
        clock: Clock,
        options: KernelOptions,
        settings: Callable[[], Settings],
        record: Callable[[], KernelRecord],
        router: MessageRouter,
        current: CurrentPod,
        on_change: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._options = options
        self._settings = settings
        self._record = record
        self._router = router
        self._current = current
        self._on_change = on_change
        self._near: _Limit | None = None
        self._tried: _Limit | None = None
        self._warned: _Limit | None = None
        self.latest: MemorySample | None = None  # which may be of a pod that has ended

    @property
    def wants_growth(self) -> bool:
        return self._near is not None and self._tried != self._near == self._limit

    def growth_was_tried(self) -> None:
        """If the limit is still the same, the user is warned as without growth."""
        self._tried = self._near

    def update(self) -> None:
        if self._router.busy and self._options.is_python:
            every = MEASURE_FOR_GROWTH_EVERY if self._settings().kernel.memory_growth else MEASURE_EVERY
            self._current.watch_memory(every, self._measured)

    def sample(self) -> "asyncio.Task[None] | None":
        """For an operator, so it leads to no warning and no growth. A kernel that cannot answer never ends the task."""
        return self._current.sample_memory(self._keep) if self._options.is_python else None

    @property
    def _limit(self) -> _Limit:
        return self._record().pod_name, self._current.memory.limit

    def _keep(self, used: int) -> None:
        pod, rounded = self._record().pod_name, round(used / MIB) * MIB  # or each sample would rewrite the session
        before, sample = self.latest, MemorySample(pod, rounded, rounded, self._clock())
        self.latest = latest_of(pod, sample, before)
        if self.latest != before:
            self._on_change()

    def _measured(self, used: int) -> None:
        self._keep(used)
        settings, memory, key = self._settings().kernel, self._current.memory, self._limit
        share = used / memory.limit if memory.limit else 0
        if share < GROW_AT * AGAIN_BELOW:
            self._near = self._tried = None
        elif share >= GROW_AT and settings.memory_growth and memory.limit != memory.ceiling and self._near != key:
            self._near = key
            self._on_change()
        if share < settings.memory_warning * AGAIN_BELOW:
            self._warned = None
        elif 0 < settings.memory_warning <= share and self._warned != key and not self.wants_growth:
            self._warned = key if self._router.tell_running_cell(notices.memory_warning(used, memory)) else None
