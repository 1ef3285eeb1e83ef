"""Memory that values share, whichever library they belong to."""

from __future__ import annotations

from typing import Iterable


class Regions:
    """One save's. Every value is pickled before `merge`, and again after it."""

    def merge(self) -> Iterable[tuple[object, Iterable[object]]]:
        """Each region, with the objects that stood for parts of it in the first pickles. Later ones hold the region."""
        return ()
