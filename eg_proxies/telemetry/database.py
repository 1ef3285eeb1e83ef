"""One SQLite file of the history: its schema, its migration, and what is done when it is damaged.

Every function here blocks. The file keeps SQLite's default rollback journal, because WAL does not work
between hosts that share a volume.

Schema 2 only adds tables to schema 1. The first release refuses a file whose `PRAGMA user_version` is above 1, so
that number names the oldest schema whose code can still use the file, and the table `meta` holds the real version.
"""

import logging
import os
import secrets
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SCHEMA_VERSION = 2
OLDEST_USER = 1
READ_LOCK_WAIT = 3.0
WRITE_LOCK_WAIT = 0.05  # This is short, because a writer that waits for readers keeps new readers out.

_RECORDS = """(
    id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL, kernel TEXT NOT NULL, user TEXT NOT NULL,
    kernelspec TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, cause TEXT NOT NULL, message TEXT NOT NULL,
    "limit" INTEGER, age REAL)"""
_SCHEMA_1 = (f"CREATE TABLE history {_RECORDS}", f"PRAGMA user_version = {OLDEST_USER}")
_SCHEMA_2 = (
    f"CREATE TABLE failures {_RECORDS}",
    """CREATE TABLE spans (
    id INTEGER PRIMARY KEY, kernel TEXT NOT NULL, user TEXT NOT NULL, kernelspec TEXT NOT NULL, pod TEXT NOT NULL,
    began REAL NOT NULL, seen REAL NOT NULL, is_open INTEGER NOT NULL, memory_request INTEGER, memory_limit INTEGER,
    millicores INTEGER, gpus INTEGER, peak INTEGER, oom_at REAL)""",
    "CREATE INDEX spans_by_pod ON spans (kernel, pod)",
    "CREATE TABLE meta (version INTEGER NOT NULL, accounted_id INTEGER NOT NULL, trimmed_until REAL NOT NULL)",
    f"INSERT INTO meta VALUES ({SCHEMA_VERSION}, 0, 0)",
)
_renaming = threading.Lock()


class HistoryError(Exception):
    """A history file cannot be read or written. The message begins with the file's name."""


class HistoryLocked(HistoryError):
    """Another program, or another gateway, holds the file locked."""


def read(path: Path, log: logging.Logger, query: Callable[[sqlite3.Connection], T]) -> T | None:
    """None if nothing has been written to the file yet."""

    def run() -> T | None:
        if not path.exists():
            return None
        with _connect(path, "rw", READ_LOCK_WAIT) as db:  # "ro" cannot roll back what a killed writer left.
            return query(db) if "history" in tables(db) else None

    return _attempt(path, log, run)


def write(
    path: Path, log: logging.Logger, change: Callable[[sqlite3.Connection], None], wait: float = WRITE_LOCK_WAIT
) -> None:
    """One transaction, which first creates the file or migrates it."""

    def run() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _connect(path, "rwc", wait) as db:
            db.execute("BEGIN EXCLUSIVE")
            migrate(db)
            change(db)
            db.execute("COMMIT")

    _attempt(path, log, run)


def migrate(db: sqlite3.Connection) -> None:
    present = tables(db)
    for table, statements in (("history", _SCHEMA_1), ("meta", _SCHEMA_2)):
        for statement in () if table in present else statements:
            db.execute(statement)


def tables(db: sqlite3.Connection) -> set[str]:
    [(oldest_user,)] = db.execute("PRAGMA user_version")
    if oldest_user > OLDEST_USER:
        raise sqlite3.NotSupportedError(f"it has schema version {oldest_user}, from a newer eg-proxies")
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


def storable(values: Iterable[object]) -> list[object]:
    """SQLite refuses half a surrogate pair, and one such username must not cost a whole batch."""
    return [value.encode(errors="replace").decode() if isinstance(value, str) else value for value in values]


def _connect(path: Path, mode: str, wait: float) -> closing[sqlite3.Connection]:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, timeout=wait, isolation_level=None)
    db.text_factory = lambda data: data.decode(errors="replace")  # One garbled text must not fail every read.
    return closing(db)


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
