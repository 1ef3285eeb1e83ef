"""Feeds every kernel's pod group from one watch, or from one per namespace where rights go no further."""

import asyncio
import logging
from functools import partial

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, persistently
from eg_proxies.kube.watch import Watch
from eg_proxies.model.types import Json

CLUSTER = ""


class PodReflector:
    def __init__(self, api: Api, log: logging.Logger) -> None:
        self._api = api
        self._log = log
        self._groups: dict[str, list[PodCache]] = {}
        self._watches: dict[str, Watch] = {}
        self._checks: dict[PodCache, asyncio.Future[None]] = {}
        self._cluster_wide = True
        self._has_listed = False
        self._refusals = 0

    @property
    def healthy(self) -> bool:
        return not any(watch.failing for watch in self._watches.values())

    def add(self, group: PodCache) -> None:
        self._groups.setdefault(group.kernel_id, []).append(group)
        self._watch(CLUSTER if self._cluster_wide else group.namespace)

    def remove(self, group: PodCache) -> None:
        self._groups[group.kernel_id].remove(group)
        if not self._groups[group.kernel_id]:
            del self._groups[group.kernel_id]
        if check := self._checks.pop(group, None):
            check.cancel()
        if not self._cluster_wide and not self._within(group.namespace) and group.namespace in self._watches:
            self._watches.pop(group.namespace).stop()

    def close(self) -> None:
        for watch in self._watches.values():
            watch.stop()
        for check in self._checks.values():
            check.cancel()

    def _within(self, scope: str) -> list[PodCache]:
        return [group for groups in self._groups.values() for group in groups if scope in (CLUSTER, group.namespace)]

    def _watch(self, scope: str) -> None:
        if scope not in self._watches:
            listed, failed = partial(self._listed, scope), partial(self._failed, scope)
            self._watches[scope] = Watch(
                self._api, self._log, path("pods", scope), "kernel_id", self._route, listed, failed
            )

    def _route(self, pod: Json, deleted: bool) -> None:
        for group in self._groups.get(pod["metadata"].get("labels", {}).get("kernel_id"), ()):
            if group.namespace == pod["metadata"]["namespace"]:
                group.observe(pod, deleted)

    def _listed(self, scope: str, uids: set[str]) -> None:
        """A pod that a list lacks may be newer than the list, so only a second read can call it deleted."""
        self._has_listed = True
        for group in self._within(scope):
            if group not in self._checks and any(pod.uid not in uids for pod in group.present()):
                self._checks[group] = asyncio.ensure_future(self._check(group))

    async def _check(self, group: PodCache) -> None:
        try:
            await persistently(when=lambda _: True)(group.refresh)
        finally:
            self._checks.pop(group, None)

    def _failed(self, scope: str, error: ApiError) -> None:
        refused = scope == CLUSTER and error.status == 403
        self._refusals = (0 if self.healthy else self._refusals) + refused
        if refused and (not self._has_listed or self._refusals >= MAX_REFUSALS):
            self._log.info("eg-proxies may not watch pods across the cluster, so it watches each kernel's namespace.")
            self._cluster_wide = False
            self._watches[CLUSTER].stop()
            for group in self._within(CLUSTER):
                self._watch(group.namespace)
            del self._watches[CLUSTER]
        elif scope in self._watches and not self._watches[scope].failing:
            self._log.warning("eg-proxies cannot watch pods, and keeps trying. Kernels carry on. %s", error)
