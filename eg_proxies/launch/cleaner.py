"""Takes away what a kernel has in the cluster.

A deletion runs in the background until the kubelet confirms it, through outages and refusals alike. Callers only decide
how long to wait for it. A kernel's `PodCleaner` runs one `Cleanup` for each launch, of what its footprint names.
"""

import asyncio
from collections.abc import Awaitable, Callable
from logging import Logger

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.settings import KernelSettings
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.deletion import GRACE, PodDeletion, confirmed
from eg_proxies.kube.namespaces import remove_namespace
from eg_proxies.kube.objects import remove_application, remove_claims, remove_companions
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, persistently
from eg_proxies.launch.footprint import Footprint
from eg_proxies.manifests.names import LAUNCH_ANNOTATION
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, log_unexpected, within
from eg_proxies.model.types import Json
from eg_proxies.telemetry.metrics import Metrics

FORCE_TIME = 5.0

STUCK_WITHOUT_TIMEOUT = 300.0  # when a pod counts as stuck if `deletion_timeout` is off
KUBELET_LAG = 5.0  # after a grace period, to kill the pod and report that


class Effort:
    """Repeats calls that delete something, with back-off, and keeps what stands in their way as `trouble`."""

    def __init__(
        self, log: Logger, kernel_id: str, deletion: PodDeletion, on_trouble: Callable[[], None] = lambda: None
    ) -> None:
        self._log = log
        self._kernel_id = kernel_id
        self._deletion = deletion
        self._on_trouble = on_trouble  # called when `trouble` begins
        self._has_logged_bug = False
        self.trouble = ""

    async def keep_trying(self, call: Callable[[], Awaitable[object]]) -> None:
        """Repeat the call until it works, or is refused with no pod left, as where the gateway never had rights."""
        doubted = 0  # how many more refusals may be an outage's last effects

        async def attempt() -> None:
            try:
                await call()
            except ApiError:
                raise
            except Exception as error:  # such as a reply that cannot be read, which is as good as none
                if not self._has_logged_bug:
                    self._has_logged_bug = True
                    log_unexpected(self._log, "deleting, and tries again", error)
                raise ApiError(0, f"unexpected {type(error).__name__}") from None

        def worth_repeating(error: ApiError) -> bool:
            nonlocal doubted
            doubted = MAX_REFUSALS if error.retryable else doubted - 1
            return doubted > 0 or bool(self._deletion.remaining())

        def note(error: ApiError) -> None:
            is_new, self.trouble = not self.trouble, str(error)
            if is_new:
                self._on_trouble()

        try:
            await persistently(note, worth_repeating)(attempt)
        except ApiError as error:
            self._log.warning("eg-proxies could not clean up after kernel %s: %s", self._kernel_id, error)
        self.trouble = ""


class Cleanup:
    """The removal of what one launch has left. It goes on until the kubelet confirms it.

    While `is_exclusive()` holds, no other replica can start a pod, so this deletes every pod of the kernel.
    At other times it deletes only the launch's own pod, and those that it met while that held.
    """

    def __init__(
        self,
        log: Logger,
        pods: PodCache,
        settings: KernelSettings,
        footprint: Footprint,
        is_exclusive: Callable[[], bool],
    ) -> None:
        self._log = log
        self._pods = pods
        self._settings = settings
        self._footprint = footprint
        self._is_exclusive = is_exclusive
        self._doomed: dict[str, tuple[int, float]] = {}  # by UID: the grace that it had already, and when it was seen
        self._deletion = PodDeletion(pods, self._is_doomed)
        self.effort = Effort(log, pods.kernel_id, self._deletion)
        self.requested = asyncio.Event()  # the API server has taken the first deletions
        self.overdue = self._was_stuck = False

    def remaining(self) -> list[Pod]:
        return self._deletion.remaining()

    def describe(self) -> str:
        stuck = self.remaining()
        name = stuck[0].name if stuck else self._footprint.pod_name
        why = self.effort.trouble or (self._why_left(stuck[0]) if stuck else "no answer")
        return f"Pod {name} is not confirmed gone after {duration_label(self._patience)} ({why})"

    async def run(self, metrics: Metrics) -> None:
        footprint, loop = self._footprint, asyncio.get_running_loop()
        timer = asyncio.ensure_future(self._await_overdue())
        try:
            await footprint.settle()
            if footprint.may_have_pods:
                began = loop.time()
                await self._remove_pods()
                metrics.deletion_seconds.observe(loop.time() - began)
        finally:
            timer.cancel()
            self.requested.set()
            footprint.leave_admission()
        if self._was_stuck:
            self._log.info("eg-proxies: the stuck pod of kernel %s has gone.", self._pods.kernel_id)
        if footprint.has_companions:
            api, namespace, kernel_id = self._pods.api, self._pods.namespace, self._pods.kernel_id
            await self.effort.keep_trying(lambda: remove_companions(api, namespace, kernel_id, self._is_companion))

    @property
    def _patience(self) -> float:
        return self._settings.deletion_timeout or STUCK_WITHOUT_TIMEOUT

    def _is_doomed(self, pod: Pod) -> bool:
        if self._footprint.may_have_pods and (self._is_exclusive() or pod.name == self._footprint.pod_name):
            self._doomed.setdefault(pod.uid, (pod.grace, asyncio.get_running_loop().time()))
        return pod.uid in self._doomed

    def _is_in_grace(self, pod: Pod) -> bool:
        """Whether it may still use the grace of an earlier deletion. Ours shortens that on paper, but ends no hook."""
        grace, since = self._doomed[pod.uid]
        return grace > GRACE and asyncio.get_running_loop().time() < since + grace + KUBELET_LAG

    def _why_left(self, pod: Pod) -> str:
        if self._is_in_grace(pod):
            return f"it was given {duration_label(self._doomed[pod.uid][0])} to stop, and may need all of that"
        return f"node {pod.node} has not reported it stopped"

    def _is_companion(self, item: Json) -> bool:
        made_for = item["metadata"].get("annotations", {}).get(LAUNCH_ANNOTATION)
        return made_for == self._footprint.pod_name or self._is_exclusive()

    async def _await_overdue(self) -> None:
        await asyncio.sleep(self._patience)
        await asyncio.sleep(self._pods.api.slack())
        self._report_overdue()

    def _report_overdue(self) -> None:
        self.overdue, self._was_stuck = True, bool(self.remaining())
        if self._was_stuck:
            where = f"kernel {self._pods.kernel_id} in namespace {self._pods.namespace}"
            self._log.warning("eg-proxies: %s. It is stuck, and belongs to %s.", self.describe(), where)

    async def _remove_pods(self) -> None:
        await self.effort.keep_trying(self._deletion.request)
        self.requested.set()
        force = self._settings.on_deletion_timeout == "force" and self._settings.deletion_timeout
        try:
            await within(force or None, self._confirm(), self._pods.api.slack)
        except asyncio.TimeoutError:
            for pod in self.remaining():
                self._log.warning("eg-proxies forces pod %s away. Its processes may still run.", pod.name)
            await self.effort.keep_trying(self._deletion.force)

    async def _confirm(self) -> None:
        if name := self._footprint.application:  # first, or its operator could make more pods
            await self.effort.keep_trying(lambda: remove_application(self._pods.api, self._pods.namespace, name))
        await self.effort.keep_trying(self._deletion.confirm)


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
