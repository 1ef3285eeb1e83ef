"""The steps that move a kernel from one state to the next. They are taken only while its queue handles an event.

No step creates a pod before the last is confirmed gone, and the session names each pod before it is made. Whatever a
step does to the variables goes into the record's news in that same step, so no loss can go untold.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from eg_proxies.in_kernel.files.archive import PART as FILES_PART
from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Delete
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.saver import Restored, Saved, Saver
from eg_proxies.launch.attempts import Attempts, ReplacePodError
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.launcher import Launch, Launched
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import Plan, wake_timeout
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.restart_notices import RESTARTED
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import Loss, News, loss_of, with_news
from eg_proxies.model.notice import Notice
from eg_proxies.model.tasks import is_set_within, log_unexpected, unless, within
from eg_proxies.model.variables import Leftover, Save, Variables, new_secret
from eg_proxies.sessions.record import IN_TRANSITION, PODLESS, KernelRecord, State
from eg_proxies.sessions.turns import MARGIN
from eg_proxies.telemetry.records import FailureEvent

CLEANUP_WAIT = 1.5  # JupyterLab gives up 2 s after the launch timeout that it sends
STORE_WAIT = 2.0  # a slower store catches up in the background
SAVE_NAME_WAIT = 10.0  # for the session to name a save, after which the kernel keeps its pod

_CANCELLED = Termination(Cause.SHUTDOWN, "This pod's launch was cancelled.")
_NOT_RESTORED = Termination(Cause.LAUNCH_FAILED, "Its save could not be restored, so the pod was replaced.")


@dataclass
class Transitions:
    context: Context
    current: CurrentPod
    cleaner: PodCleaner
    follower: Follower
    saver: Saver
    prepare_launch: Callable[[Attempts], Launch]
    launch_in_progress: Launch | None = None
    _last_try: float | None = None  # the seconds after which the restart that is under way goes on without its files

    @property
    def record(self) -> KernelRecord:
        return self.context.record

    @property
    def placement(self) -> Placement:
        return Placement(self.record.namespace, self.record.owns_namespace, self.record.first_name)

    @property
    def fails_on_loss(self) -> bool:
        return bool(self.record.policy and self.record.policy.fails_on_loss)

    @property
    def has_outlived_save(self) -> bool:
        """Whether a running kernel is ready to go on from the save that its record names.

        Until the session names its pod, the next gateway would delete that pod, and would need the save again.
        """
        is_ready = self.record.save and self.current.is_usable and self.context.demand.is_known
        return bool(is_ready) and self.context.session.saved.is_set()

    def lost_state(self, termination: Termination, variables: Variables | None) -> str:
        """What the record's `lost_state` is once that has happened."""
        is_loss = loss_of(variables) is not Loss.NONE and termination.cause is not Cause.RESTARTED
        return self.record.lost_state or (
            notices.loss(termination, variables) if is_loss and self.fails_on_loss else ""
        )

    # Leaving a pod

    async def name_save(self, save: Save, variables: Variables) -> bool:
        """Put a running kernel's save in its record, and return whether the session store has taken that."""
        session = self.context.session
        self.context.machine.amend(replace(self.record, save=save, variables=variables))
        return await is_set_within(session.saved, SAVE_NAME_WAIT) and not session.is_behind

    def forget_save(self) -> None:
        """Delete a running kernel's save, since its next cell will make that out of date."""
        if self.record.state is State.RUNNING and self.record.save:
            self.context.machine.amend(replace(self.record, save=None))

    def stop_pod(self, why: Termination, outlook: Outlook, saved: Saved | None = None, event: str = "end") -> None:
        """Stop using the running pod, and begin its deletion. The cell that it was running is told why.

        If a restart is due, the variables are discarded in the same step.
        """
        context, saved = self.context, saved or Saved()
        is_lost = not (saved.variables and saved.variables.is_whole) and why.cause is not Cause.RESTARTED
        news = News(why, saved.variables, is_lost and not why.by_exit and self._was_used, self.current.memory.limit)
        record = replace(
            self._with_news(news), pod_uid="", rescue_secret="", save=saved.save, kernel_info=context.router.kernel_info
        )
        is_restart = record.restart_is_due and outlook is not Outlook.ENDED  # whatever else has ended the pod first
        record = replace(record, restart_is_due=False, refused_restart=None)
        self.current.kill()
        context.recorder.pod_ended(why, self.current.pod or self.record.pod_name, event)
        self.current.detach(with_news(record.news, News(RESTARTED)) if is_restart else record.news, outlook)
        context.machine.move(State.STOPPING, record)
        context.host.pod_stopping(self.cleaner.delete_pods())
        if is_restart:
            self.begin_anew()

    def begin_anew(self) -> None:
        """Forget all of the last pod's variables, for the restart button. Whatever files are saved stay so."""
        record, keeps_files = self.record, self.saver.saves_files
        save, was = record.save.without_variables() if record.save and keeps_files else None, record.variables
        files = Variables(is_counted=was.is_counted, files=was.files, only_files=True) if save and was else None
        leftovers = tuple(filter(None, map(_files_of, record.leftovers))) if keeps_files else ()
        self.context.router.begin_anew()
        changed = self._with_news(News(RESTARTED, files))
        self.context.machine.amend(replace(changed, save=save, leftovers=leftovers, lost_state=""))

    def give_up(self, why: str) -> None:
        """After `stop_pod`, for a kernel that is not to get another pod until a cell asks for one."""
        self.context.machine.move(State.FAILED, replace(self.record, failure=why, awaits_deletion=False))

    def suspend(self) -> None:
        if not self.context.options.can_wake:
            self.end(None)
            self.context.events.put_last(Delete())
            return
        self.context.recorder.metrics.suspends.inc()
        self.context.machine.move(State.SUSPENDED)

    def end(self, termination: Termination | None) -> None:
        """End the kernel for good. With no termination, the history has its record from elsewhere."""
        context, why = self.context, termination or notices.SHUT_DOWN
        record = self._with_news(News(why))
        if self.record.state is State.RUNNING and termination:
            self.stop_pod(termination, Outlook.ENDED)
            record = self.record
        elif self.record.state is State.RUNNING:
            self.current.detach(record.news, Outlook.ENDED)
            context.machine.move(State.STOPPING)
        elif termination and (self.record.state in PODLESS or termination.cause is Cause.OPERATOR):
            context.recorder.forgotten(termination, self.record.pod_name, self.current.memory.limit)
        context.machine.move(State.ENDED, record)

    def fail_if_abandoned(self) -> None:
        """Fail a record that is in transition. With the lock in hand, that is what a killed gateway has left."""
        if self.record.state in IN_TRANSITION:
            self._fail("Its gateway stopped before the new pod answered.", is_told=False)

    # Getting a pod

    async def restart_pod(self, last_try: float | None = None) -> None:
        """Get a new pod within the launch timeout, since a request waits for it. Only a Refusal comes out of it.

        With the seconds of a `last_try`, it starts even if its files cannot be restored.
        """
        self._last_try = last_try
        try:
            await self._replace_pod(FailureEvent.RESTART, lambda plan: plan.timeout)
        finally:
            self._last_try = None

    async def wake_pod(self, delay: float = 0) -> bool:
        """The same within `wake_timeout`, for a wake or a recovery. Returns False if the wait was called off."""
        context, before, had_cell = self.context, self.record, False

        def is_unwanted() -> bool:
            """Once its cells have been interrupted, or when an event waits that would undo it anyway."""
            nonlocal had_cell
            if self.record.state is State.RUNNING:
                had_cell = False
                return False
            had_cell |= context.demand.wants_pod
            is_interrupted = (had_cell and not context.demand.wants_pod) or context.demand.command_is_interrupted
            return is_interrupted or context.events.takes_pod

        patience = wake_timeout(context.settings, before.launch_timeout)
        try:
            waking = self._replace_pod(FailureEvent.WAKE, lambda plan: plan.wake_timeout, delay, patience)
            await context.changes.unless(is_unwanted, waking)
        except CalledOff:
            if self.record.state in (State.QUEUED, State.STARTING):
                context.machine.move(State.STOPPING)
            await self._begin_cleanup()
            if self.record.state is State.STOPPING:
                context.machine.move(State.SUSPENDED, since=before.since if before.state in PODLESS else None)
            return False
        return True

    def start_failed(self, why: Refusal) -> Notice:
        save = self.record.save
        return notices.start_failed(why, is_saved=bool(save), only_files=bool(save and save.only_files))

    async def launch(self, plan: Plan, timeout: float) -> None:
        """Go from QUEUED to RUNNING. The record still names the save that has been restored."""
        context, machine = self.context, self.context.machine
        began, attempts = context.clock(), Attempts(context.clock, plan, timeout)
        if plan.settings.kernel.warm_imports and self._may_restore_packages:
            attempts.may_claim = False  # or the kernel would mix two versions of a library
        while True:
            launch = self.prepare_launch(attempts)
            try:
                launched, restored = await self._try_launch(launch, attempts)
                break
            except ReplacePodError as error:
                machine.move(State.STOPPING)
                try:
                    await within(attempts.time_left, self._await_deletion(math.inf))
                except asyncio.TimeoutError:
                    raise attempts.timed_out(f"{error} That pod is not confirmed gone", reason=Failure.STUCK) from None
                await asyncio.sleep(attempts.plan_next(error.termination, launch.pod))
                await self.follower.turns.extend(MARGIN)
                machine.move(State.QUEUED)
        context.recorder.metrics.launch_seconds.observe(context.clock() - began)
        pod, home = launched.pod, plan.home.path if plan.home else ""
        is_new_home = launched.home_uid != self.record.home_uid
        greeting = notices.home_replaced(home) if is_new_home and home and self.record.home_uid else attempts.notice
        self.current.attach(launched.connection, launched.kernel_info, greeting)
        record = replace(
            self._after_restore(restored) if restored else self.record,
            pod_name=pod.name,
            pod_uid=pod.uid,
            rescue_secret=new_secret(),
            node=pod.node,
            saves_variables=self.saver.is_on,
            address=launched.connection.address,
            kernel_info=launched.kernel_info,
            home=home,
            home_uid=launched.home_uid,
            is_new_home=is_new_home,
            refused_restart=None,
        )
        machine.move(State.RUNNING, record)
        context.host.pod_attached(self.record, pod)
        context.log.info("eg-proxies: kernel %s runs in pod %s/%s.", context.options.kernel_id, pod.namespace, pod.name)

    @property
    def _was_used(self) -> bool:
        """Whether the running pod can hold anything of its user's."""
        has_restored = loss_of(self.record.variables) is not Loss.ALL
        return has_restored or self.context.last_active > self.record.since

    @property
    def _may_restore_packages(self) -> bool:
        save, saved = self.record.save, self.record.variables
        return bool(save and save.files_end and not (saved and saved.files and not saved.files.has_packages))

    def _loses_files(self, news: News) -> bool:
        """Whether files go with that pod, or fail to come back. A save with variables names its losses at the wake."""
        variables, had = news.variables, self.record.variables
        if not self.saver.saves_files:
            return False
        if variables is None:
            is_unplanned = self.record.state is State.RUNNING and news.termination.cause is not Cause.RESTARTED
            return news.stops_cell or bool(is_unplanned and had and had.files and had.files.count)
        return bool(variables.failure if variables.files is None else variables.only_files and variables.left_out)

    def _with_news(self, news: News) -> KernelRecord:
        return replace(
            self.record,
            termination=news.termination,
            variables=news.variables,
            news=with_news(self.record.news, replace(news, lost_files=self._loses_files(news))),
            lost_state=self.lost_state(news.termination, news.variables),
        )

    def _after_restore(self, restored: Restored) -> KernelRecord:
        """Pages hear a restore's outcome as part of why the last pod ended. What it left out stays saved."""
        record, variables = self.record, restored.variables
        was_unknown = record.variables is not None and not record.variables.is_counted
        is_lost = bool(variables.failure or (was_unknown and variables.shortfall))
        changed = self._with_news(News(record.termination or notices.SHUT_DOWN, variables, is_lost))
        return replace(changed, leftovers=_with_leftover(record.leftovers, restored.leftover))

    async def _replace_pod(
        self, failure: FailureEvent, timeout: Callable[[Plan], float], delay: float = 0, patience: float = 0
    ) -> None:
        """Get a new pod, once the old one is confirmed gone and `delay` has passed."""
        context = self.context
        try:
            ready_at = context.clock() + delay
            await self._await_deletion(patience)
            await asyncio.sleep(ready_at - context.clock())
            async with context.host.launching(self.placement) as plan:
                await self.follower.turns.extend(MARGIN)
                context.machine.move(State.QUEUED)
                await self.launch(plan.adjusted(self.record.adjustments), timeout(plan))
        except Exception as error:
            if not isinstance(refusal := error, Refusal):
                log_unexpected(context.log, f"restarting kernel {context.options.kernel_id}", error)
                refusal = Refusal(f"Unexpected {type(error).__name__}. The gateway's log has more.", 500)
            if self.record.state is State.RUNNING:  # a subclass's `launch_process` has raised after the launch
                saved = Saved(self.record.variables, self.record.save) if self.record.save else None
                self.stop_pod(Termination(Cause.LAUNCH_FAILED, str(refusal)), Outlook.UNSAID, saved)
            if is_stuck := refusal.reason is Failure.STUCK:
                context.recorder.metrics.launch_failures.labels(Failure.STUCK.value).inc()
            else:
                await self._begin_cleanup()
            context.recorder.failed(failure, refusal)
            is_told = context.demand.has_visible_cell
            context.router.fail_held_cells(self.start_failed(refusal))
            self._fail(str(refusal), is_told=is_told, awaits_deletion=is_stuck)
            raise refusal from None
        if self.record.save and await is_set_within(context.session.saved, STORE_WAIT) and self.has_outlived_save:
            self.forget_save()

    async def _begin_cleanup(self) -> None:
        await asyncio.wait([self.cleaner.delete_pods()], timeout=CLEANUP_WAIT)

    async def _await_deletion(self, patience: float) -> None:
        """Wait `deletion_timeout`. A pod that never ran gets `patience`, as it cannot be removed during its pull."""
        clock, wait, turns = self.context.clock, self.follower.deletion_wait, self.follower.turns
        ends = clock() + patience
        while not await self.cleaner.wait(wait):
            left = self.cleaner.pods_left
            never_ran = left and all(pod.phase == "Pending" for pod in left)
            if self.cleaner.timeout and not (never_ran and clock() < ends):
                raise self.cleaner.not_confirmed()
            await turns.extend(wait)
        if self.cleaner.pods_left:  # the lock ran out meanwhile, so they may be another replica's
            await turns.extend(wait)
            await self._await_deletion(ends - clock())

    async def _try_launch(self, launch: Launch, attempts: Attempts) -> tuple[Launched, Restored | None]:
        context, plan, turns = self.context, attempts.plan, self.follower.turns
        self.cleaner.track(footprint := launch.footprint)

        async def admitted() -> None:
            """The session names what is about to be made, so that another gateway could clean up after this one."""
            record = replace(
                self.record,
                pod_name=footprint.pod_name,
                owns_namespace=plan.placement.owns_namespace,
                application=footprint.application,
                has_companions=footprint.has_companions,
                policy=plan.policy,
                launch_timeout=plan.timeout,
            )
            context.machine.move(State.STARTING, record)
            await is_set_within(context.session.saved, STORE_WAIT)
            await turns.extend(0)

        self.launch_in_progress = launch
        try:
            launched = await unless(launch.run(admitted), turns.keep())
            return launched, await self._restore(launched, attempts)
        except BaseException as error:
            launch.abandon()
            if launch.pod:
                context.recorder.pod_ended(_why_abandoned(error), launch.pod)
            raise
        finally:
            self.launch_in_progress = None

    async def _restore(self, launched: Launched, attempts: Attempts) -> Restored | None:
        """Load the record's save, if it has one.

        Variables that have killed their kernel are loaded again only on request. The next pod gets the files alone.
        """
        if not (save := self.record.save):
            return None
        began = self.context.clock()
        try:
            restored = await unless(self.saver.restore(launched, save, self._last_try), self.follower.turns.keep())
        finally:
            attempts.allow(self.context.clock() - began)
        if restored.variables.failure:
            files = save.without_variables() if restored.leftover and not save.only_files else None
            if files and self.record.variables:
                restored = replace(restored, variables=replace(restored.variables, files=self.record.variables.files))
            self.context.machine.amend(replace(self._after_restore(restored), save=files))
            raise ReplacePodError(_NOT_RESTORED)
        return restored

    def _fail(self, why: str, *, is_told: bool, awaits_deletion: bool = False) -> None:
        """A launch has failed. Unless a waiting cell `is_told` so, each page hears of it later."""
        record = replace(self.record, failure=why, awaits_deletion=awaits_deletion)
        if not is_told:
            record = replace(record, news=with_news(record.news, News(notices.launch_failure(why), record.variables)))
        self.context.machine.move(State.FAILED, record)


def _with_leftover(leftovers: tuple[Leftover, ...], new: Leftover | None) -> tuple[Leftover, ...]:
    """Add the newest. An older one goes if the new one has later values of all its names."""
    if new is None:
        return leftovers
    others = [
        each for each in leftovers if each.save != new.save and not (each.names and {*each.names} <= {*new.names})
    ]
    return new, *others


def _files_of(leftover: Leftover) -> Leftover | None:
    """What a restart keeps of it."""
    save = leftover.save
    if FILES_PART in leftover.parts or save.only_files:
        return Leftover(replace(save, only_files=True), (FILES_PART,), ())
    return None


def _why_abandoned(error: BaseException) -> Termination:
    if isinstance(error, ReplacePodError):
        return error.termination
    return _CANCELLED if isinstance(error, asyncio.CancelledError) else Termination(Cause.LAUNCH_FAILED, str(error))
