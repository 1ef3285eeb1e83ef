"""`eg-proxies history`."""

from typing import Annotated

import typer

from eg_proxies.cli.client import AdminToken, Client, Token, Url
from eg_proxies.cli.terminal import AsJson, did_you_mean, memory_cell, print_json, print_table, say, time_cell
from eg_proxies.config.parsing.durations import moment_label, parse_duration
from eg_proxies.model.errors import RECORDED_CAUSES, Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.telemetry.history import MAX_RECORDS, USUAL_RECORDS

WHY_SHORT = "Unless history_path is on a volume, the history lasts only as long as the gateway's pod."


def history(
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="How far back to look, such as 2d.")] = None,
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this KERNEL_USERNAME.")] = None,
    cause: Annotated[
        str | None, typer.Option("--cause", metavar="CAUSE", help=f"Only {', '.join(RECORDED_CAUSES)}.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=MAX_RECORDS, metavar="N", help="Only the newest N.")] = USUAL_RECORDS,
    url: Url = None,
    token: Token = "",
    admin_token: AdminToken = "",
    as_json: AsJson = False,
) -> None:
    """Show why kernels' pods ended, and why starts and wakes failed, oldest first."""
    query = {"since": since and _seconds(since), "user": user, "cause": cause and _cause(cause), "limit": str(limit)}
    client = Client(url, token, admin_token)
    records = client.rows("history", {name: value for name, value in query.items() if value})
    if as_json:
        print_json(records)
    elif records:
        header = ("TIME (UTC)", "USER", "KERNELSPEC", "KERNEL", "POD", "NODE", "EVENT", "CAUSE", "LIMIT", "AGE")
        print_table((*header, "MESSAGE"), map(_record_row, records))
    else:
        say(f"No records.{_why_none(client, user)}")
    if len(records) == limit:
        say(f"These are the newest {limit}, and there may be more. See --limit.", err=True)


def _why_none(client: Client, user: str | None) -> str:
    extent = client.object("history/extent", {"user": user} if user else {}, "oldest")
    if extent["oldest"] is None:
        started = moment_label(extent["gateway_started"])
        return f" The history is empty, and this gateway has kept it since {started} UTC. {WHY_SHORT}"
    hint = did_you_mean("--user", extent["near_users"])
    return f" The history goes back to {moment_label(extent['oldest'])} UTC.{hint}"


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
        moment_label(record["time"]),
        *(record[key] for key in ("user", "kernelspec", "kernel", "pod", "node", "event", "cause")),
        memory_cell(record["limit"]),
        time_cell(record["age"]),
        record["message"],
    ]
