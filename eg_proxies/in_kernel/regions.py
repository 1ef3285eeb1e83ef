"""Memory that values share, whichever library they belong to."""

from __future__ import annotations

from typing import Any, Iterable


class Regions:
    """One save's. Every value is pickled before `merge`, and again after it."""

    def __init__(self) -> None:
        self.user: Any = None  # on whose behalf the next value is pickled
        self.changed: list[tuple[Any, str]] = []  # each user, and what one of its values comes back without

    def merge(self, met: Iterable[object]) -> Iterable[tuple[object, list[Any], int]]:
        """Each region, with its users and its size."""
        return ()
