"""Has the warm pool make room in a quota, for one launch or one resize."""

import math

from eg_proxies.kube.shortage import NoRoom, in_quota
from eg_proxies.launch.warm_pods import GIVE_WAY_EVERY, WarmPods
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Clock

CONTROLLER_LAG = 4.0  # a quota frees its room, and a new namespace gets its accounts, a moment later


class QuotaRoom:
    def __init__(self, clock: Clock, pool: WarmPods, namespace: str) -> None:
        self._clock = clock
        self._pool = pool
        self._namespace = namespace
        self._asked_at = self._made_at = -math.inf

    @property
    def is_coming(self) -> bool:
        """Whether waiting pods have been deleted for it, whose room the quota may not show yet."""
        return self._clock() - self._made_at < CONTROLLER_LAG

    async def ask_after(self, refusal: Refusal) -> None:
        if isinstance(refusal, NoRoom) and self._clock() - self._asked_at >= GIVE_WAY_EVERY:
            if (shortage := in_quota(refusal.api_words, self._namespace)) and await self._pool.give_way(shortage):
                self._made_at = self._clock()
            self._asked_at = self._clock()
