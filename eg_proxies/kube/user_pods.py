"""The memory that one user's kernels hold, as the API server has it. A replica knows only its own kernels."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from eg_proxies.config.variables import literal
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import read_pod
from eg_proxies.manifests.names import INSTALLATION_LABEL, POOL_LABEL, USER_LABEL, user_slug
from eg_proxies.manifests.ownership import read_user_and_kernelspec
from eg_proxies.manifests.spark import TOTAL_MEMORY_ANNOTATION
from eg_proxies.model.types import Json


@dataclass(frozen=True)
class UserKernel:
    namespace: str
    kernel_id: str
    kernelspec: str
    memory: int  # the limits of all its pods
    started: float
    is_stopping: bool


async def kernels_of(api: Api, user: str, installation: str, namespace: str) -> list[UserKernel]:
    """Those that have a pod with a limit. If the gateway may not list pods everywhere, those in `namespace`."""
    try:
        pods = await _candidates(api, user, "")
    except ApiError as error:
        if error.retryable:
            raise
        pods = await _candidates(api, user, namespace)
    by_kernel = defaultdict(list)
    for pod in pods:
        labels = pod["metadata"]["labels"]
        if labels.get(INSTALLATION_LABEL, installation) == installation:
            by_kernel[pod["metadata"]["namespace"], labels["kernel_id"]].append(pod)
    kernels = (_kernel(*key, pods) for key, pods in by_kernel.items() if any(_is_of(user, p) for p in pods))
    return [kernel for kernel in kernels if kernel and kernel.memory]


async def _candidates(api: Api, user: str, namespace: str) -> list[Json]:
    """A launch script's pods, Spark's executors and an earlier release's pods do not have the user's label."""
    selectors = f"kernel_id,{USER_LABEL}={user_slug(user)},!{POOL_LABEL}", f"kernel_id,!{USER_LABEL}"
    labelled, others = await asyncio.gather(*(api.items(path("pods", namespace), each) for each in selectors))
    return labelled + others


def _is_of(user: str, pod: Json) -> bool:
    return USER_LABEL in pod["metadata"]["labels"] or _variable(pod, "KERNEL_USERNAME") in (user, literal(user))


def _variable(pod: Json, name: str) -> str | None:
    entries = (entry for container in pod["spec"]["containers"] for entry in container.get("env", ()))
    return next((entry.get("value", "") for entry in entries if entry["name"] == name), None)


def _kernel(namespace: str, kernel_id: str, pods: list[Json]) -> UserKernel | None:
    live = [(raw, pod) for raw in pods if not (pod := read_pod(raw)).stopped]
    if not live:
        return None
    # Spark's driver says what its executors will take, before they exist.
    announced = (raw["metadata"].get("annotations", {}).get(TOTAL_MEMORY_ANNOTATION, "") for raw, _ in live)
    memory = max([sum(pod.memory_claimed for _, pod in live), *(int(size) for size in announced if size.isdecimal())])
    first, pod = min(live, key=lambda each: not each[1].is_kernel)
    kernelspec = read_user_and_kernelspec(first["metadata"])[1] or _variable(first, "KERNEL_NAME") or "a kernel"
    return UserKernel(namespace, kernel_id, kernelspec, memory, pod.created, all(pod.deleting for _, pod in live))
