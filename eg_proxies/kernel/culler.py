"""When a kernel is put to sleep, shut down or forgotten.

The deadline is derived from the record and the activity each time that it is asked for. Activity only moves it later,
so the timer is left to fire, and the kernel then looks again. An idle kernel whose save falls short keeps its pod, and
its deadline becomes the next try. Background work is activity that no message shows, so a warning and an idle deadline
both wait for a look by `work_watch.py`.
"""

import asyncio
from dataclasses import dataclass

from eg_proxies.kernel.context import Context, IdleRule
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.work_watch import WorkWatch
from eg_proxies.model.variables import Variables
from eg_proxies.sessions.record import PODLESS, State

# A notebook that reconnects is away for a moment, which must not count as closed.
RECONNECT_ALLOWANCE = 1.0
FIRST_RETRY, MAX_RETRY = 5.0, 600.0


@dataclass(frozen=True)
class Deadline:
    at: float
    warn_at: float | None
    limit: float
    by_age: bool = False
    is_forced: bool = False  # the kernel gives up its pod whatever becomes of its save


@dataclass(frozen=True)
class KeptAwake:
    """The latest of an idle kernel's saves, all of which have fallen short."""

    variables: Variables
    at: float
    tries: int
    forced_at: float | None  # by `max_unsaved_idle`


class Culler:
    def __init__(self, context: Context, current: CurrentPod) -> None:
        self._context = context
        self._current = current
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        self._kept: KeptAwake | None = None
        self.work = WorkWatch(context, current)

    @property
    def rule(self) -> IdleRule:
        """The kernel's own, or else that of the gateway's culler."""
        policy, settings = self._context.record.policy, self._context.settings.kernel
        if policy is None or policy.idle_timeout is None:
            return self._context.options.gateway_culler
        return IdleRule(policy.idle_timeout, settings.cull_connected, settings.cull_busy)

    @property
    def suspends(self) -> bool:
        return self._context.settings.kernel.idle_action == "suspend" and self._context.options.can_wake

    @property
    def kept_awake(self) -> KeptAwake | None:
        """Why it is not asleep, if it has been idle ever since a save fell short."""
        context, kept = self._context, self._kept
        if not kept or context.record.state is not State.RUNNING or self.exemption() or not self.rule.timeout:
            return None
        return kept if kept.at >= max(context.last_active, context.record.since) else None

    def keep_awake(self, variables: Variables) -> None:
        """Put the next try off, for twice as long each time."""
        now, earlier = self._context.clock(), self.kept_awake
        most = self._context.settings.kernel.max_unsaved_idle
        if earlier:
            self._kept = KeptAwake(variables, now, earlier.tries + 1, earlier.forced_at)
        else:
            self._kept = KeptAwake(variables, now, 1, now + most if most else None)

    def deadline(self) -> Deadline | None:
        record, settings = self._context.record, self._context.settings.kernel
        if record.state in PODLESS:
            keep = settings.suspend_timeout
            return Deadline(record.since + keep, None, keep) if keep and not self._context.demand.wants_pod else None
        if record.state is not State.RUNNING:
            return None
        idle = self._idle_deadline()
        if not settings.max_age:
            return idle
        at = record.since + settings.max_age
        by_age = Deadline(at, self._warning(at, settings.max_age), settings.max_age, by_age=True, is_forced=True)
        return idle if idle and idle.at < at and self._context.clock() < at else by_age

    def due(self) -> Deadline | None:
        deadline = self.deadline()
        return deadline if deadline and self.has_come(deadline, deadline.at) else None

    def has_come(self, deadline: Deadline, moment: float | None) -> bool:
        """Whether that moment of the deadline has passed, with no work going on that would put it off."""
        if moment is None or self._context.clock() < moment:
            return False
        return deadline.by_age or self.work.has_looked_since(moment)

    def exemption(self, *, counts_cell: bool = True) -> str:
        """Why a running kernel's idle clock does not run, or "" if it does."""
        context, rule = self._context, self.rule
        if context.record.state is not State.RUNNING:
            return ""
        if not rule.timeout:
            return "no timeout"
        if counts_cell and context.demand.busy and not rule.culls_busy:
            return "a running cell"
        return "an open notebook" if context.connections and not rule.culls_connected else ""

    def update(self) -> Deadline | None:
        """Bring the timer in line with the deadline, and return that."""
        deadline, now = self.deadline(), self._context.clock()
        moments = [at for at in (deadline.warn_at, deadline.at) if at is not None] if deadline else []
        look_at = self.work.update(self.rule.timeout, [] if deadline and deadline.by_age else moments)
        coming = [at for at in (*moments, look_at) if at is not None and at > now and not self._context.events.last]
        self._set_timer(min(coming, default=None))
        return deadline

    def _idle_deadline(self) -> Deadline | None:
        if self.exemption():
            return None
        rule = self.rule
        if kept := self.kept_awake:
            at = kept.at + min(MAX_RETRY, FIRST_RETRY * 2 ** min(kept.tries - 1, 20))
            if kept.forced_at and kept.forced_at <= at and kept.at < kept.forced_at:
                at = kept.forced_at
            return Deadline(at, None, rule.timeout, is_forced=bool(kept.forced_at and kept.forced_at <= at))
        at, alone_since = self._context.last_active + rule.timeout, self._context.demand.alone_since
        if alone_since is not None and not rule.culls_connected:
            at = max(at, alone_since + RECONNECT_ALLOWANCE)
        return Deadline(at, self._warning(at, rule.timeout), rule.timeout)

    def _warning(self, at: float, limit: float) -> float | None:
        lead = min(self._context.settings.kernel.cull_warning, limit / 2)
        return at - lead if lead else None

    def _set_timer(self, at: float | None) -> None:
        if at == self._timer_at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_at, loop = at, asyncio.get_event_loop()
        self._timer = None if at is None else loop.call_later(at - self._context.clock() + 0.001, self._fire)

    def _fire(self) -> None:
        self._timer = self._timer_at = None
        self._context.changed()
