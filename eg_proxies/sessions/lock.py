"""Keeps other replicas off a kernel while this one acts on it."""

import uuid
from dataclasses import replace

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.lock import ConfigMapLock, Held, Holder
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import StoredSession
from eg_proxies.sessions.store import SessionStore

CLOCK_SKEW = 5.0  # between replicas: a holder stops trusting its lock this long before it expires


class KernelLock:
    """A ConfigMap, or a field of the kernel's session where the gateway may not create ConfigMaps."""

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
        self._in_session = False
        self._expires = 0.0
        self.token = ""  # of the latest attempt, whose request may land even if the attempt is given up

    @property
    def time_left(self) -> float:
        return max(0, self._expires - CLOCK_SKEW - self._clock())

    def begin_attempt(self) -> None:
        """Whatever was held before no longer counts. `take` breaks it, which is also how a lock is renewed."""
        self.token, self._expires = uuid.uuid4().hex, 0

    async def take(self, seconds: float) -> None:
        """Raises a retryable ApiError, such as Held, or a StoreError."""
        identity = await self._gateway.identity()
        wanted = Holder(self.token, identity.address, identity.pod, self._clock() + seconds + CLOCK_SKEW)
        try:
            self._in_session = False
            self._expires = (await self._config_map.take(wanted, self._clock(), identity)).expires
        except ApiError as error:
            if error.retryable:
                raise
            self._in_session = True
            await self._take_in_session(wanted, identity)
            self._expires = wanted.expires

    async def release(self, token: str) -> None:
        """Raises ApiError or StoreError."""

        def unlock(found: StoredSession | None) -> StoredSession | None:
            return replace(found, lock=None) if found and found.lock and found.lock.token == token else None

        if token == self.token:
            self._expires = 0
        if self._in_session:
            await self._store.update(self._kernel_id, unlock)
        else:
            await self._config_map.release(token)

    async def _take_in_session(self, wanted: Holder, identity: GatewayIdentity) -> None:
        stale: Holder | None = None

        def lock(found: StoredSession | None) -> StoredSession | None:
            free = found and (found.lock in (None, stale) or (found.lock and found.lock.token == wanted.token))
            return replace(found, lock=wanted) if found and free else None

        while (stored := await self._store.update(self._kernel_id, lock)) and stored.lock and stored.lock != wanted:
            if not await stored.lock.is_stale(self._api, self._clock(), identity):
                raise Held(stored.lock)
            stale = stored.lock
