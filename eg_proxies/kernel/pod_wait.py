"""A wake or a recovery may wait many minutes for its pod, so the wait can be cancelled."""

from collections.abc import Callable, Coroutine
from typing import Any

from eg_proxies.kernel.cancellable import Cancellable, Cancelled
from eg_proxies.kernel.events import EventQueue
from eg_proxies.launch.launcher import Launch
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.sessions.record import KernelRecord, State


class PodWait:
    def __init__(
        self, work: Cancellable, events: EventQueue, router: MessageRouter, record: Callable[[], KernelRecord]
    ) -> None:
        self._work = work
        self._events = events
        self._router = router
        self._record = record
        self._had_cell = False
        self.launch: Launch | None = None  # the one in progress, whatever it is for

    async def run(self, work: Coroutine[Any, Any, None]) -> bool:
        """Returns False if the wait was cancelled."""
        self._had_cell = False
        try:
            await self._work.run(work, self._is_unwanted)
        except Cancelled:
            return False
        return True

    def _is_unwanted(self) -> bool:
        """Once its cells have been interrupted, or when an event waits that would undo it anyway."""
        if self._record().state is State.RUNNING:
            self._had_cell = False  # its cells have gone to the pod
            return False
        self._had_cell |= self._router.wants_pod
        is_interrupted = (self._had_cell and not self._router.wants_pod) or self._router.commands.is_interrupted
        return is_interrupted or self._events.takes_pod
