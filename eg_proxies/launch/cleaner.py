"""Takes away what a kernel has in the cluster.

A deletion runs in the background until the kubelet confirms it. Callers only decide how long to wait for it.
"""

import asyncio
from collections.abc import Callable
from logging import Logger

from eg_proxies.config.settings import KernelSettings
from eg_proxies.kube.deletion import PodDeletion, confirmed
from eg_proxies.kube.namespaces import remove_namespace
from eg_proxies.kube.objects import remove_claims
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.cleanup import Cleanup, Effort
from eg_proxies.launch.footprint import Footprint
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.telemetry.metrics import Metrics

FORCE_TIME = 5.0


class PodCleaner:
    """One kernel's cleanups, one after another."""

    def __init__(
        self,
        log: Logger,
        tasks: Tasks,
        metrics: Metrics,
        pods: PodCache,
        settings: Callable[[], KernelSettings],
        is_exclusive: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._log = log
        self._tasks = tasks
        self._metrics = metrics
        self._pods = pods
        self._settings = settings
        self._is_exclusive = is_exclusive
        self._on_change = on_change
        self.footprint = Footprint("")
        self._cleanup: Cleanup | None = None  # of that footprint, once it has begun
        self._task: asyncio.Future[None] | None = None
        self._strays: dict[str, Effort] = {}  # by UID

    @property
    def pods_left(self) -> list[Pod]:
        """The pods that are not confirmed gone, of a kernel that should have none."""
        return self._unconfirmed() if self.footprint.may_have_pods else []

    @property
    def stuck_pods(self) -> list[Pod]:
        return self._cleanup.remaining() if self._cleanup and self._cleanup.overdue and self.busy else []

    @property
    def stuck_reason(self) -> str:
        if self._cleanup and self.stuck_pods:
            return f"{self._cleanup.describe()}."
        return next(filter(None, map(self._stray_trouble, self._pods.present())), "")

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def overlooks_pod(self) -> bool:
        """Whether a kernel that should have no pod has one that no cleanup is deleting."""
        covered = {pod.uid for pod in self._cleanup.remaining()} if self._cleanup and self.busy else set()
        return any(pod.uid not in covered for pod in self._unconfirmed())

    def track(self, footprint: Footprint) -> None:
        """Take charge of a new launch's footprint.

        A cleanup of an earlier launch is dropped. It is still running only if another replica has overtaken it.
        """
        if self.busy and footprint.pod_name == self.footprint.pod_name:
            return
        if self._task:
            self._task.cancel()
        footprint.inherit(self.footprint)
        self.footprint, self._cleanup, self._task = footprint, None, None

    def delete_pods(self, *, again: bool = False) -> "asyncio.Future[None]":
        """Begin to delete the pods, unless that has been done. The future is done when they are confirmed gone."""
        task = self._task
        broke = task is not None and task.done() and (task.cancelled() or task.exception())
        if again:
            self.footprint.expect_pods()
        if task is None or broke or (task.done() and (again or self.pods_left)):
            self._cleanup = Cleanup(self._log, self._pods, self._settings(), self.footprint, self._is_exclusive)
            task = self._task = self._tasks.spawn(self._cleanup.run(self._metrics))
            task.add_done_callback(lambda _: self._on_change())
        if self._cleanup:
            self._cleanup.remaining()  # which takes note of the pods while no other replica can add one
        return task

    def delete_strays(self, strays: list[Pod]) -> None:
        """Delete a running kernel's other pods in the background, and pass over those that it `deletes` already.

        The caller must hold the kernel's lock when it first names a pod, or that may be another replica's new one.
        """
        self._strays = {uid: effort for uid, effort in self._strays.items() if self._pods.get(uid)}
        self._strays |= {pod.uid: self._delete_stray(pod) for pod in strays if not self.deletes(pod)}

    def deletes(self, pod: Pod) -> bool:
        """Whether that stray is being dealt with, so that nobody need ask again."""
        return pod.uid in self._strays

    async def wait(self, timeout: float | None) -> bool:
        """Delete the pods, and return whether that was confirmed in time. If not, the deletion goes on."""

        async def confirmed_gone() -> None:
            await asyncio.shield(self.delete_pods())
            while self.pods_left and self._is_exclusive():
                await asyncio.shield(self.delete_pods())

        try:
            await within(timeout, confirmed_gone(), self._pods.api.slack)
        except asyncio.TimeoutError:
            return False
        return True

    @property
    def timeout(self) -> float | None:
        """How long a restart waits."""
        timeout = self._settings().deletion_timeout
        return timeout + FORCE_TIME * self._forces if timeout else None

    def not_confirmed(self) -> Refusal:
        what = self._cleanup.describe() if self._cleanup else "The old pod is not confirmed gone"
        return Refusal(f"{what}, so no second pod is started.", 504, Failure.STUCK)

    async def delete_all(self, *, owns_namespace: bool, with_claims: bool, again: bool) -> None:
        """Remove all that a kernel which has ended has in the cluster.

        `with_claims` lets volume claims go with a namespace that was made for it.
        """
        api, namespace, kernel_id = self._pods.api, self._pods.namespace, self._pods.kernel_id

        async def namespace_too() -> None:
            if why := await remove_namespace(api, namespace, kernel_id, with_claims=with_claims):
                self._log.warning("eg-proxies keeps namespace %s of kernel %s: %s.", namespace, kernel_id, why)

        async def claims_too() -> None:
            if not await remove_claims(api, namespace, kernel_id, self.footprint.claims):
                self._log.info("eg-proxies keeps kernel %s's volume claim, which is in use.", kernel_id)

        deleted, cleanup = self.delete_pods(again=again), self._cleanup
        assert cleanup
        await cleanup.requested.wait()
        if owns_namespace:
            await cleanup.effort.keep_trying(namespace_too)
        await deleted
        await self.wait(None)
        if self.footprint.claims:
            await cleanup.effort.keep_trying(claims_too)

    def _delete_stray(self, pod: Pod) -> Effort:
        def report() -> None:
            self._log.warning("eg-proxies: kernel %s: %s", self._pods.kernel_id, self._stray_trouble(pod))
            self._on_change()

        deletion = PodDeletion(self._pods, lambda each: each.uid == pod.uid)
        effort = Effort(self._log, self._pods.kernel_id, deletion, report)
        self._tasks.spawn(effort.keep_trying(deletion.request))
        return effort

    def _stray_trouble(self, pod: Pod) -> str:
        if not ((effort := self._strays.get(pod.uid)) and effort.trouble):
            return ""
        return f"Stray pod {pod.name} cannot be deleted ({effort.trouble}). The gateway keeps trying."

    @property
    def _forces(self) -> bool:
        return self._settings().on_deletion_timeout == "force"

    def _unconfirmed(self) -> list[Pod]:
        """The pods that may still run. One that we have forced away does not count, though a finalizer keeps it."""
        return [pod for pod in self._pods.present() if not (confirmed(pod) or (self._forces and pod.forced))]
