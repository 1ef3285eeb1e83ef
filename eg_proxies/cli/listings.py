"""`eg-proxies history` and `eg-proxies kernels`."""

from datetime import datetime, timezone
from typing import Annotated

import typer

from eg_proxies.cli.client import Token, Url, fetch
from eg_proxies.cli.terminal import AsJson, print_json, print_table, say
from eg_proxies.config.parsing.durations import duration_label, parse_duration
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.model.causes import RECORDED_CAUSES
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.telemetry.history import MAX_RECORDS, USUAL_RECORDS


def history(
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="How far back to look, such as 2d.")] = None,
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this KERNEL_USERNAME.")] = None,
    cause: Annotated[
        str | None, typer.Option("--cause", metavar="CAUSE", help=f"Only {', '.join(RECORDED_CAUSES)}.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=MAX_RECORDS, metavar="N", help="Only the newest N.")] = USUAL_RECORDS,
    url: Url = None,
    token: Token = "",
    as_json: AsJson = False,
) -> None:
    """Show why kernels' pods ended, oldest first."""
    query = {"since": since and _seconds(since), "user": user, "cause": cause and _cause(cause), "limit": str(limit)}
    records = fetch("history", url, token, {name: value for name, value in query.items() if value})
    if as_json:
        print_json(records)
    elif records:
        header = ("TIME (UTC)", "USER", "KERNELSPEC", "KERNEL", "POD", "NODE", "EVENT", "CAUSE", "LIMIT", "AGE")
        print_table((*header, "MESSAGE"), map(_record_row, records))
    else:
        say("No records.")
    if len(records) == limit:
        say(f"These are the newest {limit}, and there may be more. See --limit.", err=True)


def kernels(url: Url = None, token: Token = "", as_json: AsJson = False) -> None:
    """Show a gateway's managed kernels, and the time left to each."""
    found = fetch("kernels", url, token, {})
    if as_json:
        print_json(found)
    elif found:
        header = ("USER", "KERNELSPEC", "KERNEL", "POD", "STATE", "LIMIT", "IDLE", "TIME LEFT", "REASON")
        print_table(header, sorted(map(_kernel_row, found)))
    else:
        say("No managed kernels.")


def _seconds(since: str) -> str:
    try:
        seconds = parse_duration(since)
    except ValueError as error:
        raise Refusal(f"--since {quoted(since)} {error}.") from None
    return f"{seconds:f}" if seconds else ""


def _cause(typed: str) -> str:
    """A misspelt cause would find no records, which reads as good news. Kubernetes' own `OOMKilled` counts."""
    for cause in RECORDED_CAUSES:
        if cause.replace("_", "") == "".join(filter(str.isalpha, typed.lower())):
            return cause
    raise Refusal(f"--cause {quoted(typed)} is not one of {', '.join(RECORDED_CAUSES)}.")


def _record_row(record: Json) -> list[str]:
    return [
        f"{datetime.fromtimestamp(record['time'], timezone.utc):%Y-%m-%d %H:%M:%S}",
        *(record[key] for key in ("user", "kernelspec", "kernel", "pod", "node", "event", "cause")),
        _memory(record["limit"]),
        _time(record["age"]),
        record["message"],
    ]


def _kernel_row(kernel: Json) -> list[str]:
    return [
        *(kernel[key] or "" for key in ("user", "kernelspec", "id", "pod", "state")),
        _memory(kernel["limit"]),
        "busy" if kernel["busy"] else _time(kernel["idle"]),
        _time(kernel["time_left"]),
        kernel["reason"] or (f"Not culled: {kernel['kept_by']}." if kernel.get("kept_by") else ""),
    ]


def _memory(size: int | None) -> str:
    return memory_text(size) if size else ""


def _time(seconds: float | None) -> str:
    return "" if seconds is None else duration_label(max(seconds, 0))
