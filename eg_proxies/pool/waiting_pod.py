"""One pod of a warm pool, from its launch until it is claimed or deleted."""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging import Logger
from typing import NoReturn

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.deletion import PodDeletion, relabel
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import persistently
from eg_proxies.kube.watch import PodReflector
from eg_proxies.launch.admission import Priority
from eg_proxies.launch.attempts import Attempts
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.failures import scheduler_words
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.launcher import Launch, Launched, Launcher
from eg_proxies.manifests.names import installation_label
from eg_proxies.manifests.pod import as_waiting, claim_changes
from eg_proxies.messaging.kernel_code import printable, run_in_kernel
from eg_proxies.model.causes import Cause
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import unless, within
from eg_proxies.model.types import Json
from eg_proxies.pool.pool_plan import PoolPlan, pod_named

ID_PREFIX = "warm-"  # no client can choose such a KERNEL_ID, which must be a UUID
IMPORT_WAIT = 300.0
CHECK_KERNEL_EVERY, CHECK_KERNEL_WAIT = 30.0, 15.0
CLAIM_WAIT = 2.0  # for an idle kernel's answer


@dataclass(frozen=True)
class Cluster:
    """What all the pools of one gateway share. This launcher has no pool, so a refill never claims."""

    log: Logger
    api: Api
    launcher: Launcher
    reflector: PodReflector
    gateway_namespace: str

    def installation(self, plan: PoolPlan) -> str:
        return installation_label(plan.installation, self.gateway_namespace)


class WaitingPod:
    """A pod with a running kernel that is nobody's yet.

    While it waits it has an id of its own, so that it is launched, watched and deleted as a kernel's pod is.
    """

    def __init__(
        self,
        cluster: Cluster,
        made_for: PoolPlan,
        give_way: Callable[["WaitingPod"], None],
        on_change: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._give_way = partial(give_way, self)
        self._plan = plan = made_for.for_pod(f"{ID_PREFIX}{uuid.uuid4()}")
        self._pods = PodCache(cluster.api, made_for.namespace, plan.start.kernel_id, on_change)
        self._launch: Launch | None = None
        self.made_for = made_for
        self.name = plan.name
        self.manifest = pod_named(plan, plan.name)
        self.launched: Launched | None = None
        self.ready_since: float | None = None
        cluster.reflector.add(self._pods)

    @property
    def lacks_node(self) -> bool:
        return bool(self._launch and (pod := self._launch.pod) and pod.unschedulable)

    async def start(self) -> list[str]:
        """Launch it, and import the modules.

        Returns the imports that failed. It raises an ExpectedError or asyncio.TimeoutError.
        """
        launcher, plan = self._cluster.launcher, self._plan
        attempts = Attempts(launcher.clock, plan, plan.wake_timeout)
        installation = self._cluster.installation(self.made_for)
        self._launch = Launch(launcher, attempts, self._pods, installation, Priority.REFILL, self._give_way)
        self.launched = await unless(self._launch.run(lambda: asyncio.sleep(0)), self._watch_scheduling(self._launch))
        # Even with no modules, this shows that the kernel can be claimed.
        importing = run_in_kernel(self.launched.connection, "warm_imports", {"modules": self.made_for.imports})
        failures = await unless(within(IMPORT_WAIT, importing), self._watch_pod())
        self.ready_since = launcher.clock()
        self._cluster.log.info(
            "eg-proxies: pod %s/%s waits as %s.", self._pods.namespace, self.name, self._pods.kernel_id
        )
        return [printable(str(line)) for line in failures]

    async def watch(self) -> None:
        """Watch the pod and its kernel, and raise once they are of no more use."""

        async def probe() -> NoReturn:
            assert self.launched
            while True:
                await asyncio.sleep(CHECK_KERNEL_EVERY)
                await within(CHECK_KERNEL_WAIT, self.launched.connection.ask("shell", "kernel_info_request"))

        await unless(probe(), self._watch_pod())

    async def claim(self, variables: dict[str, str], wanted: Json, footprint: Footprint) -> Json:
        """Make it a kernel's.

        Returns the pod with the metadata of `wanted`. It raises as `start` does, and `delete` must then follow.

        The kernel is asked first. A pod on a lost node must not get the labels, as a second pod would then wait for it.
        """
        assert self.launched
        await within(CLAIM_WAIT, run_in_kernel(self.launched.connection, "claim", {"variables": variables}))
        footprint.expect_pods()
        changes = claim_changes(as_waiting(self.manifest), wanted, self._cluster.launcher.clock())
        try:
            claimed = await self._relabel(changes)
        except BaseException:
            # A patch with no reply may land until the pod is deleted, so the kernel's cleanup waits for that.
            footprint.add_call(self._cluster.launcher.tasks.spawn(self._request_deletion()))
            raise
        self._cluster.reflector.remove(self._pods)
        return claimed

    async def delete(self) -> None:
        """Delete the pod, and return once the kubelet has confirmed that."""
        cluster, settings = self._cluster, self._plan.settings.kernel
        tasks, metrics = cluster.launcher.tasks, cluster.launcher.metrics
        if self._launch:
            self._launch.abandon()
            cleaner = PodCleaner(cluster.log, tasks, metrics, self._pods, lambda: settings, lambda: True, lambda: None)
            cleaner.track(self._launch.footprint)
            await cleaner.wait(None)
        cluster.reflector.remove(self._pods)

    @property
    def _pod(self) -> Pod:
        assert self.launched
        return self._pods.get(self.launched.pod.uid) or self.launched.pod

    async def _relabel(self, changes: Json) -> Json:
        self._check_pod()  # one that is being deleted still answers, and could be patched
        try:
            return await relabel(self._cluster.api, self._pod, changes)
        except ApiError as error:
            if error.status != 409:
                raise
        await self._pods.refresh()  # the watch may be behind with a mere change of status
        self._check_pod()
        return await relabel(self._cluster.api, self._pod, changes)

    async def _request_deletion(self) -> None:
        await persistently()(PodDeletion(self._pods).request)

    def _check_pod(self) -> None:
        if termination := diagnose(self._pod):
            was_deleted = termination.cause is Cause.DELETED  # by an operator, or to give way
            raise Refusal(f"Pod {self.name} was deleted while it waited." if was_deleted else termination.message)

    async def _watch_pod(self) -> NoReturn:
        while True:
            self._check_pod()
            await self._pods.first(lambda: diagnose(self._pod))

    async def _watch_scheduling(self, launch: Launch) -> None:
        """Give up its place among the pending pods if it has to wait for a node, which may take minutes."""
        why = await self._pods.first(lambda: launch.pod.unschedulable if launch.pod else None)
        launch.footprint.leave_admission()
        self._cluster.log.info(
            "eg-proxies: pod %s of a warm pool waits for a node: %s", self.name, scheduler_words(why)
        )
