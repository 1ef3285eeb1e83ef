"""Runs what changes a kernel one at a time, in order, whether or not the request that asked is still waiting."""

import asyncio
from collections.abc import Awaitable, Callable
from logging import Logger

from eg_proxies.model.errors import Refusal


class Operations:
    def __init__(self, log: Logger, on_idle: Callable[[], None]) -> None:
        self._log = log
        self._on_idle = on_idle
        self._lock = asyncio.Lock()
        self._tasks: list[asyncio.Future[None]] = []

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def add(self, work: Callable[[], Awaitable[None]]) -> "asyncio.Future[None]":
        async def run() -> None:
            async with self._lock:
                await work()

        task = asyncio.ensure_future(run())
        self._tasks.append(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _finished(self, task: "asyncio.Future[None]") -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, Refusal):
            self._log.error("eg-proxies met an unexpected error.", exc_info=error)
        if not self._tasks:
            self._on_idle()


async def outcome(task: "asyncio.Future[None]") -> None:
    """Wait for an operation, and raise what it raised."""
    await asyncio.wait([task])
    if task.cancelled():
        raise Refusal("The kernel was shut down meanwhile, or the gateway is stopping.", 503, "cancelled")
    task.result()
