"""Gives a running kernel another memory limit: in place if the cluster allows that, and otherwise in a new pod."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from logging import Logger

from eg_proxies.config.policy import with_limit
from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.cancellable import Cancellable, Cancelled
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import EventQueue, Restart
from eg_proxies.kernel.host import KernelOptions
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.kube import resize
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.resize import NotInPlace
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.quota_room import QuotaRoom
from eg_proxies.launch.user_memory import Demand, MemoryReservation
from eg_proxies.messaging import command_notices, notices
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import within
from eg_proxies.model.variables import Variables
from eg_proxies.sessions.record import KernelRecord, State

COUNT_WAIT = 20.0  # for the user's other kernels to be counted
QUOTA_PAUSE = 0.25


@dataclass(frozen=True)
class Resizer:
    log: Logger
    options: KernelOptions
    settings: Callable[[], Settings]
    steps: Transitions
    events: EventQueue
    router: MessageRouter
    current: CurrentPod
    pods: PodCache
    saver: Saver
    work: Cancellable
    reservation: Callable[[Demand], MemoryReservation]
    quota_room: Callable[[], QuotaRoom]

    @property
    def record(self) -> KernelRecord:
        return self.steps.record

    async def set_limit(self, limit: int) -> Notice:
        """For `%kernel memory`, whose answer it returns. Raises a Refusal, or Cancelled."""
        if self.record.state is not State.RUNNING:
            self._keep_for_later_pods(limit)
            return command_notices.limit_at_wake(limit)
        if limit == self.current.memory.limit:
            self._keep_for_later_pods(limit)
            return command_notices.limit_in_place(limit)
        try:
            await self._in_place(limit)
        except NotInPlace as why:
            return await self._move(limit, str(why))
        return command_notices.limit_in_place(limit)

    async def grow(self) -> None:
        """For `memory_growth`. A cell is running, so the kernel is never moved."""
        before = self.current.memory
        if (
            not before.limit
            or (limit := with_limit(before, 2 * before.limit, self.settings()).limit or 0) <= before.limit
        ):
            return
        try:
            await self._in_place(limit)
        except Cancelled:
            return
        except (NotInPlace, Refusal) as why:
            self.log.warning(
                "eg-proxies could not raise the memory limit of kernel %s: %s", self.options.kernel_id, why
            )
        else:
            if not self.router.tell_running_cell(notice := notices.grown(before.limit, self.current.memory)):
                self.router.pages.greeting = notice

    async def _in_place(self, limit: int) -> None:
        pod, policy = self.current.pod, self.record.policy
        if pod is None or policy is None:
            raise Refusal("This kernel's pod cannot be read just now. Try again in a moment.", 503, Failure.SESSION)
        memory = with_limit(policy.memory, limit, self.settings())

        async def change() -> None:
            reservation = self.reservation(self._demand(limit))
            try:
                await within(COUNT_WAIT, reservation.take(persistently(), COUNT_WAIT))
                await self._patch(pod, memory.request, limit)
            except (asyncio.TimeoutError, ApiError):
                raise Refusal("Your other kernels cannot be counted just now. Try again later.", 503) from None
            finally:
                reservation.release()
            await resize.applied(self.pods, pod, limit)

        await self.work.run(change(), lambda: self.events.takes_pod)
        adjustments = replace(self.record.adjustments, memory_limit=limit)
        self.steps.amend(policy=replace(policy, memory=memory), adjustments=adjustments)

    async def _patch(self, pod: Pod, request: int | None, limit: int) -> None:
        room = self.quota_room()
        while True:
            try:
                return await resize.resize(self.pods, pod, request, limit)
            except Refusal as refusal:
                await room.ask_after(refusal)
                if not room.is_coming:
                    raise
            await asyncio.sleep(QUOTA_PAUSE)

    async def _move(self, limit: int, why_not_in_place: str) -> Notice:
        def keeps_pod(variables: Variables) -> bool:
            """Nobody asks for more memory in order to lose their largest values, or to fail their job."""
            return not variables.is_whole or bool(self.steps.fails_on_loss and variables.left_out)

        before, termination = self.record, command_notices.moving(limit)
        self.steps.host.check_launch(self.steps.placement)
        async with self.saver.saving(termination.message, self._is_called_off, keeps_pod=keeps_pod) as saved:
            self._keep_for_later_pods(limit)
            if saved.variables is None or keeps_pod(saved.variables):
                return command_notices.limit_waits(limit, why_not_in_place, saved.variables)
            self.steps.stop_pod(saved.of(termination), None, save=saved.save)
        try:
            if not await self.steps.wake_pod():
                raise Cancelled
        except (Refusal, Cancelled) as error:  # or each wake would ask again for what the cluster cannot give
            self.steps.amend(adjustments=before.adjustments, policy=before.policy)
            is_saved = bool(self.record.save) and not self.events.holds(Restart)
            return command_notices.move_failed(limit, str(error), is_saved=is_saved)
        if (command := self.router.commands.running) and command.message.is_visible_cell:
            self.router.pages.mark_told(command.message.page)
        return command_notices.limit_by_move(limit, self.record.variables, self.record.kept_home)

    def _is_called_off(self) -> bool:
        return self.events.takes_pod or self.router.commands.is_interrupted

    def _keep_for_later_pods(self, limit: int) -> None:
        self.steps.amend(adjustments=replace(self.record.adjustments, memory_limit=limit))

    def _demand(self, limit: int) -> Demand:
        return Demand(
            user=self.record.user,
            kernel_id=self.options.kernel_id,
            namespace=self.record.namespace,
            needed=limit,
            most=self.settings().kernel.max_memory_per_user,
            is_first=False,
            gateway_namespace=self.options.gateway_namespace,
        )
