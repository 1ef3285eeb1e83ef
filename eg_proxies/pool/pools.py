"""All of one gateway's warm pools, as its launcher sees them."""

import asyncio

from eg_proxies.kube.shortage import Shortage
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.warm_pods import HeldPod
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.pool.giving_way import GivingWay
from eg_proxies.pool.pool import Planner, WarmPool
from eg_proxies.pool.waiting_pod import Cluster


class WarmPools:
    """With no `planner` it keeps none, as in a program whose event loop runs only during its own calls."""

    def __init__(self, cluster: Cluster, planner: Planner | None) -> None:
        self._cluster = cluster
        self._planner = planner
        self.by_kernelspec: dict[str, WarmPool] = {}
        self._giving_way = GivingWay(cluster)

    def keep(self, kernelspec: str) -> WarmPool | None:
        """From now on, that kernelspec's pool follows its settings."""
        name = kernelspec.lower()  # as Jupyter finds it
        if self._planner and name not in self.by_kernelspec:
            self.by_kernelspec[name] = WarmPool(self._cluster, name, self._planner)
        return self.by_kernelspec.get(name)

    def hold(self, plan: Plan, owner: OwnerMetadata) -> HeldPod | None:
        pool = self.keep(plan.kernelspec.name)
        return pool.hold(plan, owner) if pool else None

    async def give_way(self, shortage: Shortage) -> bool:
        return await self._giving_way.delete_for(
            shortage, [pool.plan for pool in self.by_kernelspec.values() if pool.plan]
        )

    async def close(self) -> None:
        self._planner = None
        await asyncio.gather(*(pool.close() for pool in self.by_kernelspec.values()))
