"""The `%kernel` lines that a user can type in a cell, and the operator's bounds on them."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.quantities import memory_text, parse_memory
from eg_proxies.config.policy import ResourceLimits, check_idle_timeout, memory_ceiling_name, with_limit
from eg_proxies.config.precedence import Settings
from eg_proxies.model.errors import Refusal, quoted

T = TypeVar("T")

MAGIC = "%kernel"
USAGE = "The commands are `%kernel`, `%kernel memory 4Gi`, `%kernel idle 12h`, `%kernel sleep` and `%kernel restore`."
MAX_LINES = 16  # in one cell
MAX_LINE_LENGTH = 256  # without its comment
MAX_SCANNED = 2**15  # characters of a cell in which commands are looked for
MIN_IDLE = 1.0

_BLANK = " \t\r\f\xa0\ufeff\u200b"
# One token at a time, so that a line inside a string or inside brackets is never taken for a command.
_TOKEN = re.compile(
    rf"^(?P<indent>[{_BLANK}]*){MAGIC}(?![\w-])(?P<words>[^#\n]*)[^\n]*"
    r"|(?P<comment>#[^\n]*)"
    rf"|^[{_BLANK}]*(?P<sign>[!%])[^\n]*"  # a shell command or another magic, whose quotes need not match
    r"""|(?P<quote>\"\"\"|'''|["'`])(?:\\.|(?!(?P=quote)).)*(?:(?P=quote)|\Z)"""
    rf"|\\\r?\n[{_BLANK}]*[!%]?"  # a continued line, on which those two signs are operators
    rf"""|(?P<opens>[(\[{{])|(?P<closes>[)\]}}])|[^{_BLANK}\n#"'`()\[\]{{}}\\]+""",
    re.MULTILINE | re.DOTALL,
)


class Line(NamedTuple):
    words: str  # what follows `%kernel`
    follows_code: bool
    is_indented: bool


@dataclass(frozen=True)
class Show:
    pass


@dataclass(frozen=True)
class SetMemory:
    limit: int


@dataclass(frozen=True)
class SetIdle:
    timeout: float


@dataclass(frozen=True)
class Sleep:
    force: bool = False


@dataclass(frozen=True)
class Restore:
    pass


Command = Show | SetMemory | SetIdle | Sleep | Restore


def split_cell(cell: str) -> tuple[list[Line], str]:
    """Return a cell's `%kernel` lines, and its code with those lines left blank. With no code, that is empty."""
    if MAGIC not in cell or cell.lstrip(_BLANK + "\n").startswith("%%"):
        return [], cell
    lines, code, end, depth, has_code = [], [], 0, 0, False
    scanned = len(cell) if len(cell) <= MAX_SCANNED else cell.rfind("\n", 0, MAX_SCANNED) + 1
    at = 0
    while token := _TOKEN.search(cell, at, scanned):
        at = token.end()
        if depth and token["sign"]:  # inside brackets it is an operator, and the rest of its line is code
            at = token.end("sign")
        elif token["words"] is not None and not depth:
            lines.append(Line(token["words"].strip(_BLANK), has_code, bool(token["indent"])))
            code.append(cell[end : token.start()])
            end = token.end()
        elif not token["comment"]:
            has_code = True
            depth = max(0, depth + bool(token["opens"]) - bool(token["closes"]))
    return lines, "".join([*code, cell[end:]]) if has_code or scanned < len(cell) else ""


def parse_commands(lines: list[Line]) -> list[Command]:
    """Read all of a cell's lines, so that none is carried out if one is wrong. Raises a Refusal."""
    if len(lines) > MAX_LINES:
        raise Refusal(f"This cell has {len(lines)} %kernel lines, and one cell may have {MAX_LINES}.")
    commands = [parse_command(line.words) for line in lines]
    for line, command in zip(lines, commands, strict=True):
        # A limit or a timeout means the same if it is set before the code above it has run.
        if line.follows_code and (line.is_indented or not isinstance(command, SetMemory | SetIdle)):
            what = "This %kernel line cannot follow code, since a cell's %kernel lines run before its code."
            raise Refusal(f"{what} Move it to the top of the cell, or to a cell of its own.")
    return commands


def parse_command(words: str) -> Command:
    """Read what follows `%kernel`. Raises a Refusal."""
    if len(words) > MAX_LINE_LENGTH:
        raise Refusal(f"This %kernel line has {len(words):,} characters, and one may have {MAX_LINE_LENGTH}. {USAGE}")
    name, *rest = words.replace("=", " ").split() or [""]
    match name.lower(), " ".join(rest):
        case ("" | "help" | "?" | "--help" | "status" | "memory" | "idle", ""):
            return Show()
        case "sleep", value if value.lower().lstrip("-") in ("", "force", "f"):
            return Sleep(force=bool(value.lstrip("-")))
        case "sleep", _:
            raise Refusal("%kernel sleep takes only `force`. To sleep after some idle time, write `%kernel idle 2h`.")
        case "restore", "":
            return Restore()
        case "restore", _:
            raise Refusal("%kernel restore takes no value. It brings back all that a wake has left out.")
        case "memory", value:
            return SetMemory(_parsed("memory", value, parse_memory))
        case "idle", value:
            return SetIdle(_parsed("idle", value, _parse_idle))
    close = difflib.get_close_matches(name.lower(), ("memory", "idle", "sleep", "restore"), n=1)
    raise Refusal(f"%kernel has no command {quoted(name)}.{f' Did you mean {close[0]}?' if close else ''} {USAGE}")


def check_memory(limit: int, memory: ResourceLimits, settings: Settings) -> None:
    remedy = "Change to a kernel of another size. If the list has none, ask an operator."
    if "memory" not in settings.kernel.client_may_choose:
        why = "The memory limit cannot be changed here, since client_may_choose leaves it out."
    elif memory.is_fixed:
        why = "This kernel's memory is fixed by its kernelspec, as that of Spark is."
    elif (allowed := with_limit(memory, limit, settings)).ceiling and limit > allowed.ceiling:
        most = memory_text(allowed.ceiling)
        why = f"{memory_text(limit)} is above {memory_ceiling_name(allowed)}, {most}."
        remedy = f"Ask for {most} or less, or ask an operator for more."
    else:
        return
    raise Refusal(f"{why} {remedy}", to_operator=True)


def check_idle(timeout: float, settings: Settings, gateway_timeout: float) -> None:
    if "idle_timeout" not in settings.kernel.client_may_choose:
        why = "The idle timeout cannot be changed here, since client_may_choose leaves it out."
        raise Refusal(f"{why} Ask an operator.", to_operator=True)
    check_idle_timeout("An idle timeout", timeout, settings.kernel, gateway_timeout)


def _parse_idle(value: object) -> float:
    """A bare number is seconds in a setting, where a person in a notebook may well mean minutes or hours."""
    seconds = parse_duration(value)
    if seconds and not any(map(str.isalpha, str(value))):
        raise ValueError(f"has no unit. Write it like {value}s, {value}m or {value}h")
    if 0 < seconds < MIN_IDLE:
        raise ValueError("is less than a second. To sleep now, run `%kernel sleep`")
    return seconds


def _parsed(name: str, value: str, parse: Callable[[object], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise Refusal(f"%kernel {name}: {quoted(value)} {error}.") from None
