"""The launch of one pod, from the queue until its kernel answers.

A launch guarantees four things:

- It ends within its timeout: with a kernel that has answered, with a Refusal that names what it was waiting for, or
  with a ReplacePodError if another pod may do better. What can never come right fails at once (`monitor.py`).
- It creates and claims nothing until `on_admitted` has returned. Its caller stores the pod's name there, so that
  another gateway can clean up if this one is killed.
- Its `footprint` covers all that it may have made, even by a call that is still in flight. So it can be cancelled at
  any moment, and never deletes anything itself: `cleaner.py` does.
- An ipykernel's ports are closed to strangers before it gets anything of its user's (`messaging/ports.py`).

It first asks the warm pool for a pod. Failing that, it passes the breaker, waits for a place among the pending pods
(`admission.py`), checks its user's memory, and creates its objects (`creation.py`).
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn, Protocol

from eg_proxies.config.variables import redacted
from eg_proxies.kube.api import Api
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.spot_notices import SpotNotices
from eg_proxies.launch.admission import Admission, Priority, Ticket
from eg_proxies.launch.attempts import PORT_CLASH, PORTS_UNOPENED, Attempts, ReplacePodError
from eg_proxies.launch.breaker import Breaker
from eg_proxies.launch.creation import NO_REPLY, Creation
from eg_proxies.launch.failures import exited_before_callback, waiting_for, why_silent
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.monitor import StartupMonitor
from eg_proxies.launch.user_memory import Demand, MemoryReservation, UserLocks
from eg_proxies.launch.warm_pods import GIVE_WAY_EVERY, HeldPod, NoWarmPods, QuotaRoom, WarmPods
from eg_proxies.manifests.pod import OwnerMetadata, as_waiting
from eg_proxies.manifests.spark import TOTAL_MEMORY_ANNOTATION
from eg_proxies.manifests.templates import PER_POD_KINDS
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import KERNEL_PORTS, Connect, KernelConnection
from eg_proxies.messaging.jobs import lone_keeper_program
from eg_proxies.messaging.kernel_code import (
    WHAT_R_NEEDS,
    KernelCodeError,
    is_saving_r,
    printable,
    run_in_kernel,
    start_r,
)
from eg_proxies.messaging.ports import close_ports
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, unless, within
from eg_proxies.model.types import Clock, Json
from eg_proxies.telemetry.metrics import Metrics

# A kernel gets this long to open its ports, or several times as long as its launcher took if the node is that slow.
OPENING_WAIT, OPENING_FACTOR = 10.0, 5

Report = Callable[[], Awaitable[Json]]  # waits for a launcher's ports and key


class Callbacks(Protocol):
    """Where a pod's launcher reports its kernel's ports."""

    address: str

    def expected(self, kernel_id: str) -> AbstractContextManager[Report]: ...


@dataclass(frozen=True)
class Launched:
    pod: Pod
    connection: KernelConnection
    kernel_info: Json
    home_uid: str  # of the claim, or empty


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
    spot_notices: SpotNotices
    warn_once: Callable[[str], None]
    user_locks: UserLocks = field(default_factory=UserLocks)
    pool: WarmPods = field(default_factory=NoWarmPods)

    def prepare(self, attempts: Attempts, pods: PodCache, installation: str) -> "Launch":
        priority = Priority.START if attempts.plan.is_first else Priority.RETURN
        return Launch(self, attempts, pods, installation, priority)

    def quota_room(self, namespace: str) -> QuotaRoom:
        return QuotaRoom(self.clock, self.pool, namespace)

    def reservation(self, api: Api, demand: Demand, installation: str) -> MemoryReservation:
        return MemoryReservation(self.clock, self.tasks, api, self.gateway, self.user_locks, demand, installation)


class Launch:
    """One try at a pod. If it fails or is cancelled, `abandon` must follow, and a cleanup of its `footprint`."""

    def __init__(
        self,
        launcher: Launcher,
        attempts: Attempts,
        pods: PodCache,
        installation: str,
        priority: Priority,
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        self._launcher = launcher
        self._attempts = attempts
        self._plan = plan = attempts.plan
        self._pods = pods
        self._installation = installation
        max_pending = plan.settings.gateway.max_pending_launches
        self._ticket = Ticket(plan.user, plan.image, plan.kernelspec.name, max_pending, priority, give_way)
        self._is_refill = priority is Priority.REFILL
        self.footprint = Footprint(plan.name, leave_admission=partial(launcher.admission.leave, self._ticket))
        room = None if self._is_refill else launcher.quota_room(pods.namespace)
        self._creation = Creation(launcher.clock, launcher.tasks, pods, plan, self.footprint, room)
        self._monitor = StartupMonitor(pods, plan, self.footprint, self._ticket)
        demand = Demand(
            user=plan.user,
            kernel_id=pods.kernel_id,
            namespace=plan.placement.namespace,
            needed=plan.total_memory,
            most=None if self._is_refill else plan.settings.kernel.max_memory_per_user,
            is_first=plan.is_first,
            gateway_namespace=plan.rules.gateway_namespace,
        )
        self._reservation = launcher.reservation(pods.api, demand, installation)
        self._running_since: float | None = None
        self._called_back = False
        self._connection: KernelConnection | None = None

    @property
    def pod(self) -> Pod | None:
        return self._monitor.pod

    def progress(self) -> str:
        """What it waits for, or "" if its pod tells that."""
        admission = self._launcher.admission
        if self._ticket in admission.waiting:
            return notices.queued(admission.ahead_of(self._ticket))
        trouble = self._creation.api_trouble or self._monitor.api_trouble
        return f"Waiting for the Kubernetes API server: {trouble}" if trouble else self._monitor.held_home

    async def run(self, on_admitted: Callable[[], Awaitable[None]]) -> Launched:
        """Get a pod whose kernel answers.

        Nothing is created until `on_admitted` has returned. Raises a Refusal, or a ReplacePodError.
        """
        try:
            return await within(self._attempts.time_left, self._steps(on_admitted))
        except (Refusal, asyncio.TimeoutError) as error:
            refusal = error if isinstance(error, Refusal) else self._timed_out()
            raise Refusal(redacted(str(refusal), self._plan.env), refusal.status, refusal.reason) from None
        finally:
            self._reservation.release()

    def abandon(self) -> None:
        """Kill the kernel if it has answered, or its preStop hook would hold the pod, and close the connection."""
        connection, self._connection = self._connection, None
        if connection and self.pod and self.pod.holds_its_address:
            self._launcher.tasks.spawn(connection.kill()).add_done_callback(lambda _: connection.close())
        elif connection:
            connection.close()

    async def _steps(self, on_admitted: Callable[[], Awaitable[None]]) -> Launched:
        launcher, plan, kernel_id = self._launcher, self._plan, self._pods.kernel_id
        identity = await self._creation.call(launcher.gateway.identity)
        plan = replace(plan, hears_spot_notices=await self._creation.call(launcher.spot_notices.are_heard))
        owner = identity.owner_metadata(self._installation, kernel_id, plan.user, plan.kernelspec.name)
        if plan.kind.is_spark and plan.total_memory:
            owner = replace(owner, annotations=owner.annotations | {TOTAL_MEMORY_ANNOTATION: str(plan.total_memory)})
        if plan.is_first and "KERNEL_ID" in plan.request:
            await self._creation.call(self._pods.refresh)
            if taken := self._pods.present():
                raise Refusal(f"KERNEL_ID={kernel_id} is in use by pod {taken[0].name}.", 409)

        if self._attempts.may_claim and plan.settings.kernel.warm_pool:
            await self._reserve_memory()  # first, or one user's starts could hold every pod while they queue for this
            if held := launcher.pool.hold(plan, owner):
                return await self._claim(held, on_admitted)
            self._reservation.release()
        manifests = plan.manifests(owner)
        if self._is_refill:
            manifests[-1] = as_waiting(manifests[-1])
        # What a user keeps in their home can break their kernel, and says nothing of anyone else's.
        inputs = plan.request | ({"home": plan.home.claim_name} if plan.home else {})
        with launcher.breaker.guard(plan.image, plan.kernelspec.name, plan.user, inputs, plan.settings.kernel):
            return await self._create(manifests, owner, on_admitted)

    async def _claim(self, held: HeldPod, on_admitted: Callable[[], Awaitable[None]]) -> Launched:
        """Take a pod from the warm pool.

        It adds no pending pod and pulls no image, so neither the queue nor the breaker applies.
        """
        try:
            self.footprint.intend(held.name)
            await on_admitted()
            self._creation.waiting_for = NO_REPLY
            pod, self._connection, kernel_info = await held.claim(self._pods, self.footprint)
        finally:
            held.release()
        return Launched(pod, self._connection, kernel_info, "")

    async def _create(
        self, manifests: list[Json], owner: OwnerMetadata, on_admitted: Callable[[], Awaitable[None]]
    ) -> Launched:
        launcher, plan, began = self._launcher, self._plan, self._launcher.clock()
        await launcher.admission.enter(self._ticket, plan.settings.gateway.max_queued_launches)
        if not self._is_refill:
            launcher.metrics.queue_wait_seconds.observe(launcher.clock() - began)
        has_companions = any(manifest["kind"] in PER_POD_KINDS for manifest in manifests)
        self.footprint.intend(plan.name, plan.name if plan.kind.uses_operator else "", has_companions=has_companions)
        await on_admitted()
        await self._reserve_memory()

        with launcher.callbacks.expected(self._pods.kernel_id) as report:
            await self._creation.create_all(manifests, owner, launcher.cluster_role)
            script = [self._creation.run_script(owner)] if plan.kind.runs_script else []
            checks = self._watch_pod(), self._monitor.ask(), self._watch_launcher(report), self._make_room()
            return await unless(self._connect(report), *checks, *script)

    async def _reserve_memory(self) -> None:
        self._creation.waiting_for = "Another kernel of this user is being started"
        await self._reservation.take(self._creation.call, self._attempts.time_left)

    async def _make_room(self) -> NoReturn:
        while True:
            await self._launcher.pool.give_way(await self._monitor.shortage())
            await asyncio.sleep(GIVE_WAY_EVERY)

    async def _connect(self, report: Report) -> Launched:
        await self._monitor.created()
        self._reservation.release()
        pod = await self._monitor.running()
        self._running_since = self._launcher.clock()
        self.footprint.leave_admission()
        connection = self._connection = KernelConnection(self._launcher.connect, await report() | {"ip": pod.ip})
        reply = await connection.ask("shell", "kernel_info_request")
        await (self._close_ports(connection) if self._plan.is_python else connection.listen("shell"))
        if self._plan.is_r:
            await self._start_r(connection)
        await self._check_home(connection)
        return Launched(pod, connection, reply.content, self._creation.home.uid if self._creation.home else "")

    async def _close_ports(self, connection: KernelConnection) -> None:
        plan = self._plan
        try:
            if left_open := await close_ports(connection):
                self._launcher.warn_once(f"in the pods of kernelspec {plan.kernelspec.name}, {left_open}")
        except KernelCodeError as error:
            why = f"The kernel's ports could not be closed to other pods: {error} (image {plan.image})"
            raise Refusal(why, 500, Failure.EXIT) from None

    async def _start_r(self, connection: KernelConnection) -> None:
        try:
            await start_r(connection, lone_keeper_program(connection.address["key"]))
        except KernelCodeError as error:
            name = self._plan.kernelspec.name
            self._launcher.warn_once(f"the kernels of kernelspec {name} save nothing, as {error}. {WHAT_R_NEEDS}")

    async def _check_home(self, connection: KernelConnection) -> None:
        """A kernel whose home cannot be written still starts, since its user may need only to read."""
        if (home := self._plan.home) and (self._plan.is_python or is_saving_r(connection.address)):
            with suppress(KernelCodeError):
                if why := await run_in_kernel(connection, "home", {"path": home.path}):
                    self._attempts.notice = notices.home_unwritable(home.path, printable(str(why))[:300])

    async def _watch_pod(self) -> None:
        try:
            await self._monitor.watch()
        except Refusal as refusal:
            pod = self.pod
            if self._called_back or refusal.reason is not Failure.EXIT or not pod or pod.main.exit_code != 0:
                raise
            raise exited_before_callback(refusal, pod, self._launcher.callbacks.address) from None

    async def _watch_launcher(self, report: Report) -> None:
        address, reported = await report(), self._launcher.clock()
        self._called_back = True
        if self._attempts.checks_clash and address["comm_port"] in map(address.get, KERNEL_PORTS):
            raise ReplacePodError(PORT_CLASH)
        if self._attempts.checks_opening:
            pod = await self._monitor.running()
            await asyncio.sleep(max(OPENING_WAIT, OPENING_FACTOR * (reported - pod.main.started)))
            assert self._connection
            with suppress(OSError, asyncio.TimeoutError):  # a network policy drops the probe, and does not refuse it
                try:
                    await self._connection.transport.probe()
                except ConnectionRefusedError:
                    raise ReplacePodError(PORTS_UNOPENED) from None

    def _timed_out(self) -> Refusal:
        pod, admission = self.pod, self._launcher.admission
        if self._ticket in admission.waiting:
            return self._attempts.timed_out(f"Queued behind {admission.describe()}", 503, Failure.QUEUED)
        if self._monitor.api_trouble and not (pod and pod.running):
            words = f"The Kubernetes API server cannot be reached: {self._monitor.api_trouble}"
        elif pod is None:
            words = self._creation.waiting_for
        elif not pod.running:
            words = ". ".join(filter(None, [self._monitor.held_home, waiting_for(pod)[1]]))
        else:
            now = self._launcher.clock()
            ran = now - (self._running_since or now)
            words = why_silent(pod, ran, self._launcher.callbacks.address, called_back=self._called_back)
        return self._attempts.timed_out(words)
