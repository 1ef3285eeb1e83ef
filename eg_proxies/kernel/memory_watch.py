"""Samples a Python kernel's memory, to show it to operators, to warn its user or to have its limit doubled."""

import asyncio

from eg_proxies.config.parsing.quantities import MIB
from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.messaging import notices
from eg_proxies.model.memory import MemorySample, latest_of

# A resize takes up to a second, in which the kernel goes on growing. So it begins early, and is measured more often.
GROW_AT = 0.75
MEASURE_EVERY, MEASURE_FOR_GROWTH_EVERY = 1.0, 0.25
AGAIN_BELOW = 0.75  # of the use that was acted on, as when a file that was mapped is closed

_Limit = tuple[str, int | None]  # a pod's name, and its limit at the time


class MemoryWatch:
    def __init__(self, context: Context, current: CurrentPod) -> None:
        self._context = context
        self._current = current
        self._near: _Limit | None = None
        self._tried: _Limit | None = None
        self._warned: _Limit | None = None
        self.latest: MemorySample | None = None  # which may be of a pod that has ended

    @property
    def wants_growth(self) -> bool:
        is_near_limit = self._near is not None and self._near == self._limit
        return is_near_limit and self._tried != self._near

    def growth_was_tried(self) -> None:
        """If the limit is still the same, the user is warned as without growth."""
        self._tried = self._near

    def update(self) -> None:
        """Keep sampling for as long as a cell runs."""
        if self._context.demand.busy and self._context.options.is_python and self._current.control:
            every = MEASURE_FOR_GROWTH_EVERY if self._context.settings.kernel.memory_growth else MEASURE_EVERY
            self._current.control.watch_memory(every, self._measured)

    def sample(self) -> "asyncio.Task[None] | None":
        """Take one sample for an operator, with no warning and no growth. A silent kernel never ends the task."""
        control = self._current.control
        if control and self._context.options.is_python and not self._current.unreachable:
            return control.sample_memory(self._keep)
        return None

    @property
    def _limit(self) -> _Limit:
        return self._context.record.pod_name, self._current.memory.limit

    def _keep(self, used: int) -> None:
        pod, rounded = self._context.record.pod_name, round(used / MIB) * MIB  # or each sample would be stored
        before, sample = self.latest, MemorySample(pod, rounded, rounded, self._context.clock())
        self.latest = latest_of(pod, sample, before)
        if self.latest != before:
            self._context.changed()

    def _measured(self, used: int) -> None:
        self._keep(used)
        settings, memory, key = self._context.settings.kernel, self._current.memory, self._limit
        share = used / memory.limit if memory.limit else 0
        if share < GROW_AT * AGAIN_BELOW:
            self._near = self._tried = None
        elif share >= GROW_AT and settings.memory_growth and memory.limit != memory.ceiling and self._near != key:
            self._near = key
            self._context.changed()
        if share < settings.memory_warning * AGAIN_BELOW:
            self._warned = None
        elif 0 < settings.memory_warning <= share and self._warned != key and not self.wants_growth:
            is_told = self._context.router.tell_running_cell(notices.memory_warning(used, memory))
            self._warned = key if is_told else None
