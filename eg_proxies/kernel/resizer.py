"""Gives a running kernel's pod another memory limit in place, where the cluster allows that."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from eg_proxies.config.commands import SetMemory, check_memory, parse_commands
from eg_proxies.config.policy import with_limit
from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kube import resize
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.resize import NotInPlace
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.user_memory import Demand, MemoryReservation
from eg_proxies.launch.warm_pods import QuotaRoom
from eg_proxies.messaging import command_notices, notices
from eg_proxies.messaging.message import Message
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import is_set_within, within
from eg_proxies.sessions.record import State

COUNT_WAIT = 20.0  # for the user's other kernels to be counted
QUOTA_PAUSE = 0.25
INTENT_WAIT = 2.0  # for the session to hold a limit before the pod does
SHORT_CELL = 1.0
MAX_LENT = 4  # times its own limit, for a kernel whose save needs memory


@dataclass(frozen=True)
class Resizer:
    context: Context
    current: CurrentPod
    reservation: Callable[[Demand], MemoryReservation]
    quota_room: Callable[[], QuotaRoom]

    def keep_for_later_pods(self, limit: int | None) -> None:
        record = self.context.record
        self.context.machine.amend(replace(record, adjustments=replace(record.adjustments, memory_limit=limit)))

    async def set_limit(self, limit: int) -> None:
        """Give this pod and all later ones that limit. Raises NotInPlace, a Refusal or CalledOff.

        The session has it first, so a gateway that takes over never finds a limit that the next pod would not have.
        """
        context = self.context
        before, policy = context.record.adjustments.memory_limit, context.record.policy
        self.keep_for_later_pods(limit)
        try:
            await is_set_within(context.session.saved, INTENT_WAIT)
            await context.changes.unless(lambda: context.events.takes_pod, self._resize(limit))
        except (NotInPlace, Refusal, CalledOff):
            if not context.events.is_handing_over:  # or the change may have landed
                self.keep_for_later_pods(before)
            raise
        assert policy
        memory = with_limit(policy.memory, limit, context.settings)
        context.machine.amend(replace(context.record, policy=replace(policy, memory=memory)))

    async def grow(self) -> None:
        """Double the limit, for `memory_growth`. A cell is running, so the kernel is never moved."""
        before, router = self.current.memory.limit, self.context.router
        if not (before and (limit := self._doubled)):
            return
        try:
            await self.set_limit(limit)
        except CalledOff:
            return
        except (NotInPlace, Refusal) as why:
            self._warn(why)
        else:
            if not router.tell_running_cell(notice := notices.grown(before, self.current.memory)):
                router.tell_next_cell(notice)

    async def raise_for_running_cell(self, cell: Message) -> None:
        """Carry out a `%kernel memory` that waits behind a cell, which may be about to die for the lack of it."""
        context, memory, limit = self.context, self.current.memory, 0
        with suppress(Refusal):  # which the cell gets in its turn
            limit = max(
                (each.limit for each in parse_commands(cell.commands) if isinstance(each, SetMemory)), default=0
            )
        if context.record.state is not State.RUNNING or not memory.limit or limit <= memory.limit:
            return
        try:
            check_memory(limit, memory, context.settings.checked())
            await self.set_limit(limit)
            answer = command_notices.limit_for_running_cell(limit, self.current.memory_request)
        except NotInPlace as why:
            self.keep_for_later_pods(limit)
            answer = command_notices.limit_after_running_cell(limit, str(why))
        except Refusal as refusal:
            answer = command_notices.refused(refusal)
        except CalledOff:
            return
        # Behind a short cell, as in a Run All, the command's own answer is about to say it.
        if not await context.changes.until(lambda: not context.demand.is_running_code, SHORT_CELL):
            context.router.answer_command(answer, cell)

    @property
    def can_lend(self) -> bool:
        """Whether the ceiling leaves room to raise the limit for a save."""
        policy = self.context.record.policy
        own = policy.memory.limit if policy else None
        return bool(own and not self.current.memory.is_fixed and 0 < self._doubled <= MAX_LENT * own)

    async def lend(self) -> bool:
        """Double the limit of this pod alone, and return whether that worked.

        If the pod is kept after all, so is the limit, since its user may have begun to use it.
        """
        record = self.context.record
        if record.policy and not record.adjustments.memory_limit:
            self.keep_for_later_pods(record.policy.memory.limit)  # so that `%kernel` shows both
        try:
            await self._resize(self._doubled)
        except (NotInPlace, Refusal) as why:
            self.keep_for_later_pods(record.adjustments.memory_limit)
            self._warn(why)
            return False
        return True

    @property
    def _doubled(self) -> int:
        """Twice the limit or else the ceiling, and 0 if that is no more than it has."""
        memory = self.current.memory
        limit = with_limit(memory, 2 * memory.limit, self.context.settings).limit if memory.limit else None
        return limit if limit and memory.limit and limit > memory.limit else 0

    async def _resize(self, limit: int) -> None:
        context, pod, policy = self.context, self.current.pod, self.context.record.policy
        if pod is None or policy is None:
            raise Refusal("This kernel's pod cannot be read just now. Try again in a moment.", 503, Failure.SESSION)
        demand = Demand(
            user=context.record.user,
            kernel_id=context.options.kernel_id,
            namespace=context.record.namespace,
            needed=limit,
            most=context.settings.kernel.max_memory_per_user,
            is_first=False,
            gateway_namespace=context.options.gateway_namespace,
        )
        reservation = self.reservation(demand)
        try:
            await within(COUNT_WAIT, reservation.take(persistently(), COUNT_WAIT))
            await self._patch(pod, with_limit(policy.memory, limit, context.settings).request, limit)
        except (asyncio.TimeoutError, ApiError):
            raise Refusal("Your other kernels cannot be counted just now. Try again later.", 503) from None
        finally:
            reservation.release()
        await resize.applied(self.current.pods, pod, limit)

    async def _patch(self, pod: Pod, request: int | None, limit: int) -> None:
        room = self.quota_room()
        while True:
            try:
                return await resize.resize(self.current.pods, pod, request, limit)
            except Refusal as refusal:
                await room.ask_after(refusal)
                if not room.is_coming:
                    raise
            await asyncio.sleep(QUOTA_PAUSE)

    def _warn(self, why: Exception) -> None:
        kernel_id = self.context.options.kernel_id
        self.context.log.warning("eg-proxies could not raise the memory limit of kernel %s: %s", kernel_id, why)
