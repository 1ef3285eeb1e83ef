"""One kernel across all its pods.

Requests become events in its queue, and `Lifecycle` handles those. After every change, `_refresh` derives the rest
from the state: the next event that is due, the router's mode, the idle timer and the notebooks' banner.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from logging import Logger

from eg_proxies.config.precedence import Settings
from eg_proxies.config.settings import KernelSettings
from eg_proxies.kernel.cancellable import Cancellable
from eg_proxies.kernel.commands import Commands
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
from eg_proxies.kernel.host import Host, KernelOptions
from eg_proxies.kernel.lifecycle import Lifecycle
from eg_proxies.kernel.memory_watch import MemoryWatch
from eg_proxies.kernel.pod_wait import PodWait
from eg_proxies.kernel.progress import Progress
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.sleep import Sleep
from eg_proxies.kernel.states import Phase, StateMachine
from eg_proxies.kernel.transitions import CLEANUP_WAIT, SHUT_DOWN, STORE_WAIT, Transitions
from eg_proxies.kernel.usage_meter import UsageMeter
from eg_proxies.kube.api import Api
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.attempts import Attempts
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.launcher import Launch, Launcher
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging import notices, variable_notices
from eg_proxies.messaging.notices import Notice, Outlook
from eg_proxies.messaging.router import MessageRouter, Mode
from eg_proxies.model.causes import PLANNED, Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, is_set_within, poll_until
from eg_proxies.model.types import Clock
from eg_proxies.saves.stores import SaveStores
from eg_proxies.sessions.lock import KernelLock
from eg_proxies.sessions.record import IN_TRANSITION, PODLESS, KernelRecord, State, StoredSession
from eg_proxies.sessions.store import SessionStore
from eg_proxies.sessions.sync import SessionSync, Usage
from eg_proxies.sessions.turns import Turns
from eg_proxies.telemetry.recorder import Recorder

ANSWER_WAIT = 3.0
PATIENCE = 30.0  # for a turn, if `deletion_timeout` is off

_GATEWAY_STOPPED = Termination(Cause.SHUTDOWN, "This kernel was shut down because its gateway stopped.")
_CULLED_BY_GATEWAY = Termination(Cause.CULLED, "This kernel was shut down by the gateway's own culler.")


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
        saves: SaveStores,
        on_finished: Callable[[], None],
    ) -> None:
        self.options = options
        self.settings = settings
        self._host = host
        self._tasks = tasks
        self._on_finished = on_finished
        self._saves = saves
        self._work = Cancellable()
        self._machine = StateMachine(clock, record, self._record_changed)
        self._events = EventQueue(tasks, self._handle, self._refresh)
        self.finished = asyncio.Event()  # this gateway has nothing more to do for it

        own, kernel_id, changed = self._own_settings, options.kernel_id, self._refresh
        events, machine, work, record_now = self._events, self._machine, self._work, self._record
        help_message = settings.kernel.help_message or ""
        self.pods = pods = PodCache(api, record.namespace, kernel_id, self._pods_changed)
        self.router = router = MessageRouter(
            log, clock, settings.limits, options.buffers_offline, self._describe, changed, help_message
        )
        self.current = current = CurrentPod(clock, tasks, launcher.connect, options, record_now, pods, router, changed)
        self.session = session = SessionSync(
            log, clock, tasks, store, launcher.gateway.instance, kernel_id, self._usage, changed
        )
        self._turns = turns = Turns(tasks, session, lock, lambda: own().deletion_timeout or PATIENCE, api.slack)
        self.cleaner = cleaner = PodCleaner(log, tasks, recorder.metrics, pods, own, self._is_exclusive, changed)
        self.culler = culler = Culler(clock, own, record_now, router, session, self._urgent, self._forecast, changed)
        self.memory = memory = MemoryWatch(clock, options, self._settings, record_now, router, current, changed)
        self.meter = UsageMeter(clock, record_now, pods, lambda: memory.latest, recorder)
        self._saver = saver = Saver(
            log=log,
            clock=clock,
            options=options,
            settings=self._settings,
            record=record_now,
            stores=saves,
            gateway=launcher.gateway,
            installation=installation,
            recorder=recorder,
            router=router,
            current=current,
            pods=pods,
            turns=turns,
            work=work,
            on_change=changed,
        )
        wait = PodWait(work, events, router, record_now)
        self._progress = Progress(router, current, pods, saver, lambda: wait.launch)

        def prepare(attempts: Attempts) -> Launch:
            self.settings = attempts.plan.settings  # which a subclass's `launch_process` may have changed
            return launcher.prepare(attempts, pods, installation)

        steps = Transitions(
            log,
            clock,
            options,
            host,
            events,
            machine,
            router,
            current,
            self._settings,
            prepare,
            wait,
            saver,
            cleaner,
            session,
            turns,
            recorder,
        )
        follower = Follower(clock, host, machine, router, current, cleaner, session, turns)
        reservation = partial(launcher.reservation, api, installation=installation)
        room = partial(launcher.quota_room, record.namespace)
        resizer = Resizer(
            log, options, self._settings, steps, events, router, current, pods, saver, work, reservation, room
        )
        commands = Commands(
            clock,
            options,
            self._settings,
            steps,
            follower,
            turns,
            events,
            router,
            current,
            culler,
            saver,
            resizer,
            work,
        )
        self._lifecycle = Lifecycle(
            clock=clock,
            options=options,
            steps=steps,
            follower=follower,
            host=host,
            events=events,
            router=router,
            current=current,
            culler=culler,
            saver=saver,
            sleep=Sleep(steps, events, router, current, culler, saver),
            commands=commands,
            memory=memory,
            resizer=resizer,
            cleaner=cleaner,
            session=session,
            turns=turns,
            recorder=recorder,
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
        self._lifecycle.follower.take_up(stored)
        self.session.open()
        self.meter.update()
        if self.record.state is State.ENDED:  # its gateway was killed while shutting it down
            self._end(Delete())
        asyncio.get_event_loop().call_soon(self._refresh)

    async def restart(self) -> None:
        await wait_for(self._put(Restart()))
        await is_set_within(self.session.saved, STORE_WAIT)

    async def interrupt(self, number: int | None) -> None:
        """With no signal's number, the kernel gets a message."""
        self.router.interrupt()
        self._refresh()
        if not (self._saver.phase or self.router.commands.running):  # or the signal could only spoil a save
            await self.current.interrupt(number)

    def stop_pod(self) -> None:
        """The kernel is left suspended. The host's `pod_stopping` tells when the deletion is confirmed."""

        async def insist() -> None:
            while await asyncio.shield(self._put(StopPod())) and not self.ending:
                pass

        self._tasks.spawn(insist())

    async def until_known(self) -> None:
        """A kernel that has just been revived counts as busy until it answers, which an idle one soon does."""
        await poll_until(lambda: not self.router.activity.presumed_busy, ANSWER_WAIT)

    async def suspend(self, message: str, *, force: bool) -> Termination:
        """For an operator. Returns once the pod is confirmed gone, and otherwise raises a Refusal."""
        await wait_for(self._put(Suspend(message, force)))
        termination = self.record.termination
        await is_set_within(self.session.saved, STORE_WAIT)
        await poll_until(lambda: self.shown_state is not State.STOPPING, self._turns.patience)
        if self.shown_state is State.STOPPING:
            raise _unconfirmed("suspended", self.record.pod_name)
        assert termination
        return termination

    async def stop(self, message: str) -> None:
        """The same for a shutdown. As after a cull, volume claims are kept."""
        if self.ending:
            raise Refusal("It is being shut down already.", 409, Failure.REFUSED)
        if not await self._shut_down(Delete(notices.by_operator("shut this kernel down", message))):
            raise _unconfirmed("shut down", self.record.pod_name)

    async def shutdown(self, *, by_culler: bool = False) -> None:
        """It waits for confirmation, up to `deletion_timeout`. The deletion goes on after that."""
        await self._shut_down(Delete(_CULLED_BY_GATEWAY if by_culler else SHUT_DOWN, with_claims=not by_culler))

    async def close(self) -> None:
        """The gateway is stopping."""
        keep = self.settings.gateway.keep_kernels_on_exit and self.session.is_open
        self._end(HandOver() if keep else Delete(_GATEWAY_STOPPED))
        await self.finished.wait()

    # What it shows

    @property
    def record(self) -> KernelRecord:
        return self._machine.record

    @property
    def ending(self) -> bool:
        return self._events.last is not None

    @property
    def is_settled(self) -> bool:
        return not self._events

    @property
    def shown_state(self) -> State | Phase:
        """A kernel is suspended, or has ended, only once its pod is confirmed gone."""
        state = self._saver.phase or self.record.state
        return State.STOPPING if state in (State.SUSPENDED, State.ENDED) and self.cleaner.pods_left else state

    @property
    def reason(self) -> str:
        """What is wrong. It is empty while the kernel is well, since JupyterLab shows it as an error."""
        record, last = self.record, self.record.termination
        if record.state is State.FAILED:
            return record.failure or (last.message if last else "")
        died = record.state is State.SUSPENDED and last and last.cause not in (*PLANNED, Cause.RESTARTED)
        return self.current.unreachable or self.cleaner.stuck_reason or (last.message if last and died else "")

    @property
    def saves_variables(self) -> bool:
        return self._saver.is_on

    @property
    def connections(self) -> int:
        """On all replicas."""
        return len(self.router.clients) + self.session.connections_elsewhere

    def snapshot(self) -> StoredSession:
        usage, latest = self._usage(), self.session.latest
        generation = latest.generation if latest else 0
        return StoredSession(self.record, generation, "", usage.last_active, self.router.busy, usage.untold)

    # What follows from its state

    def _refresh(self) -> None:
        if self.session.ended_elsewhere:
            self._end(Delete())
        elif self.is_settled and not self.ending and (event := self._due()):
            self._events.put(event)
        self._work.update()
        self._set_mode()
        self._progress.update()
        self.culler.update()
        if self.ending:
            self.culler.stop()
        else:
            self.current.watch()
            self.memory.update()
            self.session.check_usage()

    def _due(self) -> Event | None:
        state = self.record.state
        if state in PODLESS and self.router.wants_pod and not self.record.lost_state:
            return Wake()
        if state is State.RUNNING:
            differs = bool(self.current.termination()) or not all(map(self.cleaner.deletes, self.current.strays()))
        else:
            unblocked = self.record.awaits_deletion and not (self.cleaner.busy or self.cleaner.pods_left)
            differs = (state in IN_TRANSITION and self.session.is_open) or self.cleaner.overlooks_pod() or unblocked
        if differs or self.session.is_behind:
            return Reconcile()
        if self.router.command_is_due:
            return RunCommand()
        if state is State.RUNNING and self.memory.wants_growth:
            return Grow()
        return Expire() if self.culler.due() else None

    def _set_mode(self) -> None:
        lost = self.record.lost_state
        self.router.set_mode(self._mode(), notices.state_lost(lost) if lost else None)

    def _mode(self) -> Mode:
        state = self.record.state
        if state is State.ENDED:
            return Mode.REJECT
        if state in IN_TRANSITION or self._saver.phase or self._events.holds(Restart, Wake, StopPod, Delete):
            return Mode.HOLD
        if state in PODLESS:
            return Mode.ANSWER
        usable = self.current.ready and not (self.current.unreachable or self.current.termination())
        return Mode.FORWARD if usable else Mode.HOLD

    def _usage(self) -> Usage:
        record, keep, router = self.record, self.settings.kernel.suspend_timeout, self.router
        busy = None if router.activity.presumed_busy else router.busy
        forget_at = keep and record.since + keep if record.state in PODLESS else None
        connections = 0 if self.ending else len(router.clients)
        return Usage(router.activity.last_active, busy, router.pages.untold, connections, forget_at, self.memory.latest)

    def _describe(self, termination: Termination) -> Notice:
        """A page is told as its cell goes to the new pod."""
        return notices.pod_ended(termination, Outlook.RESTARTED, self.current.memory, self.record.kept_home)

    def _urgent(self) -> str:
        return self.current.unreachable or self._saver.progress

    def _forecast(self) -> str:
        saves = self._saver.is_on and self.culler.suspends
        return variable_notices.forecast(self.record.home, saves=saves, is_python=self.options.is_python)

    def _is_exclusive(self) -> bool:
        return self.record.state is State.ENDED or self._turns.is_exclusive

    def _settings(self) -> Settings:
        return self.settings

    def _own_settings(self) -> KernelSettings:
        return self.settings.kernel

    def _record(self) -> KernelRecord:
        return self._machine.record

    def _record_changed(self, before: KernelRecord, record: KernelRecord) -> None:
        if before.save and before.save != record.save:
            self._saves.discard(before.save.location, before.save.name)
        self.session.save(record)
        self._pods_changed()

    def _pods_changed(self) -> None:
        self.meter.update()
        self._refresh()

    async def _handle(self, event: Event) -> None:
        if isinstance(event, Delete):
            self._tasks.spawn(self._leave_host())
        try:
            await self._lifecycle.handle(event)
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
            self._work.update()
            self._set_mode()

    async def _shut_down(self, event: Delete) -> bool:
        """Returns whether the deletion was confirmed in time."""
        self._end(event)
        if (is_cleared := await self._is_cleared_in_time()) and self.session.is_open:
            await is_set_within(self.finished, STORE_WAIT)
        return is_cleared

    async def _is_cleared_in_time(self) -> bool:
        return await is_set_within(self._lifecycle.cleared, self.settings.kernel.deletion_timeout or None)

    async def _leave_host(self) -> None:
        await self._is_cleared_in_time()
        self._host.kernel_ended()


def _unconfirmed(done: str, pod: str) -> Refusal:
    what = f"The kernel is {done}, but pod {pod} is not confirmed gone. The gateway keeps trying."
    return Refusal(f"{what} Check the pod's node.", 504, Failure.STUCK)
