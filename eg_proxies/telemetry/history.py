"""The history of pods and their usage, written and read off the event loop. Several gateways may share its file.

Records wait in memory for one writer thread, which runs only while some do. A locked file therefore delays
the records, and nothing else.
"""

import asyncio
import json
import logging
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.kube.threads import DaemonThreads
from eg_proxies.model.types import Json
from eg_proxies.telemetry import database, records, spans, usage
from eg_proxies.telemetry.database import HistoryError, HistoryLocked
from eg_proxies.telemetry.records import HistoryRecord
from eg_proxies.telemetry.spans import Span
from eg_proxies.telemetry.usage import UsageQuery

__all__ = ["MAX_RECORDS", "USUAL_RECORDS", "History", "HistoryError", "HistoryRecord", "history_file"]

T = TypeVar("T")

MAX_UNWRITTEN = 5000
MAX_UNWRITTEN_SPANS = 20_000
USUAL_RECORDS = 1000  # in one reply
MAX_RECORDS = 10_000
RETRY_EVERY = 0.25
QUIET_LOCK = 3.0  # Gateways that share a file lock it all the time, so only a longer lock is logged.
READERS = 4


def history_file(history_path: str | None) -> Path:
    path = history_path or Path(jupyter_data_dir(), "eg-proxies", "history.sqlite")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


class History:
    """One file, which keeps `limit` records of pods. With a limit of 0 it is only read.

    `on_failure` is called, from any thread, for each record that is lost.
    """

    def __init__(self, log: logging.Logger, file: Path, limit: int, on_failure: Callable[[], None]) -> None:
        self._log = log
        self._file = file
        self._limit = limit
        self._on_failure = on_failure
        self._readers = DaemonThreads(READERS, "eg-proxies-history-read")
        self._closed = threading.Event()
        self._overflow_logged = self._lock_logged = False
        self._last_error = ""
        self._last_progress = 0.0
        self._lock = threading.Lock()  # It guards the fields below, and is never held while a disk is used.
        self._records: list[HistoryRecord] = []
        self._spans: dict[tuple[str, str, float, bool], Span] = {}  # A renewal takes the place of earlier ones.
        self._writer: Future[None] | None = None

    def add(self, record: HistoryRecord) -> None:
        """Queue a record. It never raises and never waits: a bad disk costs the record, which the log still has."""
        self._log.info("eg-proxies %s", json.dumps(asdict(record)))
        if self._limit and not self._enqueue(record):
            self._on_failure()

    def add_span(self, span: Span) -> None:
        """Queue a report of a span. One that is lost is made good by the span's next report, if it has one."""
        if self._limit and not self._closed.is_set():
            with self._lock:
                self._need_writer()
                key = span.kernel, span.pod, span.began, span.is_open
                if earlier := self._spans.get(key):
                    peak = max(span.peak or 0, earlier.peak or 0) or None
                    self._spans[key] = replace(span if span.is_open else earlier, peak=peak)
                elif len(self._spans) < MAX_UNWRITTEN_SPANS:
                    self._spans[key] = span

    async def read(self, since: float, user: str | None, cause: str | None, most: int) -> list[HistoryRecord]:
        """The newest `most` records, oldest first, including those not yet written. Raises HistoryError."""

        def matches(record: HistoryRecord) -> bool:
            return record.time >= since and user in (None, record.user) and cause in (None, record.cause)

        def query(waiting: list[HistoryRecord]) -> list[HistoryRecord]:
            written = self._read(partial(records.select, since=since, user=user, cause=cause, most=most)) or []
            # A record that was waiting a moment ago may have been written since.
            unwritten = Counter(filter(matches, waiting)) - Counter(written)
            return sorted([*written, *unwritten.elements()], key=lambda record: record.time)[-most:]

        return await self._ask(query)

    async def oldest_by_user(self) -> dict[str, float]:
        """The time of each user's oldest record. Raises HistoryError."""

        def query(waiting: list[HistoryRecord]) -> dict[str, float]:
            found = (self._read(records.oldest_by_user) or []) + [(record.user, record.time) for record in waiting]
            return dict(sorted(found, key=lambda row: -row[1]))

        return await self._ask(query)

    async def usage(self, query: UsageQuery) -> Json:
        """What `eg-proxies usage --json` prints. Raises HistoryError."""
        await self._written(database.READ_LOCK_WAIT)
        if self._writer and self._is_held_up:
            raise HistoryLocked(f"{self._file}: it is locked or slow, so the latest usage has not been written to it")
        return await self._ask(lambda _: self._read(partial(usage.add_up, query=query))) or usage.report(
            query, {}, None
        )

    async def flush(self, timeout: float) -> None:
        """Write what waits, before the gateway exits. What is still unwritten after `timeout` is dropped."""
        if self._closed.is_set():
            return
        await self._written(timeout)
        self._closed.set()
        if count := len(self._records):
            self._log.warning("eg-proxies is exiting with %d records not written to its history %s.", count, self._file)

    @property
    def _is_held_up(self) -> bool:
        return time.monotonic() - self._last_progress >= QUIET_LOCK

    async def _written(self, timeout: float) -> None:
        if writer := self._writer:
            await asyncio.wait([asyncio.wrap_future(writer)], timeout=timeout)

    async def _ask(self, query: Callable[[list[HistoryRecord]], T]) -> T:
        """Run `query` in a thread, with the records that have yet to be written."""
        with self._lock:
            waiting = list(self._records)
        return await self._readers.run(lambda: query(waiting))

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        return database.read(self._file, self._log, query)

    def _enqueue(self, record: HistoryRecord) -> bool:
        if self._closed.is_set():
            return False
        with self._lock:
            waiting = len(self._records)
            if waiting < (records.MAX_FAILURES if record.is_failure else MAX_UNWRITTEN):
                self._need_writer()
                self._records.append(record)
                return True
        if not self._overflow_logged:
            self._overflow_logged = True
            self._log.warning("eg-proxies drops records for its history %s, as %d already wait.", self._file, waiting)
        return False

    def _need_writer(self) -> None:
        """Start the writer unless it runs. The caller holds the lock."""
        if not self._writer:
            self._overflow_logged, self._last_progress = False, time.monotonic()
            self._writer = Future()
            self._writer.set_running_or_notify_cancel()
            threading.Thread(target=self._write_all, args=(self._writer,), name="eg-proxies-history").start()

    def _write_all(self, finished: Future[None]) -> None:
        # A program that uses EG as a library may exit without a flush. Its records then get one last attempt.
        last_attempt = False
        while True:
            with self._lock:
                if not (self._records or self._spans) or last_attempt or self._closed.is_set():
                    self._writer = None
                    break
            last_attempt = not threading.main_thread().is_alive()
            if not self._write():
                self._closed.wait(RETRY_EVERY)
        finished.set_result(None)

    def _write(self) -> bool:
        """Write what waits as one batch. False means that the file is locked and the records stay."""
        with self._lock:
            batch, reports = list(self._records), dict(self._spans)

        def store(db: sqlite3.Connection) -> None:
            spans.account(db, list(reports.values()), batch)
            records.insert(db, batch, self._limit)

        lost = len(batch)
        try:
            database.write(self._file, self._log, store)
            lost, self._last_error = 0, ""
        except HistoryLocked as error:
            if not self._lock_logged and self._is_held_up:
                self._lock_logged = True
                self._log.warning("eg-proxies keeps new records in memory until its history is free. %s", error)
            return False
        except HistoryError as error:
            if batch or str(error) != self._last_error:  # or each renewal of the spans would say it again
                self._log.warning("eg-proxies could not write its history to %s", error)
            self._last_error = str(error)
        except Exception:
            self._log.exception("eg-proxies met an unexpected error while writing its history to %s.", self._file)
        for _ in range(lost):
            self._on_failure()
        self._last_progress, self._lock_logged = time.monotonic(), False
        with self._lock:
            del self._records[: len(batch)]
            self._spans = {key: span for key, span in self._spans.items() if reports.get(key) is not span}
        return True
