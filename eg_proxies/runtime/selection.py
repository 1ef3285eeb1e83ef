"""What an operator types to pick kernels and to tell their users why. The command and the gateway both check it."""

import difflib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import tidy
from eg_proxies.kernel.states import Phase
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import State

STATES = tuple(each.value for each in (*State, *Phase) if each is not State.ENDED)
LONGEST_MESSAGE = 500
INCOMPLETE_HEADER = "X-EG-Proxies-Incomplete"  # on a listing, it says why other replicas' kernels are missing


@dataclass(frozen=True)
class KernelFilter:
    """It matches the rows of the listing."""

    user: str | None = None
    kernelspec: str | None = None
    state: str | None = None
    idle_for: float | None = None
    node: str | None = None

    @classmethod
    def read(cls, typed: Mapping[str, str]) -> "KernelFilter":
        """An empty value is refused, since a shell variable that is unset must not select every kernel."""
        values: Json = {}
        for name, text in typed.items():
            option = f"--{name.replace('_', '-')}"
            if not text.strip():
                raise Refusal(f"{option} is empty. Give it a value, or leave it out.")
            try:
                values[name] = _PARSERS[name](text)
            except ValueError as error:
                raise Refusal(f"{option} {quoted(text)} {error}.") from None
        return cls(**values)

    def matches(self, row: Json) -> bool:
        if self.idle_for is not None and (row["busy"] or row["idle"] < self.idle_for):
            return False
        return (
            self.user in (None, row["user"])
            and self.kernelspec in (None, row["kernelspec"].lower())
            and self.state in (None, row["state"])
            and self.node in (None, row["node"])
        )


def read_message(typed: str) -> str:
    """One line of plain text, which cannot colour or rewrite the notice that it is part of."""
    if len(typed) > LONGEST_MESSAGE:
        raise Refusal(f"The message has {len(typed):,} characters, and may have {LONGEST_MESSAGE}.")
    return "".join("?" if unicodedata.category(each) in ("Cc", "Cs") else each for each in " ".join(typed.split()))


def near_names(typed: str, names: Iterable[str]) -> list[str]:
    """Usernames are matched exactly, so these are offered when one is not found."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFKC", name[:100]).strip().casefold()

    others = sorted(set(names) - {typed})
    near = difflib.get_close_matches(folded(typed), set(map(folded, others)), cutoff=0.75)
    return [name for key in near for name in others if folded(name) == key][:3]


def _parse_state(text: str) -> str:
    state = State.SUSPENDED.value if tidy(text) in ("asleep", "sleeping") else tidy(text)
    if state not in STATES:
        raise ValueError(f"is not one of {', '.join(STATES)}")
    return state


def _parse_idle(text: str) -> float:
    """As a setting, "never" means 0, which here would select every kernel that is not busy."""
    if not any(map(str.isdigit, text)):
        raise ValueError("is not a length of time. Write it like 90s, 15m or 2h")
    return parse_duration(text)


def _parse_name(text: str) -> str:
    return text.strip().lower().removeprefix("node/")


_PARSERS: dict[str, Callable[[str], object]] = {
    "user": str,
    "kernelspec": _parse_name,
    "state": _parse_state,
    "idle_for": _parse_idle,
    "node": _parse_name,
}
FILTERS = tuple(_PARSERS)
