"""One kernel across all its pods.

It guarantees that a kernel never has two pods, that every cell gets one reply, and that no variable is lost while the
pod is well unless somebody has asked for that. It does so by having one writer. Whatever can change the kernel becomes
an event in its queue, and `Lifecycle` and `Commands` handle those one at a time.

Nothing tells the queue what to do next. After every change, `_refresh` derives that from the record, the pods and the
router's demand, along with the router's mode, the idle timer and the notebooks' status lines. So a gateway that takes
over from another needs only the record. Read `context.py` next, and then `sleep.py` and `transitions.py`.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from logging import Logger

from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.commands import Commands
from eg_proxies.kernel.context import Context, Host, KernelOptions
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import (
    Delete,
    Event,
    EventQueue,
    Expire,
    Grow,
    HandOver,
    Outcome,
    Reconcile,
    Restart,
    RunCommand,
    Start,
    StopPod,
    Suspend,
    Wake,
    wait_for,
)
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.lifecycle import CHANGING, Lifecycle
from eg_proxies.kernel.memory_watch import MemoryWatch
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.restarter import Restarter
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.sleep import Sleep
from eg_proxies.kernel.states import Phase, StateMachine
from eg_proxies.kernel.status_lines import StatusLines
from eg_proxies.kernel.transitions import CLEANUP_WAIT, STORE_WAIT, Transitions
from eg_proxies.kernel.usage_meter import UsageMeter
from eg_proxies.kube.api import Api
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.attempts import Attempts
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.launcher import Launch, Launcher
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging import notices, restart_notices, variable_notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.router import MessageRouter, Mode
from eg_proxies.model.causes import PLANNED, Cause
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import News
from eg_proxies.model.notice import Notice
from eg_proxies.model.tasks import Tasks, is_set_within, within
from eg_proxies.model.types import Clock
from eg_proxies.model.variables import Variables
from eg_proxies.saves.kernel_saves import KernelSaves
from eg_proxies.sessions.lock import KernelLock
from eg_proxies.sessions.record import IN_TRANSITION, PODLESS, KernelRecord, NotAsleep, State, StoredSession
from eg_proxies.sessions.store import SessionStore
from eg_proxies.sessions.sync import LiveState, SessionSync
from eg_proxies.sessions.turns import Turns
from eg_proxies.telemetry.recorder import Recorder

SETTLE_WAIT = 3.0
FLUSH_WAIT = 1.0
PATIENCE = 30.0  # for a turn, if `deletion_timeout` is off
LAST_WORDS_WAIT = 86400.0


class Kernel:
    def __init__(
        self,
        options: KernelOptions,
        settings: Settings,
        record: KernelRecord,
        host: Host,
        *,
        log: Logger,
        clock: Clock,
        tasks: Tasks,
        api: Api,
        launcher: Launcher,
        installation: str,
        recorder: Recorder,
        store: SessionStore | None,
        lock: KernelLock | None,
        saves: KernelSaves,
        on_finished: Callable[[], None],
    ) -> None:
        self.options = options
        self.finished = asyncio.Event()  # this gateway has nothing more to do for it
        self._on_finished = on_finished
        self._followed: StoredSession | None = None  # by the router
        self._is_dismissed = False  # a DELETE or a restart has come, so no notebook is waited for

        kernel_id, changed = options.kernel_id, self._refresh
        self._events = events = EventQueue(tasks, self._handle, changed)
        self.router = router = MessageRouter(
            log,
            clock,
            tasks,
            settings.limits,
            self._describe,
            changed,
            buffers_offline=options.buffers_offline,
            help_message=settings.kernel.help_message or "",
        )
        self.session = session = SessionSync(
            log, clock, tasks, store, launcher.gateway.instance, kernel_id, self._live_state, changed
        )
        machine = StateMachine(clock, record, self._record_changed)
        self._context = context = Context(
            log, clock, tasks, options, settings, host, recorder, machine, events, router, session, changed
        )

        def prepare(attempts: Attempts) -> Launch:
            context.settings = attempts.plan.settings  # which a subclass may choose anew for each launch
            return launcher.prepare(attempts, pods, installation)

        self.pods = pods = PodCache(api, record.namespace, kernel_id, self._pods_changed)
        self._turns = turns = Turns(tasks, session, lock, self._patience, api.slack)
        self.cleaner = cleaner = PodCleaner(
            log, tasks, recorder.metrics, pods, lambda: context.settings.kernel, self._is_exclusive, changed
        )
        self.current = current = CurrentPod(context, pods, launcher.connect)
        self.culler = culler = Culler(context, current)
        self.memory = memory = MemoryWatch(context, current)
        self.meter = UsageMeter(clock, lambda: machine.record, pods, lambda: memory.latest, recorder)
        self._saver = saver = Saver(context, current, saves)
        self._follower = follower = Follower(context, current, cleaner, turns)
        reservation = partial(launcher.reservation, api, installation=installation)
        resizer = Resizer(context, current, reservation, partial(launcher.quota_room, record.namespace))
        self._steps = steps = Transitions(context, current, cleaner, follower, saver, prepare)
        sleep = Sleep(context, current, saver, resizer, steps, turns)
        self._lines = StatusLines(context, current, culler, saver, follower, steps)
        self._commands = Commands(context, current, culler, saver, resizer, follower, steps, sleep)
        self._restarter = restarter = Restarter(context, current, saver, steps, sleep)
        self._lifecycle = Lifecycle(
            context, current, cleaner, culler, memory, saver, resizer, follower, steps, sleep, restarter
        )

    # What can be asked of it

    async def start(self, plan: Plan) -> None:
        try:
            await wait_for(self._events.put(Start(plan)))
        except BaseException:
            self._end(Delete(with_claims=True))
            await is_set_within(self._lifecycle.cleared, CLEANUP_WAIT)
            raise
        await is_set_within(self.session.saved, STORE_WAIT)

    def revive(self, stored: StoredSession) -> None:
        self._follower.take_up(stored)
        self._follow_session()
        self.session.open()
        self.meter.update()
        if self.record.state is State.ENDED:  # its gateway was killed while shutting it down
            self._end(Delete())
        asyncio.get_event_loop().call_soon(self._refresh)

    async def restart(self) -> None:
        """The cells that were sent before it are aborted, wherever they wait.

        It returns once the new pod answers, or sooner if the files take long.
        """
        if self._lifecycle.has_last_words and (why := self.record.termination):
            # JupyterLab leaves every cell at `[*]` after this refusal, unless it finds that the kernel has gone.
            self._is_dismissed = True
            self.router.changes.notify()
            raise Refusal(notices.shut_down(why, self.record.home).text, 409, Failure.CANCELLED)
        if self._restarter.is_in_background or not self._events.holds(Restart):
            self.router.fail_waiting(None)
        if self._events.holds(Restart) or self.ending or not self._latest.restart_is_due:
            with suppress(CalledOff):
                restarting = wait_for(self._put(Restart()))
                await self.router.changes.unless(lambda: self._restarter.is_in_background, restarting)
        await is_set_within(self.session.saved, STORE_WAIT)

    async def interrupt(self, number: int | None) -> None:
        """End the cells that wait, and send the kernel that signal, or with no number a message."""
        self.router.interrupt()
        self._refresh()
        if not (self._saver.phase or self.router.demand.command_is_running):  # or the signal could only spoil a save
            await self.current.interrupt(number)

    def stop_pod(self) -> None:
        """Leave the kernel suspended. The host's `pod_stopping` tells when the deletion is confirmed."""

        async def insist() -> None:
            while await asyncio.shield(self._put(StopPod())) and not self.ending:
                pass

        self._context.tasks.spawn(insist())

    async def until_known(self) -> None:
        """Wait a moment for a kernel that has just been revived. It counts as busy until it answers."""
        await self.router.changes.until(lambda: self.router.demand.is_known and self.is_settled, SETTLE_WAIT)

    async def suspend(self, message: str, *, force: bool) -> Variables | None:
        """For an operator. Returns what was saved once the pod is confirmed gone, and otherwise raises a Refusal."""
        # It would wait behind a wake, and then end what its user had waited for. An idle sleep gives way to it.
        if not self._events.holds_only(Expire):
            raise Refusal(CHANGING, 409, Failure.REFUSED)
        await wait_for(self._put(Suspend(message, force, self._context.clock())))
        variables = self.record.variables
        await is_set_within(self.session.saved, STORE_WAIT)
        if not await self.router.changes.until(lambda: self.shown_state is not State.STOPPING, self._patience()):
            raise _unconfirmed("suspended", self.record.pod_name)
        return variables

    async def stop(self, message: str) -> None:
        """The same for a shutdown. As after a cull, volume claims are kept."""
        if self.ending:
            raise Refusal("It is being shut down already.", 409, Failure.REFUSED)
        if not await self._shut_down(Delete(notices.by_operator("shut this kernel down", message))):
            raise _unconfirmed("shut down", self.record.pod_name)

    async def shutdown(self) -> None:
        """Wait for confirmation, up to `deletion_timeout`. The deletion goes on after that."""
        self._is_dismissed = True
        await self._shut_down(Delete(notices.SHUT_DOWN, with_claims=True))

    async def close(self) -> None:
        """The gateway is stopping. No cell that waits here is left with no reply."""
        if self.settings.gateway.keep_kernels_on_exit and self.session.outlasts_gateway and not self.ending:
            self.router.fail_waiting(notices.GATEWAY_RESTARTING)
            self._end(HandOver())
        self._end(Delete(notices.GATEWAY_STOPPED))
        await self.finished.wait()
        with suppress(asyncio.TimeoutError):
            await within(FLUSH_WAIT, self.router.flush())

    # What it shows

    @property
    def record(self) -> KernelRecord:
        return self._context.record

    @property
    def settings(self) -> Settings:
        return self._context.settings

    @property
    def ending(self) -> bool:
        return self._events.last is not None

    @property
    def is_settled(self) -> bool:
        return not self._events

    @property
    def shown_state(self) -> State | Phase:
        """A kernel runs only while its pod does, and is suspended or has ended only once that is confirmed gone."""
        state = self._saver.phase or self.record.state
        has_pod_left = state in (State.SUSPENDED, State.ENDED) and self.cleaner.pods_left
        return State.STOPPING if has_pod_left or (state is State.RUNNING and self.current.termination()) else state

    @property
    def reason(self) -> str:
        """What is wrong. It is empty while the kernel is well, since JupyterLab shows it as an error."""
        record, last = self.record, self.record.termination
        if record.state is State.FAILED:
            return record.failure or (last.message if last else "")
        if trouble := self._lines.trouble:
            return trouble.text
        if record.state is State.SUSPENDED and last and last.cause not in (*PLANNED, Cause.RESTARTED):
            return self.cleaner.stuck_reason or last.message
        return self.cleaner.stuck_reason or (ended.message if (ended := self.current.termination()) else "")

    @property
    def not_asleep(self) -> NotAsleep | None:
        """Why an idle kernel has kept its pod."""
        kept = self.culler.kept_awake
        return (
            NotAsleep(kept.at, variable_notices.cause_of_shortfall(kept.variables)) if kept else self.culler.work.latest
        )

    @property
    def saves_variables(self) -> bool:
        return self._saver.is_on

    @property
    def busy(self) -> bool:
        return self.router.demand.busy

    @property
    def last_active(self) -> float:
        return self._context.last_active

    @property
    def connections(self) -> int:
        return self._context.connections

    def snapshot(self) -> StoredSession:
        generation = self.session.latest.generation if self.session.latest else 0
        return StoredSession(self.record, generation, "", self.router.demand.last_active, self.busy, self.router.heard)

    # What follows from its state

    def _refresh(self) -> None:
        if self.session.ended_elsewhere:
            self._end(Delete())
        elif not self.ending:
            self._follow_session()
            if (control := self.current.control) and control.take_word_of_restart():
                self.session.polled(has_changed=True)
            if self.is_settled and (event := self._due()):
                self._events.put(event)
        self._saver.update()
        self.router.changes.notify()
        self._update_router()
        self._lines.update(self.culler.update())
        if not self.ending:
            if self.current.control:
                self.current.control.watch()
            self.memory.update()
            self.session.check_usage()

    def _due(self) -> Event | None:
        record, demand = self.record, self.router.demand
        if record.state in PODLESS and demand.wants_pod and not record.lost_state:
            return Wake()
        if self._differs_from_record() or self.session.is_behind:
            return Reconcile()
        if demand.command_is_due:
            return RunCommand()
        if record.state is State.RUNNING and (self.memory.wants_growth or demand.command_is_early):
            return Grow()
        return Expire() if self.culler.due() else None

    def _differs_from_record(self) -> bool:
        record, current, cleaner = self.record, self.current, self.cleaner
        if record.state is State.RUNNING:
            has_strays = not all(map(cleaner.deletes, current.strays()))
            return bool(current.termination()) or record.restart_is_due or self._steps.has_outlived_save or has_strays
        is_unblocked = record.awaits_deletion and not (cleaner.busy or cleaner.pods_left)
        return (record.state in IN_TRANSITION and self.session.is_open) or cleaner.overlooks_pod() or is_unblocked

    def _update_router(self) -> None:
        record, refusal = self.record, notices.state_lost(self.record.lost_state) if self.record.lost_state else None
        if record.state is State.ENDED:
            mode, refusal = Mode.REJECT, notices.shut_down(record.termination or notices.SHUT_DOWN, record.home)
        elif self._events.is_handing_over:
            mode, refusal = Mode.REJECT, notices.GATEWAY_RESTARTING
        elif record.state in IN_TRANSITION or self._saver.phase or self._events.holds(Restart, Wake, StopPod, Delete):
            mode = Mode.HOLD
        elif record.state in PODLESS:
            mode = Mode.ANSWER
        else:
            mode = Mode.FORWARD if self.current.is_usable and not self._is_given_up else Mode.HOLD
        self.router.update(mode, record.news, refusal)

    @property
    def _is_given_up(self) -> bool:
        """Whether the running pod has been saved or stopped, here or elsewhere, so that a cell's work would be lost."""
        latest = self._latest
        is_left = latest.state is not State.RUNNING or latest.pod_name != self.record.pod_name
        return is_left or latest.save is not None or latest.restart_is_due

    @property
    def _latest(self) -> KernelRecord:
        """The record, or another replica's that this one has yet to follow."""
        stored = self.session.latest
        return stored.record if stored and self.session.is_behind else self.record

    def _follow_session(self) -> None:
        if (stored := self.session.latest) and stored is not self._followed and not self.session.is_behind:
            self._followed = stored
            self.router.follow(stored.heard, stored.unanswered)

    def _live_state(self) -> LiveState:
        record, keep, demand = self.record, self.settings.kernel.suspend_timeout, self.router.demand
        return LiveState(
            last_active=demand.last_active,
            busy=demand.busy if demand.is_known else None,
            connections=0 if self.ending else demand.connections,
            forget_at=keep and record.since + keep if record.state in PODLESS else None,
            memory=self.memory.latest,
            heard=self.router.heard,
            answered=self.router.answered_cells,
            not_asleep=self.not_asleep,
        )

    def _describe(self, news: Sequence[News], outlook: Outlook) -> Notice:
        home = self.record.kept_home if outlook is Outlook.RESTARTED else self.record.home
        restarts = [each for each in news if each.termination.cause is Cause.RESTARTED]
        others = [each for each in news if each not in restarts]
        if not restarts:
            return notices.of_news(others, outlook, self.current.memory, home)
        later = notices.of_news(others, outlook, self.current.memory, home) if others else None
        refused = self.record.refused_restart
        until = refused.until if refused and self._context.clock() < refused.until else None
        return restart_notices.of_news(restarts, later, until)

    def _patience(self) -> float:
        return self.settings.kernel.deletion_timeout or PATIENCE

    def _is_exclusive(self) -> bool:
        return self.record.state is State.ENDED or self._turns.is_exclusive

    def _record_changed(self, before: KernelRecord, record: KernelRecord) -> None:
        named = {save.name for save in record.saves}
        for save in {save.name: save for save in before.saves if save.name not in named}.values():
            self._saver.discard(save)
        self.session.save(record)
        self._pods_changed()

    def _pods_changed(self) -> None:
        self.meter.update()
        self._refresh()

    async def _handle(self, event: Event) -> None:
        try:
            match event:
                case Start(plan):
                    await self._lifecycle.start(plan)
                case Delete():
                    self._context.tasks.spawn(self._leave_host())
                    await self._lifecycle.delete(event)
                case HandOver():
                    await self._lifecycle.hand_over()
                case RunCommand():
                    await self._commands.run_next()
                case _:
                    await self._lifecycle.handle_in_turn(event)
        finally:
            self.meter.update()  # since the record may have followed another replica's
            if isinstance(event, Delete | HandOver):
                self.meter.renew()
                self.finished.set()
                self._on_finished()

    def _put(self, event: Event) -> Outcome:
        outcome = self._events.put(event)
        self._refresh()
        return outcome

    def _end(self, event: Delete | HandOver) -> None:
        if not self.ending:
            self._events.put_last(event)
            self.router.changes.notify()
            self._update_router()

    async def _shut_down(self, event: Delete) -> bool:
        """End the kernel, and return whether its deletion was confirmed in time."""
        self._end(event)
        self.router.changes.notify()
        if (is_cleared := await self._is_cleared_in_time()) and self.session.is_open:
            await is_set_within(self.finished, STORE_WAIT)
        return is_cleared

    async def _is_cleared_in_time(self) -> bool:
        return await is_set_within(self._lifecycle.cleared, self.settings.kernel.deletion_timeout or None)

    async def _leave_host(self) -> None:
        await self._is_cleared_in_time()
        await self.router.changes.until(
            lambda: self._is_dismissed or not self._lifecycle.has_last_words, LAST_WORDS_WAIT
        )
        self._lifecycle.say_dead()
        self._context.host.kernel_ended()


def _unconfirmed(done: str, pod: str) -> Refusal:
    what = f"The kernel is {done}, but pod {pod} is not confirmed gone. The gateway keeps trying."
    return Refusal(f"{what} If it stays, check the pod's node.", 504, Failure.STUCK)
