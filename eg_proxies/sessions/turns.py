"""A replica's turn at a kernel: it takes the lock, reads the session afresh, acts, saves, and gives the lock back."""

import asyncio
from contextlib import suppress

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.retries import persistently
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, is_set_within, within
from eg_proxies.sessions.lock import KernelLock
from eg_proxies.sessions.record import StoreError, UnreadableSessionError
from eg_proxies.sessions.sync import SessionSync

MARGIN = 30.0  # on top of what the steps of an operation are allowed
RELEASE_WAIT = 1.0


class Turns:
    """Until its session is open, no other replica can know the kernel, and it is always this one's turn."""

    def __init__(self, tasks: Tasks, session: SessionSync, lock: KernelLock | None, patience: float) -> None:
        self._tasks = tasks
        self._session = session
        self._lock = lock
        self.patience = patience  # how long a turn is waited for
        self._active = False
        self._releasing: asyncio.Task[None] | None = None

    @property
    def is_exclusive(self) -> bool:
        if not (self._lock and self._session.is_open):
            return True
        return self._active and self._lock.time_left > 0 and not self._session.is_behind

    async def begin(self, seconds: float, patience: float) -> bool:
        """Returns whether the store holds the session. `end` must follow, even if this raises its Refusal."""
        assert self._lock
        lock, trouble = self._lock, ["the Kubernetes API server or the session store does not answer"]

        async def attempt() -> bool:
            try:
                await lock.take(seconds + MARGIN)
                return await self._session.read()
            except UnreadableSessionError as error:
                raise _unchecked(str(error)) from None
            except StoreError as error:
                raise ApiError(503, str(error)) from None

        self._active = False
        await self.released(RELEASE_WAIT)
        lock.begin_attempt()
        try:
            found: bool = await within(patience, persistently(lambda error: trouble.append(str(error)))(attempt))
        except asyncio.TimeoutError:
            raise _unchecked(trouble[-1]) from None
        self._active = True
        return found

    async def extend(self, seconds: float) -> None:
        """Make sure of the turn for that long. Raises a Refusal if another replica has acted meanwhile."""
        if self._lock and self._session.is_open and self._lock.time_left < seconds:
            await self.begin(2 * seconds, self.patience)
        if self._session.is_behind or self._session.ended_elsewhere:
            raise Refusal("Another replica of the gateway has acted on this kernel meanwhile.", 409, Failure.SESSION)

    def end(self) -> None:
        self._active = False
        if self._lock and self._lock.token:
            self._releasing = self._tasks.spawn(self._release(self._lock, self._lock.token))

    async def released(self, timeout: float | None) -> None:
        if self._releasing and not self._releasing.done():
            await asyncio.wait([self._releasing], timeout=timeout)

    async def _release(self, lock: KernelLock, token: str) -> None:
        """Only once the session is saved, or the next replica would take a new pod for a stray and delete it."""

        async def attempt() -> None:
            try:
                await lock.release(token)
            except StoreError as error:
                raise ApiError(503, str(error)) from None

        await is_set_within(self._session.saved, lock.time_left)
        with suppress(ApiError):
            await persistently()(attempt)


def _unchecked(why: str) -> Refusal:
    return Refusal(f"This kernel's session cannot be checked: {why}.", 503, Failure.SESSION)
