"""Carries out a `%kernel` cell, once the cells before it have ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from eg_proxies.config.choices import may_choose
from eg_proxies.config.commands import (
    USAGE,
    Command,
    SetIdle,
    SetMemory,
    Show,
    check_idle,
    check_memory,
    parse_command,
)
from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.config.policy import idle_ceiling
from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.cancellable import Cancellable, Cancelled
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import EventQueue
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.host import KernelOptions
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.transitions import SHUT_DOWN, Transitions
from eg_proxies.messaging import command_notices as words
from eg_proxies.messaging import notices
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import KernelRecord, State
from eg_proxies.sessions.turns import Turns

ROOM_TO_WORK = 32 * MIB  # a lower limit must leave this much beside what the kernel uses
EMPTY_KERNEL = 96 * MIB  # which a sleeping one needs beside its saved variables


@dataclass(frozen=True)
class Commands:
    clock: Clock
    options: KernelOptions
    settings: Callable[[], Settings]
    steps: Transitions
    follower: Follower
    turns: Turns
    events: EventQueue
    router: MessageRouter
    current: CurrentPod
    culler: Culler
    saver: Saver
    resizer: Resizer
    work: Cancellable

    @property
    def record(self) -> KernelRecord:
        return self.steps.record

    async def run_next(self) -> None:
        """The cell gets its answer whatever happens."""
        if not self.router.command_is_due:
            return
        cell, answer = self.router.begin_command(), notices.NOT_SENT
        try:
            answer = await self._run(parse_command(cell.command[1:]), cell)
        except Refusal as refusal:
            answer = Notice(str(refusal), words.REFUSED)
        except Cancelled:
            answer = words.CALLED_OFF
        finally:
            self.router.end_command(notices.stopped(SHUT_DOWN, self.record.home) if self.events.is_deleting else answer)

    async def _run(self, command: Command, cell: Message) -> Notice:
        if isinstance(command, Show) and not self.record.lost_state:  # it needs no lock, so it works in an outage
            return await self._show_unless_pod_ends()
        try:
            if not await self.follower.begin_turn(self.steps.deletion_wait, self.turns.patience):
                return notices.stopped(SHUT_DOWN, self.record.home)
            self.steps.fail_if_abandoned()
            if self.record.lost_state:
                return notices.state_lost(self.record.lost_state)
            self._check_pod()
            if self.record.state is State.RUNNING and cell.is_visible_cell:  # before the answer can say anything else
                self.router.pages.tell_untold(cell)
            if isinstance(command, SetMemory):
                return await self._set_memory(command.limit)
            return self._set_idle(command.timeout) if isinstance(command, SetIdle) else await self._sleep()
        finally:
            self.turns.end()

    def _check_pod(self) -> None:
        if ended := self.current.termination():
            raise Refusal(f"{ended.message} Run this command again.")

    async def _show_unless_pod_ends(self) -> Notice:
        """Its trial of the variables must not use up the time in which a drained kernel could be saved."""
        try:
            return await self.work.run(self._show(), lambda: self._is_called_off() or self.current.termination())
        except Cancelled:
            self._check_pod()
            raise

    async def _set_memory(self, limit: int) -> Notice:
        memory = self.current.memory
        check_memory(limit, memory, self.settings().checked())
        if not memory.limit or limit < memory.limit:
            await self._check_fits(limit)
        return await self.resizer.set_limit(limit)

    async def _check_fits(self, limit: int) -> None:
        if self.record.state is not State.RUNNING:
            used = EMPTY_KERNEL + self.record.save.size if self.record.save else 0
        elif not (used := await self.current.memory_used() or 0):
            what = f"This kernel's use of memory cannot be measured, so a limit of {memory_text(limit)} could end it."
            raise Refusal(f"{what} Run `%kernel sleep` first, and the limit will hold from its next pod.")
        if used and limit < used + ROOM_TO_WORK:
            what = f"This kernel needs {used // MIB}Mi already, so a limit of {memory_text(limit)} would end it."
            raise Refusal(f"{what} Ask for more, or delete some variables first.")

    def _set_idle(self, timeout: float) -> Notice:
        check_idle(timeout, self.settings().checked(), self.options.gateway_idle_timeout)
        policy, adjustments = self.record.policy, replace(self.record.adjustments, idle_timeout=timeout)
        self.router.activity.touch()
        self.steps.amend(policy=policy and replace(policy, idle_timeout=timeout), adjustments=adjustments)
        return words.idle_timeout_set(timeout, suspends=self.culler.suspends)

    async def _sleep(self) -> Notice:
        if self.record.state is not State.RUNNING:
            return words.ALREADY_ASLEEP
        why = words.ASKED_TO_SLEEP.message
        async with self.saver.saving(why, self._is_called_off, keeps_pod=lambda each: not each.is_whole) as saved:
            if self.saver.is_on and saved.variables and not saved.variables.is_whole:
                raise Refusal(f"This kernel keeps its pod. {words.are_saved(saved.variables)}")
            self.steps.stop_pod(termination := saved.of(words.ASKED_TO_SLEEP), None, "suspend", saved.save)
        self.steps.suspend()
        return words.fell_asleep(termination, self.record.home)

    async def _show(self) -> Notice:
        record, is_running = self.record, self.record.state is State.RUNNING
        if is_running and (trouble := self.current.unreachable):
            return Notice(trouble)
        used, wanted = await self.current.memory_used(), record.adjustments.memory_limit
        memory_line = words.memory_line(used, self.current.memory, wanted, is_running=is_running)
        if not is_running:
            deadline = self.culler.deadline()
            state, sleep = (
                words.podless(record.since, record.failure),
                words.kept_until(deadline.at if deadline else None),
            )
            return words.status(state, memory_line, sleep, words.are_saved(record.variables), USAGE)
        trial = await self.saver.trial() if self.saver.is_on else None
        variables = words.would_survive(trial, is_python=self.options.is_python)
        return words.status(
            words.running(record.pod_name, record.since), memory_line, self._sleep_line(), variables, USAGE
        )

    def _sleep_line(self) -> str:
        settings, own, gateways = self.settings().kernel, self.culler.idle_timeout, self.options.gateway_idle_timeout
        line = words.sleep_line(
            gateways if own is None else own,
            idle_ceiling(settings, gateways) if may_choose(settings.client_may_choose, "idle_timeout") else 0,
            self.clock(),
            suspends=self.culler.suspends and own is not None,
            only_when_closed=not (self.options.gateway_culls_connected if own is None else settings.cull_connected),
        )
        if settings.max_age:
            line += words.age_line(self.record.since + settings.max_age, suspends=self.culler.suspends)
        return line

    def _is_called_off(self) -> bool:
        return self.events.takes_pod or self.router.commands.is_interrupted
