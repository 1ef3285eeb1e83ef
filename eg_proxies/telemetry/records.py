"""The history's records, and their two tables.

A client can be refused without end and at no cost. So failed starts, wakes and restarts have a table and a bound of
their own, and take no room from the records of pods.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from enum import Enum

from eg_proxies.model.causes import Cause
from eg_proxies.telemetry.database import storable, tables

MOST_FAILURES = 500
MOST_ALIKE = 10  # of one user's failures with one event and cause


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


_COLUMNS = ", ".join(f'"{item.name}"' for item in fields(HistoryRecord))
_MARKS = ", ".join("?" * len(fields(HistoryRecord)))


def select(db: sqlite3.Connection, since: float, user: str | None, cause: str | None, most: int) -> list[HistoryRecord]:
    """The last `most` records of each table that match, in the order of their writing."""
    found: list[HistoryRecord] = []
    for table in _tables(db):
        rows = db.execute(
            f"SELECT {_COLUMNS} FROM {table} WHERE time >= ? AND user = coalesce(?, user) "
            "AND cause = coalesce(?, cause) ORDER BY id DESC LIMIT ?",
            (since, user, cause, most),
        )
        found += (HistoryRecord(*row) for row in reversed(rows.fetchall()))
    return found


def oldest_by_user(db: sqlite3.Connection) -> list[tuple[str, float]]:
    return [row for table in _tables(db) for row in db.execute(f"SELECT user, min(time) FROM {table} GROUP BY user")]


def after(db: sqlite3.Connection, last_id: int) -> list[HistoryRecord]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM history WHERE id > ? ORDER BY id", (last_id,))
    return [HistoryRecord(*row) for row in rows]


def insert(db: sqlite3.Connection, records: Sequence[HistoryRecord], limits: Mapping[str, int]) -> None:
    """`limits` is by kernelspec, and its key "" stands for all the others together."""
    for record in records:
        table = "failures" if record.is_failure else "history"
        db.execute(f"INSERT INTO {table} ({_COLUMNS}) VALUES ({_MARKS})", storable(astuple(record)))
    for kernelspec in {each.kernelspec if each.kernelspec in limits else "" for each in records if not each.is_failure}:
        if kernelspec in limits:
            _trim(db, kernelspec, limits)
    if any(record.is_failure for record in records):
        _trim_failures(db, min(MOST_FAILURES, sum(limits.values()) or MOST_FAILURES))


def _tables(db: sqlite3.Connection) -> list[str]:
    """A file that only the first release has written has no table of failures."""
    return sorted({"history", "failures"} & tables(db), reverse=True)


def _trim(db: sqlite3.Connection, kernelspec: str, limits: Mapping[str, int]) -> None:
    """The oldest records go, but first those of a user's pods that kept failing to start."""
    names, limit = [kernelspec] if kernelspec else [name for name in limits if name], limits[kernelspec]
    bounded = f"kernelspec {'IN' if kernelspec else 'NOT IN'} ({', '.join('?' * len(names))})"
    [(count,)] = db.execute(f"SELECT count(*) FROM history WHERE {bounded}", names)
    if (excess := count - limit) <= 0:
        return
    newer_alike = "row_number() OVER (PARTITION BY user ORDER BY id DESC) - 1"
    failed = f"SELECT id, {newer_alike} AS newer FROM history WHERE {bounded} AND cause = ?"
    excess -= db.execute(
        f"DELETE FROM history WHERE id IN (SELECT id FROM ({failed}) WHERE newer >= ? ORDER BY id LIMIT ?)",
        (*names, Cause.LAUNCH_FAILED.value, min(MOST_ALIKE, 1 + limit // 10), excess),
    ).rowcount
    oldest = f"SELECT id FROM history WHERE {bounded} ORDER BY id LIMIT ?"
    db.execute(f"DELETE FROM history WHERE id IN ({oldest})", (*names, excess))


def _trim_failures(db: sqlite3.Connection, most: int) -> None:
    """Everyone's latest failure is kept before anyone's second latest."""
    newer_alike = "row_number() OVER (PARTITION BY user, event, cause ORDER BY id DESC) - 1"
    ranked = f"SELECT id, {newer_alike} AS newer FROM failures"
    kept = f"SELECT id FROM ({ranked}) WHERE newer < ? ORDER BY newer, id DESC LIMIT ?"
    db.execute(f"DELETE FROM failures WHERE id NOT IN ({kept})", (MOST_ALIKE, most))
