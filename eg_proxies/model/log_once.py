"""Warnings about what lasts, which would otherwise be logged at every launch or sweep."""

from collections.abc import Callable
from functools import cache, partial
from logging import Logger


def warning_once(log: Logger) -> Callable[[str], None]:
    """A function that logs each message only the first time."""
    return cache(partial(log.warning, "eg-proxies: %s"))
