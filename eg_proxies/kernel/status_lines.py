"""Keeps true the two lines that a notebook shows while no output comes.

The banner stands under each page's last cell, and says that the kernel will sleep, is asleep, or cannot. The progress
line stands under a waiting cell, and says what that waits for. Both are derived afresh after every change.
"""

import asyncio
from dataclasses import dataclass

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.culler import Culler, Deadline
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.launch.failures import progress_of
from eg_proxies.messaging import notices, variable_notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.causes import PLANNED, Cause
from eg_proxies.model.notice import Notice
from eg_proxies.sessions.record import State

PROGRESS_AFTER = 2.0  # a quicker wake needs no line
PROGRESS_EVERY = 1.0  # a place in the queue changes with no event of this kernel's


@dataclass
class StatusLines:
    context: Context
    current: CurrentPod
    culler: Culler
    saver: Saver
    follower: Follower
    steps: Transitions
    _warning: tuple[Deadline, Notice] | None = None
    _timer: asyncio.TimerHandle | None = None

    @property
    def trouble(self) -> Notice | None:
        """Why a kernel that counts as running cannot be used."""
        if self.follower.outage and (ended := self.current.termination()):
            return notices.awaits_turn(ended, self.follower.outage)
        return self.current.unreachable

    def update(self, deadline: Deadline | None) -> None:
        demand, trouble = self.context.demand, self.trouble
        urgent = trouble or self.saver.progress
        if urgent and demand.has_visible_cell:
            urgent = None  # the line under that cell says it
        if notice := urgent or self._about_idleness(deadline):
            self.context.router.show_banner(notice, unasked=True)
        else:  # no warning comes before an operator's act or a gateway's stop, so the open notebooks are told at once
            record, last = self.context.record, self.context.record.termination
            by_operator = record.state in (State.SUSPENDED, State.ENDED) and last and last.cause is Cause.OPERATOR
            is_ended = record.state is State.ENDED
            is_unbidden = is_ended and last and (last.cause is Cause.CULLED or last == notices.GATEWAY_STOPPED)
            self.context.router.show_banner(self._about_state(), unasked=bool(by_operator or is_unbidden))

        if demand.holds_cell or demand.command_is_running or (trouble and demand.has_sent_cell):
            self._timer = self._timer or asyncio.get_running_loop().call_later(PROGRESS_AFTER, self._show_progress)
        elif self._timer:
            self._timer.cancel()
            self._timer = None
            self.context.router.show_progress(None)

    def _about_idleness(self, deadline: Deadline | None) -> Notice | None:
        context = self.context
        if kept := self.culler.kept_awake:
            max_age = context.settings.kernel.max_age
            return notices.kept_awake(kept.variables, kept.forced_at, max_age and context.record.since + max_age)
        if not (deadline and self.culler.has_come(deadline, deadline.warn_at)):
            return None
        if self._warning is None or self._warning[0] != deadline:
            warning = notices.cull_warning(
                deadline.at,
                max(0, deadline.at - context.clock()),
                self._forecast(),
                max_age=deadline.limit if deadline.by_age else 0,
                suspend=self.culler.suspends,
                awaits_input=context.demand.awaits_input,
            )
            self._warning = deadline, warning
        return self._warning[1]

    def _forecast(self) -> str:
        saver, home = self.saver, self.context.record.home
        if not self.culler.suspends:
            return variable_notices.forecast(home, saves_variables=False, saves_files=False)
        return variable_notices.forecast(
            home, saves_variables=saver.is_on, saves_files=saver.saves_files, why_not=saver.why_off.failure
        )

    def _about_state(self) -> Notice | None:
        record = self.context.record
        if record.state is State.ENDED:
            return notices.shut_down(record.termination or notices.SHUT_DOWN, record.home)
        if record.lost_state:
            return notices.state_lost(record.lost_state)
        if record.state is State.SUSPENDED:
            return notices.asleep(record.since, record.termination, record.variables, record.home)
        if record.state is State.FAILED:
            return notices.failed(record.failure, awaits_deletion=record.awaits_deletion)
        # Until a cell takes the news. Tab wakes a kernel too, and its completions would otherwise be a riddle.
        last = record.news[-1] if record.news else None
        if last and last.number > self.context.router.heard.by_any and last.termination.cause in PLANNED:
            return notices.of_news([last], Outlook.UNSAID, self.current.memory, record.kept_home)
        return None

    def _show_progress(self) -> None:
        self._timer, trouble = asyncio.get_running_loop().call_later(PROGRESS_EVERY, self._show_progress), self.trouble
        self.context.router.show_progress(trouble or self.saver.progress or self._awaited(), under_sent=bool(trouble))

    def _awaited(self) -> Notice:
        """With no launch of this gateway's, the pods still show what another replica's has come to."""
        if self.saver.is_queued:
            return notices.waiting("Waiting for other kernels' saves to end")
        if self.current.control and not self.current.termination():
            is_unnamed = self.context.record.save and not self.context.session.saved.is_set()
            return notices.waiting(f"Waiting for the {'session store' if is_unnamed else 'kernel'}")
        if (launch := self.steps.launch_in_progress) and (words := launch.progress()):
            return notices.waiting(words)
        pods = [pod for pod in self.current.pods.present() if pod.is_kernel]
        return notices.waiting(progress_of(pods[-1]) if pods else "Starting the kernel")
