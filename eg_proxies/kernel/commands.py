"""Carries out a cell's `%kernel` lines, once the cells before it have ended."""

from dataclasses import dataclass, replace

from eg_proxies.config import commands
from eg_proxies.config.commands import USAGE, Command, check_idle, check_memory, parse_commands
from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.config.policy import idle_ceiling
from eg_proxies.kernel.context import Context
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Restart
from eg_proxies.kernel.following import EndedElsewhere, Follower
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.saver import Restored, Saver
from eg_proxies.kernel.sleep import KeptPod, Sleep
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.kube.resize import NotInPlace
from eg_proxies.messaging import command_notices as words
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.variable_notices import sentences
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Notice
from eg_proxies.model.tasks import unless
from eg_proxies.model.variables import Leftover
from eg_proxies.sessions.record import KernelRecord, State

ROOM_TO_WORK = 32 * MIB  # a lower limit must leave this much beside what the kernel uses
EMPTY_KERNEL = 96 * MIB  # which a sleeping one needs beside its saved variables


@dataclass(frozen=True)
class Commands:
    context: Context
    current: CurrentPod
    culler: Culler
    saver: Saver
    resizer: Resizer
    follower: Follower
    steps: Transitions
    sleep: Sleep

    @property
    def record(self) -> KernelRecord:
        return self.context.record

    async def run_next(self) -> None:
        """Run the next cell's commands in order, up to the first that fails. The cell gets its answer in any case."""
        context, router = self.context, self.context.router
        if not context.demand.command_is_due:
            return
        cell = router.begin_command()
        failure: Notice | None = notices.NOT_SENT
        try:
            for command in parse_commands(cell.commands):
                if (answer := await self._run(command)).error:
                    failure = answer
                    return
                router.answer_command(answer, cell)
            failure = None
        except EndedElsewhere:
            failure = self._shut_down()
        except Refusal as refusal:
            failure = words.refused(refusal)
        except CalledOff:
            failure = notices.GATEWAY_RESTARTING if context.events.is_handing_over else words.CALLED_OFF
            if ended := self.current.termination():
                failure = words.refused(Refusal(f"{ended.message} Run this command again."))
        finally:
            router.end_command(self._shut_down() if context.events.is_deleting else failure)

    async def _run(self, command: Command) -> Notice:
        if isinstance(command, commands.Show) and not self.record.lost_state:  # with no lock, it works in an outage
            return await self.context.changes.unless(self._is_unwanted, self._show())
        async with self.follower.turn():
            self.steps.fail_if_abandoned()
            if self.record.lost_state:
                return notices.state_lost(self.record.lost_state)
            if self._is_unwanted():
                raise CalledOff
            if self.record.state is State.RUNNING:  # before the answer can say anything else
                self.context.router.tell_command_news(Outlook.RESTARTED)
            match command:
                case commands.SetMemory(limit):
                    return await self._set_memory(limit)
                case commands.SetIdle(timeout):
                    return self._set_idle(timeout)
                case commands.Sleep(force):
                    return await self._sleep(force)
                case _:
                    return await self._restore()

    def _is_unwanted(self) -> bool:
        """A drain also calls a command off, or that would use up the time in which the kernel could be saved."""
        context = self.context
        return bool(context.events.takes_pod or context.demand.command_is_interrupted or self.current.termination())

    def _shut_down(self) -> Notice:
        has_ended = self.record.state is State.ENDED
        return notices.shut_down((has_ended and self.record.termination) or notices.SHUT_DOWN, self.record.home)

    # %kernel memory

    async def _set_memory(self, limit: int) -> Notice:
        memory = self.current.memory
        check_memory(limit, memory, self.context.settings.checked())
        if is_lower := not memory.limit or limit < memory.limit:
            await self._check_fits(limit)
        if self.record.state is not State.RUNNING:
            self.resizer.keep_for_later_pods(limit)
            return words.limit_at_wake(limit)
        if limit == memory.limit:
            self.resizer.keep_for_later_pods(limit)
            return words.limit_in_place(limit, self.current.memory_request)
        try:
            await self.resizer.set_limit(limit)
        except NotInPlace as why:
            if is_lower:  # which is not worth the sockets and threads that a move ends
                self.resizer.keep_for_later_pods(limit)
                return words.lower_limit_waits(limit, str(why), saves=self.saver.is_on)
            return await self._move(limit, str(why))
        return words.limit_in_place(limit, self.current.memory_request)

    async def _check_fits(self, limit: int) -> None:
        if self.record.state is not State.RUNNING:
            used = EMPTY_KERNEL + self.record.save.variables_size if self.record.save else 0
        elif not (used := await self.current.memory_used() or 0):
            raise Refusal(words.cannot_measure(limit, saves=self.saver.is_on))
        if used and limit < used + ROOM_TO_WORK:
            what = f"This kernel needs {used // MIB}Mi already, so a limit of {memory_text(limit)} would end it."
            raise Refusal(f"{what} Ask for more, or delete some variables first.")

    async def _move(self, limit: int, why_not_in_place: str) -> Notice:
        context, before = self.context, self.record
        context.host.check_launch(self.steps.placement)
        try:
            await self.sleep.give_up_pod(words.moving(limit), force=False, is_unwanted=self._is_unwanted)
        except KeptPod as kept:
            self.resizer.keep_for_later_pods(limit)
            return words.limit_waits(limit, why_not_in_place, kept.variables)
        self.resizer.keep_for_later_pods(limit)
        try:
            if not await self.steps.wake_pod():
                raise CalledOff
        except (Refusal, CalledOff) as error:  # or each wake would ask again for what the cluster cannot give
            earlier = before.adjustments.memory_limit
            context.machine.amend(replace(self.record, policy=before.policy))
            self.resizer.keep_for_later_pods(
                before.policy.memory.limit if earlier == limit and before.policy else earlier
            )
            is_saved = bool(self.record.save) and not context.events.holds(Restart)
            return words.move_failed(limit, str(error), is_saved=is_saved)
        context.router.tell_command_news(Outlook.RESTARTED, is_shown=True)
        return words.limit_by_move(limit, self.current.memory_request, self.record.variables, self.record.kept_home)

    # The other commands

    def _set_idle(self, timeout: float) -> Notice:
        context, record = self.context, self.record
        check_idle(timeout, context.settings.checked(), context.options.gateway_culler.timeout)
        policy = record.policy and replace(record.policy, idle_timeout=timeout)
        context.machine.amend(
            replace(record, policy=policy, adjustments=replace(record.adjustments, idle_timeout=timeout))
        )
        return words.idle_timeout_set(timeout, suspends=self.culler.suspends)

    async def _sleep(self, force: bool) -> Notice:
        if self.record.state is not State.RUNNING:
            return words.ALREADY_ASLEEP
        try:
            await self.sleep.give_up_pod(words.ASKED_TO_SLEEP, force=force, is_unwanted=self._is_unwanted)
        except KeptPod as kept:
            return words.stays_awake(kept.variables)
        self.steps.suspend()
        self.context.router.tell_command_news(Outlook.WAITING, is_shown=True)
        return words.fell_asleep(self.record.variables, self.record.home)

    async def _restore(self) -> Notice:
        context, results = self.context, []

        async def load(leftover: Leftover) -> Restored:
            return await unless(self.saver.restore_leftover(leftover), self.follower.turns.keep())

        if self.record.leftovers and self.record.state is not State.RUNNING:
            if not await self.steps.wake_pod():
                raise CalledOff
            context.router.tell_command_news(Outlook.RESTARTED)
        for leftover in self.record.leftovers:
            restored = await context.changes.unless(self._is_unwanted, load(leftover))
            left = (restored.leftover if each == leftover else each for each in self.record.leftovers)
            context.machine.amend(replace(self.record, leftovers=tuple(filter(None, left))))
            results.append(restored.variables)
        if not results:
            return words.nothing_to_restore(self.record.variables, is_running=self.record.state is State.RUNNING)
        return words.restored(results)

    async def _show(self) -> Notice:
        record, is_running = self.record, self.record.state is State.RUNNING
        if is_running and (trouble := self.current.unreachable):
            return trouble
        used, wanted = await self.current.memory_used(), record.adjustments.memory_limit
        memory = words.memory_line(used, self.current.memory, wanted, is_running=is_running)
        if is_running:
            state, sleep = words.running(record.pod_name, record.since), await self._sleep_line()
            why_off = "" if self.saver.is_on else self.saver.why_off.failure
            kept, earlier = words.would_keep(await self.saver.trial(), why_off, record.home), record.variables
        else:
            deadline = self.culler.deadline()
            state, sleep = (
                words.podless(record.since, record.failure),
                words.kept_until(deadline.at if deadline else None),
            )
            kept, earlier = words.has_kept(record.variables), None
        last_wake = sentences(words.losses(earlier), words.left_over(record.leftovers))
        return words.status({"State": state, "Memory": memory, "Sleep": sleep, **kept, "Last wake": last_wake}, USAGE)

    async def _sleep_line(self) -> str:
        context, rule, settings = self.context, self.culler.rule, self.context.settings.kernel
        may_ask = "idle_timeout" in settings.client_may_choose
        work = await self.culler.work.glance(rule.timeout)
        line = words.sleep_line(
            rule.timeout,
            idle_ceiling(settings, context.options.gateway_culler.timeout) if may_ask else 0,
            context.clock(),
            suspends=self.culler.suspends,
            only_when_closed=not rule.culls_connected,
            work=notices.at_work(work.why, work.at) if work else "",
        )
        if settings.max_age:
            line += words.age_line(self.record.since + settings.max_age, suspends=self.culler.suspends)
        return line
