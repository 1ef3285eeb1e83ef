"""What each event does to a kernel. Its queue hands them over one at a time."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from eg_proxies.kernel.cancellable import Cancelled
from eg_proxies.kernel.commands import Commands
from eg_proxies.kernel.crash_loop import CrashLoop
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import (
    Delete,
    Event,
    EventQueue,
    Expire,
    Grow,
    HandOver,
    Reconcile,
    Restart,
    RunCommand,
    Start,
    StopPod,
    Suspend,
    Wake,
)
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.host import Host, KernelOptions
from eg_proxies.kernel.memory_watch import MemoryWatch
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.sleep import Sleep
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.kube.diagnosis import STOPPED_BY_NODE
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import log_unexpected, poll_until
from eg_proxies.model.types import Clock
from eg_proxies.model.variables import Save
from eg_proxies.sessions.record import PODLESS, KernelRecord, State, StoreError
from eg_proxies.sessions.store import answered_within
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.sessions.turns import NoTurn, Turns
from eg_proxies.telemetry.recorder import Recorder
from eg_proxies.telemetry.records import FailureEvent

DELETE_PATIENCE = 5.0  # for the lock
LATE_CREATE = 5.0  # how long after the API server answers again a create that got no reply may still land
LAST_OUTPUT = 5.0  # a cell's reply may overtake its output
PAUSE_AFTER_ERROR = 2.0

_RESTARTED = Termination(Cause.RESTARTED, "This kernel was restarted.")
_TERMINATED = Termination(Cause.SHUTDOWN, "This kernel's pod was terminated by the gateway.")
_FORGOTTEN = Termination(Cause.CULLED, "This kernel was forgotten after its suspend_timeout.")


@dataclass
class Lifecycle:
    clock: Clock
    options: KernelOptions
    steps: Transitions
    follower: Follower
    host: Host
    events: EventQueue
    router: MessageRouter
    current: CurrentPod
    culler: Culler
    saver: Saver
    sleep: Sleep
    commands: Commands
    memory: MemoryWatch
    resizer: Resizer
    cleaner: PodCleaner
    session: SessionSync
    turns: Turns
    recorder: Recorder
    _crashes: CrashLoop = field(default_factory=CrashLoop)
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # it has ended, and nothing is known to be left

    @property
    def record(self) -> KernelRecord:
        return self.steps.record

    async def handle(self, event: Event) -> None:
        match event:
            case Start(plan):
                await self._start(plan)
            case Delete():
                await self._delete(event)
            case HandOver():
                await self._hand_over()
            case RunCommand():
                await self.commands.run_next()
            case Grow():
                try:
                    await self._handle_in_turn(event)
                finally:
                    self.memory.growth_was_tried()
            case _:
                await self._handle_in_turn(event)

    async def _handle_in_turn(self, event: Event) -> None:
        try:
            if await self.follower.begin_turn(self.steps.deletion_wait, self.turns.patience):
                match event:
                    case Restart():
                        await self._restart()
                    case Wake():
                        await self._wake()
                    case Reconcile():
                        await self._reconcile()
                    case Expire():
                        await self._expire()
                    case Grow() if self.memory.wants_growth and self.record.state is State.RUNNING:
                        await self.resizer.grow()
                    case Suspend():
                        await self.sleep.for_operator(event)
                    case StopPod() if self.record.state is State.RUNNING:
                        self.steps.stop_pod(_TERMINATED, notices.stopped(_TERMINATED, self.record.home))
                        self.steps.suspend()
            else:
                self.events.put_last(Delete())
                if isinstance(event, Restart | Suspend):
                    raise Refusal("Another replica of the gateway has shut this kernel down.", 409, Failure.CANCELLED)
        except Exception as error:
            no_turn = error if isinstance(error, Refusal) and error.reason is Failure.SESSION else None
            will_follow = isinstance(error, NoTurn) and error.is_held
            if no_turn and not will_follow and self.record.state is not State.RUNNING:
                notice = notices.start_failed(no_turn, self.steps.untold(), self.record.variables, self.record.home)
                if isinstance(event, Wake):
                    self.recorder.failed(FailureEvent.WAKE, no_turn)
                self.router.fail_held_cells(notice)
            if not isinstance(event, Restart | Suspend) and (no_turn or not isinstance(error, Refusal)):
                await asyncio.sleep(PAUSE_AFTER_ERROR)  # whatever called for this event will call for it again
            raise
        finally:
            self.turns.end()

    async def _start(self, plan: Plan) -> None:
        try:
            if "KERNEL_ID" in plan.request:
                await self._check_id_is_free()
            await self.steps.launch(plan, plan.timeout)
        except Exception:
            self.events.put_last(Delete(with_claims=True))
            raise
        self.cleaner.footprint.claims.clear()
        self.session.open()

    async def _check_id_is_free(self) -> None:
        """A sleeping kernel that this gateway has not loaded has only its session to show for it."""
        what = f"KERNEL_ID={self.options.kernel_id}"
        try:
            taken = await answered_within(self.turns.patience, self.session.is_taken())
        except StoreError as error:
            raise Refusal(f"{what} may be in use: {error}.", 503, Failure.SESSION) from None
        if taken:
            raise Refusal(f"{what} is in use by a stored kernel. Connect to that, or delete it first.", 409)

    async def _restart(self) -> None:
        try:
            self.host.check_launch(self.steps.placement)
        except Refusal as refusal:
            self.recorder.failed(FailureEvent.RESTART, refusal)
            raise
        began, asleep = self.clock(), self.record.state is State.SUSPENDED
        self._crashes = CrashLoop()
        self.steps.fail_if_abandoned()
        if self.record.state is State.RUNNING:
            self.steps.stop_pod(self.current.termination() or _RESTARTED, None)
        self.router.forget_last_pod()
        self.steps.amend(termination=_RESTARTED, save=None, lost_state="", last_loss=None)
        try:
            await self.steps.restart_pod()
        finally:
            self.router.replies.status("idle")
        if asleep:
            self.recorder.woken(self.current.pod or self.record.pod_name, self.clock() - began)
        else:
            self.recorder.metrics.restart_seconds.observe(self.clock() - began)

    async def _wake(self) -> None:
        self.steps.fail_if_abandoned()
        # Another replica, or an interrupt, may have come first.
        if self.record.state is State.RUNNING or self.record.lost_state or not self.router.wants_pod:
            return
        began, asleep = self.clock(), self.record.state is State.SUSPENDED
        if not await self.steps.wake_pod():
            return
        if self._crashes.stopped:
            self._crashes = CrashLoop()
        if asleep:
            self.recorder.woken(self.current.pod or self.record.pod_name, self.clock() - began)

    async def _reconcile(self) -> None:
        self.steps.fail_if_abandoned()
        if self.record.awaits_deletion and not self.cleaner.pods_left:
            await self._resume()
        elif self.record.state is not State.RUNNING:
            self.cleaner.delete_pods(again=self.cleaner.overlooks_pod())
        elif (termination := self.current.termination()) is None:
            self.cleaner.delete_strays(self.current.strays())
        elif termination.cause is Cause.OVER_CEILING:
            self.steps.stop_pod(termination, notices.stopped(termination, self.record.home))
            self.steps.give_up(termination.message)
        else:
            with suppress(Cancelled):
                await self._recover(termination)

    async def _recover(self, termination: Termination) -> None:
        began, asked = self.clock(), termination == notices.ASKED_TO_EXIT
        if asked:
            await poll_until(lambda: not self.router.exiting_cell, LAST_OUTPUT)
        delay = 0 if asked else self._crashes.died(began - self.record.since)
        if self.saver.is_on and (seconds := self.current.grace_left):
            # A gateway that is stopping finishes this save, as it may be on the very node that is being drained.
            async with self.saver.saving(termination.message, lambda: self.events.holds(Restart), seconds) as saved:
                cause = await self.current.cause_of_stop() if termination is STOPPED_BY_NODE else termination
                outlook = self._stop_lost_pod(saved.of(cause), saved.save)
        else:
            outlook = self._stop_lost_pod(termination, None)
        if outlook is Outlook.RESTARTING:
            # JupyterLab drops every cell that it has sent when it reads this, and says that the kernel has died.
            if not (asked or self.router.holds_cell or self.router.commands or self.record.save):
                self.router.debugger.forget()
                self.router.replies.status("restarting")
            try:
                if await self.steps.wake_pod(delay):
                    self.recorder.metrics.restart_seconds.observe(self.clock() - began)
            finally:
                self.router.replies.status("idle")

    def _stop_lost_pod(self, termination: Termination, save: Save | None) -> Outlook:
        """Unless it returns RESTARTING, the kernel is left with no pod."""
        outlook = Outlook.RESTARTING if self._needs_pod() else Outlook.WAITING
        if self._crashes.stopped:
            outlook = Outlook.GIVEN_UP
        if self.steps.lost_state(termination):
            outlook = Outlook.STOPPED
        notice = notices.pod_ended(termination, outlook, self.current.memory, self.record.home)
        self.steps.stop_pod(termination, notice, save=save)
        if outlook is Outlook.GIVEN_UP:
            failure = f"It died {self._crashes.count} times in a row soon after starting. {termination.message}"
            self.steps.give_up(failure)
        elif outlook is not Outlook.RESTARTING:
            self.steps.suspend()
        return outlook

    async def _resume(self) -> None:
        """A restart or a recovery had given up on the old pod, which has gone now."""
        if self._needs_pod():
            await self.steps.wake_pod()
        else:
            self.steps.suspend()

    def _needs_pod(self) -> bool:
        """Whether a kernel that has lost its pod gets another at once."""
        watched = self.router.clients or self.session.connections_elsewhere
        return bool(self.router.wants_pod or (watched and self.options.autorestart)) and not self.record.lost_state

    async def _expire(self) -> None:
        if not (deadline := self.culler.due()) or self.current.termination():
            return
        if self.record.state in PODLESS:
            self.steps.end(_FORGOTTEN)
            self.events.put_last(Delete())
            return
        if self.culler.suspends and self.options.can_wake:
            with suppress(Cancelled):
                await self.sleep.at_deadline(deadline)
            return
        termination = notices.culled(deadline.limit, by_age=deadline.by_age, suspend=False)
        self.steps.stop_pod(termination, notices.stopped(termination, self.record.home))
        await self.cleaner.wait(self.steps.deletion_wait)
        if self.router.holds_cell:  # it came just as the culler fired, and gets a new pod
            self.steps.suspend()
        else:
            self.steps.end(termination)
            self.router.banner.show()
            self.events.put_last(Delete())

    async def _delete(self, event: Delete) -> None:
        """It works whatever else does not. Another replica may make a pod meanwhile, which a second pass removes."""
        had_turn = False
        try:
            had_turn = await self._end(event.termination)
        except Exception as error:
            log_unexpected(self.steps.log, f"ending kernel {self.options.kernel_id}", error)
        self.culler.update()  # whose banner gives an operator's message, even if another replica took the request
        self.router.replies.status("dead")

        with_claims = event.with_claims or not self.record.since  # those of a kernel that never ran hold nothing
        delete_all = partial(
            self.cleaner.delete_all, owns_namespace=self.record.owns_namespace, with_claims=with_claims
        )
        await delete_all(again=not had_turn)
        self.cleared.set()
        await self.session.saved.wait()
        if not had_turn or self.cleaner.footprint.create_unconfirmed:
            await asyncio.sleep(LATE_CREATE)
            await delete_all(again=True)
        if self.record.termination and self.record.termination.cause is Cause.OPERATOR:
            await self.session.until_read_elsewhere()  # for the notebooks there, which are to get the message
        await self.session.delete()

    async def _end(self, termination: Termination | None) -> bool:
        """Returns whether it had the lock."""
        patience = min(DELETE_PATIENCE, self.turns.patience / 2)
        try:
            if self.record.state is not State.ENDED:
                is_first = await self.follower.begin_turn(self.steps.deletion_wait, patience)
                termination = termination if is_first else None
        except Refusal:
            return False
        finally:
            if self.record.state is not State.ENDED:
                self.steps.end(termination)
            self.turns.end()
        return True

    async def _hand_over(self) -> None:
        await self.session.close()
        self.current.detach(None, None)
        if self.cleaner.busy:
            await self.cleaner.wait(None)
        await self.turns.released(None)
