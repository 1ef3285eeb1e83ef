"""A kernel's time on one pod: taking the pod up, judging it, and letting it go."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.config.settings import Settings
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.kube.diagnosis import VANISHED, diagnose
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.failures import over_ceiling
from eg_proxies.launch.launcher import Launched
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.control import KernelControl
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.router import Host, MessageRouter
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.telemetry.history import Record

_EXITED = Termination(Cause.EXITED, "Exited: this kernel was asked to exit.")


class Tenant(Host, Protocol):
    settings: Settings

    def heard(self) -> None:
        """A pod that another gateway started has begun to answer."""


class CurrentPod:
    def __init__(
        self,
        services: Services,
        seat: KernelManagerAdapter,
        stored: KernelRecord,
        tenant: Tenant,
        on_change: Callable[[], None],
    ) -> None:
        self._services = services
        self._seat = seat
        self._stored = stored
        self._tenant = tenant
        self._on_change = on_change
        self.lodging = PodCleaner(services, seat.kernel_id, stored, on_change)
        self.conversation = MessageRouter(tenant, services.now, seat.buffers_offline)
        self.verified = True  # whether the API server has been asked about a pod that we adopted
        self.idle_since = stored.last_active
        self._verifying: asyncio.Future[None] | None = None
        self._attendant: KernelControl | None = None

    @property
    def settings(self) -> Settings:
        return self._tenant.settings

    @property
    def pod(self) -> Pod | None:
        return self.lodging.group.get(self._stored.pod_uid)

    @property
    def memory(self) -> ResourceLimits:
        return self._stored.policy.memory if self._stored.policy else ResourceLimits()

    def begin(self, launched: Launched) -> None:
        stored = self._stored
        stored.state, stored.since, stored.kernel_info = State.RUNNING, self._services.now(), launched.kernel_info
        stored.pod_name, stored.pod_uid = launched.pod.name, launched.pod.uid
        self._seat.address = launched.link.address
        self._attach(launched.link)
        self.conversation.activity.touch()
        self._services.log.info(
            "eg-proxies: kernel %s runs in pod %s/%s.", self._seat.kernel_id, stored.namespace, stored.pod_name
        )

    def adopt(self) -> None:
        """Take up a stored session. Its pod is used at once, since an unreachable API is not a dead kernel."""

        def proved_idle(kernel_info: Json) -> None:
            self._stored.kernel_info = kernel_info
            self._tenant.usage_changed()

        stored, activity = self._stored, self.conversation.activity
        if stored.state not in (State.RUNNING, State.ENDED, *PODLESS):  # if its gateway is still at it, we will follow
            stored.state, stored.since = State.FAILED, self._services.now()
            stored.untold = Termination(Cause.LAUNCH_FAILED, "Its gateway stopped before the new pod answered.")
        self.idle_since = stored.last_active
        activity.last_active = self._services.now() if stored.busy else stored.last_active
        stored.since = stored.since or self._services.now()
        self.lodging.occupied, self.verified = True, False
        if stored.state is State.RUNNING:
            self.conversation.hold()
            self._attach(KernelConnection(self._seat.address)).greet(self._tenant.heard, proved_idle)
        self._verifying = self._services.spawn(self._verify())

    async def verify(self, patience: float) -> None:
        """Re-read the pods. Raises a Refusal if that takes longer than `patience`."""
        try:
            await asyncio.wait_for(self._verify(), patience)
        except asyncio.TimeoutError:
            raise Refusal("The Kubernetes API server cannot be reached.", 503, "session") from None

    def ending(self) -> Termination | None:
        if self._stored.state is not State.RUNNING or not self.verified:
            return None
        ending = diagnose(self.pod) if self.pod else VANISHED
        return _EXITED if ending and ending.cause is Cause.EXITED and self.conversation.asked_to_exit else ending

    def excess(self) -> Termination | None:
        """Spark may add executors at any time."""
        if self._stored.state is not State.RUNNING or not self._stored.policy:
            return None
        pods = [pod for pod in self.lodging.group.present() if not (pod.deleting or pod.stopped)]
        pods = [pod for pod in pods if pod.uid == self._stored.pod_uid or not pod.is_kernel]
        message = over_ceiling(pods, self._stored.policy)
        return Termination(Cause.OVER_CEILING, message) if message else None

    def has_strays(self) -> bool:
        return self.verified and not self.lodging.vacating and bool(self.lodging.strays())

    def end(self, ending: Termination, notice: Notice | None, event: str = "end") -> bool:
        """Stop using the pod, before its deletion. Returns whether a notebook saw the notice."""
        if self._stored.state is not State.RUNNING:
            return False
        # The address of a pod that vanished unwatched may be another's by now.
        if self._attendant and self.pod and not self.pod.stopped and (self.pod.deleting or not self.pod.gone):
            self._attendant.kill()
        self.record_end(ending, self.pod, event)
        self.idle_since = self.conversation.activity.last_active
        self._stored.state, self._stored.pod_uid = State.STOPPING, ""
        self._seat.terminate()
        return self.let_go(notice)

    def let_go(self, notice: Notice | None) -> bool:
        if self._attendant:
            self._attendant.stop()
            self._attendant = None
        if self._verifying:
            self._verifying.cancel()
        return self.conversation.detach(notice)

    async def interrupt(self) -> None:
        try:
            if self._attendant:
                await self._attendant.interrupt(self._seat.interrupt_signal)
        except (OSError, asyncio.TimeoutError):
            if self._attendant:
                raise Refusal(f"Pod {self._stored.pod_name} did not take the interrupt.", 504) from None

    async def signal(self, number: int) -> None:
        if self._attendant:
            await self._attendant.interrupt(number)

    def watch_memory(self) -> None:
        limit, share = self.pod and self.pod.memory_limit, self.settings.memory_warning
        if limit and share and self._attendant and self._seat.language == "python" and self.conversation.busy:
            self._attendant.watch_memory(limit, share, self.memory)

    def record_end(self, ending: Termination, pod: Pod | None, event: str = "end") -> None:
        self._services.metrics.ends.labels(ending.cause.value).inc()
        self.record(event, ending.cause.value, ending.message, pod)

    def record(self, event: str, cause: str, message: str, pod: Pod | None) -> None:
        now, stored, seat = self._services.now(), self._stored, self._seat
        name, node = (pod.name, pod.node) if pod else (stored.pod_name, "")
        limit, age = (pod.memory_limit, round(max(0, now - pod.created), 1)) if pod else (self.memory.limit, None)
        record = Record(
            now, event, seat.kernel_id, stored.user, seat.kernelspec, name, node, cause, message, limit, age
        )
        self._services.history.add(record, self.settings)

    def _attach(self, link: KernelConnection) -> KernelControl:
        self.conversation.attach(link)
        self._attendant = KernelControl(self._services, self.conversation, link)
        return self._attendant

    async def _verify(self) -> None:
        stored, group = self._stored, self.lodging.group
        await persistently(when=lambda _: True)(group.refresh)
        if stored.state is State.RUNNING and not stored.pod_uid:  # the stock proxy stores a name only
            with suppress(StopIteration):
                pod = next(pod for pod in group.present() if pod.name == stored.pod_name)
                stored.pod_uid, stored.since = pod.uid, pod.created
        self.verified = True
        self._on_change()
