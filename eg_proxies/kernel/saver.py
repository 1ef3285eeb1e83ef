"""Saves one kernel's variables before it gives up a pod, and restores them in the next."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from logging import Logger
from typing import Any, TypeVar

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.precedence import Settings
from eg_proxies.kernel.cancellable import Cancellable
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.host import KernelOptions
from eg_proxies.kernel.states import Phase
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.attempts import ReplacePodError
from eg_proxies.launch.launcher import Launched
from eg_proxies.messaging import notices, variable_notices
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import TAKEN_AWAY, Remedy, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import poll_until, unless, within
from eg_proxies.model.types import Clock
from eg_proxies.model.variables import Save, Shortfall, Variables
from eg_proxies.saves.kernel_saves import KernelSaves, Subject, with_losses_of
from eg_proxies.saves.store import SaveError, StoreFailure
from eg_proxies.saves.stores import SaveStores
from eg_proxies.sessions.record import KernelRecord
from eg_proxies.sessions.turns import Turns
from eg_proxies.telemetry.recorder import Recorder

T = TypeVar("T")

NO_TIMEOUT = 86400.0
INTERRUPT_EVERY = 2.0  # which leaves a cell time for its own cleaning up
DEATH_NEWS = 3.0  # how long after a kernel has died its pod's status may say so
PROGRESS_AFTER, PROGRESS_EVERY = 2.0, 1.0


@dataclass(frozen=True)
class Saved:
    variables: Variables | None = None
    save: Save | None = None

    def of(self, termination: Termination) -> Termination:
        return replace(termination, variables=self.variables)


@dataclass
class Saver:
    log: Logger
    clock: Clock
    options: KernelOptions
    settings: Callable[[], Settings]
    record: Callable[[], KernelRecord]
    stores: SaveStores
    gateway: ThisGateway
    installation: str
    recorder: Recorder
    router: MessageRouter
    current: CurrentPod
    pods: PodCache
    turns: Turns
    work: Cancellable
    on_change: Callable[[], None]
    phase: Phase | None = None
    _began: float = 0

    @cached_property
    def _saves(self) -> KernelSaves:
        return KernelSaves(self.stores, self.gateway, self.installation, self.options.kernel_id, self.record().user)

    @property
    def is_on(self) -> bool:
        return self.settings().kernel.save_variables and self.options.is_python and self.options.can_wake

    @property
    def timeout(self) -> float:
        return self.settings().kernel.save_timeout or NO_TIMEOUT

    @property
    def progress(self) -> str:
        """Empty unless a save or a restore has lasted long enough for a person to wonder."""
        if not self.phase or self.clock() - self._began < PROGRESS_AFTER:
            return ""
        done, total = self._saves.progress
        return variable_notices.progress(self.phase.value.capitalize(), done, total)

    @asynccontextmanager
    async def saving(
        self,
        why: str,
        cancel_when: Callable[[], object],
        seconds: float = NO_TIMEOUT,
        keeps_pod: Callable[[Variables], bool] = lambda _: False,
    ) -> AsyncIterator[Saved]:
        """The block stops the pod, and a save that it does not put in the record is deleted. Raises Cancelled.

        `why` is for a cell that has to be interrupted. A save that fails is no error: its `variables` say why.
        """
        if not self.is_on:
            yield Saved(None if self.options.is_python else Variables(failure=variable_notices.ONLY_PYTHON))
            return
        made: list[Save] = []
        try:
            with self._in_phase(Phase.SAVING):
                yield await self.work.run(self._try_save(made, why, min(seconds, self.timeout), keeps_pod), cancel_when)
        finally:
            for save in set(made) - set(self.record().saves):
                self._saves.discard(save)

    async def trial(self) -> Variables:
        """What a save would keep now. Nothing is stored."""
        try:
            return await self._saves.trial(self._subject(self.timeout))
        except SaveError as error:
            return self._failed("saved", error)

    async def restore(self, launched: Launched, save: Save, saved: Variables) -> Variables:
        """After a failure the pod is in no known state.

        It raises where the save is worth another try: ReplacePodError if the pod was taken away, and a Refusal if the
        store has failed.
        """

        def ended() -> Termination | None:
            return diagnose(self.pods.get(launched.pod.uid) or launched.pod)

        async def watch_pod() -> None:
            await self.pods.until(ended, NO_TIMEOUT)
            raise SaveError("the pod ended")

        with self._in_phase(Phase.RESTORING):
            pod = Subject(
                launched.connection, launched.pod.uid, launched.pod.memory_limit, self.timeout, self.settings()
            )
            try:
                loaded, _ = await unless(self._saves.restore(pod, save), watch_pod())
            except SaveError as error:
                if error.shortfall is Shortfall.KERNEL:
                    await self.pods.until(ended, DEATH_NEWS)
                if (end := ended()) and end.cause in TAKEN_AWAY:
                    raise ReplacePodError(end) from None
                if error.is_stores_fault and not end:
                    self.recorder.restored(failed := self._failed("restored", error), 0)
                    raise Refusal(variable_notices.still_saved(failed), 503, Failure.REFUSED) from None
                how = (
                    "ran the kernel out of memory" if end and end.remedy is Remedy.RAISE_LIMIT else "crashed the kernel"
                )
                variables = self._failed("restored", SaveError(f"loading them {how}") if end else error)
            else:
                variables = replace(with_losses_of(saved, loaded), cell_was_interrupted=saved.cell_was_interrupted)
        self.recorder.restored(variables, self.clock() - self._began)
        return variables

    async def _try_save(
        self, made: list[Save], why: str, seconds: float, keeps_pod: Callable[[Variables], bool]
    ) -> Saved:
        async def watch_pod() -> None:
            await self.pods.until(lambda: self.current.has_died, NO_TIMEOUT)
            raise SaveError("the pod ended before they were stored")

        try:
            saving = unless(self._save(made, why, seconds, keeps_pod), watch_pod(), self.turns.keep())
            variables = await self._bounded(saving, seconds)
        except SaveError as error:
            variables = self._failed("saved", error)
        self.recorder.saved(variables, self.clock() - self._began)
        return Saved(variables, None if variables.failure else made[0])

    async def _save(
        self, made: list[Save], why: str, seconds: float, keeps_pod: Callable[[Variables], bool]
    ) -> Variables:
        async def commit(save: Save, variables: Variables) -> bool:
            self.work.commit()
            made.append(save)
            return not keeps_pod(variables)

        if self.current.unreachable:
            raise SaveError("the kernel could not be reached")
        try:
            was_interrupted = await within(seconds / 2, self._interrupt(why))
        except (asyncio.TimeoutError, Refusal):
            raise SaveError("the running cell did not stop when it was interrupted") from None
        pod = self._subject(self._began + seconds - self.clock() + 1)
        variables = await self._saves.save(pod, must_be_whole=False, commit=commit)
        return replace(variables, cell_was_interrupted=was_interrupted)

    async def _interrupt(self, why: str) -> bool:
        """A busy kernel answers no request. Returns whether any code had to be stopped."""
        router, told = self.router, None
        await poll_until(lambda: not router.activity.presumed_busy, INTERRUPT_EVERY)
        was_running = router.is_running_code
        while router.is_running_code:
            router.close_prompt()
            if (cell := router.sent.first_visible_cell()) is not told:
                told = cell
                router.tell_running_cell(notices.interrupting(why))
            await self.current.interrupt(self.options.interrupt_signal)
            await poll_until(lambda: not router.is_running_code, INTERRUPT_EVERY)
        return was_running

    def _subject(self, seconds: float) -> Subject:
        assert self.current.connection
        return Subject(
            self.current.connection, self.record().pod_uid, self.current.memory.limit, seconds, self.settings()
        )

    async def _bounded(self, work: Coroutine[Any, Any, T], seconds: float) -> T:
        try:
            return await within(seconds, work)
        except asyncio.TimeoutError:
            bound = "save_timeout" if seconds == self.timeout else "all the time that the pod had left"
            raise SaveError(f"that took longer than {duration_label(seconds)} ({bound})") from None

    def _failed(self, verb: str, error: SaveError) -> Variables:
        what, detail = f"the variables of kernel {self.options.kernel_id}", error.detail and f" ({error.detail})"
        self.log.warning("eg-proxies: %s could not be %s: %s%s.", what, verb, error, detail)
        return Variables(
            failure=variable_notices.failure(verb, str(error), needs_operator=isinstance(error, StoreFailure))
        )

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        async def tick() -> None:
            while True:
                await asyncio.sleep(PROGRESS_EVERY)
                self.on_change()

        self.phase, self._began, ticking = phase, self.clock(), asyncio.ensure_future(tick())
        self.on_change()
        try:
            yield
        finally:
            ticking.cancel()
            self.phase = None
