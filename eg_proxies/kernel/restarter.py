"""The restart button, which discards a kernel's variables and keeps its files.

The pod goes only once its files are in the store and the session names them. If they cannot be stored the restart is
refused, and the kernel runs on. A second press soon afterwards tries again, and goes ahead with what it can keep.

No request waits long for files. After a few seconds it is answered, and the restart goes on while cells are held. The
record then says that a restart is due, so whichever gateway has the kernel next carries it out. A refusal is always
news too, since its request may have been answered already.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.saver import DEATH_NEWS, NotRestored, Saved, Saver
from eg_proxies.kernel.sleep import KeptPod, Sleep
from eg_proxies.kernel.states import Phase
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.messaging import restart_notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.changes import CalledOff
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import News, latest_number, with_news
from eg_proxies.model.tasks import unless
from eg_proxies.model.variables import Shortfall, Variables
from eg_proxies.sessions.record import KernelRecord, RefusedRestart, State
from eg_proxies.telemetry.records import FailureEvent

ANSWER_AFTER = 4.0  # for saving the files, and again for restoring them
DUE_AFTER = 0.5  # so that other replicas have read it, and hold their cells, by the time of the answer
SECOND_PRESS = 600.0  # a later one is a first press again, since its user may have forgotten the refusal
RETRY_TIME = 20.0  # that a second press allows whatever did not answer the first


@dataclass
class Restarter:
    context: Context
    current: CurrentPod
    saver: Saver
    steps: Transitions
    sleep: Sleep
    is_in_background: bool = False  # a restart goes on, for which no request is to wait

    @property
    def record(self) -> KernelRecord:
        return self.context.record

    async def restart(self) -> None:
        """Raises a Refusal."""
        context = self.context
        try:
            context.host.check_launch(self.steps.placement)
        except Refusal as refusal:
            if self.record.restart_is_due:
                self._call_off(restart_notices.not_restarted(str(refusal)), None)
            context.recorder.failed(FailureEvent.RESTART, refusal)
            raise
        began, asleep, last_try = context.clock(), self.record.state is State.SUSPENDED, self._last_try
        self.steps.fail_if_abandoned()
        try:
            if self.record.state is State.RUNNING:
                saved = await unless(self._save_files(last_try), self._answer_if_saving_is_slow())
                self._make_due()
                if saved is None:
                    return
                self.steps.stop_pod(self.current.termination() or restart_notices.RESTARTED, Outlook.RESTARTING, saved)
            else:
                self.steps.begin_anew()
            await unless(self.steps.restart_pod(last_try), self._answer_if_restoring_is_slow())
        except NotRestored as error:
            last = self.record.news[-1]
            self._note_refusal(error.shortfall, last.number if last.termination.cause is Cause.LAUNCH_FAILED else 0)
            raise
        finally:
            self.is_in_background = False
            context.router.announce("busy" if context.demand.is_running_code else "idle")
        if asleep:
            context.recorder.woken(self.current.pod or self.record.pod_name, context.clock() - began)
        else:
            context.recorder.metrics.restart_seconds.observe(context.clock() - began)

    @property
    def _last_try(self) -> float | None:
        """How long the files get, if this is a second press. A refusal counts only once somebody has heard it."""
        refused = self.record.refused_restart
        if not refused or self.context.clock() > refused.until or self.context.router.heard.by_any < refused.news:
            return None
        was_too_much = refused.shortfall in (Shortfall.ROOM, Shortfall.TIME)
        return self.saver.timeout if was_too_much else min(self.saver.timeout, RETRY_TIME)

    async def _save_files(self, last_try: float | None) -> Saved | None:
        """Return what the running pod leaves, or None if that is left to a later turn or to the next gateway."""
        context, earlier = self.context, self.record.save
        if not self.saver.saves_files or (earlier and not self.record.restart_is_due):
            return Saved(self.record.variables, earlier) if earlier else Saved()

        def ending() -> Termination | None:
            """A kernel that exits waits for this save. For any other end there is only the rescue."""
            why = self.current.termination()
            return None if why and why.by_exit else why

        def is_left() -> bool:
            return context.events.is_handing_over and self.record.restart_is_due

        if not ending():
            if self.current.control and context.session.is_open and context.options.is_python:
                self.current.control.give_word_of_restart()
            last_try = last_try or (self.saver.timeout if self.current.termination() else None)
            try:
                with suppress(CalledOff):
                    saving = self.sleep.save_files(last_try, is_restart=True)
                    return await context.changes.unless(
                        lambda: self.record.save == earlier and (ending() or is_left()), saving
                    )
            except KeptPod as kept:
                shortfall = kept.variables.shortfall
                if shortfall is Shortfall.KERNEL:
                    await context.changes.until(ending, DEATH_NEWS)
                if not ending():
                    if shortfall:
                        raise self._refuse(kept.variables) from None
                    return Saved(kept.variables)  # its node is cut off, which a refusal would not mend
        return await self.saver.rescued(why, only_files=True) if (why := ending()) else None

    async def _answer_if_saving_is_slow(self) -> None:
        await asyncio.sleep(DUE_AFTER)
        self._make_due()
        await asyncio.sleep(ANSWER_AFTER - DUE_AFTER)
        self.is_in_background = True
        self.context.changed()

    def _make_due(self) -> None:
        self.context.machine.amend(replace(self.record, restart_is_due=True))

    async def _answer_if_restoring_is_slow(self) -> None:
        await self.context.changes.until(lambda: self.saver.phase is Phase.RESTORING, None)
        await asyncio.sleep(ANSWER_AFTER)
        self.is_in_background = True
        self.context.changed()

    def _refuse(self, files: Variables) -> Refusal:
        self._call_off(why := restart_notices.refusal(files), files)
        until = self._note_refusal(files.shortfall, latest_number(self.record.news))
        refusal = Refusal(f"{why.message} {restart_notices.way_out(until)}", 500, Failure.REFUSED)
        self.context.recorder.failed(FailureEvent.RESTART, refusal)
        return refusal

    def _call_off(self, why: Termination, files: Variables | None) -> None:
        """Let the kernel run on. Each page's next cell is stopped, as it may have been meant for a new kernel."""
        news = with_news(self.record.news, News(why, files, stops_cell=True, was_refused=True))
        self.context.machine.amend(replace(self.record, restart_is_due=False, news=news))

    def _note_refusal(self, shortfall: Shortfall | None, news: int) -> float:
        """Return the time until which a second press goes ahead.

        After a restart's request has failed, JupyterLab shows no cause and sends no further cell. So if it may be
        there, the request succeeds, and only the next cell is told.
        """
        if self.context.demand.may_have_editor or self.context.session.connections_elsewhere:
            self.is_in_background = True
        refused = RefusedRestart(self.context.clock() + SECOND_PRESS, shortfall, news * self.is_in_background)
        self.context.machine.amend(replace(self.record, refused_restart=refused))
        return refused.until
