"""Spans, from their reports to their totals, through a real file."""

import logging
import sqlite3
from contextlib import closing
from dataclasses import astuple, replace
from pathlib import Path

import pytest

from eg_proxies.telemetry import database, schema, spans
from eg_proxies.telemetry.history import History, HistoryError, HistoryRecord
from eg_proxies.telemetry.spans import ASLEEP, Resources, Span
from eg_proxies.telemetry.usage import GroupBy, UsageQuery, sleep_key

HOUR, GIB, MIB = 3600, 2**30, 2**20
HELD = Resources(GIB, 4 * GIB, 500, 1)
POD = Span("k1", "ada", "py", "ada-1", 10 * HOUR, 12 * HOUR, False, HELD)
END = HistoryRecord(12 * HOUR, "end", "k1", "ada", "py", "ada-1", "n1", "shutdown", "", 4 * GIB, 2 * HOUR)


class Gateway:
    def __init__(self, folder, limit=10_000):
        self.file = folder / "history.sqlite"
        self.history = History(logging.getLogger("gateway"), self.file, limit, lambda: None)

    async def add(self, *items):
        for item in items:
            (self.history.add_span if isinstance(item, Span) else self.history.add)(item)
            await self.history._written(60)

    async def report(self, since=0, until=100, now=100, by=GroupBy.USER, going_on=()):
        return await self.history.usage(UsageQuery(since * HOUR, until * HOUR, by, now * HOUR, going_on))

    async def total(self, key, **window):
        return (await self.report(**window))["total"][key]


@pytest.fixture
def gateway(tmp_path):
    return Gateway(tmp_path)


def store(gateway, version, *records):
    """The fixture of that schema, and more records, which have no spans."""
    with closing(sqlite3.connect(gateway.file, isolation_level=None)) as db:
        db.executescript((Path(__file__).parents[1] / f"fixtures/history-v{version}.sql").read_text("utf-8"))
        db.executemany(f"INSERT INTO history VALUES (NULL{', ?' * 11})", map(astuple, records))


async def test_each_figure(gateway):
    sleep = replace(POD, pod=ASLEEP, began=12 * HOUR, seen=15 * HOUR, resources=Resources())
    await gateway.add(replace(POD, peak=GIB), replace(END, cause="oom_killed"), sleep)
    report = await gateway.report()
    assert report["recorded_since"] == 10 * HOUR
    assert report["rows"] == [
        {"user": "ada", "pod_hours": 2, "gib_hours_requested": 2, "gib_hours_limit": 8, "cpu_hours": 1, "gpu_hours": 2}
        | {"hours_asleep": 3, "oom_deaths": 1, "pod_hours_limit_only": 0, "memory_peak": GIB, "pods_measured": 1}
    ]


@pytest.mark.parametrize(
    ("since", "until", "hours", "deaths"),
    [(0, 9, 0, 0), (0, 10.5, 0.5, 0), (10.5, 11.75, 1.25, 0), (11, 12, 1, 0), (12, 13, 0, 1), (13, 14, 0, 0)],
)
async def test_a_pod_is_cut_at_the_windows_edges_and_its_death_falls_in_one_window(
    gateway, since, until, hours, deaths
):
    await gateway.add(POD, replace(END, cause="oom_killed"))
    total = (await gateway.report(since, until))["total"]
    assert (total["pod_hours"], total["gib_hours_limit"], total["oom_deaths"]) == (hours, 4 * hours, deaths)


async def test_two_replicas_that_report_a_resize_count_it_once(gateway, tmp_path):
    other, first = Gateway(tmp_path), replace(POD, seen=10 * HOUR, is_open=True)
    larger = replace(first, began=11 * HOUR, seen=11 * HOUR, resources=replace(HELD, memory_limit=8 * GIB))
    await gateway.add(first, larger)
    await other.add(replace(first, seen=10.5 * HOUR), replace(larger, began=11 * HOUR + 1, seen=11 * HOUR + 1))
    await gateway.add(END)
    await other.add(replace(larger, seen=13 * HOUR), replace(larger, seen=14 * HOUR, is_open=False, peak=GIB))
    total = (await other.report())["total"]
    assert (total["pod_hours"], total["gib_hours_limit"], total["memory_peak"]) == (2, 4 + 8, GIB)


async def test_an_open_span_counts_until_now_only_while_something_vouches_for_it(gateway):
    await gateway.add(replace(POD, is_open=True), replace(POD, pod=ASLEEP, kernel="k2", is_open=True))
    assert await gateway.total("pod_hours", now=12.02) == 2.02
    assert await gateway.total("pod_hours", now=20) == 2
    total = (await gateway.report(now=20, going_on={("k1", "ada-1"), ("k2", sleep_key(10.0 * HOUR))}))["total"]
    assert (total["pod_hours"], total["hours_asleep"]) == (10, 10)
    await gateway.add(replace(END, time=15 * HOUR, cause="orphaned"))
    assert await gateway.total("pod_hours", now=15.01) == 5


async def test_totals_outlast_history_limit(tmp_path):
    gateway = Gateway(tmp_path, limit=2)
    for number in range(5):
        await gateway.add(replace(POD, pod=f"p{number}"), replace(END, pod=f"p{number}"))
    assert len(await gateway.history.read(0, None, None, 10)) == 2
    assert await gateway.total("pod_hours") == 10


async def test_past_their_own_bound_the_oldest_go_and_the_report_says_from_when_it_is_whole(gateway, monkeypatch):
    monkeypatch.setattr(spans, "MAX_SPANS", 2)
    for hour in range(4):
        await gateway.add(replace(POD, pod=f"p{hour}", began=hour * HOUR, seen=(hour + 1) * HOUR))
    report = await gateway.report()
    assert (report["total"]["pod_hours"], report["recorded_since"]) == (2, 2 * HOUR)


async def test_schema_1s_records_are_counted_before_any_is_trimmed(tmp_path):
    gateway = Gateway(tmp_path, limit=1)
    store(
        gateway,
        1,
        replace(END, event="suspend", cause="culled"),
        replace(END, event="wake", cause="woken", time=15 * HOUR, pod="ada-2", age=1),
        replace(END, cause="oom_killed", time=16 * HOUR, pod="ada-2", age=HOUR),
        replace(END, event="forget", time=17 * HOUR, pod="ada-2", node="", age=None),
        replace(END, cause="launch_failed", kernel="k2", pod="never-scheduled", node=""),
    )
    await gateway.add(replace(END, kernel="k3", event="forget"))
    total = (await gateway.report(since=1))["total"]
    keys = "pod_hours", "pod_hours_limit_only", "gib_hours_limit", "hours_asleep", "oom_deaths"
    assert [total[key] for key in keys] == [3, 3, 12, 4, 1]


async def test_records_that_schema_2_had_yet_to_count_are_counted_once(gateway):
    woken = replace(END, event="wake", cause="woken", time=16 * HOUR, pod="zoe-2", age=1)
    store(gateway, 2, woken, replace(END, time=18 * HOUR, pod="zoe-2"))
    for _ in range(3):  # before the write that migrates the file, after it, and after another
        total = (await gateway.report())["total"]
        assert [total[key] for key in ("pod_hours", "gib_hours_requested", "hours_asleep", "oom_deaths")] == [
            4,
            2,
            4,
            1,
        ]
        await gateway.add(replace(END, event="refused"))


async def test_the_suggestion_leaves_out_the_rare_runaway(gateway):
    for number, peak in enumerate([100] * 10 + [1000] * 9 + [8192]):
        await gateway.add(replace(POD, pod=f"p{number}", peak=peak * MIB))
    [row] = (await gateway.report(by=GroupBy.KERNELSPEC))["rows"]
    assert (row["suggested_request"], row["suggested_limit"], row["memory_peak"]) == (128 * MIB, 1536 * MIB, 8 * GIB)


async def test_with_no_history_nothing_is_written(tmp_path):
    gateway = Gateway(tmp_path, limit=0)
    await gateway.add(POD, END)
    assert ((await gateway.report())["recorded_since"], list(tmp_path.iterdir())) == (None, [])


async def test_a_locked_file_gives_an_error_and_no_stale_total(gateway, monkeypatch):
    monkeypatch.setattr(database, "READ_LOCK_WAIT", 0.01)
    monkeypatch.setattr("eg_proxies.telemetry.history.QUIET_LOCK", 0)
    await gateway.add(POD)
    with closing(sqlite3.connect(gateway.file, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        gateway.history.add_span(replace(POD, pod="ada-2"))
        with pytest.raises(HistoryError, match="locked or slow"):
            await gateway.report()
    await gateway.history._written(60)
    assert await gateway.total("pod_hours") == 4


async def test_a_pod_that_vanished_unwatched_counts_until_it_was_last_seen(gateway):
    await gateway.add(replace(POD, is_open=True), replace(END, time=50 * HOUR, cause="deleted", node="", age=None))
    assert await gateway.total("pod_hours") == 2


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("version", range(2, schema.VERSION + 1))
async def test_each_schema_with_spans_is_read_whole(gateway, version, is_written):
    store(gateway, version)
    if is_written:
        await gateway.add(replace(POD, user="Zoë", pod="zoe-1"))
    assert [record.cause for record in await gateway.history.read(0, None, None, 9)] == ["oom_killed", "quota"]
    assert (await gateway.report())["rows"] == [
        {"user": "Zoë", "pod_hours": 2, "gib_hours_requested": 2, "gib_hours_limit": 8, "cpu_hours": 1, "gpu_hours": 2}
        | {"hours_asleep": 3, "oom_deaths": 1, "pod_hours_limit_only": 0, "memory_peak": 4 * GIB, "pods_measured": 1}
    ]
