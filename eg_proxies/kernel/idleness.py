"""When a kernel is culled, and when its notebook is warned."""

from dataclasses import dataclass

from eg_proxies.config.settings import Settings

# A notebook that reconnects is away for a moment, which must not count as closed.
RECONNECT_ALLOWANCE = 1.0


@dataclass(frozen=True)
class Usage:
    """Times are on any one clock."""

    started: float
    last_active: float
    busy: bool
    alone_since: float | None  # None while a notebook is connected


@dataclass(frozen=True)
class Deadline:
    at: float
    warn_at: float | None
    limit: float
    by_age: bool


def next_deadline(usage: Usage, idle_timeout: float | None, settings: Settings) -> Deadline | None:
    def deadline(at: float, limit: float, by_age: bool) -> Deadline:
        lead = min(settings.cull_warning, limit / 2)
        return Deadline(at, at - lead if lead else None, limit, by_age)

    deadlines = []
    if settings.max_age:
        deadlines.append(deadline(usage.started + settings.max_age, settings.max_age, by_age=True))
    if idle_timeout and (settings.cull_busy or not usage.busy):
        at = usage.last_active + idle_timeout
        if settings.cull_connected:
            deadlines.append(deadline(at, idle_timeout, by_age=False))
        elif usage.alone_since is not None:
            deadlines.append(deadline(max(at, usage.alone_since + RECONNECT_ALLOWANCE), idle_timeout, by_age=False))
    return min(deadlines, key=lambda item: item.at, default=None)
