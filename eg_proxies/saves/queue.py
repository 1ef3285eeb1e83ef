"""Lets a few saves run at a time, so that each ends in time on a store that all of them together would swamp.

Users take turns, and none holds the last place. A drain cannot wait, since its pod ends anyway. So drains have more
places, which no other save can take, and no other save begins while one of them runs.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

DRAIN_FACTOR = 4  # a drain that begins at once keeps its small values, however slow the store is


class _Lane:
    def __init__(self) -> None:
        self.running: Counter[str] = Counter()  # by user
        self.waiting: dict[str, list[asyncio.Event]] = {}  # by user, in the order of their turns

    def admit(self, places: float) -> None:
        while self.waiting and self.running.total() < places:
            user = min(self.waiting, key=self.running.__getitem__)
            if self.running[user] >= max(1, places - 1):
                return
            first, *rest = self.waiting.pop(user)
            if rest:
                self.waiting[user] = rest
            self.running[user] += 1
            first.set()

    def leave(self, user: str, admitted: asyncio.Event) -> None:
        if admitted.is_set():
            self.running -= Counter([user])
        else:
            self.waiting[user].remove(admitted)
            if not self.waiting[user]:
                del self.waiting[user]


class SaveQueue:
    def __init__(self, places: int) -> None:
        self.places = places  # 0 is no bound
        self._drains, self._others = _Lane(), _Lane()

    @asynccontextmanager
    async def turn(self, user: str, *, is_drain: bool) -> AsyncIterator[None]:
        """Wait for a place, and hold it for the block."""
        lane, admitted = self._drains if is_drain else self._others, asyncio.Event()
        lane.waiting.setdefault(user, []).append(admitted)
        try:
            self._admit()
            await admitted.wait()
            yield
        finally:
            lane.leave(user, admitted)
            self._admit()

    def _admit(self) -> None:
        places = self.places or math.inf
        self._drains.admit(DRAIN_FACTOR * places)
        if not self._drains.running:
            self._others.admit(places)
