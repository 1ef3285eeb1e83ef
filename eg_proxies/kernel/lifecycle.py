"""What each event does to a kernel. Only this class moves its state, and it handles one event at a time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from logging import Logger

from eg_proxies.kernel.crash_loop import CrashLoop
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import (
    Delete,
    Event,
    EventQueue,
    Expire,
    HandOver,
    Reconcile,
    Restart,
    Start,
    StopPod,
    Wake,
)
from eg_proxies.kernel.host import Host, KernelOptions
from eg_proxies.kernel.states import StateMachine
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.launcher import Launch, Launched, PortClashError
from eg_proxies.launch.plan import Placement, Plan
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice, Outlook
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import is_set_within, log_unexpected, within
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import IN_TRANSITION, PODLESS, KernelRecord, State, StoredSession
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.sessions.turns import Turns
from eg_proxies.telemetry.recorder import Recorder

CLEANUP_WAIT = 1.5  # JupyterLab gives up 2 s after the launch timeout that it sends
STORE_WAIT = 2.0  # a slower store catches up in the background
STRAY_WAIT = 30.0
DELETE_PATIENCE = 5.0  # for the lock
LONGEST_WAIT_ON_ONE_LOCK = 300.0
LATE_CREATE = 5.0  # how long after the API server answers again a create that got no reply may still land
LAST_OUTPUT = 0.05  # a cell's reply may overtake its output
PAUSE_AFTER_ERROR = 2.0

SHUT_DOWN = Termination(Cause.SHUTDOWN, "This kernel was shut down.")
_RESTARTED = Termination(Cause.RESTARTED, "This kernel was restarted.")
_TERMINATED = Termination(Cause.SHUTDOWN, "This kernel's pod was terminated by the gateway.")
_FORGOTTEN = Termination(Cause.CULLED, "This kernel was forgotten after its suspend_timeout.")
_CLASHED = Termination(Cause.PORT_CLASH, "Its launcher took one of the kernel's ports, so the pod was replaced.")


@dataclass
class Lifecycle:
    log: Logger
    clock: Clock
    options: KernelOptions
    suspends_when_idle: bool
    host: Host
    events: EventQueue
    machine: StateMachine
    router: MessageRouter
    current: CurrentPod
    culler: Culler
    prepare_launch: Callable[[Plan], Launch]
    cleaner: PodCleaner
    session: SessionSync
    turns: Turns
    recorder: Recorder
    _crashes: CrashLoop = field(default_factory=CrashLoop)
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # it has ended, and nothing is known to be left

    @property
    def record(self) -> KernelRecord:
        return self.machine.record

    async def handle(self, event: Event) -> None:
        match event:
            case Start(plan):
                await self._start(plan)
            case Delete():
                await self._delete(event)
            case HandOver():
                await self._hand_over()
            case _:
                await self._handle_in_turn(event)

    def take_up(self, stored: StoredSession) -> None:
        """Follow the record of another gateway, at a revival or at the beginning of a turn."""
        before, theirs = self.record, stored.record
        self.machine.follow(theirs)
        self.session.follow(stored)
        if before.state is theirs.state is State.RUNNING and before.pod_name == theirs.pod_name:
            return
        is_news = before.state is State.RUNNING or theirs.termination != before.termination
        why = stored.untold or theirs.termination if is_news else None
        self.current.detach(why, self._notice_after_following(theirs))
        if not stored.untold:
            self.router.pages.mark_told(None)
        self.router.kernel_info = theirs.kernel_info
        self.router.activity.last_active = self.clock() if stored.busy else stored.last_active
        self.cleaner.track(Footprint(theirs.pod_name, True, theirs.application, theirs.has_companions))
        self.current.adopt(was_busy=stored.busy)
        if theirs.state is State.RUNNING:
            self.host.pod_attached(theirs, self.current.pod)

    # Taking turns with other replicas

    async def _handle_in_turn(self, event: Event) -> None:
        try:
            if await self._begin_turn(self.turns.patience):
                match event:
                    case Restart():
                        await self._restart()
                    case Wake():
                        await self._wake()
                    case Reconcile():
                        await self._reconcile()
                    case Expire():
                        await self._expire()
                    case StopPod() if self.record.state is State.RUNNING:
                        self._stop_pod(_TERMINATED, notices.stopped(_TERMINATED))
                        self._suspend()
            else:
                self.events.put_last(Delete())
                if isinstance(event, Restart):
                    raise Refusal("Another replica of the gateway has shut this kernel down.", 409, Failure.CANCELLED)
        except Exception as error:
            no_turn = isinstance(error, Refusal) and error.reason is Failure.SESSION
            if no_turn and self.record.state is not State.RUNNING:
                self.router.fail_held_cells(notices.start_failed(str(error), self._untold()))
            if not isinstance(event, Restart) and (no_turn or not isinstance(error, Refusal)):
                await asyncio.sleep(PAUSE_AFTER_ERROR)  # whatever called for this event will call for it again
            raise
        finally:
            self.turns.end()

    async def _begin_turn(self, patience: float) -> bool:
        """Lock the kernel, and catch up with other replicas. Returns False if one of them has ended the kernel."""
        if not self.session.is_open:
            return True
        is_stored = await self.turns.begin(self._deletion_wait + self.record.launch_timeout, patience)
        if self.session.is_behind and self.session.latest:
            self.take_up(self.session.latest)
        try:
            await within(patience, self.current.read_pods())
        except asyncio.TimeoutError:
            raise Refusal("The Kubernetes API server cannot be reached.", 503, Failure.SESSION) from None
        if not is_stored and self.session.latest:
            if self.record.state is not State.RUNNING or self.current.termination():
                return False
            self.session.store_again()  # a session that is missing while its pod runs was lost, and not deleted
        return not (self.session.ended_elsewhere or self.record.state is State.ENDED)

    @property
    def _deletion_wait(self) -> float:
        return self.cleaner.timeout or LONGEST_WAIT_ON_ONE_LOCK

    # The events

    async def _start(self, plan: Plan) -> None:
        try:
            await self._launch(plan)
        except Exception:
            self.events.put_last(Delete(with_claims=True))
            raise
        self.cleaner.footprint.claims.clear()
        self.session.open()

    async def _restart(self) -> None:
        self.host.check_launch(self._placement)
        began, asleep = self.clock(), self.record.state is State.SUSPENDED
        self._crashes = CrashLoop()
        self._fail_if_abandoned()
        if self.record.state is State.RUNNING:
            self._stop_pod(self.current.termination() or _RESTARTED, None)
        self.router.forget_last_pod()
        try:
            await self._replace_pod(termination=_RESTARTED)
        finally:
            self.router.replies.status("idle")
        if asleep:
            self.recorder.woken(self.current.pod or self.record.pod_name, self.clock() - began)
        else:
            self.recorder.metrics.restart_seconds.observe(self.clock() - began)

    async def _wake(self) -> None:
        self._fail_if_abandoned()
        if (
            self.record.state is State.RUNNING or not self.router.wants_pod
        ):  # another replica, or an interrupt, was first
            return
        began, asleep = self.clock(), self.record.state is State.SUSPENDED
        await self._replace_pod()
        if self._crashes.stopped:
            self._crashes = CrashLoop()
        if asleep:
            self.recorder.woken(self.current.pod or self.record.pod_name, self.clock() - began)

    async def _reconcile(self) -> None:
        self._fail_if_abandoned()
        if self.record.state is not State.RUNNING:
            self.cleaner.delete_pods(again=self.cleaner.overlooks_pod())
        elif (termination := self.current.termination()) is None:
            with suppress(asyncio.TimeoutError):
                await within(STRAY_WAIT, self.cleaner.delete_strays(self.current.strays()))
        elif termination.cause is Cause.OVER_CEILING:
            self._stop_pod(termination, notices.stopped(termination))
            self.machine.move(State.FAILED, failure=termination.message)
        else:
            await self._recover(termination)

    async def _expire(self) -> None:
        if not (deadline := self.culler.due()) or self.current.termination():
            return
        if self.record.state in PODLESS:
            self._end(_FORGOTTEN)
            self.events.put_last(Delete())
            return
        termination = notices.culled(deadline.limit, by_age=deadline.by_age, suspend=self.suspends_when_idle)
        self._stop_pod(termination, notices.stopped(termination), "suspend" if self.suspends_when_idle else "end")
        if self.suspends_when_idle:
            self._suspend()
            return
        await self.cleaner.wait(self._deletion_wait)
        if self.router.holds_cell:  # it came just as the culler fired, and gets a new pod
            self.machine.move(State.SUSPENDED)
        else:
            self._end(termination)
            self.router.pages.show_banner()
            self.events.put_last(Delete())

    async def _delete(self, event: Delete) -> None:
        """It works whatever else does not. Another replica may make a pod meanwhile, which a second pass removes."""
        termination, had_turn = event.termination, True
        try:
            if self.record.state is not State.ENDED and not await self._begin_turn(
                min(DELETE_PATIENCE, self.turns.patience / 2)
            ):
                termination = None
        except Refusal:
            had_turn = False
        finally:
            if self.record.state is not State.ENDED:
                self._end(termination)
            self.turns.end()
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
        await self.session.delete()

    async def _hand_over(self) -> None:
        await self.session.close()
        self.current.detach(None, None)
        if self.cleaner.busy:
            await self.cleaner.wait(None)
        await self.turns.released(None)

    # The steps that they share

    async def _recover(self, termination: Termination) -> None:
        began, asked = self.clock(), termination == notices.ASKED_TO_EXIT
        if asked:
            await asyncio.sleep(LAST_OUTPUT)
        delay = 0 if asked else self._crashes.died(began - self.record.since)
        watched = self.router.clients or self.session.connections_elsewhere
        outlook = (
            Outlook.RESTARTING if self.router.wants_pod or (watched and self.options.autorestart) else Outlook.WAITING
        )
        if self._crashes.stopped:
            outlook = Outlook.GIVEN_UP
        self._stop_pod(termination, notices.pod_ended(termination, outlook, self.current.memory))
        if outlook is Outlook.GIVEN_UP:
            failure = f"It died {self._crashes.count} times in a row soon after starting. {termination.message}"
            self.machine.move(State.FAILED, failure=failure)
        elif outlook is Outlook.WAITING:
            self._suspend()
        else:
            # JupyterLab drops every cell that it has sent when it reads this, and says that the kernel has died.
            if not (asked or self.router.holds_cell):
                self.router.debugger.forget()
                self.router.replies.status("restarting")
            try:
                await self._replace_pod(delay)
            finally:
                self.router.replies.status("idle")
            self.recorder.metrics.restart_seconds.observe(self.clock() - began)

    def _stop_pod(self, termination: Termination, notice: Notice | None, event: str = "end") -> None:
        """Stop using the running pod, and begin its deletion. `notice` ends the cell that it was running."""
        self.current.kill()
        self.recorder.pod_ended(termination, self.current.pod or self.record.pod_name, event)
        self.current.detach(termination, notice)
        self.machine.move(State.STOPPING, pod_uid="", termination=termination, kernel_info=self.router.kernel_info)
        self.host.pod_stopping(self.cleaner.delete_pods())

    def _suspend(self) -> None:
        if not self.options.can_wake:
            self._end(None)
            self.events.put_last(Delete())
            return
        self.recorder.metrics.suspends.inc()
        self.machine.move(State.SUSPENDED)

    def _end(self, termination: Termination | None) -> None:
        """With no termination, the history has its record from elsewhere."""
        if self.record.state is State.RUNNING and termination:
            self._stop_pod(termination, notices.stopped(termination))
        elif self.record.state is State.RUNNING:
            self.current.detach(None, notices.stopped(SHUT_DOWN))
            self.machine.move(State.STOPPING)
        elif self.record.state in PODLESS and termination:
            self.recorder.forgotten(termination, self.record.pod_name, self.current.memory.limit)
        self.router.fail_held_cells(notices.stopped(termination or SHUT_DOWN))
        self.machine.move(State.ENDED, termination=termination or SHUT_DOWN)

    async def _replace_pod(self, delay: float = 0, termination: Termination | None = None) -> None:
        """A new pod, once the old one is confirmed gone. Only a Refusal comes out of it."""
        termination = termination or self.record.termination
        try:
            await asyncio.gather(self._await_deletion(), asyncio.sleep(delay))
            async with self.host.launching(self._placement) as plan:
                await self.turns.extend(plan.timeout)
                self.machine.move(State.QUEUED, termination=termination)
                await self._launch(plan)
        except Exception as error:
            if not isinstance(refusal := error, Refusal):
                log_unexpected(self.log, f"restarting kernel {self.options.kernel_id}", error)
                refusal = Refusal(f"Unexpected {type(error).__name__}. The gateway's log has more.", 500)
            if self.record.state is State.RUNNING:  # a subclass's `launch_process` has raised after the launch
                self._stop_pod(Termination(Cause.LAUNCH_FAILED, str(refusal)), None)
            if refusal.reason is Failure.STUCK:
                self.recorder.metrics.launch_failures.labels(Failure.STUCK.value).inc()
            else:
                await self.cleaner.wait(CLEANUP_WAIT)
            self._fail(str(refusal), termination)
            raise refusal from None

    async def _await_deletion(self) -> None:
        while not await self.cleaner.wait(self._deletion_wait):
            if self.cleaner.timeout:
                raise self.cleaner.not_confirmed()
            await self.turns.extend(self._deletion_wait)
        if self.cleaner.pods_left:  # the lock ran out meanwhile, so they may be another replica's
            await self.turns.extend(self._deletion_wait)
            await self._await_deletion()

    async def _launch(self, plan: Plan) -> None:
        """From QUEUED to RUNNING."""
        began = self.clock()
        try:
            launched = await self._try_launch(plan, plan.timeout, checks_ports=True)
        except PortClashError:
            self.machine.move(State.STOPPING)
            await self._await_deletion()
            await self.turns.extend(plan.timeout)
            self.machine.move(State.QUEUED)
            launched = await self._try_launch(plan.renamed(), began + plan.timeout - self.clock(), checks_ports=False)
        self.recorder.metrics.launch_seconds.observe(self.clock() - began)
        pod, self.router.kernel_info = launched.pod, launched.kernel_info
        self.current.attach(launched.connection)
        address = launched.connection.address
        self.machine.move(
            State.RUNNING, pod_name=pod.name, pod_uid=pod.uid, address=address, kernel_info=launched.kernel_info
        )
        self.host.pod_attached(self.record, pod)
        self.log.info("eg-proxies: kernel %s runs in pod %s/%s.", self.options.kernel_id, pod.namespace, pod.name)

    async def _try_launch(self, plan: Plan, timeout: float, *, checks_ports: bool) -> Launched:
        launch = self.prepare_launch(plan)
        self.cleaner.track(footprint := launch.footprint)

        async def admitted() -> None:
            """The session names what is about to be made, so that another gateway could clean up after this one."""
            self.machine.move(
                State.STARTING,
                pod_name=plan.name,
                owns_namespace=plan.placement.owns_namespace,
                application=footprint.application,
                has_companions=footprint.has_companions,
                policy=plan.policy,
                launch_timeout=plan.timeout,
            )
            await is_set_within(self.session.saved, STORE_WAIT)
            await self.turns.extend(0)

        try:
            return await launch.run(timeout, admitted, checks_ports=checks_ports)
        except (Refusal, PortClashError, asyncio.CancelledError) as error:
            why = Termination(Cause.LAUNCH_FAILED, str(error)) if isinstance(error, Refusal) else SHUT_DOWN
            if pod := launch.pod:
                self.recorder.pod_ended(_CLASHED if isinstance(error, PortClashError) else why, pod)
            raise

    def _fail(self, why: str, termination: Termination | None) -> None:
        earlier, had_cell = self._untold(), self.router.holds_visible_cell
        self.router.fail_held_cells(notices.start_failed(why, earlier))
        if not had_cell or self.router.pages.untold:
            self.router.pages.announce(notices.launch_failure(why, earlier))
        self.machine.move(State.FAILED, failure=why, termination=termination)

    def _fail_if_abandoned(self) -> None:
        """With the lock in hand, a record in transition is what a gateway left when it was killed."""
        if self.record.state in IN_TRANSITION:
            why = "Its gateway stopped before the new pod answered."
            self.router.pages.announce(notices.launch_failure(why, self._untold()))
            self.machine.move(State.FAILED, failure=why)

    def _untold(self) -> Termination | None:
        """Why the last pod ended, if no page has been told."""
        last = self.record.termination
        return last if self.router.pages.untold and last and last.cause is not Cause.RESTARTED else None

    def _notice_after_following(self, theirs: KernelRecord) -> Notice | None:
        """For a cell that was running here when another replica ended its pod."""
        why = theirs.termination
        if theirs.state is State.ENDED or (why and why.cause in (Cause.CULLED, Cause.SHUTDOWN, Cause.OVER_CEILING)):
            return notices.stopped(why or SHUT_DOWN)
        if why is None or why.cause is Cause.RESTARTED:
            return None
        outlook = Outlook.RESTARTED if theirs.state is State.RUNNING else Outlook.WAITING
        return notices.pod_ended(why, outlook, self.current.memory)

    @property
    def _placement(self) -> Placement:
        return Placement(self.record.namespace, self.record.owns_namespace, self.record.first_name)
