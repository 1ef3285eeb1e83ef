"""Adds the spans up over a window of time, and suggests a request and a limit from the peaks."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from enum import Enum

from eg_proxies.config.parsing.durations import moment_label, parse_moment
from eg_proxies.config.parsing.quantities import MIB
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.telemetry.spans import ASLEEP, RENEW_EVERY

LIMIT_PERCENTILE, LIMIT_MARGIN = 0.95, 1.5
SUGGESTION_STEP = 64 * MIB
USUAL_WINDOW = "30d"


class GroupBy(str, Enum):
    USER = "user"
    KERNELSPEC = "kernelspec"


@dataclass(frozen=True)
class UsageQuery:
    since: float
    until: float
    by: GroupBy
    now: float
    # (kernel, pod) of the spans that stored sessions show to be going on, though no replica may have loaded them
    going_on: Collection[tuple[str, str]] = ()


@dataclass
class Totals:
    pod_hours: float = 0
    gib_hours_requested: float = 0
    gib_hours_limit: float = 0
    cpu_hours: float = 0
    gpu_hours: float = 0
    hours_asleep: float = 0
    oom_deaths: int = 0
    pod_hours_limit_only: float = 0  # of the pods that are known only from their records, which hold no request
    peaks: list[int] = field(default_factory=list)  # one for each pod that was measured

    def add(self, other: "Totals") -> None:
        for item in fields(self):
            setattr(self, item.name, getattr(self, item.name) + getattr(other, item.name))


_CUT = """WITH ended AS (
    SELECT *, CASE WHEN is_open AND (seen > :renewed OR is_going_on(kernel, pod, began)) THEN :now ELSE seen END AS ends
    FROM spans WHERE began < :until AND (is_open OR seen >= :since)
), cut AS (
    SELECT *, max(0, min(ends, :until) - max(began, :since)) / 3600.0 AS hours FROM ended WHERE ends >= :since
)"""
_SUMS = f"""total(hours * (pod != '{ASLEEP}')), total(hours * memory_request) / {2**30},
    total(hours * memory_limit) / {2**30}, total(hours * millicores) / 1000, total(hours * gpus),
    total(hours * (pod = '{ASLEEP}')), count(CASE WHEN oom_at >= :since AND oom_at < :until THEN 1 END),
    total(hours * (pod != '{ASLEEP}' AND millicores IS NULL))"""


def read_window(since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """From what was typed. A window never reaches into the future."""

    def moment(option: str, typed: str) -> float:
        try:
            return max(0, parse_moment(typed, now))
        except ValueError as error:
            raise Refusal(f"{option} {quoted(typed)} {error}.") from None

    begins, ends = moment("--since", since or USUAL_WINDOW), min(now, moment("--until", until or "now"))
    if begins > now:
        raise Refusal(f"The window is empty. --since {quoted(since)} lies after now, {moment_label(now)} UTC.")
    if begins >= ends:
        when = f"It would begin at {moment_label(begins)} UTC and end at {moment_label(ends)} UTC."
        raise Refusal(f"The window is empty. {when} Give a --since that lies before --until, and before now.")
    return begins, ends


def sleep_key(since: float) -> str:
    """What stands for the pod in `going_on`, for a kernel that has slept since then."""
    return repr(since)


def add_up(db: sqlite3.Connection, query: UsageQuery) -> Json:
    """Report a file's usage. An open span that no gateway renews any more counts until it was last seen."""
    db.create_function("is_going_on", 3, lambda kernel, pod, began: (kernel, pod or sleep_key(began)) in query.going_on)
    name = query.by.value
    window = {"since": query.since, "until": query.until, "now": query.now, "renewed": query.now - 2 * RENEW_EVERY}
    sums = db.execute(f"{_CUT} SELECT {name}, {_SUMS} FROM cut GROUP BY {name}", window)
    groups = defaultdict(Totals, {group: Totals(*values) for group, *values in sums})
    peaks = f"{_CUT} SELECT {name}, max(peak) FROM cut WHERE peak IS NOT NULL GROUP BY kernel, pod"
    for group, peak in db.execute(peaks, window):
        groups[group].peaks.append(peak)
    [(begins,)] = db.execute("SELECT max(min(began), (SELECT trimmed_until FROM meta)) FROM spans")
    return report(query, groups, begins)


def report(query: UsageQuery, groups: dict[str, Totals], begins: float | None) -> Json:
    total = Totals()
    for totals in groups.values():
        total.add(totals)
    rows = [
        {query.by.value: name, **_figures(totals), **(_suggestion(totals) if query.by is GroupBy.KERNELSPEC else {})}
        for name, totals in sorted(groups.items(), key=lambda item: (-item[1].pod_hours, item[0]))
    ]
    window = {"since": query.since, "until": query.until, "recorded_since": begins}
    return window | {"by": query.by.value, "rows": rows, "total": _figures(total)}


def _figures(totals: Totals) -> Json:
    sums = {name: round(value, 6) for name, value in vars(totals).items() if name != "peaks"}
    return sums | {"memory_peak": max(totals.peaks, default=None), "pods_measured": len(totals.peaks)}


def _suggestion(totals: Totals) -> Json:
    """The request covers the usual pod, and the limit all but the few that a runaway cell would fill at any size."""
    peaks = sorted(totals.peaks)

    def covering(share: float, margin: float) -> int | None:
        if not peaks:
            return None
        return math.ceil(peaks[math.ceil(share * len(peaks)) - 1] * margin / SUGGESTION_STEP) * SUGGESTION_STEP

    return {"suggested_request": covering(0.5, 1), "suggested_limit": covering(LIMIT_PERCENTILE, LIMIT_MARGIN)}
