"""Guarantees that at most one gateway acts on a kernel at a time, and so that a kernel never has two pods.

Gateways that took different kinds of lock would not keep each other out. So a gateway chooses one kind for all its
kernels, from facts that every replica shares, and never falls back to another:

- A store that reads and writes in one step holds the lock in the kernel's session. That needs no rights.
- Any other store needs a ConfigMap in the gateway's namespace (`kube/lock.py`).
- With neither, replicas are refused. A standalone gateway meets another only during a rolling update, so it makes do
  with the session.

A store or an API server that does not answer decides nothing, and is asked again. `turns.py` says when a lock is held.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from logging import Logger

from eg_proxies.kube.access import Right, is_allowed
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.lock import LOCK_VERBS, ConfigMapLock, Held, Holder
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import StoredSession, StoreError
from eg_proxies.sessions.store import SessionStore

CLOCK_SKEW = 5.0  # between replicas: a holder stops trusting its lock this long before it expires
WRITE_TIME = 60.0  # how long a lock lasts that is taken for one write, which is EG's timeout for a webhook
WRITE_PATIENCE = 2.0  # for taking that lock and for giving it back, since a change of the record may be waiting


class LockKind(Enum):
    SESSION = "in their sessions"
    CONFIG_MAP = "with ConfigMaps"
    UNSAFE_SESSION = "in their sessions, which cannot keep out a second gateway during a rolling update"


class NoLock(Refusal):
    def __init__(self, namespace: str) -> None:
        super().__init__(
            "Replicas of this gateway could not lock a kernel, and might give it two pods: the session store cannot "
            f"read and write in one step, and the gateway may not use ConfigMaps in namespace {namespace}. An operator "
            f"must grant it {', '.join(LOCK_VERBS)} on configmaps there, keep the sessions as files on a volume with "
            "working locks, or run one gateway with EG_AVAILABILITY_MODE=standalone.",
            503,
            Failure.SESSION,
        )


async def choose_lock(api: Api, namespace: str, *, is_atomic: bool, has_replicas: bool) -> LockKind:
    """Return the kind of lock for such a session store. Raises NoLock, or ApiError if that cannot be known now."""
    if is_atomic:
        return LockKind.SESSION
    right = Right("configmaps", LOCK_VERBS, namespace)
    if all(await asyncio.gather(*(is_allowed(api, verb, right) for verb in right.verbs))):
        return LockKind.CONFIG_MAP
    if has_replicas:
        raise NoLock(namespace)
    return LockKind.UNSAFE_SESSION


@dataclass
class Locks:
    """A gateway's choice of lock. Only a refusal is not final, so that mending the role needs no restart."""

    log: Logger
    clock: Clock
    tasks: Tasks
    api: Api
    store: SessionStore
    gateway: ThisGateway
    namespace: str
    chosen: LockKind | None = None

    async def kind(self) -> LockKind:
        """Return the choice, and make it if need be. Raises NoLock, or a retryable ApiError."""
        if self.chosen:
            return self.chosen
        try:
            is_atomic, has_replicas = await self.store.is_atomic(), self.store.has_replicas
            kind = await choose_lock(self.api, self.namespace, is_atomic=is_atomic, has_replicas=has_replicas)
        except (ApiError, StoreError) as error:  # even a 403, which is all that a restarting API server answers
            raise ApiError(503, str(error)) from None
        if not self.chosen:
            self.chosen = kind
            say = self.log.warning if kind is LockKind.UNSAFE_SESSION else self.log.info
            say("eg-proxies locks kernels %s.", kind.value)
        return self.chosen

    async def choose_at_start_up(self) -> None:
        try:
            await persistently()(self.kind)
        except NoLock as refusal:
            self.log.error("eg-proxies starts no kernels. %s", refusal)

    async def require(self, timeout: float) -> None:
        """Raise a Refusal unless a kernel that started now could be locked."""
        troubles = ["the Kubernetes API server or the session store does not answer"]
        try:
            await within(timeout, persistently(lambda error: troubles.append(str(error)))(self.kind))
        except asyncio.TimeoutError:
            why = f"The gateway cannot tell yet how to lock kernels: {troubles[-1]}. Try again in a moment."
            raise Refusal(why, 503, Failure.SESSION) from None


class KernelLock:
    """One kernel's lock, of the kind that its gateway has chosen."""

    def __init__(self, locks: Locks, kernel_id: str, installation: str) -> None:
        self._locks = locks
        self._clock = locks.clock
        self._kernel_id = kernel_id
        self._config_map = ConfigMapLock(locks.api, kernel_id, locks.namespace, installation)
        self._token = ""
        self._unreleased: set[str] = set()  # the tokens of attempts, whose requests may land even if they are given up
        self._expires = 0.0
        self._writing = asyncio.Lock()  # no turn begins or ends during a write that relies on the lock
        self._write_tokens: set[str] = set()  # like `_unreleased`, for the locks that were taken for such writes
        self._releasing: asyncio.Task[None] | None = None

    @property
    def time_left(self) -> float:
        return max(0, self._expires - CLOCK_SKEW - self._clock())

    @property
    def guards_writes(self) -> bool:
        """True if a write between turns must happen inside `for_write`."""
        return self._locks.chosen in (None, LockKind.CONFIG_MAP)

    def begin_attempt(self) -> None:
        """Choose a new token. Whatever was held before no longer counts, and `take` breaks it."""
        self._token, self._expires = uuid.uuid4().hex, 0
        self._unreleased.add(self._token)

    async def take(self, seconds: float) -> None:
        """Take the lock for that long. Raises an ApiError, such as Held, a StoreError or NoLock."""
        kind, identity = await self._locks.kind(), await self._locks.gateway.identity()
        async with self._writing:
            holder = self._holder(self._token, identity, seconds)
            if kind is LockKind.CONFIG_MAP:
                holder = await self._config_map.acquire(holder, self._clock(), identity)
            else:
                await self._take_in_session(holder, identity)
            self._expires = holder.expires

    async def renew(self, seconds: float) -> None:
        """Make the lock last that long from now, provided that this is stored before it has run out."""
        identity = await self._locks.gateway.identity()
        wanted = self._holder(self._token, identity, seconds)
        if await self._locks.kind() is LockKind.CONFIG_MAP:
            await self._config_map.renew(wanted)
        else:
            await self._take_in_session(wanted, identity)
        if self.time_left:
            self._expires = wanted.expires

    def releaser(self) -> Callable[[], Awaitable[None]]:
        """Return a call that undoes every attempt so far, and no later one. It raises ApiError or StoreError."""
        tokens = frozenset(self._unreleased)

        def unlock(found: StoredSession | None) -> StoredSession | None:
            return replace(found, lock=None) if found and found.lock and found.lock.token in tokens else None

        async def release() -> None:
            async with self._writing:
                if self._token in tokens:
                    self._expires = 0
            if self._locks.chosen is LockKind.CONFIG_MAP:
                await self._config_map.release(tokens)
            elif self._locks.chosen:
                await self._locks.store.update(self._kernel_id, unlock)
            self._unreleased -= tokens

        return release

    @asynccontextmanager
    async def for_write(self) -> AsyncIterator[None]:
        """Keep other replicas from changing the session between the read and the write that this block makes.

        It tries once, briefly, and raises ApiError, NoLock or TimeoutError if the write has to wait.
        """
        locks = self._locks
        if await within(WRITE_PATIENCE, locks.kind(), locks.api.slack) is not LockKind.CONFIG_MAP:
            yield
            return
        identity = await within(WRITE_PATIENCE, locks.gateway.identity(), locks.api.slack)
        if self._unreleased and not self.time_left:
            raise ApiError(503, "a turn is beginning or ending")
        async with self._writing:
            if self.time_left:
                yield
                return
            wanted = self._holder(uuid.uuid4().hex, identity, WRITE_TIME)
            self._write_tokens.add(wanted.token)
            try:
                await within(WRITE_PATIENCE, self._config_map.acquire(wanted, self._clock(), identity), locks.api.slack)
                yield
            finally:
                if self._releasing:
                    self._releasing.cancel()
                self._releasing = locks.tasks.spawn(self._release_writes(frozenset(self._write_tokens)))
        await asyncio.wait([self._releasing], timeout=WRITE_PATIENCE)  # the gateway may be about to exit

    async def _release_writes(self, tokens: frozenset[str]) -> None:
        with suppress(asyncio.TimeoutError):  # they have expired by then
            await within(WRITE_TIME, persistently(when=any_error)(self._config_map.release, tokens))
        self._write_tokens -= tokens

    def _holder(self, token: str, identity: GatewayIdentity, seconds: float) -> Holder:
        return Holder(token, identity.address, identity.pod, self._clock() + seconds + CLOCK_SKEW)

    async def _take_in_session(self, wanted: Holder, identity: GatewayIdentity) -> None:
        stale: Holder | None = None
        store = self._locks.store

        def lock(found: StoredSession | None) -> StoredSession | None:
            free = found and (found.lock in (None, stale) or (found.lock and found.lock.token == wanted.token))
            return replace(found, lock=wanted) if found and free else None

        while (stored := await store.update(self._kernel_id, lock)) and stored.lock and stored.lock != wanted:
            if not await stored.lock.is_stale(self._locks.api, self._clock(), identity):
                raise Held(stored.lock)
            stale = stored.lock
