"""A wake or a recovery may wait many minutes for its pod, so the wait can be cancelled."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from eg_proxies.kernel.events import EventQueue, HandOver, Restart, StopPod
from eg_proxies.launch.launcher import Launch
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.sessions.record import KernelRecord, State


class PodWait:
    def __init__(self, events: EventQueue, router: MessageRouter, record: Callable[[], KernelRecord]) -> None:
        self._events = events
        self._router = router
        self._record = record
        self._task: asyncio.Future[None] | None = None
        self._had_cell = False
        self.launch: Launch | None = None  # the one in progress, whatever it is for

    async def run(self, work: Coroutine[Any, Any, None]) -> bool:
        """Returns False if the wait was cancelled."""
        task = self._task = asyncio.ensure_future(work)
        self._had_cell = False
        self.update()
        try:
            await asyncio.wait([task])
        finally:
            self._task = None
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    def update(self) -> None:
        """Cancel it once its cells have been interrupted, or when an event waits that would undo it anyway."""
        if self._record().state is State.RUNNING:
            self._had_cell = False  # its cells have gone to the pod
        elif self._task:
            self._had_cell |= self._router.wants_pod
            if (self._had_cell and not self._router.wants_pod) or self._events.holds(Restart, StopPod, HandOver):
                self._task.cancel()
                self._task = None
