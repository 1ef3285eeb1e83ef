"""The pod that a running kernel uses: connecting to it, judging it, and letting it go."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.host import KernelOptions
from eg_proxies.kube.diagnosis import STOPPED_BY_NODE, VANISHED, diagnose
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.launch.failures import over_ceiling
from eg_proxies.manifests.pre_stop import LONGEST_HOLD
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import Connect, KernelConnection
from eg_proxies.messaging.control import KernelControl
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import TAKEN_AWAY, Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import KernelRecord, State

NODE_SHUTDOWN_GRACE = 15  # what a spot node on GKE gives. The pod does not learn it.
GRACE_MARGIN = 2  # for the news to arrive
CAUSE_WAIT = 3.0
USAGE_WAIT = 3.0


class CurrentPod:
    def __init__(
        self,
        clock: Clock,
        tasks: Tasks,
        connect: Connect,
        options: KernelOptions,
        record: Callable[[], KernelRecord],
        pods: PodCache,
        router: MessageRouter,
        on_change: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self._connect = connect
        self._options = options
        self._record = record
        self._pods = pods
        self._router = router
        self._on_change = on_change
        self._control: KernelControl | None = None
        self._reading: asyncio.Task[None] | None = None  # until it is done, a pod that is not cached may well exist

    @property
    def pod(self) -> Pod | None:
        record = self._record()
        if record.state is State.RUNNING and not record.pod_uid:  # the stock proxy stores only a name
            named = [pod for pod in self._pods.known() if pod.name == record.pod_name]
            return min(named, key=lambda pod: pod.gone, default=None)
        return self._pods.get(record.pod_uid)

    @property
    def memory(self) -> ResourceLimits:
        """A pod's own limit counts, as a template or a resize may have given it another than the policy's."""
        policy, pod = self._record().policy, self.pod
        memory = policy.memory if policy else ResourceLimits()
        return replace(memory, limit=pod.memory_limit) if pod and pod.memory_limit else memory

    @property
    def connection(self) -> KernelConnection | None:
        return self._control.connection if self._control else None

    @property
    def has_died(self) -> bool:
        pod = self.pod
        return pod is not None and (pod.gone or pod.main.exit_code is not None)

    @property
    def grace_left(self) -> float:
        """How long the kernel of a pod that is being taken away can still be used, at most."""
        pod = self.pod
        if not (pod and pod.has_pre_stop and self._control) or self.has_died or self._router.asked_to_exit:
            return 0
        grace = pod.grace if pod.deleting else NODE_SHUTDOWN_GRACE * self._control.pod_is_stopping
        return max(0, min(grace, LONGEST_HOLD) - GRACE_MARGIN)

    @property
    def ready(self) -> bool:
        return self._control is not None and self._control.ready

    @property
    def unreachable(self) -> str:
        """The notice for a kernel that cannot be reached, or ""."""
        since = self._control.reachability.lost_since if self._control else None
        return "" if since is None else notices.unreachable(self.pod.node if self.pod else "", since)

    def termination(self) -> Termination | None:
        """Why a running kernel has to give this pod up, if it has to."""
        record, pod = self._record(), self.pod
        if record.state is not State.RUNNING:
            return None
        if self._router.asked_to_exit:
            return notices.ASKED_TO_EXIT
        if pod is None:
            return None if self._reading else VANISHED
        idle_memory = self._control.idle_memory if self._control else None
        is_stopping = self._control and self._control.pod_is_stopping
        if (
            termination := diagnose(pod, idle_memory) or (STOPPED_BY_NODE if is_stopping else None)
        ) or not record.policy:
            return termination
        # Spark may add executors at any time.
        live = [each for each in self._pods.present() if not (each.deleting or each.stopped)]
        excess = over_ceiling([each for each in live if each is pod or not each.is_kernel], record.policy)
        return Termination(Cause.OVER_CEILING, excess) if excess else None

    async def cause_of_stop(self) -> Termination:
        """For a pod that its node is stopping. The node tells the API server why only once the kernel has ended."""
        self.kill()
        await self._pods.until(lambda: self.has_died, CAUSE_WAIT)
        found = self.termination()
        return found if found and found.cause in TAKEN_AWAY else STOPPED_BY_NODE

    def strays(self) -> list[Pod]:
        """A running kernel's other kernel pods, such as that of a create which the gateway had given up on."""
        own = self.pod
        others = (pod for pod in self._pods.present() if pod.is_kernel and pod is not own and not pod.deleting)
        return list(others) if own else []

    def attach(self, connection: KernelConnection, greeting: Notice | None) -> None:
        self._router.pages.greeting = greeting
        self._attach(connection).greet_new_pod()
        self._router.activity.touch()

    def adopt(self, *, was_busy: bool) -> None:
        """Take up the record of another gateway. Its pod is used at once: an unreachable API is not a dead kernel."""
        self._stop_reading()
        self._reading = self._tasks.spawn(self._read_in_background())
        if (record := self._record()).state is State.RUNNING:
            self._attach(KernelConnection(self._connect, record.address)).greet_adopted_pod(was_busy=was_busy)

    async def read_pods(self, patience: float) -> None:
        """Ask the API server. Raises asyncio.TimeoutError."""
        await within(patience, persistently(when=any_error)(self._pods.refresh), self._pods.api.slack)
        self._stop_reading()

    def kill(self) -> None:
        pod = self.pod
        # The address of a pod that vanished unwatched may be another's by now.
        if self._control and pod and not pod.stopped and (pod.deleting or not pod.gone):
            self._control.kill()

    def detach(self, termination: Termination | None, notice: Notice | None) -> None:
        self._stop_reading()
        if self._control:
            self._control.stop()
            self._control = None
        self._router.pages.greeting = None
        self._router.detach(termination, notice)

    def watch(self) -> None:
        """Start whichever probes the open notebooks and the running cells call for."""
        if self._control:
            self._control.watch_reachability()
        if self._control and self._router.busy:
            self._control.watch_cells()

    def watch_memory(self, every: float, on_measured: Callable[[int], None]) -> None:
        if self._control:
            self._control.watch_memory(every, on_measured)

    def sample_memory(self, on_measured: Callable[[int], None]) -> "asyncio.Task[None] | None":
        return self._control.sample_memory(on_measured) if self._control and not self.unreachable else None

    async def memory_used(self) -> int | None:
        """Only ipykernel can say."""
        with suppress(asyncio.TimeoutError):
            if self._control and self._options.is_python:
                return await within(USAGE_WAIT, self._control.memory_used())
        return None

    async def interrupt(self, number: int | None) -> None:
        try:
            if (control := self._control) and (self._router.busy or not self.unreachable):
                await control.interrupt(number)
        except (OSError, asyncio.TimeoutError):
            if control is self._control:
                message = f"Pod {self._record().pod_name} did not take the interrupt."
                raise Refusal(message, 504, Failure.TIMEOUT) from None

    def _attach(self, connection: KernelConnection) -> KernelControl:
        self._router.attach(connection)
        self._control = KernelControl(self._clock, self._tasks, self._router, connection, self._on_change)
        return self._control

    async def _read_in_background(self) -> None:
        await persistently(when=any_error)(self._pods.refresh)
        self._reading = None
        self._on_change()

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
            self._reading = None
