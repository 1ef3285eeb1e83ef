"""The removal of what one launch has left. It goes on until the kubelet confirms it."""

import asyncio
from collections.abc import Awaitable, Callable
from logging import Logger

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.settings import KernelSettings
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.deletion import GRACE, PodDeletion
from eg_proxies.kube.objects import remove_application, remove_companions
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, persistently
from eg_proxies.launch.footprint import Footprint
from eg_proxies.manifests.names import LAUNCH_ANNOTATION
from eg_proxies.model.tasks import log_unexpected, within
from eg_proxies.model.types import Json
from eg_proxies.telemetry.metrics import Metrics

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
