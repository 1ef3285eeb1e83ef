"""The history of pods and their usage, written and read off the event loop. Several gateways may share its file.

Records wait in memory for one writer thread, which runs only while some do. A locked file therefore delays
its own records, and nothing else.
"""

import asyncio
import json
import logging
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.model.types import Json
from eg_proxies.telemetry import database, records, spans, usage
from eg_proxies.telemetry.database import HistoryError, HistoryLocked
from eg_proxies.telemetry.records import HistoryRecord
from eg_proxies.telemetry.spans import Span
from eg_proxies.telemetry.usage import FileUsage, UsageQuery

__all__ = ["MAX_RECORDS", "USUAL_RECORDS", "History", "HistoryError", "HistoryRecord", "Retention", "history_file"]

T = TypeVar("T")

MAX_UNWRITTEN = 5000
MAX_UNWRITTEN_SPANS = 20_000
USUAL_RECORDS = 1000  # in one reply
MAX_RECORDS = 10_000
RETRY_EVERY = 0.25
QUIET_LOCK = 3.0  # Gateways that share a file lock it all the time, so only a longer lock is logged.
READERS = 4


@dataclass(frozen=True)
class Retention:
    """Where records go, and how many are kept there.

    A `kernelspec` is named if it set the limit itself, which then bounds only its own records. The gateway's
    limit names none, and bounds together the records of all kernelspecs that are not known to have their own.
    """

    file: Path
    limit: int
    kernelspec: str = ""


@dataclass
class _Backlog:
    """What waits for one file. A span's renewal takes the place of its earlier ones."""

    records: list[HistoryRecord] = field(default_factory=list)
    spans: dict[tuple[str, str, float, bool], Span] = field(default_factory=dict)
    last_progress: float = field(default_factory=time.monotonic)
    lock_logged: bool = False

    @property
    def is_held_up(self) -> bool:
        return time.monotonic() - self.last_progress >= QUIET_LOCK


def history_file(history_path: str | None) -> Path:
    path = history_path or Path(jupyter_data_dir(), "eg-proxies", "history.sqlite")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


class History:
    """Reads span every file that a kernelspec or the operator has named."""

    def __init__(self, log: logging.Logger, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called, from any thread, for each record that is lost."""
        self._log = log
        self._on_failure = on_failure
        self._readers = ThreadPoolExecutor(READERS, "eg-proxies-history-read")
        self._closed = threading.Event()
        self._overflow_logged = False
        self._last_error = ""
        self._lock = threading.Lock()  # It guards the fields below, and is never held while a disk is used.
        self._files: set[Path] = set()
        self._limits: dict[tuple[Path, str], int] = {}  # by file and kernelspec
        self._backlogs: dict[Path, _Backlog] = {}
        self._writer: Future[None] | None = None

    def include(self, retention: Retention) -> None:
        """Make a file's records readable and a limit known, before any record is added under them."""
        with self._lock:
            self._files.add(retention.file)
            # A limit of 0 only stops new records, so it is not used for trimming.
            if retention.limit:
                self._limits[retention.file, retention.kernelspec] = retention.limit

    def add(self, record: HistoryRecord, retention: Retention) -> None:
        """Never raises and never waits: a bad disk costs the record, which the log line still has."""
        self._log.info("eg-proxies %s", json.dumps(asdict(record)))
        self.include(retention)
        if retention.limit and not self._enqueue(record, retention.file):
            self._on_failure()

    def add_span(self, span: Span, retention: Retention) -> None:
        """Never raises and never waits. A span that is lost is made good by its next report, if it has one."""
        if retention.limit and not self._closed.is_set():
            with self._lock:
                waiting, key = self._backlog(retention.file).spans, (span.kernel, span.pod, span.began, span.is_open)
                if earlier := waiting.get(key):
                    peak = max(span.peak or 0, earlier.peak or 0) or None
                    waiting[key] = replace(span if span.is_open else earlier, peak=peak)
                elif len(waiting) < MAX_UNWRITTEN_SPANS:
                    waiting[key] = span

    async def read(self, since: float, user: str | None, cause: str | None, most: int) -> list[HistoryRecord]:
        """The newest `most` records, oldest first, including those not yet written. Raises HistoryError."""

        def matches(record: HistoryRecord) -> bool:
            return record.time >= since and user in (None, record.user) and cause in (None, record.cause)

        def query(paths: list[Path], waiting: list[HistoryRecord]) -> list[HistoryRecord]:
            select = partial(records.select, since=since, user=user, cause=cause, most=most)
            written = [record for path in paths for record in database.read(path, self._log, select) or ()]
            # A record that was waiting a moment ago may have been written since.
            unwritten = Counter(filter(matches, waiting)) - Counter(written)
            return sorted([*written, *unwritten.elements()], key=lambda record: record.time)[-most:]

        return await self._ask(query)

    async def oldest_by_user(self) -> dict[str, float]:
        """The time of each user's oldest record. Raises HistoryError."""

        def query(paths: list[Path], waiting: list[HistoryRecord]) -> dict[str, float]:
            found = [row for path in paths for row in database.read(path, self._log, records.oldest_by_user) or ()]
            found += [(record.user, record.time) for record in waiting]
            return dict(sorted(found, key=lambda row: -row[1]))

        return await self._ask(query)

    async def usage(self, query: UsageQuery) -> Json:
        """What `eg-proxies usage --json` prints. Raises HistoryError."""

        def is_behind(db: sqlite3.Connection) -> bool:
            return "meta" not in database.tables(db) or spans.is_behind(db)

        def of_file(path: Path) -> FileUsage:
            if database.read(path, self._log, is_behind):
                database.write(path, self._log, partial(_store, (), (), {}), database.READ_LOCK_WAIT)
            return database.read(path, self._log, partial(usage.add_up, query=query)) or FileUsage()

        await self._written(database.READ_LOCK_WAIT)
        with self._lock:
            late = [file for file, backlog in self._backlogs.items() if backlog.is_held_up]
        if late:
            raise HistoryLocked(f"{late[0]}: it is locked or slow, so the latest usage has not been written to it")
        return await self._ask(lambda paths, _: usage.report(query, map(of_file, paths)))

    async def flush(self, timeout: float) -> None:
        """Before the gateway exits. What is still unwritten after `timeout` is dropped."""
        if self._closed.is_set():
            return
        await self._written(timeout)
        self._closed.set()
        with self._lock:
            unwritten = {file: len(backlog.records) for file, backlog in self._backlogs.items() if backlog.records}
        for file, count in unwritten.items():
            self._log.warning("eg-proxies is exiting with %d records not written to its history %s.", count, file)

    async def _written(self, timeout: float) -> None:
        if writer := self._writer:
            await asyncio.wait([asyncio.wrap_future(writer)], timeout=timeout)

    async def _ask(self, query: Callable[[list[Path], list[HistoryRecord]], T]) -> T:
        """In a thread, `query` gets the files and the records that have yet to be written to them."""
        with self._lock:
            files = list(self._files)
            waiting = [record for backlog in self._backlogs.values() for record in backlog.records]
        return await asyncio.wrap_future(self._readers.submit(lambda: query(sorted(set(map(_real, files))), waiting)))

    def _backlog(self, file: Path) -> _Backlog:
        """To be called with the lock held, by one who adds to it."""
        if not self._writer:
            self._start_writer()
        return self._backlogs.setdefault(file, _Backlog())

    def _enqueue(self, record: HistoryRecord, file: Path) -> bool:
        if self._closed.is_set():
            return False
        with self._lock:
            waiting = sum(len(backlog.records) for backlog in self._backlogs.values())
            if waiting < (records.MOST_FAILURES if record.is_failure else MAX_UNWRITTEN):
                self._backlog(file).records.append(record)
                return True
        if not self._overflow_logged:
            self._overflow_logged = True
            self._log.warning("eg-proxies drops records for its history %s, as %d already wait.", file, waiting)
        return False

    def _start_writer(self) -> None:
        self._overflow_logged = False
        self._writer = Future()
        self._writer.set_running_or_notify_cancel()
        threading.Thread(target=self._write_all, args=(self._writer,), name="eg-proxies-history").start()

    def _write_all(self, finished: Future[None]) -> None:
        # A program that uses EG as a library may exit without a flush. Its records then get one last attempt.
        last_attempt = False
        while True:
            with self._lock:
                backlogs = dict(self._backlogs)
                if not backlogs or last_attempt or self._closed.is_set():
                    self._writer = None
                    break
            last_attempt = not threading.main_thread().is_alive()
            settled = [self._write(file, backlog) for file, backlog in backlogs.items()]
            if not any(settled):
                self._closed.wait(RETRY_EVERY)
        finished.set_result(None)

    def _write(self, file: Path, backlog: _Backlog) -> bool:
        """Write what waits for one file as one batch. False means that the file is locked and the records stay."""
        with self._lock:
            batch, reports, known = list(backlog.records), dict(backlog.spans), dict(self._limits)
        lost = len(batch)
        try:
            path = _real(file)
            limits = {kernelspec: limit for (other, kernelspec), limit in known.items() if _real(other) == path}
            database.write(path, self._log, partial(_store, batch, list(reports.values()), limits))
            lost, self._last_error = 0, ""
        except HistoryLocked as error:
            if not backlog.lock_logged and backlog.is_held_up:
                backlog.lock_logged = True
                self._log.warning("eg-proxies keeps new records in memory until its history is free. %s", error)
            return False
        except HistoryError as error:
            if batch or str(error) != self._last_error:  # or each renewal of the spans would say it again
                self._log.warning("eg-proxies could not write its history to %s", error)
            self._last_error = str(error)
        except Exception:
            self._log.exception("eg-proxies met an unexpected error while writing its history to %s.", file)
        for _ in range(lost):
            self._on_failure()
        with self._lock:
            newer = {key: span for key, span in backlog.spans.items() if reports.get(key) is not span}
            self._backlogs[file] = _Backlog(backlog.records[len(batch) :], newer)
            if not (self._backlogs[file].records or newer):
                del self._backlogs[file]
        return True


def _store(
    batch: Sequence[HistoryRecord], reports: Sequence[Span], limits: dict[str, int], db: sqlite3.Connection
) -> None:
    spans.account(db, reports, batch)
    records.insert(db, batch, limits)
    spans.mark_accounted(db)


def _real(file: Path) -> Path:
    """One name for a file that has several. A name that cannot be resolved is left for its use to report."""
    try:
        return file.resolve()
    except (OSError, RuntimeError, ValueError):
        return file
