"""Background tasks, waiting with a bound, and logging what goes wrong in them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from logging import Logger
from typing import Any, TypeVar

import anyio

from eg_proxies.model.errors import ExpectedError

T = TypeVar("T")

UNEXPECTED = "eg-proxies met an unexpected error"  # any test whose log has these words fails


def log_unexpected(log: Logger, doing: str, error: BaseException) -> None:
    """Log an exception that stands for a bug. Every handler that catches all and carries on must call this."""
    log.error("%s while %s.", UNEXPECTED, doing, exc_info=error)


class Tasks:
    """Keeps background tasks alive, which the event loop does not, and logs their unexpected failures."""

    def __init__(self, log: Logger) -> None:
        self._log = log
        self._running: dict[asyncio.Task[Any], None] = {}  # in order, so that a seeded simulation repeats exactly

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.ensure_future(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ExpectedError):
            log_unexpected(self._log, "running a background task", error)


async def within(timeout: float | None, work: Coroutine[Any, Any, T], slack: Callable[[], float] = lambda: 0) -> T:
    """Return the work's result, or raise `asyncio.TimeoutError`, which on Python 3.10 is not the built-in one.

    When the timeout has passed, `slack` says how much longer to wait. Unlike `asyncio.wait_for` before Python 3.12,
    it keeps a cancellation that comes just as the work ends.
    """
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=timeout)
        if not task.done() and (longer := slack()):
            await asyncio.wait([task], timeout=longer)
        timed_out = not task.done()
    finally:
        await _end(task)
    if timed_out and task.cancelled():
        raise asyncio.TimeoutError
    return task.result()


async def is_set_within(event: asyncio.Event, timeout: float | None) -> bool:
    """Wait for the event, and return whether it is set."""
    if not event.is_set():
        with suppress(asyncio.TimeoutError):
            await within(timeout, event.wait())
    return event.is_set()


async def unless(goal: Coroutine[Any, Any, T], *others: Coroutine[Any, Any, None]) -> T:
    """Return the goal's result, unless one of the others raises first. Of several errors it raises the first alone."""
    main = asyncio.ensure_future(goal)
    tasks: list[asyncio.Future[Any]] = [main, *map(asyncio.ensure_future, others)]
    try:
        while not main.done():
            await asyncio.wait([task for task in tasks if not task.done()], return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in tasks if task.done() and (error := task.exception())]
            if errors and not main.done():
                raise errors[0]
        return main.result()
    finally:
        await _end(*tasks)


async def _end(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel the tasks in order, and wait until they have cleaned up. A further cancellation is passed on to them."""
    if running := [task for task in tasks if task.cancel()]:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*running, return_exceptions=True)


def warning_once(log: Logger) -> Callable[[str], None]:
    """A function that logs each message only the first time."""
    return cache(partial(log.warning, "eg-proxies: %s"))
