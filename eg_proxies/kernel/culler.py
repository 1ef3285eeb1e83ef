"""One kernel's deadline, its timer, and what its notebooks are told about it. All three follow from the record."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from eg_proxies.config.settings import KernelSettings
from eg_proxies.kernel.idleness import Deadline, Usage, exemption, next_deadline
from eg_proxies.messaging import notices
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.causes import SLEEPS, Cause
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.sessions.sync import SessionSync


class Culler:
    """Activity only moves a deadline later, so the timer is left to fire, and `on_timer` looks again."""

    def __init__(
        self,
        clock: Clock,
        settings: Callable[[], KernelSettings],
        record: Callable[[], KernelRecord],
        router: MessageRouter,
        session: SessionSync,
        urgent_text: Callable[[], str],
        forecast: Callable[[], str],
        on_timer: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._settings = settings
        self._record = record
        self._router = router
        self._session = session
        self._urgent_text = urgent_text  # which the banner shows in place of anything about the deadline
        self._forecast = forecast
        self._on_timer = on_timer
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        self._retry_at = 0.0
        self._warning: tuple[Deadline, str] | None = None

    @property
    def last_active(self) -> float:
        """On any replica."""
        stored = self._session.latest
        return max(self._router.activity.last_active, stored.last_active if stored else 0)

    @property
    def idle_timeout(self) -> float | None:
        """None leaves the kernel to the gateway's own culler."""
        policy = self._record().policy
        return policy.idle_timeout if policy else None

    @property
    def suspends(self) -> bool:
        return self._settings().idle_action == "suspend"

    def deadline(self) -> Deadline | None:
        record, keep = self._record(), self._settings().suspend_timeout
        if record.state in PODLESS:
            return Deadline(record.since + keep, None, keep, False) if keep and not self._router.wants_pod else None
        if record.state is not State.RUNNING:
            return None
        deadline = next_deadline(self._usage(), self.idle_timeout, self._settings())
        return replace(deadline, at=max(deadline.at, self._retry_at)) if deadline and not deadline.by_age else deadline

    def put_off(self) -> None:
        """The kernel could not be saved, so it keeps its pod for now."""
        self._retry_at = self._clock() + 30

    def due(self) -> Deadline | None:
        deadline = self.deadline()
        return deadline if deadline and deadline.at <= self._clock() else None

    def exemption(self) -> str:
        running = self._record().state is State.RUNNING
        return exemption(self._usage(), self.idle_timeout, self._settings()) if running else ""

    def update(self) -> None:
        """Bring the timer and the notebooks' banner in line with the deadline."""
        deadline, now, banner = self.deadline(), self._clock(), self._router.banner
        warning = deadline is not None and deadline.warn_at is not None and deadline.warn_at <= now
        if (urgent := self._urgent_text()) and self._router.has_visible_cell:
            urgent = ""  # the line under that cell says it
        banner.set_text(urgent or (self._warn(deadline) if deadline and warning else self._podless_banner()))
        if urgent or warning or self._operator_message:
            banner.show()
        moments = (deadline.warn_at, deadline.at) if deadline else ()
        self._set_timer(next((at for at in moments if at is not None and at > now), None))

    def stop(self) -> None:
        self._set_timer(None)

    def _usage(self) -> Usage:
        alone_since = None if self._session.connections_elsewhere else self._router.clients.alone_since
        return Usage(self._record().since, self.last_active, self._router.busy, alone_since)

    def _warn(self, deadline: Deadline) -> str:
        if self._warning is None or self._warning[0] != deadline:
            left, max_age = max(0, deadline.at - self._clock()), deadline.limit if deadline.by_age else None
            text = notices.cull_warning(deadline.at, left, self._forecast(), max_age=max_age, suspend=self.suspends)
            self._warning = deadline, text
        return self._warning[1]

    def _podless_banner(self) -> str:
        record, untold = self._record(), self._router.pages.untold
        if record.lost_state and record.state is not State.ENDED:
            return notices.state_lost(record.lost_state).text
        if record.state is State.SUSPENDED:
            return f"{self._operator_message}\n{notices.asleep(record.since, record.variables, record.home)}".lstrip()
        if record.state is State.FAILED:
            return notices.failed(record.failure, awaits_deletion=record.awaits_deletion)
        if record.state is State.ENDED and record.termination:
            return record.termination.message
        # Until a cell takes the notice. Tab wakes a kernel too, and its completions would otherwise be a riddle.
        return notices.pod_lost(untold, record.kept_home) if untold and untold.cause in SLEEPS else ""

    @property
    def _operator_message(self) -> str:
        """No warning comes before an operator's suspend or stop, so the open notebooks are told at once."""
        record = self._record()
        last = record.termination if record.state in (State.SUSPENDED, State.ENDED) else None
        return last.message if last and last.cause is Cause.OPERATOR else ""

    def _set_timer(self, at: float | None) -> None:
        if at == self._timer_at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at = at
        self._timer = (
            None if at is None else asyncio.get_event_loop().call_later(at - self._clock() + 0.001, self._fire)
        )

    def _fire(self) -> None:
        self._timer = self._timer_at = None
        self._on_timer()
