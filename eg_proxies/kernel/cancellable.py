"""Long work within an event, such as a save or a wait for a pod, which the kernel's later state can call off."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from eg_proxies.model.errors import ExpectedError

T = TypeVar("T")


class Cancelled(ExpectedError):
    """The work was called off, and the event that it is part of goes on."""


class Cancellable:
    """One piece of work at a time. The kernel calls `update` after every change."""

    def __init__(self) -> None:
        self._running: tuple[asyncio.Future[Any], Callable[[], object]] | None = None

    async def run(self, work: Coroutine[Any, Any, T], cancel_when: Callable[[], object]) -> T:
        task = asyncio.ensure_future(work)
        self._running = task, cancel_when
        self.update()
        try:
            await asyncio.wait([task])
        finally:
            self._running = None
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)
        if task.cancelled():
            raise Cancelled
        return task.result()

    def commit(self) -> None:
        """From here on, the work is not called off."""
        self._running = None

    def update(self) -> None:
        if self._running and self._running[1]():
            self._running[0].cancel()
            self._running = None
