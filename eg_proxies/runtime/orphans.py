"""Removes the pods and namespaces of gateways that are provably gone. Whatever cannot be read is kept."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from logging import Logger

from eg_proxies.config.settings import KernelSettings
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.deletion import PodDeletion, delete_unclaimed
from eg_proxies.kube.gateways import ThisGateway, is_gone
from eg_proxies.kube.lock import LOCK_LABEL, Holder
from eg_proxies.kube.namespaces import remove_namespace
from eg_proxies.kube.objects import remove_companions
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.manifests.names import GATEWAY_LABEL, INSTALLATION_LABEL, POOL_LABEL
from eg_proxies.manifests.ownership import GatewayIdentity, read_owner, read_user_and_kernelspec
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.tasks import log_unexpected, warning_once, within
from eg_proxies.model.types import Clock, Json
from eg_proxies.runtime.stray_saves import StraySaves
from eg_proxies.sessions.record import PODLESS, State, StoredSession, StoreError
from eg_proxies.sessions.store import SessionStore
from eg_proxies.telemetry.recorder import Recorder

MAX_PAUSE = 150.0


class Sweeper:
    """For one installation. `recorder` takes a kernel's id, its user and its kernelspec."""

    def __init__(
        self,
        log: Logger,
        clock: Clock,
        api: Api,
        gateway: ThisGateway,
        store: SessionStore | None,
        installation: str,
        namespace: str,
        own: Mapping[str, Kernel],
        recorder: Callable[[str, str, str], Recorder],
        saves: StraySaves,
        grace: float,
    ) -> None:
        self.saves = saves
        self.pool_namespaces: set[str] = set()
        self._log = log
        self._clock = clock
        self._api = api
        self._gateway = gateway
        self._store = store
        self._label = f"{INSTALLATION_LABEL}={installation}"
        self._namespace = namespace
        self._own = own
        self._recorder = recorder
        self._grace = grace
        self._since: dict[str, float] = {}  # when each orphan was first seen to be one
        self._warn_once = warning_once(log)

    async def run(self) -> None:
        while True:
            try:
                await self._sweep()
                with suppress(asyncio.TimeoutError):  # a store that hangs must not end the sweep for pods
                    await within(MAX_PAUSE, self.saves.sweep(self._grace))
            except (ApiError, StoreError) as error:
                self._since.clear()
                self._log.debug("eg-proxies could not look for orphans: %s", error)
            except Exception as error:  # such as an object that someone has edited, which must not end all sweeping
                log_unexpected(self._log, "looking for orphans", error)
            await asyncio.sleep(min(max(self._grace / 4, 1), MAX_PAUSE))

    async def _sweep(self) -> None:
        gone: dict[GatewayIdentity, bool] = {}
        since, self._since = self._since, {}
        for kernel_id, objects in (await self._others_objects()).items():
            owners = {read_owner(metadata) for metadata in objects}
            for owner in owners - gone.keys():
                gone[owner] = await is_gone(self._api, owner.address, owner.pod, await self._gateway.identity())
            if not all(gone[owner] for owner in owners):
                continue
            if POOL_LABEL in objects[0]["labels"]:  # it holds nobody's work, and only its own gateway could use it
                with suppress(ApiError):
                    await delete_unclaimed(self._api, objects[0])
            elif await self._is_unclaimed(kernel_id, owners):
                self._since[kernel_id] = since.get(kernel_id, self._clock())
                if self._clock() - self._since[kernel_id] >= self._grace:
                    with suppress(ApiError):  # the next sweep tries again
                        await self._remove(kernel_id, objects)
        if self._store:
            await self._remove_expired_locks()
            with suppress(StoreError):  # the next sweep tries again
                await self._revive_neglected(self._store)

    async def _others_objects(self) -> dict[str, list[Json]]:
        selector = f"kernel_id,{self._label},{GATEWAY_LABEL},{GATEWAY_LABEL}!={self._gateway.instance}"
        found = await self._allowed(path("pods"), selector)
        if found is None:
            namespaces = {
                self._namespace,
                *self.pool_namespaces,
                *(kernel.record.namespace for kernel in self._own.values()),
            }
            lists = [await self._allowed(path("pods", namespace), selector) for namespace in namespaces]
            found = [item for items in lists for item in items or ()]
        kernels = defaultdict(list)
        for item in found + (await self._allowed(path("namespaces"), selector) or []):
            if "deletionTimestamp" not in item["metadata"]:
                kernels[item["metadata"]["labels"]["kernel_id"]].append(item["metadata"])
        return {kernel_id: objects for kernel_id, objects in kernels.items() if kernel_id not in self._own}

    async def _allowed(self, where: str, selector: str) -> list[Json] | None:
        try:
            return await self._api.items(where, selector)
        except ApiError as error:
            if error.retryable:
                raise
        return None

    async def _is_unclaimed(self, kernel_id: str, owners: set[GatewayIdentity]) -> bool:
        if kernel_id in self._own:
            return False
        if self._store is None:
            return not any(owner.persists for owner in owners)  # a store that this gateway cannot read may list it
        return not await self._revive(self._store, kernel_id)

    async def _revive(self, store: SessionStore, kernel_id: str) -> bool:
        """Load a kernel whose gateway has gone, so that its idle timeout applies.

        Returns whether the store lists it, or may.
        """
        try:
            return await store.revive(kernel_id)
        except StoreError as error:
            self._warn_once(f"kernel {kernel_id} is kept, though its gateway is gone: {error}.")
            return True

    async def _revive_neglected(self, store: SessionStore) -> None:
        """Load the kernels that are overdue by their sessions. One with no pod may have nothing else to be found by."""
        for kernel_id, stored in (await store.read_all(but=set(self._own))).items():
            if kernel_id not in self._own and 0 < _due_at(stored) < self._clock() - self._grace:
                await self._revive(store, kernel_id)

    async def _remove(self, kernel_id: str, objects: list[Json]) -> None:
        recorder = self._recorder(kernel_id, *read_user_and_kernelspec(objects[0]))
        marked = {metadata["uid"] for metadata in objects}
        for namespace in {metadata["namespace"] for metadata in objects if "namespace" in metadata}:
            where = path("sparkapplications", namespace)
            for item in await self._allowed(where, f"kernel_id={kernel_id},{self._label}") or ():
                await self._api.delete(f"{where}/{item['metadata']['name']}", item["metadata"]["uid"])
            cache = PodCache(self._api, namespace, kernel_id, lambda: None)
            await cache.refresh()
            pods = [pod for pod in cache.present() if pod.uid in marked and pod.is_kernel]
            await PodDeletion(cache, lambda pod: pod.uid in marked).request()
            for pod in pods:
                recorder.pod_ended(_orphaned("this pod"), pod)
            with suppress(ApiError):  # rights to pods need not extend to these
                await remove_companions(self._api, namespace, kernel_id)
        for name in (metadata["name"] for metadata in objects if "namespace" not in metadata):
            if why := await remove_namespace(self._api, name, kernel_id, with_claims=False):
                self._warn_once(f"orphaned namespace {name} is kept: {why}.")
            elif len(objects) == 1:
                recorder.forgotten(_orphaned(f"namespace {name}"))

    async def _remove_expired_locks(self) -> None:
        where, now = path("configmaps", self._namespace), self._clock()
        items = await self._allowed(where, f"{LOCK_LABEL},{self._label}") or []
        for item in items:
            if (holder := Holder.read(item["data"])).expires < now and holder.renewed_by(items).expires < now:
                await self._api.delete(f"{where}/{item['metadata']['name']}", item["metadata"]["uid"])


def _due_at(stored: StoredSession) -> float:
    """When a gateway that had this kernel would have acted on it at the latest, or 0 if that is not known."""
    record = stored.record
    if record.state in PODLESS:
        return record.since + KernelSettings().suspend_timeout if stored.forget_at is None else stored.forget_at
    # A restart or a DELETE may have been cut short.
    return 0 if record.state is State.RUNNING else max(record.since, stored.last_active) + record.launch_timeout


def _orphaned(what: str) -> Termination:
    return Termination(Cause.ORPHANED, f"Orphaned: {what} was deleted, because its gateway is gone.")
