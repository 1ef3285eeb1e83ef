"""Holds a user to `max_memory_per_user`.

One of a user's launches at a time, on all replicas, counts that user's pods and then creates its own. So the pods
themselves are the only record, and nothing needs to be undone after a kernel or a gateway has died.
"""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from weakref import WeakValueDictionary

from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.config.variables import literal
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.lock import ConfigMapLock, Held, Holder
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import read_pod
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.manifests.names import INSTALLATION_LABEL, POOL_LABEL, USER_LABEL, user_slug
from eg_proxies.manifests.ownership import read_user_and_kernelspec
from eg_proxies.manifests.spark import TOTAL_MEMORY_ANNOTATION
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.model.types import Clock, Json

MAX_LOCK = 120.0  # which is how long a replica that hangs can hold up a user's starts
STOPPING_WAIT = 5.0  # for a pod that is on its way out, and whose memory would be enough
COUNT_EVERY = 0.25
MAX_NAMED = 10


@dataclass(frozen=True)
class UserKernel:
    namespace: str
    kernel_id: str
    kernelspec: str
    memory: int  # the limits of all its pods
    started: float
    is_stopping: bool


_Counting = Awaitable[list[UserKernel]]


@dataclass(frozen=True)
class Demand:
    """The memory that one kernel is about to hold."""

    user: str
    kernel_id: str
    namespace: str
    needed: int
    most: int | None  # for all of that user's kernels
    is_first: bool  # the kernel has never had a pod
    gateway_namespace: str


class UserLocks:
    """One lock for each user, within this gateway.

    This gateway's own launches queue here, since to a gateway any lock of its own in the cluster looks stale.
    """

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def of(self, user: str) -> asyncio.Lock:
        return self._locks.setdefault(user, asyncio.Lock())


class MemoryReservation:
    """One launch's or one resize's turn to count a user's memory and add to it.

    `release` must follow `take`, once the pod exists or has its new limit, or that has failed.
    """

    def __init__(
        self,
        clock: Clock,
        tasks: Tasks,
        api: Api,
        gateway: ThisGateway,
        locks: UserLocks,
        demand: Demand,
        installation: str,
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self._api = api
        self._gateway = gateway
        self._demand = demand
        self._installation = installation
        self._local = locks.of(demand.user)
        self._shared = ConfigMapLock(api, f"memory-{user_slug(demand.user)}", demand.gateway_namespace, installation)
        self._token = ""  # empty unless it has the local lock

    async def take(self, call: Callable[[Callable[[], _Counting]], _Counting], seconds: float) -> None:
        """Wait for the user's lock, and count.

        `call` repeats a call until the API server answers it. Raises a Refusal if the user has no room.
        """
        most, needed = self._demand.most, self._demand.needed
        if not most:
            return
        await self._local.acquire()
        self._token = uuid.uuid4().hex
        gives_up = self._clock() + STOPPING_WAIT

        async def count() -> list[UserKernel]:
            return await self._lock_and_count(min(seconds, MAX_LOCK))

        while True:
            others = await call(count)
            if needed + sum(each.memory for each in others) <= most:
                return
            staying = sum(each.memory for each in others if not each.is_stopping)
            if needed + staying > most or self._clock() >= gives_up:
                raise Refusal(no_room(most, needed, others), 403, Failure.QUOTA)
            await asyncio.sleep(COUNT_EVERY)

    def release(self) -> None:
        if token := self._token:
            self._token = ""
            self._local.release()
            self._tasks.spawn(self._unlock(token))

    async def _lock_and_count(self, seconds: float) -> list[UserKernel]:
        identity, demand = await self._gateway.identity(), self._demand
        wanted = Holder(self._token, identity.address, identity.pod, self._clock() + seconds)
        try:
            await self._shared.take(wanted, self._clock(), identity)
        except Held:
            raise ApiError(503, "another gateway replica is starting a kernel for this user") from None
        kernels = await kernels_of(self._api, demand.user, self._installation, demand.namespace)
        # A client can give the same KERNEL_ID to another replica, so only this very kernel's old pod is left out.
        itself = None if demand.is_first else (demand.namespace, demand.kernel_id)
        return [each for each in kernels if (each.namespace, each.kernel_id) != itself]

    async def _unlock(self, token: str) -> None:
        with suppress(asyncio.TimeoutError):  # it has expired by then
            await within(MAX_LOCK, persistently(when=any_error)(self._shared.release, [token]))


def no_room(most: int, needed: int, others: list[UserKernel]) -> str:
    """Tell a user who is over their memory which kernels to shut down.

    Whoever knows a kernel's whole id can use that kernel, so only its beginning is given, as JupyterLab shows it.
    """
    others = sorted(others, key=lambda each: (each.is_stopping, -each.memory, each.started))
    used = sum(each.memory for each in others)
    lacking, to_stop = needed + used - most, []
    for kernel in others:
        if lacking > 0 and not kernel.is_stopping:
            to_stop.append(kernel)
            lacking -= kernel.memory
    # With list_kernels off, JupyterLab's sidebar shows no kernels to shut down.
    shut_down = f"Shut down {' and '.join(map(_name, to_stop))} from the notebook's Kernel menu"
    remedy = shut_down if lacking <= 0 else "Wait for your last kernel to stop"
    running = [_described(kernel) for kernel in others[:MAX_NAMED]]
    running += [f"{len(others) - MAX_NAMED} more"] if len(others) > MAX_NAMED else []
    return (
        f"Over your {memory_text(most)} of memory. {remedy}, and try again. This kernel needs {memory_text(needed)}, "
        f"and your kernels hold {memory_text(used)}: {'; '.join(running)}. "
        "A kernel that is asleep counts nothing. The limit is max_memory_per_user."
    )


def _name(kernel: UserKernel) -> str:
    return f"{kernel.kernelspec} ({kernel.kernel_id[:8]})"


def _described(kernel: UserKernel) -> str:
    since = f"running since {datetime.fromtimestamp(kernel.started, timezone.utc):%H:%M} UTC"
    return f"{_name(kernel)} with {memory_text(kernel.memory)}, {'still stopping' if kernel.is_stopping else since}"


async def kernels_of(api: Api, user: str, installation: str, namespace: str) -> list[UserKernel]:
    """List a user's kernels that have a pod with a limit, as the API server has them.

    If the gateway may not list pods everywhere, it looks only in `namespace`.
    """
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
    """List the pods with the user's label, and those with no user's, such as a launch script's and Spark's."""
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
