"""The history's SQLite file: reading it, writing it, and what is done when it is damaged.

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
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from eg_proxies.telemetry import schema

T = TypeVar("T")

READ_LOCK_WAIT = 3.0
WRITE_LOCK_WAIT = 0.05  # This is short, because a writer that waits for readers keeps new readers out.

_renaming = threading.Lock()


class HistoryError(Exception):
    """A history file cannot be read or written. The message begins with the file's name."""


class HistoryLocked(HistoryError):
    """Another program, or another gateway, holds the file locked."""


def read(path: Path, log: logging.Logger, query: Callable[[sqlite3.Connection], T]) -> T | None:
    """Run `query`, and change nothing. It returns None if there is no file yet."""

    def run() -> T | None:
        if not path.exists():
            return None
        with _connect(path, "rw", READ_LOCK_WAIT) as db:  # "ro" cannot roll back what a killed writer left.
            db.execute("BEGIN")
            if schema.version_of(db) == schema.VERSION:
                return query(db)
            with _open(":memory:") as copy:  # It has yet to be written to, and may be read-only.
                db.backup(copy)
                schema.migrate(copy)
                return query(copy)

    return _attempt(path, log, run)


def write(path: Path, log: logging.Logger, change: Callable[[sqlite3.Connection], None]) -> None:
    """One transaction, which first creates the file or migrates it."""

    def run() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _connect(path, "rwc", WRITE_LOCK_WAIT) as db:
            db.execute("BEGIN EXCLUSIVE")
            schema.migrate(db)
            change(db)
            db.execute("COMMIT")

    _attempt(path, log, run)


def _connect(path: Path, mode: str, wait: float) -> closing[sqlite3.Connection]:
    return _open(f"{path.absolute().as_uri()}?mode={mode}", wait)


def _open(uri: str, wait: float = 0) -> closing[sqlite3.Connection]:
    db = sqlite3.connect(uri, uri=True, timeout=wait, isolation_level=None)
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
    path = path.resolve()  # so that a link still leads to the new file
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
