"""The pod that a running kernel uses: connecting to it, judging it, and letting it go."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.context import Context
from eg_proxies.kube.diagnosis import STOPPED_BY_NODE, VANISHED, diagnose
from eg_proxies.kube.pod import SPOT_NOTICE, Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.launch.failures import over_ceiling
from eg_proxies.manifests.pod import MAX_HOLD
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import Connect, KernelConnection
from eg_proxies.messaging.control import KernelControl
from eg_proxies.messaging.inherited import UnansweredCell
from eg_proxies.messaging.kernel_code import KernelCodeError
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.ports import close_ports
from eg_proxies.model.causes import TAKEN_AWAY, Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import News
from eg_proxies.model.notice import Notice
from eg_proxies.model.tasks import within
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import State

NODE_SHUTDOWN_GRACE = 15  # what a spot node on GKE gives. The pod does not learn it.
GRACE_MARGIN = 2  # for the news to arrive
MIN_GRACE = 3  # a kernel that is still alive is worth a try, since the API server's clock may be behind ours
CAUSE_WAIT = 3.0
HARD_EVICTION = 3.0  # from the preStop hook until the kubelet has ended the kernel
USAGE_WAIT = 3.0


class CurrentPod:
    def __init__(self, context: Context, pods: PodCache, connect: Connect) -> None:
        self._context = context
        self._connect = connect
        self._reading: asyncio.Task[None] | None = None  # until it is done, a pod that is not cached may well exist
        self.pods = pods
        self.control: KernelControl | None = None

    @property
    def pod(self) -> Pod | None:
        record = self._context.record
        if record.state is State.RUNNING and not record.pod_uid:  # the stock proxy stores only a name
            named = [pod for pod in self.pods.known() if pod.name == record.pod_name]
            return min(named, key=lambda pod: pod.gone, default=None)
        return self.pods.get(record.pod_uid)

    @property
    def uid(self) -> str:
        """Empty unless the kernel is running."""
        record = self._context.record
        if record.state is not State.RUNNING:
            return ""
        return record.pod_uid or (pod.uid if (pod := self.pod) else "")

    @property
    def memory(self) -> ResourceLimits:
        """A pod's own limit counts, as a template or a resize may have given it another than the policy's."""
        policy, pod = self._context.record.policy, self.pod
        memory = policy.memory if policy else ResourceLimits()
        return replace(memory, limit=pod.memory_limit) if pod and pod.memory_limit else memory

    @property
    def memory_request(self) -> int | None:
        return pod.memory_request if (pod := self.pod) else None

    @property
    def has_died(self) -> bool:
        pod = self.pod
        return pod is not None and (pod.gone or pod.main.exit_code is not None)

    @property
    def grace_left(self) -> float:
        """How long the kernel of a pod that is being taken away can still be used. It is 0 for any other pod."""
        pod, control = self.pod, self.control
        if not (pod and control and pod.has_pre_stop and (pod.deleting or control.stopping_since or pod.spot_notice)):
            return 0
        if self.has_died or self._is_exiting:
            return 0

        def left(began: float, grace: float) -> float:
            whole = max(0, min(grace, MAX_HOLD) - GRACE_MARGIN)
            return min(whole, max(MIN_GRACE, began + whole - self._context.clock()))

        bounds = [left(pod.spot_notice, SPOT_NOTICE)] if pod.spot_notice else []
        if pod.deleting:
            bounds.append(left(pod.deadline - pod.grace, pod.grace))
        elif control.stopping_since:
            bounds.append(left(control.stopping_since, NODE_SHUTDOWN_GRACE))
        return min(bounds)

    @property
    def is_usable(self) -> bool:
        """Whether the notebooks' messages can go to it."""
        control = self.control
        if not (control and control.ready) or control.is_saved_elsewhere:
            return False
        return control.reachability.lost_since is None and not self.termination()

    @property
    def unreachable(self) -> Notice | None:
        """The notice for a kernel that does not answer, and is not known to have died."""
        since = self.control.reachability.lost_since if self.control else None
        if since is None or self.termination():
            return None
        return notices.unreachable(self.pod.node if self.pod else "", since)

    def termination(self) -> Termination | None:
        """Why a running kernel has to give this pod up, if it has to."""
        record, pod, control = self._context.record, self.pod, self.control
        if record.state is not State.RUNNING:
            return None
        if self._is_exiting:
            return notices.ASKED_TO_EXIT
        if pod is None:
            return None if self._reading else VANISHED
        if self._awaits_cause:
            return STOPPED_BY_NODE
        if (termination := diagnose(pod, control.idle_memory if control else None)) or not record.policy:
            return termination
        # Spark may add executors at any time.
        live = [each for each in self.pods.present() if not (each.deleting or each.stopped)]
        excess = over_ceiling([each for each in live if each is pod or not each.is_kernel], record.policy)
        return Termination(Cause.OVER_CEILING, excess) if excess else None

    async def await_cause(self) -> None:
        """A node that stops a pod tells the API server why only once the kernel has ended, so end it and wait.

        A hard eviction is first left to end it. EG's images exit with 0 when we do, and the kubelet then reports a pod
        that has succeeded, with no word of the eviction.
        """
        if self._awaits_cause and self.control and (since := self.control.stopping_since):
            changes = self._context.changes
            await changes.until(lambda: self.has_died, max(0, since + HARD_EVICTION - self._context.clock()))
            self.kill()
            await changes.until(lambda: self.has_died, CAUSE_WAIT)

    def release(self) -> None:
        """Kill a kernel that has been rescued, since its node is waiting, unless that is left to `await_cause`."""
        if not self._awaits_cause:
            self.kill()

    def strays(self) -> list[Pod]:
        """A running kernel's other kernel pods, such as that of a create which the gateway had given up on."""
        own = self.pod
        others = (pod for pod in self.pods.present() if pod.is_kernel and pod is not own and not pod.deleting)
        return list(others) if own else []

    def attach(self, connection: KernelConnection, kernel_info: Json, greeting: Notice | None) -> None:
        self.control = self._context.router.attach(connection, kernel_info, greeting)
        self.control.greet_new_pod()

    def adopt(self, *, was_busy: bool) -> None:
        """Take up the record of another gateway. Its pod is used at once: an unreachable API is not a dead kernel."""
        self._stop_reading()
        self._reading = self._context.tasks.spawn(self._read_in_background())
        if (record := self._context.record).state is State.RUNNING:
            connection = KernelConnection(self._connect, record.address)
            self.control = self._context.router.attach(connection, record.kernel_info)
            close = partial(self._close_ports, connection) if self._context.options.is_python else None
            self.control.greet_adopted_pod(was_busy=was_busy, close_ports=close)

    async def read_pods(self, patience: float) -> None:
        """Ask the API server. Raises asyncio.TimeoutError."""
        await within(patience, persistently(when=any_error)(self.pods.refresh), self.pods.api.slack)
        self._stop_reading()

    def kill(self) -> None:
        if self.control and (pod := self.pod) and pod.holds_its_address:
            self.control.kill()

    def detach(self, news: tuple[News, ...], outlook: Outlook) -> None:
        """Stop using a pod that has ended. Its running cell is told the news."""
        self._stop_reading()
        self.control = None
        self._context.router.detach(news, outlook)

    def hand_over(self) -> list[UnansweredCell]:
        """Stop using a pod that runs on, and return the cells that it has yet to answer."""
        self._stop_reading()
        self.control = None
        return self._context.router.hand_over()

    async def memory_used(self) -> int | None:
        """Ask the kernel. Only ipykernel can say."""
        with suppress(asyncio.TimeoutError):
            if self.control and self._context.options.is_python:
                return await within(USAGE_WAIT, self.control.memory_used())
        return None

    async def interrupt(self, number: int | None) -> None:
        try:
            if (control := self.control) and (self._context.demand.busy or not self.unreachable):
                await control.interrupt(number)
        except (OSError, asyncio.TimeoutError):
            if control is self.control:
                message = f"Pod {self._context.record.pod_name} did not take the interrupt."
                raise Refusal(message, 504, Failure.TIMEOUT) from None

    @property
    def _is_exiting(self) -> bool:
        return self._context.demand.asked_to_exit or bool(self.control and self.control.is_exiting)

    @property
    def _awaits_cause(self) -> bool:
        """Whether only the pod's preStop hook has said that it is being taken away."""
        if not (self.control and self.control.stopping_since and (pod := self.pod)):
            return False
        found = diagnose(pod)
        return found is None or found.cause not in TAKEN_AWAY

    async def _close_ports(self, connection: KernelConnection) -> None:
        """A kernel that holds its user's variables runs on even if this fails."""
        try:
            left_open = await close_ports(connection)
        except KernelCodeError as error:
            left_open = f"the ports stay open to other pods until the kernel is restarted: {error}."
        if left_open:
            self._context.log.warning("eg-proxies: in pod %s, %s", self._context.record.pod_name, left_open)

    async def _read_in_background(self) -> None:
        await persistently(when=any_error)(self.pods.refresh)
        self._reading = None
        self._context.changed()

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
            self._reading = None
