"""Changes a running pod's memory limit in place. That needs the optional right to patch `pods/resize`."""

import asyncio
import re
from contextlib import suppress

from eg_proxies.config.parsing.quantities import memory_quantity
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import persistently
from eg_proxies.kube.shortage import NoRoom
from eg_proxies.model.errors import ExpectedError, Failure, Refusal
from eg_proxies.model.tasks import within

API_WAIT = 10.0
KUBELET_WAIT = 15.0
# A quota or a LimitRange, which would refuse a new pod just the same.
_NAMESPACE_RULE = re.compile(r"(exceeded quota|(maximum|minimum) memory usage|memory max limit to request ratio).*")


class NotInPlace(ExpectedError):
    """This pod cannot have that limit, though a new one might. The message completes "because ..."."""


async def resize(pods: PodCache, pod: Pod, request: int | None, limit: int) -> None:
    """Ask the API server for the new limit. `applied` must follow. Raises NotInPlace or a Refusal."""
    try:
        await within(API_WAIT, persistently()(_patch, pods, pod, request or limit, limit), pods.api.slack)
    except asyncio.TimeoutError:
        raise Refusal("The Kubernetes API server cannot be reached. Try again later.", 503, Failure.TIMEOUT) from None
    except ApiError as error:
        if rule := _NAMESPACE_RULE.search(str(error)):
            remedy = "Ask for less, or shut down another kernel. An operator can raise that bound."
            raise NoRoom(f"The namespace refuses it: {rule[0].rstrip('.')}. {remedy}", rule[0]) from None
        raise NotInPlace("a running pod cannot be resized here") from None


async def applied(pods: PodCache, before: Pod, limit: int) -> None:
    """Wait for the kubelet. If it does not apply the limit, the request is withdrawn, and NotInPlace is raised."""

    def now() -> Pod:
        return pods.get(before.uid) or before

    def is_decided() -> bool:
        pod = now()
        return pod.memory_limit == limit or bool(pod.resize_refusal) or pod.stopped or pod.deleting

    try:
        await pods.until(is_decided, KUBELET_WAIT)
        if now().memory_limit != limit:
            why = now().resize_refusal
            words = why and " ".join((why.message or why.reason).split())[:300].rstrip(".")
            raise NotInPlace(f"its node refused it ({words})" if words else "its node did not resize the pod")
    except NotInPlace:
        if before.memory_limit:
            with suppress(NotInPlace, Refusal):
                await resize(pods, before, before.memory_request, before.memory_limit)
        raise


async def _patch(pods: PodCache, pod: Pod, request: int, limit: int) -> None:
    resources = {"requests": {"memory": memory_quantity(request)}, "limits": {"memory": memory_quantity(limit)}}
    changes = {"metadata": {"uid": pod.uid}, "spec": {"containers": [{"name": pod.main.name, "resources": resources}]}}
    pods.observe(await pods.api.patch(f"{path('pods', pod.namespace, pod.name)}/resize", changes))
