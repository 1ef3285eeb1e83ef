"""Waiting for a kernel's state to change, and calling work off when it does."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.tasks import is_set_within

T = TypeVar("T")

Condition = Callable[[], object]


class CalledOff(ExpectedError):
    """The work was called off, and the event that it is part of goes on."""


class Changes:
    """Whoever changes the state calls `notify`, which checks every condition that is being waited for."""

    def __init__(self) -> None:
        self._watches: dict[Callable[[], object], Condition] = {}

    def notify(self) -> None:
        for react, condition in list(self._watches.items()) if self._watches else ():
            if condition() and self._watches.pop(react, None):
                react()

    async def until(self, condition: Condition, timeout: float | None) -> bool:
        """Wait for the condition, and return whether it came true in time."""
        met = asyncio.Event()
        with self._watching(condition, met.set):
            return await is_set_within(met, timeout)

    async def unless(self, condition: Condition, work: Coroutine[Any, Any, T]) -> T:
        """Return the work's result, or raise CalledOff if the condition comes true first.

        The work takes no further step once that has happened, and may still wait while it cleans up. A cancel scope
        gives neither, so the work runs in a task.
        """
        task = asyncio.ensure_future(work)
        try:
            with self._watching(condition, task.cancel):
                await asyncio.wait([task])
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)
        if task.cancelled():
            raise CalledOff
        return task.result()

    @contextmanager
    def _watching(self, condition: Condition, react: Callable[[], object]) -> Iterator[None]:
        self._watches[react] = condition
        try:
            self.notify()
            yield
        finally:
            self._watches.pop(react, None)
