"""Deletion that only the kubelet can confirm.

A force delete makes the API server forget a pod at once, while its processes may run on. So we delete
gracefully, and wait until the pod's UID is gone, or until it has stopped and only a finalizer holds it.
"""

import asyncio
from collections.abc import Callable

from eg_proxies.kube.api import Api
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.model.types import Json

GRACE = 1  # the shortest that is not a force delete
REREAD_EVERY = 3.0  # in case the watch has silently stalled


def confirmed(pod: Pod) -> bool:
    given_up = pod.forced and pod.phase == "Failed"  # with its node, whose last word was that the containers run
    return pod.gone or (pod.deleting and pod.has_finalizers and (pod.stopped or given_up))


class PodDeletion:
    """Deletes the pods that `doomed` picks, even later ones. Each method may be repeated after an ApiError."""

    def __init__(self, pods: PodCache, doomed: Callable[[Pod], bool] = lambda _: True) -> None:
        self._pods = pods
        self._doomed = doomed
        self._asked: dict[str, int] = {}  # the grace that each UID was given

    def remaining(self) -> list[Pod]:
        pods = (pod for pod in self._pods.present() if self._doomed(pod) and not confirmed(pod))
        return [pod for pod in pods if self._asked.get(pod.uid) != 0]

    async def request(self) -> None:
        await asyncio.gather(*(self._delete(pod, 0 if pod.stopped else GRACE) for pod in self._unasked()))

    async def confirm(self) -> None:
        while True:
            await self.request()
            await self._pods.until(lambda: self._unasked() or not self.remaining(), REREAD_EVERY)
            if self._unasked():
                continue
            await self._pods.refresh()  # finds what the watch has yet to report, such as a last executor
            if not self.remaining():
                return

    async def force(self) -> None:
        await asyncio.gather(*(self._delete(pod, 0) for pod in self.remaining()))

    def _unasked(self) -> list[Pod]:
        # Once the kubelet has reported a pod stopped, removing its record at once hides nothing.
        return [pod for pod in self.remaining() if pod.uid not in self._asked or pod.stopped]

    async def _delete(self, pod: Pod, grace: int) -> None:
        reply = await self._pods.api.delete(path("pods", pod.namespace, pod.name), pod.uid, grace)
        self._asked[pod.uid] = grace
        if reply is None or (grace == 0 and not pod.has_finalizers):
            self._pods.mark_gone(pod.uid)
        elif "resourceVersion" in reply["metadata"]:  # the loser of two deletes may get a pod that has none
            self._pods.observe(reply)


async def relabel(api: Api, pod: Pod, changes: Json) -> Json:
    """Claim a waiting pod. This and `delete_unclaimed` both name the pod's version, so only one of them can win.

    `changes` has labels and annotations. The ApiError's status is 409 if the pod has changed since it was read.
    """
    metadata = changes | {"resourceVersion": str(pod.version)}
    return await api.patch(path("pods", pod.namespace, pod.name), {"metadata": metadata})


async def delete_unclaimed(api: Api, metadata: Json) -> None:
    """Delete a pod that was listed as waiting in any gateway's pool, unless it has changed since."""
    where = path("pods", metadata["namespace"], metadata["name"])
    await api.delete(where, metadata["uid"], GRACE, version=metadata["resourceVersion"])
