"""What a launch needs of the warm pool, which `eg_proxies/pool` provides."""

from typing import Protocol

from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.shortage import Shortage
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.types import Json

GIVE_WAY_EVERY = 2.0  # how often one launch asks, which leaves the last deletions time to free their room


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
