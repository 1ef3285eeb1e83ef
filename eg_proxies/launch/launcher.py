"""One launch, from the queue until its kernel answers."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.gateway.manager_adapter import KERNEL_PORTS
from eg_proxies.gateway.response_server import Report
from eg_proxies.kube.pod import Pod
from eg_proxies.launch.admission import Ticket
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.creation import Creation
from eg_proxies.launch.failures import waiting_for
from eg_proxies.launch.monitor import StartupMonitor
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.templates import PER_POD_KINDS
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import KernelRecord, State

_CLASHED = Termination(Cause.LAUNCH_FAILED, "Its launcher took one of the kernel's ports, so the pod was replaced.")


class _PortClashError(Exception):
    """EG's launchers free the kernel's ports before they pick their own, which is then one of those by chance."""


@dataclass(frozen=True)
class Launched:
    pod: Pod
    link: KernelConnection
    kernel_info: Json


class Launch:
    """Whatever a failed launch leaves is noted in the lodging. `save` persists what a crash would lose."""

    def __init__(
        self,
        services: Services,
        lodging: PodCleaner,
        stored: KernelRecord,
        plan: Plan,
        kernelspec: str,
        save: Callable[[], Awaitable[None]],
    ) -> None:
        self._services = services
        self._lodging = lodging
        self._stored = stored
        self._kernelspec = kernelspec
        self._save = save
        self._take_up(plan)

    async def run(self, record_end: Callable[[Termination, Pod | None], None]) -> Launched:
        """`record_end` is told of a pod that was replaced on the way."""
        plan, began = self._plan, self._services.now()
        with self._services.breaker.guard(plan.image, self._kernelspec, plan.user, plan.request, plan.settings):
            try:
                launched = await asyncio.wait_for(self._attempts(record_end), plan.timeout)
            except asyncio.TimeoutError:
                raise self._timed_out() from None
        self._services.metrics.launch_seconds.observe(self._services.now() - began)
        return launched

    def _take_up(self, plan: Plan) -> None:
        self._plan = plan
        self._first = self._stored.first_name == plan.name
        self._waiting = ""
        self._called_back = False
        self._creation = Creation(self._services, self._lodging, plan, self._report)
        self.lookout = StartupMonitor(self._lodging, plan)

    async def _attempts(self, record_end: Callable[[Termination, Pod | None], None]) -> Launched:
        try:
            return await self._steps(last=False)
        except _PortClashError:
            pod = self.lookout.pod
            await self._lodging.vacated(self._plan.settings)
            self._take_up(self._plan.afresh(self._stored))
            record_end(_CLASHED, pod)
        return await self._steps(last=True)

    async def _steps(self, *, last: bool) -> Launched:
        plan, stored, kernel_id = self._plan, self._stored, self._lodging.group.kernel_id
        maker = await self._creation.call(self._services.maker)
        stamp = maker.stamp(self._services.installation(plan.settings), kernel_id, plan.user, self._kernelspec)
        manifests = plan.manifests(stamp, stored.first_name)
        if self._first and "KERNEL_ID" in plan.request:
            await self._creation.call(self._lodging.group.refresh)
            if taken := self._lodging.group.present():
                raise Refusal(f"KERNEL_ID={kernel_id} is in use by pod {taken[0].name}.", 409)
        await self._wait_for_turn()

        stored.state, stored.pod_name = State.STARTING, plan.name
        stored.application = plan.name if plan.operator else ""
        stored.has_companions = any(manifest["kind"] in PER_POD_KINDS for manifest in manifests)
        await self._save()
        if plan.owns_namespace:
            stored.owns_namespace = True
            await self._creation.namespace(stamp, first_start=self._first)
        with self._services.responses.expected(kernel_id) as report:
            self._lodging.occupied = True
            for manifest in manifests:
                await self._creation.create(manifest, first_start=self._first)
            self._report("The Spark operator has made no driver pod")
            script = [self._creation.run_script(stamp)] if plan.command else []
            clash = [] if last else [_check_ports(report)]
            return await _unless(self._connect(report), self.lookout.watch(), self.lookout.ask(), *script, *clash)

    async def _wait_for_turn(self) -> None:
        plan, began = self._plan, self._services.now()
        ticket = Ticket(plan.user, plan.image, self._kernelspec, plan.settings.max_pending_launches, not self._first)
        self._stored.state, self._lodging.ticket = State.QUEUED, ticket
        await self._services.admission.enter(ticket, plan.settings.max_queued_launches)
        self._services.metrics.queue_wait_seconds.observe(self._services.now() - began)

    async def _connect(self, report: Report) -> Launched:
        pod = await self.lookout.running()
        self._lodging.release_ticket()
        link = KernelConnection(await report.address() | {"ip": pod.ip})
        self._called_back = True
        try:
            reply, _ = await asyncio.gather(link.ask("shell", "kernel_info_request"), link.listen("shell"))
        except BaseException:
            link.close()
            raise
        return Launched(pod, link, reply.content)

    def _report(self, waiting: str) -> None:
        self._waiting = waiting

    def _timed_out(self) -> Refusal:
        pod, admission = self.lookout.pod, self._services.admission
        after = f"The launch timed out after {duration_label(self._plan.timeout)}."
        if self._lodging.ticket in admission.queue:
            return Refusal(f"Queued behind {admission.describe()}. {after}", 503, "queued")
        if self.lookout.api_trouble and not (pod and pod.running):
            words = f"The Kubernetes API server cannot be reached: {self.lookout.api_trouble}"
        elif pod is None:
            words = self._waiting
        elif not pod.running:
            words = waiting_for(pod)[1]
        elif self._called_back:
            words = f"The kernel at {pod.ip} does not answer, though its pod called back. Check network policies"
        else:
            words = (
                f"The pod runs but never called back to {self._services.site.response_address}. "
                "A service mesh or a network policy may block that response address"
            )
        return Refusal(f"{words.rstrip('.')}. {after}", 504, "timeout")


async def _check_ports(report: Report) -> None:
    address = await report.address()
    if address["comm_port"] in map(address.get, KERNEL_PORTS):
        raise _PortClashError


async def _unless(goal: Coroutine[Any, Any, Launched], *others: Coroutine[Any, Any, None]) -> Launched:
    """The goal's result, unless one of the others raises first."""
    main = asyncio.ensure_future(goal)
    tasks: list[asyncio.Future[Any]] = [main, *map(asyncio.ensure_future, others)]
    pending = set(tasks)
    try:
        while not main.done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in done if (error := task.exception())]
            if errors and not main.done():
                raise errors[0]
        return main.result()
    except asyncio.CancelledError:
        if main.done() and not main.exception():
            main.result().link.close()
        raise
    finally:
        for task in tasks:
            task.cancel()
