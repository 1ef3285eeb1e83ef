"""The `%kernel` lines that a user can type in a cell, and the operator's bounds on them."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from eg_proxies.config.choices import may_choose
from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.quantities import memory_text, parse_memory
from eg_proxies.config.policy import ResourceLimits, check_idle_timeout, memory_ceiling_name, with_limit
from eg_proxies.config.precedence import Settings
from eg_proxies.model.errors import Refusal, quoted

T = TypeVar("T")

USAGE = "The commands are `%kernel`, `%kernel memory 4Gi`, `%kernel idle 12h` and `%kernel sleep`."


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
    pass


Command = Show | SetMemory | SetIdle | Sleep


def parse_command(words: list[str]) -> Command:
    """`words` follow `%kernel`. Raises a Refusal."""
    name, *rest = " ".join(words).replace("=", " ").split() or [""]
    match name.lower(), " ".join(rest):
        case ("" | "help" | "?" | "--help" | "status" | "memory" | "idle", ""):
            return Show()
        case "sleep", "":
            return Sleep()
        case "sleep", _:
            raise Refusal(
                "%kernel sleep takes no value. To sleep after some idle time, write it like `%kernel idle 2h`."
            )
        case "memory", value:
            return SetMemory(_parsed("memory", value, parse_memory))
        case "idle", value:
            return SetIdle(_parsed("idle", value, parse_duration))
    close = difflib.get_close_matches(name.lower(), ("memory", "idle", "sleep"), n=1)
    raise Refusal(f"%kernel has no command {quoted(name)}.{f' Did you mean {close[0]}?' if close else ''} {USAGE}")


def check_memory(limit: int, memory: ResourceLimits, settings: Settings) -> None:
    remedy = "Change to a kernel of another size. If the list has none, ask an operator."
    if not may_choose(settings.kernel.client_may_choose, "memory"):
        raise Refusal(f"The memory limit cannot be changed here, since client_may_choose leaves it out. {remedy}")
    if memory.is_fixed:
        raise Refusal(f"This kernel's memory is fixed by its kernelspec, as that of Spark is. {remedy}")
    if (allowed := with_limit(memory, limit, settings)).ceiling and limit > allowed.ceiling:
        most, name = memory_text(allowed.ceiling), memory_ceiling_name(allowed)
        remedy = f"Ask for {most} or less, or ask an operator for more."
        raise Refusal(f"{memory_text(limit)} is above {name}, {most}. {remedy}")


def check_idle(timeout: float, settings: Settings, gateway_timeout: float) -> None:
    if not may_choose(settings.kernel.client_may_choose, "idle_timeout"):
        raise Refusal(
            "The idle timeout cannot be changed here, since client_may_choose leaves it out. Ask an operator."
        )
    check_idle_timeout("An idle timeout", timeout, settings.kernel, gateway_timeout)


def _parsed(name: str, value: str, parse: Callable[[object], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise Refusal(f"%kernel {name}: {quoted(value)} {error}.") from None
