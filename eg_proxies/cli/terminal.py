"""Printing. Names and messages come from users, so nothing in them may reach the terminal as a command."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.model.errors import quoted

MAX_COLUMN_WIDTH = 64  # which holds any Kubernetes name

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", exists=True, dir_okay=False, help="The gateway's --config file, if it is given one."
    ),
]
Status = Literal["ok", "warning", "problem"]


def plain(text: str) -> str:
    """Control and invisible characters become escapes, such as \\n and \\x1b."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(line: str = "", *, err: bool = False) -> None:
    typer.echo(plain(line), err=err)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Print one line a row and cut nothing off, so that grep works. A very long cell widens only its own row."""
    lines = [[plain(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [
        max(each for each in map(_width, column) if each <= MAX_COLUMN_WIDTH) for column in zip(*lines, strict=True)
    ]
    for line in lines:
        cells = (cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        say(indent + "  ".join(cells).rstrip())


def memory_cell(size: int | None) -> str:
    return memory_text(size) if size else ""


def time_cell(seconds: float | None) -> str:
    return "" if seconds is None else duration_label(max(seconds, 0))


def did_you_mean(option: str, names: Sequence[str]) -> str:
    return f" Did you mean {option} {' or '.join(map(quoted, names))}?" if names else ""


def _width(text: str) -> int:
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


@dataclass(frozen=True)
class Finding:
    """One line of `eg-proxies doctor`."""

    status: Status
    subject: str
    detail: str  # unless ok: the cause, then the remedy
