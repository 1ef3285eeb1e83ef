"""Keeps other replicas off a kernel while this one acts on it."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace

from eg_proxies.kube.api import Api
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.lock import ConfigMapLock, Held, Holder
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import StoredSession
from eg_proxies.sessions.store import SessionStore

CLOCK_SKEW = 5.0  # between replicas: a holder stops trusting its lock this long before it expires


class KernelLock:
    """A ConfigMap, or a field of the kernel's session. Whoever takes the lock honours both.

    The field serves where the gateway may not create ConfigMaps, and for a renewal, since it may not change one.
    """

    def __init__(
        self,
        clock: Clock,
        api: Api,
        store: SessionStore,
        gateway: ThisGateway,
        kernel_id: str,
        config_map: ConfigMapLock,
    ) -> None:
        self._clock = clock
        self._api = api
        self._store = store
        self._gateway = gateway
        self._kernel_id = kernel_id
        self._config_map = config_map
        self._token = ""
        self._unreleased: set[str] = set()  # the tokens of attempts, whose requests may land even if they are given up
        self._in_session = False  # whether one of those may be
        self._expires = 0.0

    @property
    def time_left(self) -> float:
        return max(0, self._expires - CLOCK_SKEW - self._clock())

    def begin_attempt(self) -> None:
        """Whatever was held before no longer counts, and `take` breaks it."""
        self._token, self._expires = uuid.uuid4().hex, 0
        self._unreleased.add(self._token)

    async def take(self, seconds: float) -> None:
        """Raises a retryable ApiError, such as Held, or a StoreError."""
        identity = await self._gateway.identity()
        wanted = self._holder(identity, seconds)
        if holder := await self._config_map.take(wanted, self._clock(), identity):
            stored = await self._store.read(self._kernel_id)
            if stored and stored.lock and not await stored.lock.is_stale(self._api, self._clock(), identity):
                raise Held(stored.lock)
            self._expires = holder.expires
        else:
            await self._take_in_session(wanted, identity)
            self._expires = wanted.expires

    async def renew(self, seconds: float) -> None:
        """It counts only if it is stored before the lock has run out. Raises as `take` does."""
        identity = await self._gateway.identity()
        await self._take_in_session(wanted := self._holder(identity, seconds), identity)
        if self.time_left:
            self._expires = wanted.expires

    def releaser(self) -> Callable[[], Awaitable[None]]:
        """A call that undoes every attempt so far, and no later one. It raises ApiError or StoreError."""
        tokens = frozenset(self._unreleased)

        def unlock(found: StoredSession | None) -> StoredSession | None:
            return replace(found, lock=None) if found and found.lock and found.lock.token in tokens else None

        async def release() -> None:
            if self._token in tokens:
                self._expires = 0
            if self._in_session:
                await self._store.update(self._kernel_id, unlock)
            await self._config_map.release(tokens)
            self._unreleased -= tokens
            self._in_session &= bool(self._unreleased)

        return release

    def _holder(self, identity: GatewayIdentity, seconds: float) -> Holder:
        return Holder(self._token, identity.address, identity.pod, self._clock() + seconds + CLOCK_SKEW)

    async def _take_in_session(self, wanted: Holder, identity: GatewayIdentity) -> None:
        stale: Holder | None = None
        self._in_session = True

        def lock(found: StoredSession | None) -> StoredSession | None:
            free = found and (found.lock in (None, stale) or (found.lock and found.lock.token == wanted.token))
            return replace(found, lock=wanted) if found and free else None

        while (stored := await self._store.update(self._kernel_id, lock)) and stored.lock and stored.lock != wanted:
            if not await stored.lock.is_stale(self._api, self._clock(), identity):
                raise Held(stored.lock)
            stale = stored.lock
