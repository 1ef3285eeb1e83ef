"""The steps that move a kernel from one state to the next. Nothing else does, and only `Lifecycle` takes them."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from logging import Logger
from typing import Any

from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Delete, EventQueue
from eg_proxies.kernel.host import Host, KernelOptions
from eg_proxies.kernel.pod_wait import PodWait
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.states import StateMachine
from eg_proxies.launch.attempts import Attempts, ReplacePodError
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.launcher import Launch, Launched
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan, wake_timeout
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import Cause, Loss, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import is_set_within, log_unexpected, unless, within
from eg_proxies.model.types import Clock
from eg_proxies.model.variables import Save
from eg_proxies.sessions.record import IN_TRANSITION, PODLESS, KernelRecord, State
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.sessions.turns import MARGIN, Turns
from eg_proxies.telemetry.recorder import Recorder
from eg_proxies.telemetry.records import FailureEvent

CLEANUP_WAIT = 1.5  # JupyterLab gives up 2 s after the launch timeout that it sends
STORE_WAIT = 2.0  # a slower store catches up in the background
LONGEST_WAIT_ON_ONE_LOCK = 300.0

SHUT_DOWN = Termination(Cause.SHUTDOWN, "This kernel was shut down.")
_CANCELLED = Termination(Cause.SHUTDOWN, "This pod's launch was cancelled.")
_NOT_RESTORED = Termination(Cause.LAUNCH_FAILED, "Its variables could not be restored, so the pod was replaced.")


@dataclass(frozen=True)
class Transitions:
    log: Logger
    clock: Clock
    options: KernelOptions
    host: Host
    events: EventQueue
    machine: StateMachine
    router: MessageRouter
    current: CurrentPod
    settings: Callable[[], Settings]
    prepare_launch: Callable[[Attempts], Launch]
    wait: PodWait
    saver: Saver
    cleaner: PodCleaner
    session: SessionSync
    turns: Turns
    recorder: Recorder

    @property
    def record(self) -> KernelRecord:
        return self.machine.record

    @property
    def placement(self) -> Placement:
        return Placement(self.record.namespace, self.record.owns_namespace, self.record.first_name)

    @property
    def deletion_wait(self) -> float:
        return self.cleaner.timeout or LONGEST_WAIT_ON_ONE_LOCK

    @property
    def fails_on_loss(self) -> bool:
        return bool(self.record.policy and self.record.policy.fails_on_loss)

    def lost_state(self, termination: Termination) -> str:
        """What the record's `lost_state` is once that has happened."""
        is_fatal = self.fails_on_loss and termination.loss is not Loss.NONE and termination.cause is not Cause.RESTARTED
        return self.record.lost_state or (notices.loss(termination) if is_fatal else "")

    def amend(self, **changes: Any) -> None:
        self.machine.amend(**changes)

    def stop_pod(
        self, termination: Termination, notice: Notice | None, event: str = "end", save: Save | None = None
    ) -> None:
        """Stop using the running pod, and begin its deletion. `notice` ends the cell that it was running."""
        self.current.kill()
        self.recorder.pod_ended(termination, self.current.pod or self.record.pod_name, event)
        self.current.detach(termination, notice)
        self.machine.move(
            State.STOPPING,
            pod_uid="",
            kernel_info=self.router.kernel_info,
            **self._after(termination, save),
        )
        self.host.pod_stopping(self.cleaner.delete_pods())

    def give_up(self, why: str) -> None:
        """After `stop_pod`, for a kernel that is not to get another pod until a cell asks for one."""
        self.machine.move(State.FAILED, failure=why)

    def suspend(self) -> None:
        if not self.options.can_wake:
            self.end(None)
            self.events.put_last(Delete())
            return
        self.recorder.metrics.suspends.inc()
        self.machine.move(State.SUSPENDED)

    def end(self, termination: Termination | None) -> None:
        """With no termination, the history has its record from elsewhere."""
        if self.record.state is State.RUNNING and termination:
            self.stop_pod(termination, notices.stopped(termination, self.record.home))
        elif self.record.state is State.RUNNING:
            self.current.detach(None, notices.stopped(SHUT_DOWN, self.record.home))
            self.machine.move(State.STOPPING)
        elif termination and (self.record.state in PODLESS or termination.cause is Cause.OPERATOR):
            self.recorder.forgotten(termination, self.record.pod_name, self.current.memory.limit)
        self.router.fail_held_cells(notices.stopped(termination or SHUT_DOWN, self.record.home))
        self.machine.move(State.ENDED, termination=termination or SHUT_DOWN)

    async def restart_pod(self) -> None:
        """A new pod within the launch timeout, since a request waits for it. Only a Refusal comes out of it."""
        await self._replace_pod(FailureEvent.RESTART, lambda plan: plan.timeout)

    async def wake_pod(self, delay: float = 0) -> bool:
        """The same within `wake_timeout`, for a wake or a recovery. Returns False if the wait was cancelled."""
        before = self.record
        patience = wake_timeout(self.settings(), before.launch_timeout)
        if await self.wait.run(self._replace_pod(FailureEvent.WAKE, lambda plan: plan.wake_timeout, delay, patience)):
            return True
        if self.record.state in (State.QUEUED, State.STARTING):
            self.machine.move(State.STOPPING)
        await self._begin_cleanup()
        if self.record.state is State.STOPPING:
            self.machine.move(State.SUSPENDED, since=before.since if before.state in PODLESS else self.clock())
        return False

    async def launch(self, plan: Plan, timeout: float) -> None:
        """From QUEUED to RUNNING."""
        began, attempts = self.clock(), Attempts(self.clock, plan, timeout)
        while True:
            launch = self.prepare_launch(attempts)
            try:
                launched, restored = await self._try_launch(launch, attempts)
                break
            except ReplacePodError as error:
                self.machine.move(State.STOPPING)
                try:
                    await within(attempts.time_left, self._await_deletion(math.inf))
                except asyncio.TimeoutError:
                    raise attempts.timed_out(f"{error} That pod is not confirmed gone", reason=Failure.STUCK) from None
                await asyncio.sleep(attempts.plan_next(error.termination, launch.pod))
                await self.turns.extend(MARGIN)
                self.machine.move(State.QUEUED)
        self.recorder.metrics.launch_seconds.observe(self.clock() - began)
        pod, self.router.kernel_info = launched.pod, launched.kernel_info
        home = plan.home.path if plan.home else ""
        is_new_home = launched.home_uid != self.record.home_uid
        replaced = is_new_home and home and self.record.home_uid
        self.current.attach(launched.connection, notices.home_replaced(home) if replaced else attempts.notice)
        self.machine.move(
            State.RUNNING,
            **self._announced(restored) if restored else {},
            pod_name=pod.name,
            pod_uid=pod.uid,
            node=pod.node,
            saves_variables=self.saver.is_on,
            address=launched.connection.address,
            kernel_info=launched.kernel_info,
            home=home,
            home_uid=launched.home_uid,
            is_new_home=is_new_home,
        )
        self.host.pod_attached(self.record, pod)
        self.log.info("eg-proxies: kernel %s runs in pod %s/%s.", self.options.kernel_id, pod.namespace, pod.name)

    def fail_if_abandoned(self) -> None:
        """With the lock in hand, a record in transition is what a gateway left when it was killed."""
        if self.record.state in IN_TRANSITION:
            why = "Its gateway stopped before the new pod answered."
            self.router.pages.announce(notices.launch_failure(why, self.untold(), self.record.variables))
            self.machine.move(State.FAILED, failure=why)

    def untold(self) -> Termination | None:
        """Why the last pod ended, if no page has been told."""
        last = self.record.termination
        return last if self.router.pages.untold and last and last.cause is not Cause.RESTARTED else None

    def _announced(self, termination: Termination) -> dict[str, Any]:
        """The record's changes after a restore, whose outcome the pages hear as part of why the last pod ended."""
        self.router.pages.announce(termination)
        return self._after(termination, None)

    def _after(self, termination: Termination, save: Save | None) -> dict[str, Any]:
        changes = {"termination": termination, "save": save, "lost_state": self.lost_state(termination)}
        if termination.loss is Loss.ALL and termination.cause is not Cause.RESTARTED:
            return changes | {"losses": self.record.losses + 1, "last_loss": termination}
        return changes

    async def _replace_pod(
        self, failure: FailureEvent, timeout: Callable[[Plan], float], delay: float = 0, patience: float = 0
    ) -> None:
        """A new pod, once the old one is confirmed gone and `delay` has passed."""
        try:
            ready_at = self.clock() + delay
            await self._await_deletion(patience)
            await asyncio.sleep(ready_at - self.clock())
            async with self.host.launching(self.placement) as plan:
                await self.turns.extend(MARGIN)
                self.machine.move(State.QUEUED)
                await self.launch(plan.adjusted(self.record.adjustments), timeout(plan))
        except Exception as error:
            if not isinstance(refusal := error, Refusal):
                log_unexpected(self.log, f"restarting kernel {self.options.kernel_id}", error)
                refusal = Refusal(f"Unexpected {type(error).__name__}. The gateway's log has more.", 500)
            if self.record.state is State.RUNNING:  # a subclass's `launch_process` has raised after the launch
                self.stop_pod(Termination(Cause.LAUNCH_FAILED, str(refusal)), None)
            if refusal.reason is Failure.STUCK:
                self.recorder.metrics.launch_failures.labels(Failure.STUCK.value).inc()
            else:
                await self._begin_cleanup()
            self.recorder.failed(failure, refusal)
            self._fail(refusal)
            raise refusal from None

    async def _begin_cleanup(self) -> None:
        await asyncio.wait([self.cleaner.delete_pods()], timeout=CLEANUP_WAIT)

    async def _await_deletion(self, patience: float) -> None:
        """For `deletion_timeout`. A pod that never ran gets `patience`, as it cannot be removed during its pull."""
        ends = self.clock() + patience
        while not await self.cleaner.wait(self.deletion_wait):
            left = self.cleaner.pods_left
            never_ran = left and all(pod.phase == "Pending" for pod in left)
            if self.cleaner.timeout and not (never_ran and self.clock() < ends):
                raise self.cleaner.not_confirmed()
            await self.turns.extend(self.deletion_wait)
        if self.cleaner.pods_left:  # the lock ran out meanwhile, so they may be another replica's
            await self.turns.extend(self.deletion_wait)
            await self._await_deletion(ends - self.clock())

    async def _try_launch(self, launch: Launch, attempts: Attempts) -> tuple[Launched, Termination | None]:
        """If it has restored variables, it also returns the last pod's termination with that outcome."""
        plan = attempts.plan
        self.cleaner.track(footprint := launch.footprint)

        async def admitted() -> None:
            """The session names what is about to be made, so that another gateway could clean up after this one."""
            self.machine.move(
                State.STARTING,
                pod_name=footprint.pod_name,
                owns_namespace=plan.placement.owns_namespace,
                application=footprint.application,
                has_companions=footprint.has_companions,
                policy=plan.policy,
                launch_timeout=plan.timeout,
            )
            await is_set_within(self.session.saved, STORE_WAIT)
            await self.turns.extend(0)

        self.wait.launch = launch
        try:
            launched = await unless(launch.run(admitted), self.turns.keep())
            return launched, await self._restore(launched, attempts)
        except BaseException as error:
            launch.abandon()
            if launch.pod:
                self.recorder.pod_ended(_why_abandoned(error), launch.pod)
            raise
        finally:
            self.wait.launch = None

    async def _restore(self, launched: Launched, attempts: Attempts) -> Termination | None:
        """A save that has failed once is dropped, so that one which kills its kernel cannot do so again."""
        save, last, began = self.record.save, self.record.termination, self.clock()
        if not (save and last and last.saved):
            return None
        try:
            restoring = self.saver.restore(launched, save, last.saved)
            last = replace(last, variables=await unless(restoring, self.turns.keep()))
        finally:
            attempts.allow(self.clock() - began)
        if not last.saved:
            self.amend(**self._announced(last))
            raise ReplacePodError(_NOT_RESTORED)
        return last

    def _fail(self, refusal: Refusal) -> None:
        why, stuck = str(refusal), refusal.reason is Failure.STUCK
        earlier, had_cell = self.untold(), self.router.holds_visible_cell
        self.router.fail_held_cells(notices.start_failed(refusal, earlier, self.record.variables, self.record.home))
        if not had_cell or self.router.pages.untold:
            self.router.pages.announce(notices.launch_failure(why, earlier, self.record.variables))
        self.machine.move(State.FAILED, failure=why, awaits_deletion=stuck)


def _why_abandoned(error: BaseException) -> Termination:
    if isinstance(error, ReplacePodError):
        return error.termination
    return _CANCELLED if isinstance(error, asyncio.CancelledError) else Termination(Cause.LAUNCH_FAILED, str(error))
