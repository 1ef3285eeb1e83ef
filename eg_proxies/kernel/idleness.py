"""When a kernel is culled, and when its notebook is warned."""

from dataclasses import dataclass

from eg_proxies.config.settings import KernelSettings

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


def next_deadline(usage: Usage, idle_timeout: float | None, settings: KernelSettings) -> Deadline | None:
    def deadline(at: float, limit: float, by_age: bool) -> Deadline:
        lead = min(settings.cull_warning, limit / 2)
        return Deadline(at, at - lead if lead else None, limit, by_age)

    deadlines = []
    if settings.max_age:
        deadlines.append(deadline(usage.started + settings.max_age, settings.max_age, by_age=True))
    if idle_timeout and not exemption(usage, idle_timeout, settings):
        at = usage.last_active + idle_timeout
        if usage.alone_since is not None and not settings.cull_connected:
            at = max(at, usage.alone_since + RECONNECT_ALLOWANCE)
        deadlines.append(deadline(at, idle_timeout, by_age=False))
    return min(deadlines, key=lambda item: item.at, default=None)


def exemption(usage: Usage, idle_timeout: float | None, settings: KernelSettings) -> str:
    """Why the kernel is not being culled for idleness, or "" if its idle clock is running."""
    if not idle_timeout:
        return "no timeout"
    if usage.busy and not settings.cull_busy:
        return "a running cell"
    return "an open notebook" if usage.alone_since is None and not settings.cull_connected else ""
