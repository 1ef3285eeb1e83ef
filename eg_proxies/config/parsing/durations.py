"""Lengths of time and points in time, as people type them and read them."""

import re
from datetime import datetime, timezone

from eg_proxies.config.parsing.scalars import NUMBER, OFF, tidy

YEAR = 365 * 86400
LONGEST = 100 * YEAR

_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
        ("y yr yrs year years", YEAR),
    )
    for name in names.split()
}
_PART = re.compile(rf"({NUMBER})\s*([a-z]+)\s*(?:and\s+)?")
_ISO = re.compile(r"p((?:[0-9.]+[ywd])*)(?:t((?:[0-9.]+[hms])+))?")
_MOMENTS = "Write a date like 2026-09-01, a time like 2026-09-01T08:00, or how long ago, like 30d"


def parse_duration(value: object) -> float:
    """Seconds, with 0 for "off"."""
    text = tidy(value)
    if text in OFF:
        return 0.0
    negative = text.startswith("-")
    text = text.removeprefix("-")
    if iso := _ISO.fullmatch(text):
        text = iso[1] + (iso[2] or "")
    if re.fullmatch(NUMBER, text):
        text += "s"
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError("is not a length of time. Write it like 90s, 15m, 2h or never")
    seconds: float = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if negative or seconds > LONGEST:
        raise ValueError(f"is outside the range of 0 to {LONGEST // YEAR} years. Write it like 90s, 15m, 2h or never")
    return seconds


def duration_label(seconds: float) -> str:
    """The two largest units: 45 s, 15 min, 1 h 30 min."""
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    left = round(seconds)
    parts: list[str] = []
    for name, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip()


def parse_moment(value: object, now: float) -> float:
    """Seconds since the epoch. A time that names no zone is in UTC."""
    text = tidy(value)
    if re.match(r"[0-9]{4}-", text):
        try:
            moment = datetime.fromisoformat(re.sub(r"\s*(Z|UTC)$", "+00:00", text.upper()))
        except ValueError:
            raise ValueError(f"is not a date. {_MOMENTS}") from None
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    if re.fullmatch(r"[0-9]{10}(\.[0-9]+)?", text):  # as the JSON gives times
        return float(text)
    if re.fullmatch(r"20[0-9]{2}([0-9]{2}){0,2}", text):
        raise ValueError(f"could be a date or a number of seconds. {_MOMENTS}")
    try:
        return now - parse_duration("0" if text == "now" else text.removesuffix("ago"))
    except ValueError:
        raise ValueError(f"is neither a date nor a length of time. {_MOMENTS}") from None


def moment_label(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M:%S}"
