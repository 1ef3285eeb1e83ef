"""How `usage` prints a report, and reads its window."""

import csv
import io
from datetime import datetime, timezone

import pytest

from eg_proxies.telemetry.usage import GroupBy, Totals, UsageQuery, read_window, report

from ..commands import cli

DAY, MIB = 86400, 2**20
NOW = datetime(2026, 10, 1, tzinfo=timezone.utc).timestamp()


def reported(by, groups, begins=0):
    return report(UsageQuery(DAY, 2 * DAY, by, NOW), groups, begins)


def test_the_table(server):
    large = Totals(40, 10, 80, 4, 2, 100, 1, peaks=[100 * MIB, 300 * MIB, 2048 * MIB])
    server.body = reported(
        GroupBy.KERNELSPEC, {"r": Totals(0.0125, pod_hours_limit_only=0.0125), "py": large}, 1.5 * DAY
    )
    lines = [
        " ".join(line.split()) for line in cli("usage", "--by", "Kernelspec", "--url", server.url).stdout.splitlines()
    ]
    assert lines == [
        "From 1970-01-02 00:00:00 to 1970-01-03 00:00:00 UTC",
        "KERNELSPEC POD-H GiB-H REQUESTED GiB-H LIMIT CPU-H GPU-H H ASLEEP OOM DEATHS PEAK SUGGESTED REQUEST "
        "SUGGESTED LIMIT",
        f"py 40.0 {'█' * 20} 10.0 80.0 4.0 2.0 100.0 1 2Gi 320Mi 3Gi",
        "r 0.0125 █ 0 0 0 0 0 0 - - -",
        "(total) 40.0 10.0 80.0 4.0 2.0 100.0 1 2Gi - -",
        "The totals go back to 1970-01-02 12:00:00 UTC, so the window is not covered in full.",
        "For 0.0125 pod-hours only the limit was recorded, and no request, CPU, GPU or peak.",
    ]


@pytest.mark.parametrize(
    ("user", "cell"),
    [
        ('Zoë, "the" first; =1', 'Zoë, "the" first; =1'),
        *((name, f"'{name}") for name in ("=1+1", "+1", "-", "@SUM(A1)", "007", "1e3", " =1", "'a")),
        ("\t=1", r"'\t=1"),
        ("a\r\n=1\x1b", r"a\r\n=1\x1b"),
    ],
)
def test_in_csv_a_username_stays_text(server, user, cell):
    server.body = reported(GroupBy.USER, {user: Totals(1.5)})
    result = cli("usage", "--csv", "--url", server.url)
    [row] = csv.DictReader(io.StringIO(result.stdout))
    assert (row["user"], row["pod_hours"], row["memory_peak"]) == (cell, "1.5", "")
    assert "go back to 1970-01-01 00:00:00 UTC." in result.stderr


@pytest.mark.parametrize(
    "typed",
    ["30d", " 30 days ago", "2026-09-01", "2026-09-01 00:00:00", "2026-09-01T00:00Z", "2026-09-01T02:00+02:00",
     "2026-09-01 00:00:00 UTC", f"{NOW - 30 * DAY:.0f}"],
)  # fmt: skip
def test_spellings_of_one_moment(typed):
    assert read_window(typed, None, NOW) == (NOW - 30 * DAY, NOW)
    assert read_window("1y", typed, NOW) == (NOW - 365 * DAY, NOW - 30 * DAY)


def test_a_window_ends_now_at_the_latest():
    assert read_window("1d", "2030-01-01", NOW) == (NOW - DAY, NOW)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--since", "01/09/2026"], "--since '01/09/2026' is neither a date nor a length of time"),
        (["--until", "2026-02-30"], "--until '2026-02-30' is not a date"),
        (["--since", "20260901"], "could be a date or a number of seconds"),
        (["--since", "1d", "--until", "2d"], "The window is empty"),
        (["--since", "9999-12-31"], "'9999-12-31' lies after now"),
        (["--since", "9999-12-31T23:59-12:00"], "lies after now"),
        (["--json", "--csv"], "not both"),
    ],
)
def test_bad_options_send_nothing(server, options, cause):
    result = cli("usage", "--url", server.url, *options)
    assert (result.exit_code, server.asked) == (1, [])
    assert cause in result.stderr
