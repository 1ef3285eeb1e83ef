"""The history's records, and their two tables.

A client can be refused without end and at no cost. So failed starts, wakes and restarts have a table and a bound of
their own, and take no room from the records of pods.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from enum import Enum

from eg_proxies.model.causes import Cause

MAX_FAILURES = 500
MAX_ALIKE = 10  # of one user's failures with one event and cause


class FailureEvent(str, Enum):
    REFUSED = "refused"
    WAKE = "wake_failed"
    RESTART = "restart_failed"


@dataclass(frozen=True)
class HistoryRecord:
    time: float
    event: str  # end, suspend, wake, forget, or a FailureEvent
    kernel: str
    user: str
    kernelspec: str
    pod: str
    node: str
    cause: str
    message: str
    limit: int | None  # bytes
    age: float | None  # seconds

    @property
    def is_failure(self) -> bool:
        return self.event in list(FailureEvent)


_TABLES = ("history", "failures")
_COLUMNS = ", ".join(f'"{item.name}"' for item in fields(HistoryRecord))
_MARKS = ", ".join("?" * len(fields(HistoryRecord)))


def select(db: sqlite3.Connection, since: float, user: str | None, cause: str | None, most: int) -> list[HistoryRecord]:
    """The last `most` records of each table that match, in the order of their writing."""
    found: list[HistoryRecord] = []
    for table in _TABLES:
        rows = db.execute(
            f"SELECT {_COLUMNS} FROM {table} WHERE time >= ? AND user = coalesce(?, user) "
            "AND cause = coalesce(?, cause) ORDER BY id DESC LIMIT ?",
            (since, user, cause, most),
        )
        found += (HistoryRecord(*row) for row in reversed(rows.fetchall()))
    return found


def oldest_by_user(db: sqlite3.Connection) -> list[tuple[str, float]]:
    return [row for table in _TABLES for row in db.execute(f"SELECT user, min(time) FROM {table} GROUP BY user")]


def after(db: sqlite3.Connection, last_id: int) -> list[HistoryRecord]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM history WHERE id > ? ORDER BY id", (last_id,))
    return [HistoryRecord(*row) for row in rows]


def insert(db: sqlite3.Connection, records: Sequence[HistoryRecord], limit: int) -> None:
    """Add the records, and trim each table that got one."""
    for record in records:
        table = "failures" if record.is_failure else "history"
        db.execute(f"INSERT INTO {table} ({_COLUMNS}) VALUES ({_MARKS})", storable(astuple(record)))
    if not all(record.is_failure for record in records):
        _trim(db, limit)
    if any(record.is_failure for record in records):
        _trim_failures(db, min(MAX_FAILURES, limit))


def storable(values: Iterable[object]) -> list[object]:
    """Replace half a surrogate pair, which SQLite refuses. One such username must not cost a whole batch."""
    return [value.encode(errors="replace").decode() if isinstance(value, str) else value for value in values]


def _trim(db: sqlite3.Connection, limit: int) -> None:
    """Delete the oldest records, but first those of a user's pods that kept failing to start."""
    [(count,)] = db.execute("SELECT count(*) FROM history")
    if (excess := count - limit) <= 0:
        return
    newer_alike = "row_number() OVER (PARTITION BY user ORDER BY id DESC) - 1"
    failed = f"SELECT id, {newer_alike} AS newer FROM history WHERE cause = ?"
    excess -= db.execute(
        f"DELETE FROM history WHERE id IN (SELECT id FROM ({failed}) WHERE newer >= ? ORDER BY id LIMIT ?)",
        (Cause.LAUNCH_FAILED.value, min(MAX_ALIKE, 1 + limit // 10), excess),
    ).rowcount
    db.execute("DELETE FROM history WHERE id IN (SELECT id FROM history ORDER BY id LIMIT ?)", (excess,))


def _trim_failures(db: sqlite3.Connection, most: int) -> None:
    """Everyone's latest failure is kept before anyone's second latest."""
    newer_alike = "row_number() OVER (PARTITION BY user, event, cause ORDER BY id DESC) - 1"
    ranked = f"SELECT id, {newer_alike} AS newer FROM failures"
    kept = f"SELECT id FROM ({ranked}) WHERE newer < ? ORDER BY newer, id DESC LIMIT ?"
    db.execute(f"DELETE FROM failures WHERE id NOT IN ({kept})", (MAX_ALIKE, most))
