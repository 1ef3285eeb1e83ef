"""What usage is counted from: the spans of time in which a pod held the same resources, or a kernel slept.

Every replica that has loaded a kernel reports its spans, and reports them again while they last. A report therefore
extends the row that is there, so that nothing counts twice and a gateway that is killed loses at most RENEW_EVERY.
"""

import sqlite3
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from eg_proxies.model.causes import Cause
from eg_proxies.telemetry.records import HistoryRecord, storable

RENEW_EVERY = 60.0
MAX_SPANS = 500_000
ASLEEP = ""  # in place of a pod's name


@dataclass(frozen=True, slots=True)
class Resources:
    """Those of the kernel's container. `millicores` is None only in a span that was worked out from a record."""

    memory_request: int | None = None
    memory_limit: int | None = None
    millicores: int | None = None
    gpus: int | None = None


@dataclass(frozen=True, slots=True)
class Span:
    kernel: str
    user: str
    kernelspec: str
    pod: str
    began: float
    seen: float  # its end, unless it is open
    is_open: bool
    resources: Resources
    peak: int | None = None  # the most memory that its pod has been seen to use


@dataclass(frozen=True, slots=True)
class _Row:
    id: int
    pod: str
    seen: float
    is_open: bool
    resources: Resources


def account(db: sqlite3.Connection, spans: Sequence[Span], new_records: Sequence[HistoryRecord]) -> None:
    """Merge the reports into their rows, and close the spans of the pods that the records say have ended."""
    for span in spans:
        _merge(db, span)
    for record in new_records:
        _count_end(db, record)
    _trim(db)


def derive(db: sqlite3.Connection, records: Sequence[HistoryRecord]) -> None:
    """Work spans out from records alone, for a migration."""
    for record in records:
        _count_sleep_before(db, record)
        _count_end(db, record)


def _merge(db: sqlite3.Connection, span: Span) -> None:
    if span.pod == ASLEEP:
        row = _last(db, span.kernel, "pod = ? AND began = ?", ASLEEP, span.began)
    else:
        row = _last(db, span.kernel, "pod = ?", span.pod)
    if row is None:
        _insert(db, span)
    elif row.is_open and row.resources != span.resources and span.seen >= row.seen:
        resized = max(span.began, row.seen)
        _extend(db, row, resized, is_open=False)
        _insert(db, replace(span, began=resized))
    else:
        _extend(db, row, span.seen, is_open=span.is_open)
        if span.peak:
            db.execute("UPDATE spans SET peak = max(coalesce(peak, 0), ?) WHERE id = ?", (span.peak, row.id))


def _count_end(db: sqlite3.Connection, record: HistoryRecord) -> None:
    """Close a pod's span, or make one from its record if none was reported. A pod with no node has cost nothing."""
    if record.event not in ("end", "suspend"):
        return
    if row := _last(db, record.kernel, "pod = ? AND pod != ?", record.pod, ASLEEP):
        vanished = record.age is None  # while no gateway watched, so nobody knows when
        _extend(db, row, row.seen if vanished else record.time, is_open=False)
    elif record.pod and record.node and record.age is not None:
        _insert(db, _span_before(record, record.pod, record.time - record.age, Resources(memory_limit=record.limit)))
    if record.cause == Cause.OOM_KILLED and (row := _last(db, record.kernel, "pod = ?", record.pod)):
        db.execute("UPDATE spans SET oom_at = seen WHERE id = ?", (row.id,))


def _count_sleep_before(db: sqlite3.Connection, record: HistoryRecord) -> None:
    """Count a kernel that is woken or forgotten as asleep since its last pod ended."""
    if record.event not in ("wake", "forget") or record.cause == Cause.ORPHANED:
        return
    last = _last(db, record.kernel, "pod != ? OR ? = 'forget'", record.pod, record.event)
    if last and last.pod == ASLEEP:
        _extend(db, last, record.time, is_open=False)
    elif last and not last.is_open and last.seen < record.time:
        _insert(db, _span_before(record, ASLEEP, last.seen, Resources()))


def _span_before(record: HistoryRecord, pod: str, began: float, resources: Resources) -> Span:
    return Span(record.kernel, record.user, record.kernelspec, pod, began, record.time, False, resources)


def _last(db: sqlite3.Connection, kernel: str, condition: str, *values: object) -> _Row | None:
    columns = "id, pod, seen, is_open, memory_request, memory_limit, millicores, gpus"
    query = f"SELECT {columns} FROM spans WHERE kernel = ? AND ({condition}) ORDER BY id DESC LIMIT 1"
    row = db.execute(query, storable((kernel, *values))).fetchone()
    return _Row(row[0], row[1], row[2], bool(row[3]), Resources(*row[4:])) if row else None


def _insert(db: sqlite3.Connection, span: Span) -> None:
    who, when = (span.kernel, span.user, span.kernelspec, span.pod), (span.began, span.seen, span.is_open)
    values = storable((*who, *when, *astuple(span.resources), span.peak))
    db.execute(f"INSERT INTO spans VALUES (NULL, {', '.join('?' * len(values))}, NULL)", values)


def _extend(db: sqlite3.Connection, row: _Row, until: float, *, is_open: bool) -> None:
    """A span that has ended stays as it is, whatever a replica says that has not heard of that yet."""
    if row.is_open:
        db.execute("UPDATE spans SET seen = max(seen, ?), is_open = ? WHERE id = ?", (until, is_open, row.id))


def _trim(db: sqlite3.Connection) -> None:
    [(newest, now)] = db.execute("SELECT id, seen FROM spans ORDER BY id DESC LIMIT 1").fetchall() or [(0, 0)]
    surplus = "FROM spans WHERE id <= ? AND NOT (is_open AND seen > ?)"
    bounds = newest - MAX_SPANS, now - 2 * RENEW_EVERY
    [(until,)] = db.execute(f"SELECT max(seen) {surplus}", bounds)
    if until is not None:
        db.execute("UPDATE meta SET trimmed_until = max(trimmed_until, ?)", (until,))
        db.execute(f"DELETE {surplus}", bounds)
