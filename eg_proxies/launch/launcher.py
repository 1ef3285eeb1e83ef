"""One launch, from the queue until its kernel answers."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.variables import redacted
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.admission import Admission, Ticket
from eg_proxies.launch.breaker import Breaker
from eg_proxies.launch.creation import Creation
from eg_proxies.launch.failures import waiting_for
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.monitor import StartupMonitor
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.templates import PER_POD_KINDS
from eg_proxies.messaging.connection import KERNEL_PORTS, Connect, KernelConnection
from eg_proxies.model.errors import ExpectedError, Failure, Refusal
from eg_proxies.model.tasks import Tasks, within
from eg_proxies.model.types import Clock, Json
from eg_proxies.telemetry.metrics import Metrics

Report = Callable[[], Awaitable[Json]]  # waits for a launcher's ports and key


class Callbacks(Protocol):
    """Where a pod's launcher reports its kernel's ports."""

    address: str

    def expected(self, kernel_id: str) -> AbstractContextManager[Report]: ...


class PortClashError(ExpectedError):
    """EG's launchers free the kernel's ports before they pick their own, which is then one of those by chance."""


@dataclass(frozen=True)
class Launched:
    pod: Pod
    connection: KernelConnection
    kernel_info: Json


@dataclass(frozen=True)
class Launcher:
    """What all the launches of one gateway share."""

    clock: Clock
    tasks: Tasks
    metrics: Metrics
    gateway: ThisGateway
    admission: Admission
    breaker: Breaker
    callbacks: Callbacks
    connect: Connect
    cluster_role: str  # what a namespace of ours binds for its kernel

    def prepare(self, plan: Plan, pods: PodCache, installation: str) -> "Launch":
        return Launch(self, plan, pods, installation)


class Launch:
    """Whatever it may have left when it fails, or is cancelled, is in its `footprint`."""

    def __init__(self, launcher: Launcher, plan: Plan, pods: PodCache, installation: str) -> None:
        self._launcher = launcher
        self._plan = plan
        self._pods = pods
        self._installation = installation
        most_pending = plan.settings.gateway.max_pending_launches
        self._ticket = Ticket(plan.user, plan.image, plan.kernelspec.name, most_pending, urgent=not plan.is_first)
        self.footprint = Footprint(plan.name, leave_admission=partial(launcher.admission.leave, self._ticket))
        self._creation = Creation(launcher.clock, launcher.tasks, pods, plan, self.footprint)
        self._monitor = StartupMonitor(pods, plan, self.footprint, self._ticket)
        self._connection: KernelConnection | None = None

    @property
    def pod(self) -> Pod | None:
        return self._monitor.pod

    async def run(self, timeout: float, on_admitted: Callable[[], Awaitable[None]], *, checks_ports: bool) -> Launched:
        """Nothing is created until `on_admitted` has returned. Raises a Refusal, or a PortClashError."""
        plan, breaker = self._plan, self._launcher.breaker
        try:
            with breaker.guard(plan.image, plan.kernelspec.name, plan.user, plan.request, plan.settings.kernel):
                return await within(timeout, self._steps(on_admitted, checks_ports))
        except BaseException as error:
            if self._connection:
                self._connection.close()
            refusal = self._timed_out() if isinstance(error, asyncio.TimeoutError) else error
            if isinstance(refusal, Refusal):
                raise Refusal(redacted(str(refusal), plan.env), refusal.status, refusal.reason) from None
            raise

    async def _steps(self, on_admitted: Callable[[], Awaitable[None]], checks_ports: bool) -> Launched:
        launcher, plan, kernel_id = self._launcher, self._plan, self._pods.kernel_id
        identity = await self._creation.call(launcher.gateway.identity)
        owner = identity.owner_metadata(self._installation, kernel_id, plan.user, plan.kernelspec.name)
        manifests = plan.manifests(owner)
        if plan.is_first and "KERNEL_ID" in plan.request:
            await self._creation.call(self._pods.refresh)
            if taken := self._pods.present():
                raise Refusal(f"KERNEL_ID={kernel_id} is in use by pod {taken[0].name}.", 409)

        began = launcher.clock()
        await launcher.admission.enter(self._ticket, plan.settings.gateway.max_queued_launches)
        launcher.metrics.queue_wait_seconds.observe(launcher.clock() - began)
        self.footprint.application = plan.name if plan.kind.uses_operator else ""
        self.footprint.has_companions = any(manifest["kind"] in PER_POD_KINDS for manifest in manifests)
        await on_admitted()

        if plan.placement.owns_namespace:
            await self._creation.namespace(owner, launcher.cluster_role)
        with launcher.callbacks.expected(kernel_id) as report:
            self.footprint.may_have_pods = True
            for manifest in manifests:
                await self._creation.create(manifest)
            script = [self._creation.run_script(owner)] if plan.kind.runs_script else []
            clash = [_check_ports(report)] if checks_ports else []
            return await _unless(self._connect(report), self._monitor.watch(), self._monitor.ask(), *script, *clash)

    async def _connect(self, report: Report) -> Launched:
        pod = await self._monitor.running()
        self.footprint.leave_admission()
        connection = self._connection = KernelConnection(self._launcher.connect, await report() | {"ip": pod.ip})
        reply, _ = await asyncio.gather(connection.ask("shell", "kernel_info_request"), connection.listen("shell"))
        return Launched(pod, connection, reply.content)

    def _timed_out(self) -> Refusal:
        pod, admission = self.pod, self._launcher.admission
        after = f"The launch timed out after {duration_label(self._plan.timeout)}."
        if self._ticket in admission.queue:
            return Refusal(f"Queued behind {admission.describe()}. {after}", 503, Failure.QUEUED)
        if self._monitor.api_trouble and not (pod and pod.running):
            words = f"The Kubernetes API server cannot be reached: {self._monitor.api_trouble}"
        elif pod is None:
            words = self._creation.waiting_for
        elif not pod.running:
            words = waiting_for(pod)[1]
        elif self._connection:
            words = f"The kernel at {pod.ip} does not answer, though its pod called back. Check network policies"
        else:
            words = (
                f"The pod runs but never called back to {self._launcher.callbacks.address}. "
                "A service mesh or a network policy may block that response address"
            )
        return Refusal(f"{words.rstrip('.')}. {after}", 504, Failure.TIMEOUT)


async def _check_ports(report: Report) -> None:
    address = await report()
    if address["comm_port"] in map(address.get, KERNEL_PORTS):
        raise PortClashError


async def _unless(goal: Coroutine[Any, Any, Launched], *others: Coroutine[Any, Any, None]) -> Launched:
    """The goal's result, unless one of the others raises first."""
    main = asyncio.ensure_future(goal)
    tasks: list[asyncio.Future[Any]] = [main, *map(asyncio.ensure_future, others)]
    try:
        while not main.done():
            await asyncio.wait([task for task in tasks if not task.done()], return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in tasks if task.done() and (error := task.exception())]
            if errors and not main.done():
                raise errors[0]
        return main.result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log one that came too late to matter
