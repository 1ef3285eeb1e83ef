"""`eg-proxies usage`."""

import csv
import sys
import time
from typing import Annotated

import typer

from eg_proxies.cli.client import AdminToken, Client, Token, Url
from eg_proxies.cli.history import WHY_SHORT
from eg_proxies.cli.terminal import AsJson, memory_cell, plain, print_json, print_table, say
from eg_proxies.config.parsing.durations import moment_label
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.telemetry.usage import USUAL_WINDOW, GroupBy, read_window

BAR_WIDTH = 20

_HOURS = {
    "gib_hours_requested": "GiB-H REQUESTED",
    "gib_hours_limit": "GiB-H LIMIT",
    "cpu_hours": "CPU-H",
    "gpu_hours": "GPU-H",
    "hours_asleep": "H ASLEEP",
}
_SUGGESTIONS = {"suggested_request": "SUGGESTED REQUEST", "suggested_limit": "SUGGESTED LIMIT"}
_TIME = "a date or a time in UTC, such as 2026-09-01, or how long ago, such as 30d"


def usage(
    since: Annotated[str, typer.Option(metavar="TIME", help=f"The window's beginning: {_TIME}.")] = USUAL_WINDOW,
    until: Annotated[str, typer.Option(metavar="TIME", help="Its end, written in the same way.")] = "now",
    by: Annotated[GroupBy, typer.Option(case_sensitive=False, help="What each row adds up.")] = GroupBy.USER,
    url: Url = None,
    token: Token = "",
    admin_token: AdminToken = "",
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show what kernels held over a window of time, by user or by kernelspec."""
    if as_json and as_csv:
        raise Refusal("Give --json or --csv, but not both.")
    read_window(since, until, time.time())
    report = Client(url, token, admin_token).object("usage", {"since": since, "until": until, "by": by.value}, "rows")
    if as_json:
        print_json(report)
        return
    if as_csv:
        _print_csv(report)
    else:
        _print_table(report)
    for note in _notes(report):
        say(note, err=as_csv)


def _print_table(report: Json) -> None:
    by, rows = report["by"], report["rows"]
    say(f"From {moment_label(report['since'])} to {moment_label(report['until'])} UTC")
    if not rows:
        say("No usage in this window.")
        return
    most, suggestions = max(row["pod_hours"] for row in rows), _SUGGESTIONS if by == GroupBy.KERNELSPEC else {}

    def cells(name: str, row: Json, bar: str) -> list[str]:
        hours = [_hours(row[key]) for key in _HOURS]
        sizes = [memory_cell(row.get(key)) for key in ("memory_peak", *suggestions)]
        return [name, _hours(row["pod_hours"]), bar or " ", *hours, str(row["oom_deaths"]), *sizes]

    print_table(
        (by.upper(), "POD-H", " ", *_HOURS.values(), "OOM DEATHS", "PEAK", *suggestions.values()),
        [*(cells(row[by], row, _bar(row["pod_hours"], most)) for row in rows), cells("(total)", report["total"], "")],
    )


def _print_csv(report: Json) -> None:
    by = report["by"]
    columns = [by, *report["total"], *(_SUGGESTIONS if by == GroupBy.KERNELSPEC else ())]
    writer = csv.DictWriter(sys.stdout, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {by: _as_text(row[by])} for row in report["rows"])


def _as_text(name: str) -> str:
    """A spreadsheet would run `=1+1` as a formula, and turn `007` into 7. An apostrophe tells it not to."""
    return plain(name) if not name or name[0].isalpha() else f"'{plain(name)}"


def _notes(report: Json) -> list[str]:
    if (begins := report["recorded_since"]) is None:
        return [f"No usage has been recorded. With history_limit 0 none is. {WHY_SHORT}"]
    is_short = begins > report["since"]
    notes = [f"The totals go back to {moment_label(begins)} UTC{', so the window is not covered in full' * is_short}."]
    if hours := report["total"]["pod_hours_limit_only"]:
        notes.append(f"For {_hours(hours)} pod-hours only the limit was recorded, and no request, CPU, GPU or peak.")
    return notes


def _hours(hours: float) -> str:
    """A pod that has run for a minute must not show as 0."""
    return f"{hours:.1f}" if hours >= 1 else f"{hours:.4f}".rstrip("0").rstrip(".")


def _bar(hours: float, most: float) -> str:
    return "█" * max(1, round(BAR_WIDTH * hours / most)) if hours else ""
