"""Feeds every kernel's pod cache from one watch, or from one per namespace where rights go no further."""

import asyncio
import logging
from functools import partial

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, any_error, persistently
from eg_proxies.kube.watch import Watch
from eg_proxies.model.types import Json

CLUSTER = ""


class PodReflector:
    def __init__(self, api: Api, log: logging.Logger) -> None:
        self._api = api
        self._log = log
        self._caches: dict[str, list[PodCache]] = {}
        self._watches: dict[str, Watch] = {}
        self._checks: dict[PodCache, asyncio.Future[None]] = {}
        self._cluster_wide = True
        self._has_listed = False
        self._refusals = 0

    @property
    def healthy(self) -> bool:
        return not any(watch.failing for watch in self._watches.values())

    def add(self, cache: PodCache) -> None:
        self._caches.setdefault(cache.kernel_id, []).append(cache)
        self._watch(CLUSTER if self._cluster_wide else cache.namespace)

    def remove(self, cache: PodCache) -> None:
        self._caches[cache.kernel_id].remove(cache)
        if not self._caches[cache.kernel_id]:
            del self._caches[cache.kernel_id]
        if check := self._checks.pop(cache, None):
            check.cancel()
        if not self._cluster_wide and not self._within(cache.namespace) and cache.namespace in self._watches:
            self._watches.pop(cache.namespace).stop()

    def close(self) -> None:
        for watch in self._watches.values():
            watch.stop()
        for check in self._checks.values():
            check.cancel()

    def _within(self, scope: str) -> list[PodCache]:
        return [cache for caches in self._caches.values() for cache in caches if scope in (CLUSTER, cache.namespace)]

    def _watch(self, scope: str) -> None:
        if scope not in self._watches:
            self._watches[scope] = Watch(
                self._api,
                self._log,
                path("pods", scope),
                "kernel_id",
                on_object=self._route,
                before_list=partial(self._forget_versions, scope),
                on_list=partial(self._listed, scope),
                on_error=partial(self._failed, scope),
            )

    def _forget_versions(self, scope: str) -> None:
        """Have the caches believe the coming list, whatever its versions.

        A list follows every break in the watch, during which etcd may have been restored to a lower revision.
        """
        for cache in self._within(scope):
            cache.forget_versions()

    def _route(self, pod: Json, deleted: bool) -> None:
        for cache in self._caches.get(pod["metadata"].get("labels", {}).get("kernel_id"), ()):
            if cache.namespace == pod["metadata"]["namespace"]:
                cache.observe(pod, deleted)

    def _listed(self, scope: str, uids: set[str]) -> None:
        """Check on the pods that a list lacked.

        A pod that a list lacks may be newer than the list, so only a second read can call it deleted.
        """
        self._has_listed = True
        for cache in self._within(scope):
            if cache not in self._checks and any(pod.uid not in uids for pod in cache.present()):
                self._checks[cache] = asyncio.ensure_future(self._check(cache))

    async def _check(self, cache: PodCache) -> None:
        try:
            await persistently(when=any_error)(cache.refresh)
        finally:
            self._checks.pop(cache, None)

    def _failed(self, scope: str, error: ApiError) -> None:
        refused = scope == CLUSTER and error.status == 403
        self._refusals = (0 if self.healthy else self._refusals) + refused
        if refused and (not self._has_listed or self._refusals >= MAX_REFUSALS):
            self._log.info("eg-proxies may not watch pods across the cluster, so it watches each kernel's namespace.")
            self._cluster_wide = False
            self._watches[CLUSTER].stop()
            for cache in self._within(CLUSTER):
                self._watch(cache.namespace)
            del self._watches[CLUSTER]
        elif scope in self._watches and not self._watches[scope].failing:
            self._log.warning("eg-proxies cannot watch pods, and keeps trying. Kernels carry on. %s", error)
