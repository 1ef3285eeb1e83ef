"""A bounded SQLite history of pods' ends, written off the event loop. Several gateways may share the file."""

import asyncio
import json
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.config.settings import Settings

SCHEMA_VERSION = 1  # kept in the file's `PRAGMA user_version`
LOCK_WAIT = 3.0
MAX_UNWRITTEN = 5000
USUAL_RECORDS = 1000  # in one reply
MAX_RECORDS = 10_000


@dataclass(frozen=True)
class Record:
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


_COLUMNS = ", ".join(f'"{item.name}"' for item in fields(Record))
_SCHEMA = """CREATE TABLE history (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL, kernel TEXT NOT NULL, user TEXT NOT NULL,
    kernelspec TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, cause TEXT NOT NULL, message TEXT NOT NULL,
    "limit" INTEGER, age REAL)"""


def history_file(settings: Settings) -> Path:
    path = settings.history_path or Path(jupyter_data_dir(), "eg-proxies", "history.sqlite")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


class History:
    """Reads span every file that a kernelspec or the operator has named."""

    def __init__(self, log: logging.Logger, on_failure: Callable[[], None]) -> None:
        self._log = log
        self._on_failure = on_failure
        self._files: set[Path] = set()
        self._thread = ThreadPoolExecutor(1, "eg-proxies-history")
        self._unwritten: set[object] = set()
        self._closed = False

    def include(self, settings: Settings) -> None:
        self._files.add(history_file(settings))

    def add(self, record: Record, settings: Settings) -> None:
        """Never raises and never waits: a bad disk costs the record, which the log line still has."""
        self._log.info("eg-proxies %s", json.dumps(asdict(record)))
        if self._closed or len(self._unwritten) >= MAX_UNWRITTEN:
            self._on_failure()
        elif settings.history_limit:
            self.include(settings)
            write = self._thread.submit(self._write, history_file(settings), record, settings.history_limit)
            self._unwritten.add(write)
            write.add_done_callback(self._unwritten.discard)

    async def read(self, since: float, user: str | None, cause: str | None, most: int) -> list[Record]:
        """The newest `most` records, oldest first. Raises OSError or sqlite3.Error."""
        files = list(self._files)

        def query() -> list[Record]:
            records = []
            for path in {path.resolve() for path in files if path.exists()}:
                with _opened(path, "rw") as db:  # "ro" cannot roll back what a killed writer left
                    if _version(db):
                        rows = db.execute(
                            f"SELECT {_COLUMNS} FROM history WHERE time >= ? AND user = coalesce(?, user) "
                            "AND cause = coalesce(?, cause) ORDER BY id DESC LIMIT ?",
                            (since, user, cause, most),
                        )
                        records += [Record(*row) for row in rows]
            return sorted(records, key=lambda record: record.time)[-most:]

        return await asyncio.wrap_future(self._thread.submit(query))

    async def flush(self, timeout: float) -> None:
        """Before the gateway exits. What is still unwritten after `timeout` is dropped."""
        if self._closed:
            return
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(bool))], timeout=timeout)
        self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _write(self, path: Path, record: Record, keep: int) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _opened(path, "rwc") as db:
                db.execute("BEGIN IMMEDIATE")
                if not _version(db):
                    db.execute(_SCHEMA)
                    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
                marks = ", ".join("?" * len(fields(Record)))
                db.execute(f"INSERT INTO history ({_COLUMNS}) VALUES ({marks})", astuple(record))
                db.execute("DELETE FROM history WHERE id <= last_insert_rowid() - ?", (keep,))
                db.execute("COMMIT")
        except (OSError, sqlite3.Error, ValueError) as error:
            self._on_failure()
            self._log.warning("eg-proxies could not write its history to %s: %s", path, error)


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    # The default rollback journal, because WAL does not work between hosts that share a volume.
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    with closing(sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT, isolation_level=None)) as db:
        yield db


def _version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise sqlite3.DatabaseError(f"it has schema version {version}, from a newer eg-proxies")
    return version
