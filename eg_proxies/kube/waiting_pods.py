"""The two ways in which a pod leaves the warm pool. Each names the pod's version, so only one of them can win."""

from eg_proxies.kube.api import Api
from eg_proxies.kube.deletion import GRACE
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import Pod
from eg_proxies.model.types import Json


async def relabel(api: Api, pod: Pod, changes: Json) -> Json:
    """Claim a waiting pod.

    `changes` has labels and annotations. The ApiError's status is 409 if the pod has changed since it was read.
    """
    metadata = changes | {"resourceVersion": str(pod.version)}
    return await api.patch(path("pods", pod.namespace, pod.name), {"metadata": metadata})


async def delete_unclaimed(api: Api, metadata: Json) -> None:
    """Delete a pod that was listed as waiting in any gateway's pool, unless it has changed since."""
    where = path("pods", metadata["namespace"], metadata["name"])
    await api.delete(where, metadata["uid"], GRACE, version=metadata["resourceVersion"])
