"""Saves one kernel's files and variables, and restores them in a later pod. `sleep.py` decides whether a pod may go.

A pod that is being taken away is rescued in the background. That waits for no event and no lock, since the pod's grace
period does not. A rescue's name and key come from a secret that the session has had since the pod started. So any
gateway finds and opens it, even if no session ever named it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.states import Phase
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.launch.attempts import ReplacePodError
from eg_proxies.launch.launcher import Launched
from eg_proxies.messaging import notices, restart_notices, variable_notices
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.jobs import NoKeeper
from eg_proxies.messaging.kernel_code import WHAT_R_NEEDS, flush_r, is_saving_r
from eg_proxies.model.causes import TAKEN_AWAY, Remedy, Termination
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.tasks import within
from eg_proxies.model.variables import Leftover, Save, Shortfall, Variables
from eg_proxies.saves.kernel_saves import KernelSaves, NeedsTurn, Subject, with_losses_of
from eg_proxies.saves.store import SaveError, SaveLost
from eg_proxies.saves.transfer import UNREACHABLE, Unreachable

NO_TIMEOUT = 86400.0
INTERRUPT_EVERY = 2.0  # which leaves a cell time for its own cleaning up
DEATH_NEWS = 3.0  # how long after a kernel has died its pod's status may say so
PROGRESS_AFTER, PROGRESS_EVERY = 2.0, 1.0
TURN_WAIT = 2.0  # after which a rescue begins with no lock. With it, only one replica does the work.
STORE_RETRY = 1.0
SEARCH_WAIT, LONG_SEARCH_WAIT = 2.0, 60.0  # for a store that may hold another gateway's rescue


@dataclass(frozen=True)
class Saved:
    """What became of a pod's variables. Both are None if there was no attempt to save them."""

    variables: Variables | None = None
    save: Save | None = None

    @property
    def has_variables(self) -> bool:
        return bool(self.save and not self.save.only_files)


@dataclass(frozen=True)
class Restored:
    variables: Variables
    leftover: Leftover | None


class NotRestored(Refusal):
    """The store or the kernel did not answer, so the save is worth another try."""

    def __init__(self, failed: Variables, save: Save) -> None:
        way_out = restart_notices.START_WITHOUT_FILES if save.files_end else restart_notices.START_WITHOUT_VARIABLES
        super().__init__(f"{failed.failure} {way_out}", 503, Failure.REFUSED)
        self.shortfall = failed.shortfall


@dataclass
class _Rescue:
    pod_uid: str
    task: "asyncio.Task[Saved]"
    has_turn: bool = False
    only_files: bool = False  # a restart has come


class Saver:
    def __init__(self, context: Context, current: CurrentPod, saves: KernelSaves) -> None:
        self._context = context
        self._current = current
        self._saves = saves
        self._began = 0.0
        self._is_queued = False
        self._rescue: _Rescue | None = None
        self.phase: Phase | None = None

    @property
    def is_on(self) -> bool:
        return self._context.settings.kernel.save_variables and self._is_able and self._context.options.can_wake

    @property
    def _is_able(self) -> bool:
        """Whether its language can save. For R that depends on the image of its latest pod."""
        control = self._current.control
        address = control.connection.address if control else self._context.record.address
        return self._context.options.is_python or is_saving_r(address)

    @property
    def saves_files(self) -> bool:
        return self._context.settings.kernel.save_files and self._is_able and self._context.options.can_wake

    @property
    def timeout(self) -> float:
        return self._context.settings.kernel.save_timeout or NO_TIMEOUT

    @property
    def why_off(self) -> Variables:
        """What becomes of the variables of a kernel that saves none."""
        if self._is_able:
            return Variables(failure=variable_notices.SAVING_IS_OFF)
        return Variables(
            failure=WHAT_R_NEEDS if self._context.options.language == "r" else variable_notices.CANNOT_SAVE
        )

    @property
    def progress(self) -> Notice | None:
        """None unless a save or a restore has lasted long enough for a person to wonder."""
        if not self.phase or self._context.clock() - self._began < PROGRESS_AFTER:
            return None
        text = variable_notices.progress(self.phase.value.capitalize(), *self._saves.progress)
        return Notice(Code.SAVING if self.phase is Phase.SAVING else Code.RESTORING, text)

    @property
    def is_queued(self) -> bool:
        return self._is_queued

    def discard(self, save: Save) -> None:
        self._saves.discard(save)

    # Saving a pod that could be kept

    @asynccontextmanager
    async def admitted(self, *, is_drain: bool = False) -> AsyncIterator[None]:
        """Wait for a place among the gateway's saves. Inside the block, the kernel's cells are held."""
        self._is_queued = True
        try:
            async with self._saves.turn(is_drain=is_drain):
                self._is_queued = False
                with self._in_phase(Phase.SAVING):
                    yield
        finally:
            self._is_queued = False

    async def save(
        self, why: Termination, *, must_be_whole: bool, commit: Callable[[Save, Variables], Awaitable[bool]]
    ) -> Variables:
        """Interrupt the running cell, and save. A save that fails is no error: what it returns says why.

        `commit` gets the complete save while the kernel still runs nothing, and returns whether the pod is given up.
        """
        began, seconds = self._context.clock(), self.timeout
        try:
            was_interrupted = await self._interrupt(why, seconds / 2)

            async def finish(save: Save, variables: Variables) -> bool:
                return await commit(save, replace(variables, cell_was_interrupted=was_interrupted))

            pod = self._subject(began + seconds - self._context.clock() if was_interrupted else seconds)
            variables = await self._saves.save(pod, must_be_whole=must_be_whole, commit=finish)
            variables = replace(variables, cell_was_interrupted=was_interrupted)
        except SaveError as error:
            variables = self._failed("saved", error)
        is_stored = self._context.record.save is not None and not variables.failure
        self._context.recorder.saved(variables, self._context.clock() - began, is_stored=is_stored)
        return variables

    async def save_files(
        self, last_try: float | None, commit: Callable[[Save, Variables], Awaitable[bool]]
    ) -> Variables | None:
        """The same for the files alone, and with no interrupt. It returns None for a pod that has no keeper.

        They must be whole, unless `last_try` gives the seconds in which to keep what can be kept. Only large files wait
        for a place among the gateway's saves.
        """
        began, is_stored = self._context.clock(), False

        async def finish(save: Save, variables: Variables) -> bool:
            nonlocal is_stored
            return (is_stored := await commit(save, variables))

        async def save(*, has_turn: bool) -> Variables:
            if self._current.unreachable:
                raise Unreachable(UNREACHABLE)
            pod = replace(self._subject(last_try or self.timeout), only_files=True, has_turn=has_turn)
            return await self._saves.save(pod, must_be_whole=not last_try, commit=finish)

        try:
            try:
                with self._in_phase(Phase.SAVING):
                    if (control := self._current.control) and not self._context.demand.busy:
                        await flush_r(control.connection)
                    variables = await save(has_turn=False)
            except NeedsTurn:
                async with self.admitted():
                    variables = await save(has_turn=True)
        except NoKeeper:
            return None
        except SaveError as error:
            variables = self._failed("saved", error, only_files=True)
        if is_stored or variables.failure or variables.shortfall:
            self._context.recorder.saved(variables, self._context.clock() - began, is_stored=is_stored)
        return variables

    async def trial(self) -> Variables:
        """What a save would keep now. Nothing is stored."""
        if not self._saves_anything:
            return self.why_off
        try:
            return await self._saves.trial(replace(self._subject(self.timeout), only_files=not self.is_on))
        except SaveError as error:
            return self._failed("saved", error, only_files=not self.is_on)

    # Rescuing a pod that is being taken away

    def update(self) -> None:
        """Begin a rescue if one is due, and drop one whose pod the kernel has left."""
        if (rescue := self._rescue) and rescue.pod_uid != self._current.uid:
            self._rescue = None
            if not rescue.task.cancel() and not rescue.task.cancelled() and not rescue.task.exception():
                save = rescue.task.result().save
                if save and all(save.name != each.name for each in self._context.record.saves):
                    self.discard(save)
        if not self._rescue and self._current.grace_left and self._saves_anything and not self._context.record.save:
            saving = self._rescue_in_time(self._context.record.rescue_secret)
            self._rescue = _Rescue(self._current.uid, self._context.tasks.spawn(saving))

    async def rescued(self, why: Termination, *, only_files: bool = False) -> Saved:
        """What could be saved of a pod that has ended or is ending, by this gateway or by another.

        With `only_files`, no more time is spent on stopping a cell for the sake of the variables.
        """
        record, saved = self._context.record, Saved()
        if record.save:
            return Saved(record.variables, record.save)
        self.update()
        if rescue := self._rescue:
            rescue.has_turn, rescue.only_files = True, only_files
            self._context.changed()
            saved = await asyncio.shield(rescue.task)
        if saved.save or not (self._saves_anything and self._context.session.is_open) or why.by_exit:
            return saved
        is_likely = why.cause in TAKEN_AWAY and not (saved.variables and saved.variables.shortfall is Shortfall.STORE)
        with suppress(asyncio.TimeoutError):
            return await within(LONG_SEARCH_WAIT if is_likely else SEARCH_WAIT, self._find_rescued()) or saved
        return saved

    async def finish_rescue(self) -> None:
        """For a gateway that stops, and may be on the very node that is being drained."""
        if self._rescue:
            await asyncio.wait([self._rescue.task])

    # Restoring

    async def restore(self, launched: Launched, save: Save, last_try: float | None = None) -> Restored:
        """Load the save into a new pod. If its variables have a `failure`, the caller must replace the pod.

        It raises where the save is worth another try as it is: ReplacePodError if the pod was taken away, and
        NotRestored if the store or the kernel did not answer. With the seconds of a `last_try`, it is then a leftover.
        """
        context, saved = self._context, self._context.record.variables or Variables()

        def ended() -> Termination | None:
            return diagnose(self._current.pods.get(launched.pod.uid) or launched.pod)

        def failed(error: SaveError) -> Variables:
            return self._failed("restored", error, only_files=save.only_files)

        pod = self._subject(last_try or self.timeout, launched)
        with self._in_phase(Phase.RESTORING):
            try:
                loaded, parts = await context.changes.unless(ended, self._saves.restore(pod, save))
                restored = _merged(saved, loaded, save, parts)
            except SaveLost as error:
                restored = Restored(failed(error), None)
            except (SaveError, CalledOff) as error:
                if isinstance(error, SaveError) and error.shortfall is Shortfall.KERNEL:
                    await context.changes.until(ended, DEATH_NEWS)
                if (end := ended()) is None:
                    assert isinstance(error, SaveError)
                    variables = failed(error)
                    if not last_try:
                        context.recorder.restored(variables, 0)
                        raise NotRestored(variables, save) from None
                elif end.cause in TAKEN_AWAY:
                    raise ReplacePodError(end) from None
                else:
                    how = "ran the kernel out of memory" if end.remedy is Remedy.RAISE_LIMIT else "crashed the kernel"
                    variables = failed(SaveError(f"loading them {how}"))
                restored = Restored(replace(variables, has_leftover=True), Leftover(save, (), ()))
        context.recorder.restored(restored.variables, context.clock() - self._began)
        return restored

    async def restore_leftover(self, leftover: Leftover) -> Restored:
        """Load what a restore has left out into the running pod."""
        with self._in_phase(Phase.RESTORING):
            try:
                loaded, parts = await self._saves.restore(self._subject(self.timeout), leftover.save, leftover.parts)
                # The result also names what the save never held, and `%kernel` must not list that as waiting.
                names = tuple(name for name, _ in loaded.left_out if name in leftover.names)
                rest = Leftover(leftover.save, parts, names) if parts else None
                restored = Restored(replace(loaded, has_leftover=bool(parts)), rest)
            except SaveLost as error:
                restored = Restored(self._failed("restored", error), None)
            except SaveError as error:
                restored = Restored(replace(self._failed("restored", error), has_leftover=True), leftover)
        self._context.recorder.restored(restored.variables, self._context.clock() - self._began)
        return restored

    def _subject(self, seconds: float, launched: Launched | None = None) -> Subject:
        pod, settings = launched.pod if launched else self._current.pod, self._context.settings
        image = pod.main.image_id if pod else ""
        if launched:
            return Subject(launched.connection, launched.pod.memory_limit, seconds, settings, image)
        return Subject(self._connection, self._current.memory.limit, seconds, settings, image)

    @property
    def _saves_anything(self) -> bool:
        return self.is_on or self.saves_files

    @property
    def _connection(self) -> KernelConnection:
        control = self._current.control
        if not control or control.reachability.lost_since is not None:
            raise SaveError(UNREACHABLE)
        return control.connection

    async def _rescue_in_time(self, secret: str) -> Saved:
        context, current = self._context, self._current
        ends, rescue = context.clock() + current.grace_left, self._rescue
        assert rescue

        def is_clear() -> bool:
            is_others = current.control and current.control.is_saved_elsewhere and not rescue.has_turn
            return not (self.phase or self._is_queued or is_others)

        async def store(*, only_files: bool) -> tuple[Save | None, Variables]:
            while True:
                try:
                    pod = replace(self._subject(ends - context.clock()), only_files=only_files)
                    rescued = await self._saves.rescue(pod, secret)
                    current.release()  # the kernel runs nothing more
                    return rescued
                except SaveError as error:
                    if not error.is_stores_fault or context.clock() + 2 * STORE_RETRY > ends:
                        raise
                await asyncio.sleep(STORE_RETRY)

        async def save_all() -> Saved:
            interrupting = self._interrupt(current.termination(), (ends - context.clock()) / 2)
            was_interrupted = await context.changes.unless(lambda: rescue.only_files, interrupting)
            save, variables = await store(only_files=False)
            return Saved(replace(variables, cell_was_interrupted=was_interrupted), save)

        async def save() -> Saved:
            """The files of a kernel that hangs can still be saved."""
            await context.changes.until(lambda: rescue.has_turn, TURN_WAIT)
            await context.changes.until(is_clear, None)
            async with self.admitted(is_drain=True):
                failed = None
                try:
                    with suppress(CalledOff):
                        if self.is_on:
                            return await save_all()
                except SaveError as error:
                    if error.shortfall is not Shortfall.KERNEL or not self.saves_files:
                        raise
                    failed = self._failed("saved", error)
                try:
                    save, files = await store(only_files=True)
                except NoKeeper:
                    return Saved(failed)
                except SaveError as error:
                    return Saved(failed or self._failed("saved", error, only_files=True))
                return Saved(replace(files, failure=failed.failure if failed else ""), save)

        began = context.clock()
        try:
            saved = await context.changes.unless(lambda: current.has_died, save())
        except CalledOff:
            saved = Saved(self._failed("saved", SaveError("the pod ended before they were stored")))
        except SaveError as error:
            saved = Saved(self._failed("saved", error))
        if saved.variables and (saved.save or saved.variables.failure):
            context.recorder.saved(saved.variables, context.clock() - began, is_stored=saved.save is not None)
        return saved

    async def _find_rescued(self) -> Saved | None:
        while True:
            try:
                save = await self._saves.find_rescued(self._context.record.rescue_secret, self._context.settings)
                if save is None:
                    return None
                return Saved(Variables(size=save.size, is_counted=False, only_files=save.only_files), save)
            except SaveLost as error:
                return Saved(self._failed("restored", error))
            except SaveError:
                await asyncio.sleep(STORE_RETRY)

    async def _interrupt(self, why: Termination | None, seconds: float) -> bool:
        """Stop whatever the kernel runs, since a busy one answers no request. Returns whether there was anything."""
        context, demand = self._context, self._context.demand

        async def interrupt() -> bool:
            await context.changes.until(lambda: demand.is_known, INTERRUPT_EVERY)
            was_running = demand.is_running_code
            while demand.is_running_code:
                context.router.close_prompt()
                if why:
                    context.router.tell_running_cell(notices.interrupting(why))
                await self._current.interrupt(context.options.interrupt_signal)
                await context.changes.until(lambda: not demand.is_running_code, INTERRUPT_EVERY)
            return was_running

        try:
            return bool(self._connection and demand.is_running_code) and await within(seconds, interrupt())
        except (asyncio.TimeoutError, Refusal):
            raise SaveError("the running cell did not stop when it was interrupted") from None

    def _failed(self, verb: str, error: SaveError, *, only_files: bool = False) -> Variables:
        kernel_id, detail = self._context.options.kernel_id, error.detail and f" ({error.detail})"
        what = "files" if only_files else "variables"
        self._context.log.warning(
            "eg-proxies: the %s of kernel %s could not be %s: %s%s.", what, kernel_id, verb, error, detail
        )
        failure = f"The {what} could not be {verb}, because {error}."
        return Variables(shortfall=error.shortfall, failure=failure, only_files=only_files)

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        async def tick() -> None:
            while True:
                await asyncio.sleep(PROGRESS_EVERY)
                self._context.changed()

        self.phase, self._began, ticking = phase, self._context.clock(), asyncio.ensure_future(tick())
        self._context.changed()
        try:
            yield
        finally:
            ticking.cancel()
            self.phase = None
            asyncio.get_running_loop().call_soon(self._context.changed)


def _merged(saved: Variables, loaded: Variables, save: Save, parts: tuple[int, ...]) -> Restored:
    """What a restore has brought, beside all that its save had left out already."""
    variables = replace(
        with_losses_of(saved, loaded), cell_was_interrupted=saved.cell_was_interrupted, has_leftover=bool(parts)
    )
    names = tuple(name for name, _ in loaded.left_out if name not in dict(saved.left_out))
    return Restored(variables, Leftover(save, parts, names) if parts else None)
