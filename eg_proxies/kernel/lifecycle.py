"""What each event does to a kernel. Its queue hands them over one at a time.

An event may find that there is nothing left to do, since another replica or an earlier event may have come first. So
each handler takes the kernel's turn, looks at the state afresh, and only then takes the steps in `transitions.py`.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.culler import Culler, Deadline
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Delete, Event, Expire, Grow, Reconcile, Restart, StopPod, Suspend, Wake
from eg_proxies.kernel.following import EndedElsewhere, Follower
from eg_proxies.kernel.memory_watch import MemoryWatch
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.restarter import Restarter
from eg_proxies.kernel.saver import Saved, Saver
from eg_proxies.kernel.sleep import KeptPod, Sleep
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.plan import Plan
from eg_proxies.messaging import notices, variable_notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import log_unexpected
from eg_proxies.model.variables import Shortfall, Variables
from eg_proxies.sessions.record import PODLESS, KernelRecord, State, StoreError
from eg_proxies.sessions.store import answered_within
from eg_proxies.sessions.turns import NoTurn
from eg_proxies.telemetry.records import FailureEvent

DELETE_PATIENCE = 5.0  # for the lock
LATE_CREATE = 5.0  # how long after the API server answers again a create that got no reply may still land
LAST_OUTPUT = 5.0  # a cell's reply may overtake its output
PAUSE_AFTER_ERROR = 2.0
EARLY_DEATH = 10.0  # a kernel that keeps dying this young is restarted ever more slowly
MAX_EARLY_DEATHS = 5  # and is then left alone

CHANGING = "It is changing its pod, or running a %kernel command, just now. Try again in a moment."
_TERMINATED = Termination(Cause.SHUTDOWN, "This kernel's pod was terminated by the gateway.")
_FORGOTTEN = Termination(Cause.CULLED, "This kernel was forgotten after its suspend_timeout.")


@dataclass
class Lifecycle:
    context: Context
    current: CurrentPod
    cleaner: PodCleaner
    culler: Culler
    memory: MemoryWatch
    saver: Saver
    resizer: Resizer
    follower: Follower
    steps: Transitions
    sleep: Sleep
    restarter: Restarter
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # it has ended, and nothing is known to be left
    _early_deaths: int = 0  # in a row
    _said_dead: bool = False

    @property
    def record(self) -> KernelRecord:
        return self.context.record

    @property
    def has_last_words(self) -> bool:
        """Whether an operator has stopped it, and a notebook is still open, whose every cell is to be told so.

        Meanwhile the kernel stays listed, with no pod. Once JupyterLab takes a kernel for dead, it sends no cell, and
        leaves each one that its user runs at `[*]` until it next lists its sessions.
        """
        record, last = self.record, self.record.termination
        is_stopped = record.state is State.ENDED and last is not None and last.cause is Cause.OPERATOR
        return is_stopped and bool(self.context.demand.connections)

    async def start(self, plan: Plan) -> None:
        try:
            if "KERNEL_ID" in plan.request:
                await self._check_id_is_free()
            await self.steps.launch(plan, plan.timeout)
        except Exception:
            self.context.events.put_last(Delete(with_claims=True))
            raise
        self.cleaner.footprint.claims.clear()
        self.context.session.open()

    async def handle_in_turn(self, event: Event) -> None:
        is_asked = isinstance(event, Restart | Suspend)  # a request waits for it. The state calls for the others.
        early = self.context.router.take_early_command() if isinstance(event, Grow) else None
        try:
            async with self.follower.turn():
                match event:
                    case Restart():
                        await self._restart()
                    case Reconcile() if self.record.restart_is_due:  # its gateway has gone
                        await self._restart()
                    case Wake():
                        await self._wake()
                    case Reconcile():
                        await self._reconcile()
                    case Expire():
                        await self._expire()
                    case Grow() if early:
                        await self.resizer.raise_for_running_cell(early)
                    case Grow() if self.memory.wants_growth and self.record.state is State.RUNNING:
                        await self.resizer.grow()
                    case Suspend():
                        await self._suspend(event)
                    case StopPod() if self.record.state is State.RUNNING:
                        self.steps.stop_pod(_TERMINATED, Outlook.WAITING)
                        self.steps.suspend()
        except EndedElsewhere:
            self.context.events.put_last(Delete())
            if is_asked:
                raise
        except Exception as error:
            no_turn = error if isinstance(error, Refusal) and error.reason is Failure.SESSION else None
            if no_turn and not (isinstance(error, NoTurn) and error.is_held):
                self._had_no_turn(event, no_turn)
            if not is_asked and (no_turn or not isinstance(error, Refusal)):
                self.context.changed()
                await asyncio.sleep(PAUSE_AFTER_ERROR)  # whatever called for this event will call for it again
            raise
        finally:
            if isinstance(event, Grow) and not early:
                self.memory.growth_was_tried()

    async def delete(self, event: Delete) -> None:
        """End the kernel and delete its objects, even with no lock and no session store.

        With no lock, another replica may make a pod meanwhile, which a second pass removes.
        """
        context, had_turn = self.context, False
        try:
            had_turn = await self._end(event.termination)
        except Exception as error:
            log_unexpected(context.log, f"ending kernel {context.options.kernel_id}", error)
        context.changed()  # the banner gives an operator's message, even if another replica took the request
        if not self.has_last_words:
            self.say_dead()

        with_claims = event.with_claims or not self.record.since  # those of a kernel that never ran hold nothing
        delete_all = partial(
            self.cleaner.delete_all, owns_namespace=self.record.owns_namespace, with_claims=with_claims
        )
        await delete_all(again=not had_turn)
        self.cleared.set()
        await context.session.saved.wait()
        if not had_turn or self.cleaner.footprint.create_unconfirmed:
            await asyncio.sleep(LATE_CREATE)
            await delete_all(again=True)
        if self.record.termination and self.record.termination.cause is Cause.OPERATOR:
            await context.session.until_read_elsewhere()  # for the notebooks there, which are to get the message
        await context.session.delete()

    def say_dead(self) -> None:
        """Tell the notebooks once."""
        if not self._said_dead:
            self._said_dead = True
            self.context.router.announce("dead")

    async def hand_over(self) -> None:
        """Leave the kernel as it is for the next gateway, with the cells that it has yet to answer."""
        await self.saver.finish_rescue()
        await self.context.session.close(self.current.hand_over())
        if self.cleaner.busy:
            await self.cleaner.wait(None)
        await self.follower.turns.released(None)

    def _had_no_turn(self, event: Event, why: Refusal) -> None:
        if self.record.state is not State.RUNNING:
            if isinstance(event, Wake):
                self.context.recorder.failed(FailureEvent.WAKE, why)
            self.context.router.fail_held_cells(self.steps.start_failed(why))
        elif isinstance(event, Expire):
            self.culler.keep_awake(Variables(shortfall=Shortfall.SESSION, failure=str(why)))

    async def _check_id_is_free(self) -> None:
        """Refuse an id that is stored. A sleeping kernel that this gateway has not loaded has only its session."""
        what = f"KERNEL_ID={self.context.options.kernel_id}"
        try:
            taken = await answered_within(self.follower.turns.patience, self.context.session.is_taken())
        except StoreError as error:
            raise Refusal(f"{what} may be in use: {error}.", 503, Failure.SESSION) from None
        if taken:
            raise Refusal(f"{what} is in use by a stored kernel. Connect to that, or delete it first.", 409)

    async def _restart(self) -> None:
        self._early_deaths = 0
        await self.restarter.restart()

    async def _wake(self) -> None:
        context = self.context
        self.steps.fail_if_abandoned()
        if self.record.state is State.RUNNING or self.record.lost_state or not context.demand.wants_pod:
            return
        began, asleep = context.clock(), self.record.state is State.SUSPENDED
        if not await self.steps.wake_pod():
            return
        if self._early_deaths >= MAX_EARLY_DEATHS:
            self._early_deaths = 0
        if asleep:
            context.recorder.woken(self.current.pod or self.record.pod_name, context.clock() - began)

    async def _reconcile(self) -> None:
        self.steps.fail_if_abandoned()
        if self.record.awaits_deletion and not self.cleaner.pods_left:  # the old pod has gone at last
            await self.steps.wake_pod() if self._needs_pod() else self.steps.suspend()
        elif self.record.state is not State.RUNNING:
            self.cleaner.delete_pods(again=self.cleaner.overlooks_pod())
        elif (termination := self.current.termination()) is None:
            self.cleaner.delete_strays(self.current.strays())
            if self.steps.has_outlived_save:
                self.steps.forget_save()
        elif termination.cause is Cause.OVER_CEILING:
            self.steps.stop_pod(termination, Outlook.WAITING)
            self.steps.give_up(termination.message)
        else:
            with suppress(CalledOff):
                await self._recover(termination)

    async def _recover(self, termination: Termination) -> None:
        """Leave a pod that has ended or is being taken away, and get another if anyone is waiting."""
        context, demand, began = self.context, self.context.demand, self.context.clock()
        if termination.by_exit:
            await context.changes.until(lambda: not demand.exiting_cell, LAST_OUTPUT)
        saved = await self._what_is_left(termination)
        await self.current.await_cause()
        termination = self.current.termination() or termination
        delay = 0 if termination.by_exit else self._died(began - self.record.since)

        outlook = Outlook.RESTARTING if self._needs_pod() else Outlook.WAITING
        if self._early_deaths >= MAX_EARLY_DEATHS:
            outlook = Outlook.GIVEN_UP
        if self.steps.lost_state(termination, saved.variables):
            outlook = Outlook.STOPPED
        self.steps.stop_pod(termination, outlook, saved)
        if outlook is Outlook.GIVEN_UP:
            self.steps.give_up(
                f"It died {self._early_deaths} times in a row soon after starting. {termination.message}"
            )
        elif outlook is not Outlook.RESTARTING:
            self.steps.suspend()
        else:
            # JupyterLab drops every cell that it has sent when it reads this, and says that the kernel has died.
            if not (termination.by_exit or demand.holds_cell or demand.has_commands or saved.has_variables):
                context.router.announce("restarting")
            try:
                if await self.steps.wake_pod(delay):
                    context.recorder.metrics.restart_seconds.observe(context.clock() - began)
            finally:
                context.router.announce("idle")

    async def _what_is_left(self, termination: Termination) -> Saved:
        """Save what can be saved of an ending pod. Raises CalledOff for a restart, which does that itself."""
        context, has_exited = self.context, termination.by_exit and not self.record.save

        def is_unwanted() -> bool:
            return context.events.holds(Restart) and not self.record.save

        saving = self.sleep.save_files(self.saver.timeout) if has_exited else self.saver.rescued(termination)
        return await context.changes.unless(is_unwanted, saving)

    def _died(self, age: float) -> float:
        """Count a death, and return how long to wait before the restart."""
        self._early_deaths = count = self._early_deaths + 1 if age < EARLY_DEATH else 0
        return 0.5 * 2.0 ** (min(count, MAX_EARLY_DEATHS) - 2) if count > 1 else 0

    def _needs_pod(self) -> bool:
        """Whether a kernel that has lost its pod gets another at once."""
        context = self.context
        is_wanted = context.demand.wants_pod or (context.connections and context.options.autorestart)
        return bool(is_wanted) and not self.record.lost_state

    async def _expire(self) -> None:
        if not (deadline := self.culler.due()) or self.current.termination():
            return
        if self.record.state in PODLESS:
            self.steps.end(_FORGOTTEN)
            self.context.events.put_last(Delete())
        elif self.culler.suspends:
            await self._sleep_at(deadline)
        else:
            termination = notices.culled(deadline.limit, by_age=deadline.by_age, suspend=False)
            self.steps.stop_pod(termination, Outlook.UNSAID)
            await self.cleaner.wait(self.follower.deletion_wait)
            if self.context.demand.holds_cell:  # it came just as the culler fired, and gets a new pod
                self.steps.suspend()
            else:
                self.steps.end(termination)
                self.context.events.put_last(Delete())

    async def _sleep_at(self, deadline: Deadline) -> None:
        """A kernel that saves no variables sleeps too, since its warning has said what it will lose."""
        demand, requests = self.context.demand, self.context.demand.requests
        had_prompt = demand.awaits_input  # the save closes it, after which its cell counts as busy until it has ended

        def is_unwanted() -> bool:
            """Output that a save's own interrupt causes is no sign of a user, so only a request counts by then."""
            is_active = self.saver.is_queued and not self.culler.due()
            is_used = is_active or demand.requests != requests or self.culler.exemption(counts_cell=not had_prompt)
            return bool(is_used and not deadline.by_age) or self.context.events.holds(Suspend)

        why = notices.culled(deadline.limit, by_age=deadline.by_age, suspend=True)
        try:
            await self.sleep.give_up_pod(why, force=deadline.is_forced, is_unwanted=is_unwanted, is_forewarned=True)
        except KeptPod as kept:
            if not self.culler.kept_awake:
                cause = variable_notices.cause_of_shortfall(kept.variables)
                self.context.log.warning(
                    "eg-proxies keeps idle kernel %s awake. %s", self.context.options.kernel_id, cause
                )
            self.culler.keep_awake(kept.variables)
        except CalledOff:
            pass
        else:
            self.steps.suspend()

    async def _suspend(self, request: Suspend) -> None:
        """An operator's. It raises a Refusal, whose status is 409 if the kernel was left alone because of its state."""
        demand = self.context.demand
        if self.record.state in PODLESS:
            raise Refusal("It has no pod already.", 409, Failure.REFUSED)
        if self.record.state is not State.RUNNING or self.current.termination() or self.record.since > request.asked_at:
            raise Refusal(CHANGING, 409, Failure.REFUSED)

        def is_busy() -> bool:
            return not request.force and (demand.holds_cell or demand.has_commands or demand.is_running_code)

        if is_busy():
            raise Refusal("It is busy. With --force its cell is interrupted.", 409, Failure.REFUSED)
        why = notices.by_operator("suspended this kernel", request.message)
        try:
            await self.sleep.give_up_pod(why, force=request.force, is_unwanted=is_busy)
        except KeptPod as kept:
            cause = variable_notices.cause_of_shortfall(kept.variables)
            remedy = "The kernel still runs. With --force it is suspended with what can be saved."
            raise Refusal(f"{cause} {remedy}", 500 if kept.variables.shortfall else 409, Failure.REFUSED) from None
        except CalledOff:
            raise Refusal("The kernel was used or restarted while it was being saved.", 409, Failure.REFUSED) from None
        self.steps.suspend()

    async def _end(self, termination: Termination | None) -> bool:
        """Move to ENDED, and return whether that was done with the lock."""
        turns = self.follower.turns
        try:
            if self.record.state is not State.ENDED:
                await self.follower.begin_turn(min(DELETE_PATIENCE, turns.patience / 2))
        except EndedElsewhere:
            termination = None
        except Refusal:
            return False
        finally:
            if self.record.state is not State.ENDED:
                self.steps.end(termination)
            turns.end()
        return True
