"""Points in time as people type them: a date, a date and a time, or how long ago."""

import re
from datetime import datetime, timezone

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import tidy

_EXAMPLES = "Write a date like 2026-09-01, a time like 2026-09-01T08:00, or how long ago, like 30d"


def parse_moment(value: object, now: float) -> float:
    """Seconds since the epoch. A time that names no zone is in UTC."""
    text = tidy(value)
    if re.match(r"[0-9]{4}-", text):
        try:
            moment = datetime.fromisoformat(re.sub(r"\s*(Z|UTC)$", "+00:00", text.upper()))
        except ValueError:
            raise ValueError(f"is not a date. {_EXAMPLES}") from None
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    if re.fullmatch(r"[0-9]{10}(\.[0-9]+)?", text):  # as the JSON gives times
        return float(text)
    if re.fullmatch(r"20[0-9]{2}([0-9]{2}){0,2}", text):
        raise ValueError(f"could be a date or a number of seconds. {_EXAMPLES}")
    try:
        return now - parse_duration("0" if text == "now" else text.removesuffix("ago"))
    except ValueError:
        raise ValueError(f"is neither a date nor a length of time. {_EXAMPLES}") from None


def moment_label(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M:%S}"
