"""One SQLite file of the history: its schema, its trimming, and what is done when it is damaged.

Every function here blocks. The file keeps SQLite's default rollback journal, because WAL does not work
between hosts that share a volume.
"""

import logging
import os
import secrets
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SCHEMA_VERSION = 1  # kept in the file's `PRAGMA user_version`
READ_LOCK_WAIT = 3.0
WRITE_LOCK_WAIT = 0.05  # This is short, because a writer that waits for readers keeps new readers out.


@dataclass(frozen=True)
class HistoryRecord:
    time: float
    event: str  # end, suspend, wake or forget
    kernel: str
    user: str
    kernelspec: str
    pod: str
    node: str
    cause: str
    message: str
    limit: int | None  # bytes
    age: float | None  # seconds


class HistoryError(Exception):
    """A history file cannot be read or written. The message begins with the file's name."""


class HistoryLocked(HistoryError):
    """Another program, or another gateway, holds the file locked."""


_COLUMNS = ", ".join(f'"{item.name}"' for item in fields(HistoryRecord))
_INSERT = f"INSERT INTO history ({_COLUMNS}) VALUES ({', '.join('?' * len(fields(HistoryRecord)))})"
_SCHEMA = """CREATE TABLE history (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL, kernel TEXT NOT NULL, user TEXT NOT NULL,
    kernelspec TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, cause TEXT NOT NULL, message TEXT NOT NULL,
    "limit" INTEGER, age REAL)"""
_renaming = threading.Lock()


def read_records(
    path: Path, log: logging.Logger, since: float, user: str | None, cause: str | None, most: int
) -> list[HistoryRecord]:
    """The last `most` records that match, in the order of their writing."""

    def read() -> list[HistoryRecord]:
        if not path.exists():
            return []
        with _connect(path, "rw", READ_LOCK_WAIT) as db:  # "ro" cannot roll back what a killed writer left.
            if not _has_table(db):
                return []
            rows = db.execute(
                f"SELECT {_COLUMNS} FROM history WHERE time >= ? AND user = coalesce(?, user) "
                "AND cause = coalesce(?, cause) ORDER BY id DESC LIMIT ?",
                (since, user, cause, most),
            )
            return [HistoryRecord(*row) for row in reversed(rows.fetchall())]

    return _attempt(path, log, read)


def write_records(path: Path, log: logging.Logger, records: Sequence[HistoryRecord], limits: Mapping[str, int]) -> None:
    """Add all the records or none. `limits` is by kernelspec, and its key "" stands for all the others together."""

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _connect(path, "rwc", WRITE_LOCK_WAIT) as db:
            db.execute("BEGIN EXCLUSIVE")
            if not _has_table(db):
                db.execute(_SCHEMA)
                db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
            db.executemany(_INSERT, map(_row, records))
            for kernelspec in {record.kernelspec if record.kernelspec in limits else "" for record in records}:
                if kernelspec in limits:
                    _trim(db, kernelspec, limits)
            db.execute("COMMIT")

    _attempt(path, log, write)


def _row(record: HistoryRecord) -> list[object]:
    """SQLite refuses half a surrogate pair, and one such username must not cost a whole batch."""
    return [value.encode(errors="replace").decode() if isinstance(value, str) else value for value in astuple(record)]


def _trim(db: sqlite3.Connection, kernelspec: str, limits: Mapping[str, int]) -> None:
    names = [kernelspec] if kernelspec else [name for name in limits if name]
    bounded = f"kernelspec {'IN' if kernelspec else 'NOT IN'} ({', '.join('?' * len(names))})"
    newest_unwanted = f"SELECT id FROM history WHERE {bounded} ORDER BY id DESC LIMIT 1 OFFSET ?"
    db.execute(
        f"DELETE FROM history WHERE {bounded} AND id <= ({newest_unwanted})", (*names, *names, limits[kernelspec])
    )


def _connect(path: Path, mode: str, wait: float) -> closing[sqlite3.Connection]:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, timeout=wait, isolation_level=None)
    db.text_factory = lambda data: data.decode(errors="replace")  # One garbled text must not fail every read.
    return closing(db)


def _has_table(db: sqlite3.Connection) -> bool:
    [(version,)] = db.execute("PRAGMA user_version")
    if version > SCHEMA_VERSION:
        raise sqlite3.NotSupportedError(f"it has schema version {version}, from a newer eg-proxies")
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'history'").fetchall())


def _attempt(path: Path, log: logging.Logger, action: Callable[[], T]) -> T:
    """Run `action`, and run it again on a new file if this one is damaged. Raises HistoryError."""
    try:
        before = _inode(path)
        try:
            return action()
        except sqlite3.DatabaseError as error:
            # Python 3.10 gives no error codes, but it raises this very class for "malformed" and "not a database",
            # and its subclasses for a lock, a full disk and the like.
            if type(error) is not sqlite3.DatabaseError:
                raise
            _set_aside(path, before, log, error)
        return action()
    except (OSError, sqlite3.Error, ValueError, OverflowError) as error:
        kind = HistoryLocked if "database is locked" in str(error) else HistoryError
        raise kind(f"{path}: {error}") from None


def _inode(path: Path) -> int | None:
    """None unless it is a regular file, so that a device is never renamed."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


def _set_aside(path: Path, damaged_inode: int | None, log: logging.Logger, error: sqlite3.Error) -> None:
    aside = f"{path}.damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
    with _renaming, suppress(FileNotFoundError):
        if damaged_inode is None or _inode(path) != damaged_inode:
            return  # Another thread or another gateway has set it aside already.
        # The journal goes first, so that it is never taken for the new file's.
        for suffix in ("-journal", "-wal", "-shm"):
            if os.path.lexists(f"{path}{suffix}"):
                Path(f"{path}{suffix}").rename(aside + suffix)
        path.rename(aside)
        log.warning("eg-proxies renamed its damaged history %s to %s, and begins a new one: %s", path, aside, error)
