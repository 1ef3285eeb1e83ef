import json
import logging
import resource
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from eg_proxies.telemetry import database, schema
from eg_proxies.telemetry import history as module
from eg_proxies.telemetry.history import History, HistoryError, HistoryRecord, history_file

from ..fake_api import eventually

RECORD = HistoryRecord(
    100.5, "end", "k1", "Zoë", "python", "zoe-1", "node-1", "oom_killed", "Out of memory.", 314572800, 12.5
)


class Gateway:
    def __init__(self, path, limit=10_000):
        self.failures = 0
        self.history = History(logging.getLogger("gateway"), path, limit, self.failed)

    def failed(self):
        self.failures += 1

    def add(self, *times, **changes):
        for time in times:
            self.history.add(replace(RECORD, time=time, **changes))

    async def times(self, **filters):
        """What is read once the writer has nothing left to do."""
        await eventually(lambda: not self.history._writer)
        return await self.times_now(**filters)

    async def times_now(self, since=0, user=None, cause=None, most=1000):
        return [record.time for record in await self.history.read(since, user, cause, most)]

    async def exit(self):
        await self.history.flush(60)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder?#%" / "history.sqlite"


@pytest.fixture
def version_1(path):
    path.parent.mkdir()
    with connect(path) as db:
        db.executescript((Path(__file__).parents[1] / "fixtures/history-v1.sql").read_text("utf-8"))
    return path


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


async def test_a_record_is_one_log_line_and_outlives_the_gateway(path, caplog):
    caplog.set_level(logging.INFO)
    first = Gateway(path)
    first.add(1, message="two\nlines")
    await first.exit()
    record = replace(RECORD, time=1, message="two\nlines")
    assert await Gateway(path).history.read(0, None, None, 10) == [record]
    [line] = caplog.text.splitlines()
    assert json.loads(line.partition("eg-proxies ")[2]) == asdict(record)


async def test_version_1_is_read_and_continued(version_1):
    gateway = Gateway(version_1)
    gateway.add(300)
    woken = HistoryRecord(200, "wake", "k2", "jo", "python", "", "", "woken", "", None, None)
    assert await gateway.history.read(0, None, None, 10) == [RECORD, woken, replace(RECORD, time=300)]


async def test_filters_take_text_as_text(path):
    gateway = Gateway(path)
    gateway.add(1, 2)
    gateway.add(3, user="o'neil", cause="evicted")
    assert await gateway.times(since=2) == await gateway.times(most=2) == [2, 3]
    assert await gateway.times(user="o'neil") == await gateway.times(cause="evicted") == [3]
    assert await gateway.times(user="%") == await gateway.times(user="' OR ''='") == []


async def test_only_the_newest_are_kept(path):
    gateway = Gateway(path, limit=3)
    gateway.add(*range(10))
    assert await gateway.times() == [7, 8, 9]


async def test_a_limit_of_0_makes_no_file(path):
    gateway = Gateway(path, limit=0)
    gateway.add(1)
    assert (await gateway.times(), path.exists(), gateway.failures) == ([], False, 0)


async def test_two_gateways_share_a_new_file(path):
    one, two = Gateway(path), Gateway(path)
    for time in range(0, 40, 2):
        one.add(time)
        two.add(time + 1)
    await two.exit()
    assert (await one.times(), one.failures, two.failures) == (list(range(40)), 0, 0)


async def test_a_gateway_killed_in_a_write_leaves_a_readable_file(version_1, tmp_path):
    with connect(version_1) as db:
        db.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE history SET time = 0, message = zeroblob(200000)")
        left = shutil.copytree(version_1.parent, tmp_path / "left")
    assert (left / "history.sqlite-journal").exists()
    assert await Gateway(left / "history.sqlite").times() == [100.5, 200]


async def test_a_full_disk_costs_the_record_and_writing_resumes(version_1):
    gateway = Gateway(version_1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        gateway.add(300, message="x" * 2**21)
        assert await gateway.times() == [100.5, 200]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gateway.add(400)
    assert (await gateway.times(), gateway.failures) == ([100.5, 200, 400], 1)


async def test_a_read_only_file_costs_the_record_and_is_still_read(version_1, caplog):
    with connect(version_1) as db:
        schema.migrate(db)
    # Permissions do not stop root. SQLite treats a file as read-only if this header byte is above 2.
    with version_1.open("r+b") as file:
        file.seek(18)
        file.write(b"\3")
    gateway = Gateway(version_1)
    gateway.add(300)
    assert (await gateway.times(), gateway.failures) == ([100.5, 200], 1)
    assert "readonly" in caplog.text


@pytest.mark.parametrize("name", ["notes.txt/history.sqlite", ".", "a\0b"])
async def test_a_path_that_cannot_be_a_history_costs_the_record(tmp_path, name, caplog):
    (tmp_path / "notes.txt").write_text("someone's notes")
    gateway = Gateway(tmp_path / name)
    gateway.add(1)
    await gateway.exit()
    assert (gateway.failures, (tmp_path / "notes.txt").read_text()) == (1, "someone's notes")
    assert f"could not write its history to {tmp_path}" in caplog.text


async def test_a_newer_schema_is_named_and_left_alone(version_1):
    with connect(version_1) as db:
        db.execute("PRAGMA user_version = 99")
    before = version_1.read_bytes()
    gateway = Gateway(version_1)
    gateway.add(300)
    with pytest.raises(HistoryError, match=r"history\.sqlite: it has schema version 99, from a newer eg-proxies"):
        await gateway.times()
    assert (gateway.failures, version_1.read_bytes()) == (1, before)


@pytest.mark.parametrize("holding", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM history"])
async def test_records_wait_for_a_locked_file_and_are_read_meanwhile(version_1, monkeypatch, caplog, holding):
    monkeypatch.setattr(module, "QUIET_LOCK", 0)
    gateway = Gateway(version_1)
    with connect(version_1) as db:
        db.executescript(holding)
        gateway.add(300, 400)
        gateway.add(500, user="sam", cause="evicted")
        await eventually(lambda: f"{version_1}: database is locked" in caplog.text)
        assert await gateway.times_now() == [100.5, 200, 300, 400, 500]
        assert await gateway.times_now(since=400) == await gateway.times_now(most=2) == [400, 500]
        assert await gateway.times_now(user="sam") == await gateway.times_now(cause="evicted") == [500]
    await gateway.exit()
    assert (await Gateway(version_1).times(), gateway.failures) == ([100.5, 200, 300, 400, 500], 0)
    assert caplog.text.count("is locked") == 1


async def test_a_lock_that_keeps_readers_out_is_named_and_costs_no_record(version_1, monkeypatch):
    monkeypatch.setattr(database, "READ_LOCK_WAIT", 0.01)
    gateway = Gateway(version_1)
    with connect(version_1) as db:
        db.execute("BEGIN EXCLUSIVE")
        gateway.add(300)
        with pytest.raises(HistoryError, match=r"history\.sqlite: database is locked"):
            await gateway.times_now()
    assert (await gateway.times(), gateway.failures) == ([100.5, 200, 300], 0)


async def test_a_read_during_writes_has_each_record_once(path):
    gateway = Gateway(path)
    for time in range(50):
        gateway.add(time)
        assert await gateway.times_now() == list(range(time + 1))


@pytest.mark.parametrize(("locked", "times"), [(False, [100.5, 200, 300]), (True, [100.5, 200])])
def test_a_program_that_never_flushes_writes_what_it_can_and_exits(version_1, locked, times):
    program = f"""if True:
        import logging, pathlib
        from eg_proxies.telemetry.history import *
        file = pathlib.Path({str(version_1)!r})
        History(logging.getLogger(), file, 10, print).add({replace(RECORD, time=300)!r})"""
    with connect(version_1) as db:
        db.execute("BEGIN IMMEDIATE" if locked else "")
        subprocess.run([sys.executable, "-c", program], check=True, timeout=60, cwd=Path(__file__).parents[3])
        assert [time for (time,) in db.execute("SELECT time FROM history")] == times


@pytest.mark.parametrize("met_by", ["read", "write"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"not a database" * 100])
async def test_a_damaged_file_is_set_aside_each_time_and_a_new_one_begun(version_1, caplog, damage, met_by):
    gateway = Gateway(version_1)
    damaged = []
    for _ in range(2):
        damaged.append(damage(version_1.read_bytes()))
        version_1.write_bytes(damaged[-1])
        if met_by == "read":
            assert await gateway.times() == []
        gateway.add(300)
        assert (await gateway.times(), gateway.failures) == ([300], 0)
    aside = list(version_1.parent.glob("history.sqlite.damaged-*"))
    assert sorted(file.read_bytes() for file in aside) == sorted(damaged)
    assert all(f"{version_1} to {file}" in caplog.text for file in aside)


async def test_a_damaged_files_journal_goes_with_it(version_1):
    version_1.write_bytes(b"not a database" * 100)
    version_1.with_name("history.sqlite-journal").write_bytes(bytes(512))
    assert await Gateway(version_1).times() == []
    file, journal = sorted(version_1.parent.iterdir())
    assert (".damaged-" in file.name, journal.name) == (True, f"{file.name}-journal")


async def test_half_a_surrogate_pair_costs_no_record(path):
    gateway = Gateway(path)
    gateway.add(1, user="\ud83d")
    assert (await gateway.times(user="?"), gateway.failures) == ([1], 0)


async def test_a_hung_disk_blocks_nobody_and_its_backlog_is_bounded(path, monkeypatch, caplog):
    back = threading.Event()
    monkeypatch.setattr(module, "MAX_UNWRITTEN", 3)
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: back.wait())
    gateway = Gateway(path)
    try:
        gateway.add(*range(5))
        assert await gateway.times_now() == [0, 1, 2]
        await gateway.history.flush(0.01)
        assert (gateway.failures, caplog.text.count(str(path))) == (2, 2)
    finally:
        back.set()


async def test_a_record_that_comes_after_the_exit_is_only_counted(path):
    gateway = Gateway(path)
    await gateway.exit()
    gateway.add(1)
    await gateway.exit()
    assert gateway.failures == 1


def test_where_the_file_is(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert history_file(None) == tmp_path / "data/eg-proxies/history.sqlite"
    assert history_file("~/h.db") == tmp_path / "h.db"
    assert history_file("~no-such-user/h.db") == Path("~no-such-user/h.db")


async def test_one_clients_retries_push_out_no_other_record(path):
    gateway = Gateway(path, limit=30)
    gateway.add(*range(30))
    gateway.add(40, event="wake_failed", cause="quota")
    gateway.add(41, event="refused", cause="quota", user="bo")
    gateway.add(*range(100, 400), event="refused", cause="quota")
    assert await gateway.times() == [*range(30), 40, 41, *range(390, 400)]


async def test_a_client_that_changes_its_name_fills_only_the_failures_own_room(path):
    gateway = Gateway(path, limit=5)
    gateway.add(*range(5))
    for time in range(100, 200):
        gateway.add(time, event="refused", cause="refused", user=f"user-{time}")
    assert await gateway.times() == [*range(5), *range(195, 200)]


async def test_a_users_pods_that_keep_failing_to_start_are_trimmed_first(path):
    gateway = Gateway(path, limit=10)
    gateway.add(*range(7))
    gateway.add(7, cause="launch_failed", user="bo")
    gateway.add(*range(100, 150), cause="launch_failed")
    assert await gateway.times() == [*range(8), 148, 149]


async def test_a_damaged_file_behind_a_link_is_replaced_behind_it(version_1, tmp_path):
    version_1.write_bytes(b"not a database" * 100)
    (link := tmp_path / "link").symlink_to(version_1)
    gateway = Gateway(link)
    gateway.add(300)
    assert (await gateway.times(), await Gateway(version_1).times()) == ([300], [300])


async def test_the_first_write_migrates_the_file_and_changes_no_record(version_1):
    with connect(version_1) as db:
        before = db.execute("SELECT * FROM history").fetchall()
    gateway = Gateway(version_1)
    gateway.add(300, event="refused", cause="quota")
    assert await gateway.times() == [100.5, 200, 300]
    with connect(version_1) as db:
        assert db.execute("SELECT * FROM history").fetchall() == before
        assert db.execute("PRAGMA user_version").fetchall() == [(schema.VERSION,)]
