"""A bounded history of pods' ends, written and read off the event loop. Several gateways may share its file.

Records wait in memory for one writer thread, which runs only while some do. A locked file therefore delays
its own records, and nothing else.
"""

import asyncio
import json
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from eg_proxies.telemetry.history_store import HistoryError, HistoryLocked, HistoryRecord, read_records, write_records

__all__ = ["MAX_RECORDS", "USUAL_RECORDS", "History", "HistoryError", "HistoryRecord", "Retention", "history_file"]

MAX_UNWRITTEN = 5000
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
    """The records that wait for one file."""

    records: list[HistoryRecord] = field(default_factory=list)
    last_progress: float = field(default_factory=time.monotonic)
    lock_logged: bool = False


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

    async def read(self, since: float, user: str | None, cause: str | None, most: int) -> list[HistoryRecord]:
        """The newest `most` records, oldest first, including those not yet written. Raises HistoryError."""

        def matches(record: HistoryRecord) -> bool:
            return record.time >= since and user in (None, record.user) and cause in (None, record.cause)

        with self._lock:
            files = list(self._files)
            waiting = [record for backlog in self._backlogs.values() for record in backlog.records]

        def query() -> list[HistoryRecord]:
            paths = sorted(set(map(_real, files)))
            written = [record for path in paths for record in read_records(path, self._log, since, user, cause, most)]
            # A record that was waiting a moment ago may have been written since.
            unwritten = Counter(filter(matches, waiting)) - Counter(written)
            return sorted([*written, *unwritten.elements()], key=lambda record: record.time)[-most:]

        return await asyncio.wrap_future(self._readers.submit(query))

    async def flush(self, timeout: float) -> None:
        """Before the gateway exits. What is still unwritten after `timeout` is dropped."""
        if self._closed.is_set():
            return
        if writer := self._writer:
            await asyncio.wait([asyncio.wrap_future(writer)], timeout=timeout)
        self._closed.set()
        with self._lock:
            unwritten = {file: len(backlog.records) for file, backlog in self._backlogs.items()}
        for file, count in unwritten.items():
            self._log.warning("eg-proxies is exiting with %d records not written to its history %s.", count, file)

    def _enqueue(self, record: HistoryRecord, file: Path) -> bool:
        if self._closed.is_set():
            return False
        with self._lock:
            if sum(len(backlog.records) for backlog in self._backlogs.values()) < MAX_UNWRITTEN:
                self._backlogs.setdefault(file, _Backlog()).records.append(record)
                if not self._writer:
                    self._start_writer()
                return True
        if not self._overflow_logged:
            self._overflow_logged = True
            self._log.warning("eg-proxies drops records for its history %s, as %d already wait.", file, MAX_UNWRITTEN)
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
            batch, known = list(backlog.records), dict(self._limits)
        lost = len(batch)
        try:
            path = _real(file)
            limits = {kernelspec: limit for (other, kernelspec), limit in known.items() if _real(other) == path}
            write_records(path, self._log, batch, limits)
            lost = 0
        except HistoryLocked as error:
            if not backlog.lock_logged and time.monotonic() - backlog.last_progress >= QUIET_LOCK:
                backlog.lock_logged = True
                self._log.warning("eg-proxies keeps new records in memory until its history is free. %s", error)
            return False
        except HistoryError as error:
            self._log.warning("eg-proxies could not write its history to %s", error)
        except Exception:
            self._log.exception("eg-proxies met an unexpected error while writing its history to %s.", file)
        for _ in range(lost):
            self._on_failure()
        with self._lock:
            self._backlogs[file] = _Backlog(backlog.records[len(batch) :])
            if not self._backlogs[file].records:
                del self._backlogs[file]
        return True


def _real(file: Path) -> Path:
    """One name for a file that has several. A name that cannot be resolved is left for its use to report."""
    try:
        return file.resolve()
    except (OSError, RuntimeError, ValueError):
        return file
