"""Switches, counts and shares as people type them, and the tidying that every typed value gets.

Each parser raises ValueError with a phrase that completes "NAME=value ...".
"""

import re
from decimal import Decimal

LONGEST_VALUE = 64
NUMBER = r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
ON = frozenset({"true", "yes", "on", "y", "1"})
OFF = frozenset({"false", "no", "off", "n", "0", "never", "none", "disabled"})

_PADDING = "\"'\u2018\u2019\u201c\u201d\u200b\ufeff"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # not NFKC, which would read 10² as 102


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def unpadded(value: object) -> str:
    return str(value).strip().strip(_PADDING).strip()


def is_off(value: object) -> bool:
    """For a setting that names something, where `n` or `0` could be the name."""
    return unpadded(value).lower() in ("off", "none", "false")


def tidy(value: object) -> str:
    """Lower-case text without the padding, quotes and wide characters that pasting brings along."""
    text = unpadded(str(value).translate(_FULL_WIDTH)).lower()
    if len(text) > LONGEST_VALUE:
        raise ValueError(f"is longer than {LONGEST_VALUE} characters")
    if "," in text:
        raise ValueError("has a comma, which could mark decimals or thousands. Use a point for decimals, as in 1.5")
    return text


def parse_text(value: object) -> str:
    if isinstance(value, list | dict | bool):
        raise ValueError("is not text")
    return unpadded(value)


def parse_switch(value: object) -> bool:
    text = tidy(value)
    if text not in ON | OFF:
        raise ValueError("is not a switch. Write true or false")
    return text in ON


def parse_count(value: object) -> int:
    """A whole number, with 0 for "off"."""
    text = tidy(value)
    if text in OFF:
        return 0
    if not re.fullmatch(NUMBER, text) or Decimal(text) != int(Decimal(text)) or Decimal(text) > 10**9:
        raise ValueError("is not a whole number from 0 to a billion. Write it like 64")
    return int(Decimal(text))


def parse_share(value: object, when_on: float) -> float:
    """A fraction from 0.9, 90% or 90, with 0 for "off"."""
    text = tidy(value)
    if text in ON | OFF:
        return when_on if text in ON else 0.0
    if match := re.fullmatch(rf"({NUMBER})\s*(%?)", text):
        number = float(match[1])
        share = number / 100 if match[2] or number > 1 else number
        if share < 1:
            return share
    raise ValueError("is not a share below the whole. Write it like 0.9, or off")
