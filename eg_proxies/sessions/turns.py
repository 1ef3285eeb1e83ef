"""A replica's turn at a kernel: it takes the lock, reads the session afresh, acts, saves, and gives the lock back.

A turn guarantees that a gateway acts on the newest record, and that the next one finds what it has done. So the lock is
given back only once the session is saved, and a turn whose lock has run out must be taken again before it goes on. The
lock always expires, since its holder may be killed. `lock.py` has the kinds of lock, and `sync.py` the writes.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.lock import Held
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, is_set_within, within
from eg_proxies.sessions.lock import KernelLock
from eg_proxies.sessions.record import StoreError, UnreadableSessionError
from eg_proxies.sessions.sync import SAVE_DELAY, SessionSync

T = TypeVar("T")

MARGIN = 30.0  # on top of what the steps of an operation are allowed
RELEASE_WAIT = 1.0
RENEW_AT = 60.0  # how much of its lock is left when a long launch renews it
TIME_TO_STOP = 5.0  # how much is left when it gives up instead
LATE_WRITE = 2 * SAVE_DELAY  # for a replica whose lock ran out only because the store would not take its last write


class NoTurn(Refusal):
    def __init__(self, why: Exception) -> None:
        super().__init__(f"This kernel's session cannot be checked: {why}.", 503, Failure.SESSION)
        self.is_held = isinstance(why, Held)  # by a replica that is at work, so that waiting will help


class Turns:
    """Until its session is open, no other replica can know the kernel, and it is always this one's turn."""

    def __init__(
        self,
        tasks: Tasks,
        session: SessionSync,
        lock: KernelLock | None,
        patience: Callable[[], float],
        slack: Callable[[], float],
    ) -> None:
        self._tasks = tasks
        self._session = session
        self._lock = lock
        self._patience = patience
        self._slack = slack
        self._active = False
        self._releasing: asyncio.Task[None] | None = None
        session.lock = lock

    @property
    def patience(self) -> float:
        """How long a turn is waited for."""
        return self._patience()

    @property
    def is_exclusive(self) -> bool:
        """True while no other replica can be acting on the kernel."""
        if not (self._lock and self._session.is_open):
            return True
        return self._active and self._lock.time_left > 0 and not self._session.is_behind

    async def begin(self, seconds: float, patience: float) -> bool:
        """Take the lock, read the session, and return whether the store holds it.

        `end` must follow, even if this raises its Refusal.
        """
        assert self._lock
        lock = self._lock

        async def take_and_read() -> bool:
            await lock.take(seconds + MARGIN)
            found = await self._session.read()
            if self._session.is_left_in_transition:
                await asyncio.sleep(LATE_WRITE)
                return await self._session.read()
            return found

        self._active = False
        await self.released(RELEASE_WAIT)
        lock.begin_attempt()
        found = await _insist(patience, take_and_read, self._slack)
        self._active = True
        return found

    async def extend(self, seconds: float) -> None:
        """Make sure of the turn for that long. Raises a Refusal if another replica has acted meanwhile."""
        if (lock := self._lock) and self._session.is_open:
            if 0 < lock.time_left < seconds:
                await _insist(self.patience, partial(lock.renew, 2 * seconds + MARGIN))
            if not lock.time_left:
                await self.begin(2 * seconds, self.patience)
        if self._session.is_behind or self._session.ended_elsewhere:
            raise Refusal("Another replica of the gateway has acted on this kernel meanwhile.", 409, Failure.SESSION)

    async def keep(self) -> None:
        """Renew the turn until this is cancelled. Raises a Refusal, before the lock runs out, if that fails.

        A wake may take many minutes, and a lock that long would outlast a replica that dies holding it.
        """
        while (lock := self._lock) and self._session.is_open:
            await asyncio.sleep(lock.time_left - RENEW_AT)
            await _insist(lock.time_left - TIME_TO_STOP, partial(lock.renew, RENEW_AT + MARGIN))
            await self.extend(0)

    def end(self) -> None:
        """End the turn. The lock is given back in the background."""
        self._active = False
        if self._releasing:  # the new release task also frees the earlier tokens
            self._releasing.cancel()
        if self._lock and self._session.is_open:
            self._releasing = self._tasks.spawn(self._release(self._lock.releaser(), self._lock.time_left))

    async def released(self, timeout: float | None) -> None:
        if self._releasing and not self._releasing.done():
            await asyncio.wait([self._releasing], timeout=timeout)

    async def _release(self, release: Callable[[], Awaitable[None]], time_left: float) -> None:
        """Give the lock back once the session is saved, or another replica would delete a new pod as a stray."""
        await is_set_within(self._session.saved, time_left)
        with suppress(Refusal):
            await _insist(None, release)


async def _insist(
    patience: float | None, step: Callable[[], Awaitable[T]], slack: Callable[[], float] = lambda: 0
) -> T:
    """Repeat `step` through a lock that is held, and through failures of the API server or the store."""
    trouble = ApiError(0, "the Kubernetes API server or the session store does not answer")

    async def attempt() -> T:
        try:
            return await step()
        except UnreadableSessionError as error:
            raise NoTurn(error) from None
        except StoreError as error:
            raise ApiError(503, str(error)) from None

    def note(error: ApiError) -> None:
        nonlocal trouble
        trouble = error

    try:
        return await within(patience, persistently(note, any_error)(attempt), slack)
    except asyncio.TimeoutError:
        raise NoTurn(trouble) from None
