"""Removes the pods and namespaces of gateways that are provably gone. Whatever cannot be read is kept."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from eg_proxies.config.settings import Settings
from eg_proxies.gateway.session_store import StoreError
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.deletion import PodDeletion
from eg_proxies.kube.gateways import is_gone
from eg_proxies.kube.lock import LOCK_LABEL, expired
from eg_proxies.kube.namespaces import remove_namespace
from eg_proxies.kube.objects import remove_companions
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.manifests.names import GATEWAY_LABEL, INSTALLATION_LABEL
from eg_proxies.manifests.ownership import GatewayIdentity, read_owner, read_user_and_kernelspec
from eg_proxies.model.causes import Cause
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.telemetry.history import Record

LONGEST_PAUSE = 150.0


class Sweeper:
    """One for each installation name. `namespaces` says where to look if it may not look everywhere."""

    def __init__(
        self, services: Services, settings: Settings, own: Collection[str], namespaces: Callable[[], set[str]]
    ) -> None:
        self._services = services
        self._api = services.api
        self._own = own
        self._namespaces = namespaces
        self._settings = settings
        self._label = f"{INSTALLATION_LABEL}={services.installation(settings)}"
        self._since: dict[str, float] = {}  # when each orphan was first seen to be one
        self._changed = asyncio.Event()
        services.spawn(self._run())

    def follow(self, settings: Settings) -> None:
        """A kernelspec may set a grace of its own. The latest launch's holds."""
        if settings.orphan_grace != self._settings.orphan_grace:
            self._settings = settings
            self._changed.set()

    async def _run(self) -> None:
        while True:
            grace = self._settings.orphan_grace
            try:
                if grace:
                    await self._sweep(grace)
            except ApiError as error:
                self._since.clear()
                self._services.log.debug("eg-proxies could not look for orphans: %s", error)
            except Exception:  # such as an object that someone has edited, which must not end sweeping for good
                self._services.log.exception("eg-proxies could not look for orphans.")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(max(grace / 4, 1), LONGEST_PAUSE) if grace else None)
            self._changed.clear()

    async def _sweep(self, grace: float) -> None:
        gone: dict[GatewayIdentity, bool] = {}
        since, self._since = self._since, {}
        for kernel_id, objects in (await self._others_objects()).items():
            makers = {read_owner(metadata) for metadata in objects}
            for maker in makers - gone.keys():
                gone[maker] = await is_gone(self._api, maker.address, maker.pod, await self._services.maker())
            if all(gone[maker] for maker in makers) and await self._is_unclaimed(kernel_id, makers):
                self._since[kernel_id] = since.get(kernel_id, self._services.now())
                if self._services.now() - self._since[kernel_id] >= grace:
                    with suppress(ApiError):  # the next sweep tries again
                        await self._remove(kernel_id, objects)
        if self._services.sessions.persistent:
            await self._remove_expired_leases()

    async def _others_objects(self) -> dict[str, list[Json]]:
        selector = f"kernel_id,{self._label},{GATEWAY_LABEL},{GATEWAY_LABEL}!={self._services.instance}"
        found = await self._allowed(path("pods"), selector)
        if found is None:
            lists = [await self._allowed(path("pods", namespace), selector) for namespace in self._namespaces()]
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

    async def _is_unclaimed(self, kernel_id: str, makers: set[GatewayIdentity]) -> bool:
        sessions = self._services.sessions
        if kernel_id in self._own:
            return False
        if not sessions.persistent:
            return not any(maker.persists for maker in makers)  # a store that we cannot read may list it
        try:
            return not await sessions.load(kernel_id)  # revived, or no gateway would ever cull it
        except StoreError as error:
            self._services.warn_once(f"kernel {kernel_id} is kept, though its gateway is gone: {error}.")
            return False

    async def _remove(self, kernel_id: str, objects: list[Json]) -> None:
        user, kernelspec = read_user_and_kernelspec(objects[0])
        now = self._services.now()

        def record(
            event: str, what: str, name: str = "", node: str = "", limit: int | None = None, age: float | None = None
        ) -> None:
            message = f"Orphaned: {what} was deleted, because its gateway is gone."
            row = Record(now, event, kernel_id, user, kernelspec, name, node, Cause.ORPHANED.value, message, limit, age)
            self._services.history.add(row, self._settings)

        marked = {metadata["uid"] for metadata in objects}
        for namespace in {metadata["namespace"] for metadata in objects if "namespace" in metadata}:
            where = path("sparkapplications", namespace)
            for item in await self._allowed(where, f"kernel_id={kernel_id},{self._label}") or ():
                await self._api.delete(f"{where}/{item['metadata']['name']}", item["metadata"]["uid"])
            group = PodCache(self._api, namespace, kernel_id, lambda: None)
            await group.refresh()
            pods = [pod for pod in group.present() if pod.uid in marked and pod.is_kernel]
            await PodDeletion(group, lambda pod: pod.uid in marked).request()
            for pod in pods:
                self._services.metrics.ends.labels(Cause.ORPHANED.value).inc()
                record("end", "this pod", pod.name, pod.node, pod.memory_limit, round(now - pod.created, 1))
            with suppress(ApiError):  # rights to pods need not extend to these
                await remove_companions(self._api, namespace, kernel_id)
        for name in (metadata["name"] for metadata in objects if "namespace" not in metadata):
            if why := await remove_namespace(self._api, name, kernel_id, with_claims=False):
                self._services.warn_once(f"orphaned namespace {name} is kept: {why}.")
            elif len(objects) == 1:
                record("forget", f"namespace {name}")

    async def _remove_expired_leases(self) -> None:
        where = path("configmaps", self._services.site.namespace)
        for item in await self._allowed(where, f"{LOCK_LABEL},{self._label}") or ():
            if expired(item["data"]):
                await self._api.delete(f"{where}/{item['metadata']['name']}", item["metadata"]["uid"])
