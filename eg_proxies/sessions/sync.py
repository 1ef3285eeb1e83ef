"""One kernel's persisted session, which other replicas read and write too. Without persistence this does nothing."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from eg_proxies.config.settings import Settings
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.gateway.session_store import StoreError
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.lock import ConfigMapLock
from eg_proxies.kube.retries import persistently
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import KEY, PODLESS, KernelRecord, State, read_stored

SAVE_DELAY = 1.0  # how stale the stored idle clock may be
PODLESS_CHECK = 15.0  # a kernel with no pod has nothing else to show that another replica deleted it
LEASE_MARGIN = 30.0


class SessionSync:
    """`on_ended` is called when another replica turns out to have ended the kernel."""

    def __init__(
        self, services: Services, seat: KernelManagerAdapter, stored: KernelRecord, on_ended: Callable[[], object]
    ) -> None:
        self._services = services
        self._seat = seat
        self._stored = stored
        self._on_ended = on_ended
        self._saving: asyncio.Future[None] | None = None
        self._checking: asyncio.Future[None] | None = None
        self._saved_use = (stored.last_active, stored.busy)
        self._listed = True  # whether the store held the session at our last turn or write
        self._unsaved = False  # a change that the store has yet to take
        self._trouble = ""

    @property
    def on(self) -> bool:
        return self._services.sessions.persistent

    @asynccontextmanager
    async def turn(self, settings: Settings, launch_timeout: float, patience: float) -> AsyncIterator[Json | None]:
        """Keep other replicas off this kernel, and yield its session as it is now. Raises a Refusal past `patience`."""
        leases: list[ConfigMapLock] = []

        async def enter() -> Json | None:
            if not leases:
                namespaces = [self._services.site.namespace, self._stored.namespace]
                seconds = (settings.deletion_timeout or 300) + launch_timeout + LEASE_MARGIN
                maker, installation = await self._services.maker(), self._services.installation(settings)
                leases.append(
                    ConfigMapLock(self._services.api, self._seat.kernel_id, namespaces, maker, installation, seconds)
                )
            try:
                await leases[0].take()
            except ApiError as error:
                if error.retryable:
                    raise
                self._services.warn_once(
                    f"replicas cannot lock a kernel without the right to create ConfigMaps ({error.status})."
                )
            try:
                found = await self._services.sessions.read(self._seat.kernel_id)
            except StoreError as error:
                raise ApiError(503, str(error)) from None
            self._listed = found is not None
            return found

        try:
            try:
                session: Json | None = await asyncio.wait_for(persistently(self._note)(enter), patience)
            except asyncio.TimeoutError:
                why = self._trouble or "the Kubernetes API server or the session store does not answer"
                raise Refusal(f"This kernel's session cannot be checked: {why}.", 503, "session") from None
            yield session
        finally:
            self._trouble = ""
            for lease in leases:  # a brief wait, so that our own next turn does not meet it
                release = self._services.spawn(self._release(lease))
                await asyncio.wait([release], timeout=1)

    async def save(self) -> None:
        """After a change that other replicas must follow. A store that fails is tried again in the background."""
        self._stored.generation += 1
        if not (self.on and self._seat.registered):  # EG writes the first session, once the start has succeeded
            return
        try:
            theirs = await self._read()
            if self._is_over(theirs):  # a DELETE does not wait long for its turn, and must not be undone
                self._on_ended()
                return
            if theirs:
                self._stored.generation = max(self._stored.generation, theirs.generation + 1)
            await self._write()
        except StoreError as error:
            self._services.log.warning("eg-proxies could not save kernel %s: %s.", self._seat.kernel_id, error)
            self._unsaved = True

    def save_use_soon(self) -> None:
        if not self.on:
            return
        if self._saving is None or self._saving.done():
            self._saving = self._services.spawn(self._save_use_while_it_changes())
        if self._podless and (self._checking is None or self._checking.done()):
            self._checking = self._services.spawn(self._check_while_podless())

    def stop(self) -> None:
        for task in (self._saving, self._checking):
            if task:
                task.cancel()

    async def save_use(self) -> None:
        """Store the idle clock, unless another replica has stored something newer."""
        use = self._use()
        with suppress(StoreError):
            theirs = await self._read()
            newest = theirs and (theirs.generation, theirs.last_active) <= (self._stored.generation, use[0])
            # With no lock held, a state that we only presume must not be written.
            if newest and not self._is_over(theirs) and (self._unsaved or self._stored.state is State.RUNNING):
                await self._write()
            self._saved_use, self._unsaved = use, False

    async def _save_use_while_it_changes(self) -> None:
        await asyncio.sleep(SAVE_DELAY)
        while self._unsaved or self._use() != self._saved_use:
            await self.save_use()
            await asyncio.sleep(SAVE_DELAY)

    async def _check_while_podless(self) -> None:
        await asyncio.sleep(PODLESS_CHECK)
        while self._podless:
            with suppress(StoreError):
                if self._is_over(await self._read()) and self._podless:
                    self._on_ended()
            await asyncio.sleep(PODLESS_CHECK)

    @property
    def _podless(self) -> bool:
        return self._stored.state in PODLESS

    def _is_over(self, theirs: KernelRecord | None) -> bool:
        return theirs.state is State.ENDED if theirs else self._listed or self._stored.state is State.ENDED

    def _use(self) -> tuple[float, bool]:
        snapshot = self._seat.process_info()[KEY]
        return snapshot["last_active"], snapshot["busy"]

    async def _read(self) -> KernelRecord | None:
        session = await self._services.sessions.read(self._seat.kernel_id)
        return read_stored(session["process_info"]) if session else None

    async def _write(self) -> None:
        seat = self._seat
        await self._services.sessions.write(seat.kernel_id, seat.connection_info(), seat.process_info())
        self._listed, self._unsaved = True, False

    async def _release(self, lease: ConfigMapLock) -> None:
        with suppress(ApiError):
            await persistently()(lease.release)

    def _note(self, error: ApiError) -> None:
        self._trouble = str(error)
