"""Background tasks whose failures are logged, and the one log line for an exception that nobody expected."""

import asyncio
from collections.abc import Callable, Coroutine
from logging import Logger
from typing import Any, TypeVar

from eg_proxies.model.errors import ExpectedError

T = TypeVar("T")

UNEXPECTED = "eg-proxies met an unexpected error"  # any test whose log has these words fails


def log_unexpected(log: Logger, doing: str, error: BaseException) -> None:
    """Every handler that catches all exceptions and carries on must call this."""
    log.error("%s while %s.", UNEXPECTED, doing, exc_info=error)


class Tasks:
    """The event loop holds a task only weakly, and says nothing of its failure while something refers to it."""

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


async def is_set_within(event: asyncio.Event, timeout: float | None) -> bool:
    if not event.is_set():
        waiting = asyncio.ensure_future(event.wait())
        try:
            await asyncio.wait([waiting], timeout=timeout)
        finally:
            waiting.cancel()
    return event.is_set()


async def within(timeout: float | None, work: Coroutine[Any, Any, T], slack: Callable[[], float] = lambda: 0) -> T:
    """Like `asyncio.wait_for`, which before Python 3.12 loses a cancellation that comes just as the work ends.

    When the timeout has passed, `slack` says how much longer to wait.
    """
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=timeout)
        if not task.done() and (longer := slack()):
            await asyncio.wait([task], timeout=longer)
    finally:
        if timed_out := task.cancel():
            await asyncio.wait([task])
        failure = None if task.cancelled() else task.exception()
    if timed_out and task.cancelled():
        raise asyncio.TimeoutError
    if failure:
        raise failure
    return task.result()


async def unless(goal: Coroutine[Any, Any, T], *others: Coroutine[Any, Any, None]) -> T:
    """The goal's result, unless one of the others raises first. All of them have ended by the time that it returns."""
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
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def poll_until(condition: Callable[[], object], timeout: float) -> None:
    """For what sends no event when it changes. It returns after `timeout` all the same."""
    loop = asyncio.get_running_loop()
    ends = loop.time() + timeout
    while not condition() and loop.time() < ends:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
