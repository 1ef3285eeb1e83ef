"""Aliases for annotations."""

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Clock = Callable[[], float]  # seconds since the epoch
