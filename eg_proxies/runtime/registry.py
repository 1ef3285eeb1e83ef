"""All of this gateway's kernels, from the first launch until the gateway exits, and what they share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from logging import Logger

from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.context import Host, KernelOptions
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kube.api import Api
from eg_proxies.kube.retries import persistently
from eg_proxies.kube.watch import PodReflector
from eg_proxies.launch.launcher import Launcher
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.names import installation_label
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.pool.pool import Planner
from eg_proxies.pool.pools import WarmPools
from eg_proxies.pool.waiting_pod import Cluster
from eg_proxies.runtime.orphans import Sweeper
from eg_proxies.runtime.stray_saves import StraySaves
from eg_proxies.saves.kernel_saves import KernelSaves
from eg_proxies.saves.stores import SaveStores
from eg_proxies.sessions.lock import KernelLock, Locks
from eg_proxies.sessions.record import KernelRecord, StoredSession, StoreError
from eg_proxies.sessions.store import SessionStore
from eg_proxies.sessions.sync import poll_sessions
from eg_proxies.telemetry.history import History
from eg_proxies.telemetry.recorder import Recorder
from eg_proxies.telemetry.spans import RENEW_EVERY

SAMPLE_WAIT = 1.0  # a kernel that answers later is shown with its last sample
KERNELS_AT_ONCE = 20  # so that sampling thousands does not hold up the event loop
EXIT_WAIT = 18.0  # which stays inside the chart's 30 s of grace


class KernelRegistry:
    """`operator` and `namespace` are the gateway's own. `store` is None without session persistence."""

    def __init__(
        self,
        log: Logger,
        operator: Settings,
        api: Api,
        launcher: Launcher,
        history: History,
        store: SessionStore | None,
        saves: SaveStores,
        namespace: str,
        on_finished: Callable[[str], None],
        planner: Planner | None = None,
    ) -> None:
        self._log = log
        self._api = api
        self._history = history
        self._store = store
        self.saves, saves.kernels = saves, self
        self._namespace = namespace
        self._on_finished = on_finished
        self._operator = operator
        self._installation = installation_label(operator.gateway.installation, namespace)
        self._sweeper: Sweeper | None = None
        self._closing = False
        self.reflector = PodReflector(api, log, launcher.spot_notices.began)
        launcher.spot_notices.on_notice = self.reflector.note_spot_notices
        launcher.spot_notices.listen()  # now, so that the first start need not wait to learn the gateway's rights
        self.pools = WarmPools(
            Cluster(log, api, launcher, self.reflector, namespace), planner and partial(self._plan_pool, planner)
        )
        self._launcher = replace(launcher, pool=self.pools)
        self.kernels: dict[str, Kernel] = {}  # those too that have ended, until nothing of them is left
        launcher.tasks.spawn(self._keep_metering())
        launcher.tasks.spawn(persistently()(launcher.gateway.pod))  # so that the first start need not wait for it
        self._locks = (
            Locks(log, launcher.clock, launcher.tasks, api, store, launcher.gateway, namespace) if store else None
        )
        if self._locks:
            launcher.tasks.spawn(self._locks.choose_at_start_up())
        if store and store.has_replicas:
            launcher.tasks.spawn(
                poll_sessions(store, lambda: {name: each.session for name, each in self.kernels.items()})
            )

    async def require_lock(self, timeout: float) -> None:
        """Raise a Refusal if a new kernel would be shared with replicas that could not be kept off it."""
        if self._locks:
            await self._locks.require(timeout)

    def add(self, options: KernelOptions, settings: Settings, record: KernelRecord, host: Host) -> Kernel:
        kernel_id, launcher, installation = options.kernel_id, self._launcher, self._installation
        if self._closing:
            raise Refusal("The gateway is stopping. Try again in a moment.", 503, Failure.CANCELLED)
        if kernel_id in self.kernels:
            raise Refusal(f"KERNEL_ID={kernel_id} is in use, by a kernel that is starting or being removed.", 409)
        store, clock = self._store, launcher.clock
        kernel = self.kernels[kernel_id] = Kernel(
            options,
            settings,
            record,
            host,
            log=self._log,
            clock=clock,
            tasks=launcher.tasks,
            api=self._api,
            launcher=launcher,
            installation=installation,
            recorder=self.recorder(kernel_id, record.user, options.kernelspec),
            store=store,
            lock=KernelLock(self._locks, kernel_id, installation) if self._locks else None,
            saves=KernelSaves(self.saves, launcher.gateway, installation, kernel_id, record.user),
            on_finished=lambda: self._remove(kernel_id),
        )
        self.reflector.add(kernel.pods)
        launcher.spot_notices.listen()
        return kernel

    def revive(self, options: KernelOptions, settings: Settings, stored: StoredSession, host: Host) -> Kernel:
        blank = KernelRecord(user=stored.record.user, namespace=stored.record.namespace)
        kernel = self.add(options, settings, blank, host)
        kernel.revive(stored)
        return kernel

    def start_sweep(self) -> None:
        """Begin to look for orphans and stray saves, unless a setting that cannot be read may have bounded that."""
        if self._operator.problem:
            return
        launcher, name = self._launcher, self._installation
        shared = self._log, launcher.clock, self._api, launcher.gateway, self._store
        saves = StraySaves(*shared, self.saves, name, self.kernels)
        self.saves.ledger(self._operator, name)  # so that its store is swept before any kernel saves
        if grace := self._operator.gateway.orphan_grace:
            self._sweeper = Sweeper(*shared, name, self._namespace, self.kernels, self.recorder, saves, grace)
            launcher.tasks.spawn(self._sweeper.run())

    async def close(self) -> None:
        """Start every deletion at once, those of launches in flight too."""
        self._closing = True
        closing = [self.pools.close(), *(kernel.close() for kernel in self.kernels.values())]
        _, late = await asyncio.wait(list(map(self._launcher.tasks.spawn, closing)), timeout=EXIT_WAIT)
        if late:
            self._log.warning("eg-proxies exits with %d deletions unconfirmed.", len(late))
        await asyncio.gather(self._history.flush(2), self.saves.flush(2))
        self._launcher.tasks.cancel()
        self.reflector.close()
        self._launcher.spot_notices.close()
        self._api.close()

    def recorder(self, kernel_id: str, user: str, kernelspec: str) -> Recorder:
        return Recorder(self._launcher.clock, self._history, self._launcher.metrics, kernel_id, user, kernelspec)

    def users_of_saves(self) -> dict[str, str]:
        return _users_of_saves(kernel.record for kernel in self.kernels.values())

    async def users_of_saves_elsewhere(self) -> dict[str, str]:
        with suppress(StoreError):
            if self._store and self._store.has_replicas:
                sessions = await self._store.read_all(but=set(self.kernels))
                return _users_of_saves(stored.record for stored in sessions.values())
        return {}

    async def sample_memory(self, *, of_all: bool = False) -> None:
        """A kernel that has never been sampled has run no cell here, and asking it would cost another socket."""
        watches = (kernel.memory async for kernel in self._in_slices() if of_all or kernel.memory.latest)
        if samples := [task async for watch in watches if (task := watch.sample())]:
            await asyncio.wait(samples, timeout=SAMPLE_WAIT)

    async def renew_usage(self) -> None:
        async for kernel in self._in_slices():
            kernel.meter.renew()

    async def _keep_metering(self) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            await self.sample_memory()
            await self.renew_usage()

    async def _in_slices(self) -> AsyncIterator[Kernel]:
        for number, kernel in enumerate(list(self.kernels.values()), 1):
            yield kernel
            if number % KERNELS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _plan_pool(self, planner: Planner, kernelspec: str) -> Plan | None:
        """The sweep must look where a killed gateway had this pool, even before a kernel runs there."""
        if (plan := await planner(kernelspec)) and self._sweeper and not plan.placement.owns_namespace:
            self._sweeper.pool_namespaces.add(plan.placement.namespace)
        return plan

    def _remove(self, kernel_id: str) -> None:
        self.reflector.remove(self.kernels.pop(kernel_id).pods)
        self._on_finished(kernel_id)


def _users_of_saves(records: Iterable[KernelRecord]) -> dict[str, str]:
    return {save.name: record.user for record in records for save in record.saves}
