"""What a launch needs of the warm pool, which `eg_proxies/pool` provides."""

import math
from typing import Protocol

from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.shortage import NoRoom, Shortage, in_quota
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Clock, Json

GIVE_WAY_EVERY = 2.0  # how often one launch asks, which leaves the last deletions time to free their room
CONTROLLER_LAG = 4.0  # a quota frees its room, and a new namespace gets its accounts, a moment later


class HeldPod(Protocol):
    """A waiting pod that no other launch can get. `release` must follow."""

    @property
    def name(self) -> str: ...

    async def claim(self, pods: PodCache, footprint: Footprint) -> tuple[Pod, KernelConnection, Json]:
        """Make it that kernel's. The last of the three is its kernel info. Raises a ReplacePodError."""

    def release(self) -> None:
        """Give up the hold. The pod waits on, unless `claim` was called."""


class WarmPods(Protocol):
    def hold(self, plan: Plan, owner: OwnerMetadata) -> HeldPod | None:
        """Set a waiting pod aside for this launch, or return None if it has to create its own."""

    async def give_way(self, shortage: Shortage) -> bool:
        """Delete as many waiting pods as make the room that a user's pod lacks. Returns whether there were any."""


class NoWarmPods:
    def hold(self, plan: Plan, owner: OwnerMetadata) -> None:
        return None

    async def give_way(self, shortage: Shortage) -> bool:
        return False


class QuotaRoom:
    """Has the warm pool make room in a quota, for one launch or one resize."""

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
