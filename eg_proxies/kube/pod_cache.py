"""One kernel's pods, as last seen by the shared watch or by a direct read."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from eg_proxies.kube.api import Api
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import Pod, read_pod
from eg_proxies.model.tasks import within
from eg_proxies.model.types import Json

T = TypeVar("T")

GONE_KEPT = 4  # so that a late reply cannot bring a deleted pod back


class PodCache:
    def __init__(self, api: Api, namespace: str, kernel_id: str, on_change: Callable[[], None]) -> None:
        self.api = api
        self.namespace = namespace
        self.kernel_id = kernel_id
        self._on_change = on_change
        self._pods: dict[str, Pod] = {}
        self._versions_forgotten: set[str] = set()  # by UID
        self._changed = asyncio.Event()
        self.spot_notice: Callable[[str], float] = lambda _: 0  # by a node's name. The reflector provides it.

    def get(self, uid: str) -> Pod | None:
        return self._pods.get(uid)

    def present(self) -> list[Pod]:
        return [pod for pod in self._pods.values() if not pod.gone]

    def known(self) -> list[Pod]:
        return list(self._pods.values())

    def observe(self, raw: Json, deleted: bool = False) -> Pod:
        pod = read_pod(raw)
        known = self._pods.get(pod.uid)
        pod = replace(pod, spot_notice=(known and known.spot_notice) or self._notice_for(pod))
        forgotten = pod.uid in self._versions_forgotten
        self._versions_forgotten.discard(pod.uid)
        if known:
            is_news = deleted or (pod != known if forgotten else pod.version > known.version)
            if known.gone or not is_news:
                return known
        # An object deleted at once carries no deletionTimestamp.
        return self._keep(replace(pod, gone=True, deleting=True) if deleted else pod)

    def note_spot_notices(self) -> None:
        for pod in self.present():
            if not pod.spot_notice and (began := self._notice_for(pod)):
                self._keep(replace(pod, spot_notice=began))

    def forget_versions(self) -> None:
        """Believe the next report of each pod, even if its version is lower. A pod that is gone stays gone."""
        self._versions_forgotten = set(self._pods)

    def mark_gone(self, uid: str) -> None:
        if (pod := self._pods.get(uid)) and not pod.gone:
            self._keep(replace(pod, gone=True))

    async def refresh(self) -> None:
        """Ask the API server. Only a pod that was known before asking can be found missing."""
        expected = {pod.uid for pod in self.present()}
        items = await self.api.items(path("pods", self.namespace), f"kernel_id={self.kernel_id}")
        for uid in expected - {self.observe(item).uid for item in items}:
            self.mark_gone(uid)

    async def first(self, find: Callable[[], T | None]) -> T:
        """Call `find` now and at each change of a pod, until it finds something."""
        while not (found := find()):
            self._changed.clear()
            await self._changed.wait()
        return found

    async def until(self, condition: Callable[[], object], timeout: float) -> None:
        """Wait for a condition of the pods. It returns after `timeout` all the same."""
        with suppress(asyncio.TimeoutError):
            await within(timeout, self.first(condition))

    def _notice_for(self, pod: Pod) -> float:
        """A kernel that cannot be saved gains nothing by leaving early, and its cell may yet finish."""
        return self.spot_notice(pod.node) if pod.has_pre_stop else 0

    def _keep(self, pod: Pod) -> Pod:
        self._pods.pop(pod.uid, None)
        self._pods[pod.uid] = pod
        alike = [item.uid for item in self._pods.values() if item.gone and item.is_kernel == pod.is_kernel]
        for uid in alike[:-GONE_KEPT]:
            del self._pods[uid]
        self._changed.set()
        self._on_change()
        return pod
