"""All of one gateway's warm pools, as its launcher sees them: a source of pods, which gives way to users' own."""

import asyncio
import math
from collections.abc import Iterable

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.deletion import delete_unclaimed
from eg_proxies.kube.paths import path
from eg_proxies.kube.shortage import Shortage
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.warm_pods import HeldPod
from eg_proxies.manifests.names import INSTALLATION_LABEL, POOL_LABEL
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.types import Json
from eg_proxies.pool.pool import Planner, WarmPool
from eg_proxies.pool.pool_plan import PoolPlan
from eg_proxies.pool.waiting_pod import Cluster

LIST_EVERY = 1.0  # however many launches ask


class WarmPools:
    """The pools, by kernelspec.

    With no `planner` it keeps none, as in a program whose event loop runs only during its own calls.
    """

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


class GivingWay:
    """Deletes waiting pods whose room a user's pod needs. Other replicas' go too, as they never hear of that launch."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = asyncio.Lock()  # so that each launch gets pods of its own
        self._listed: list[Json] = []
        self._listed_at = -math.inf

    async def delete_for(self, shortage: Shortage, pools: Iterable[PoolPlan]) -> bool:
        """Delete as many as ease the shortage.

        Returns whether it found any to delete. Their own pool backs off, as whenever it loses a pod.
        """
        cluster = self._cluster
        try:
            async with self._lock:
                if cluster.launcher.clock() - self._listed_at >= LIST_EVERY:
                    self._listed, self._listed_at = await self._list(pools), cluster.launcher.clock()
                chosen = {pod["metadata"]["uid"]: pod["metadata"] for pod in shortage.eased_without(self._listed)}
                self._listed = [pod for pod in self._listed if pod["metadata"]["uid"] not in chosen]
            if chosen:
                names, lacks = ", ".join(each["name"] for each in chosen.values()), ", ".join(shortage.amounts)
                cluster.log.info("eg-proxies deletes waiting pods, since a kernel lacks room in %s: %s", lacks, names)
            await asyncio.gather(*(delete_unclaimed(cluster.api, metadata) for metadata in chosen.values()))
        except ApiError as error:  # the launch asks again
            cluster.log.debug("eg-proxies could not make the warm pool give way: %s", error)
            return False
        return bool(chosen)

    async def _list(self, pools: Iterable[PoolPlan]) -> list[Json]:
        """List the waiting pods. The newest come first, which may still be starting."""
        pods = []
        for namespace, installation in sorted({(each.namespace, self._cluster.installation(each)) for each in pools}):
            selector = f"{POOL_LABEL},{INSTALLATION_LABEL}={installation}"
            pods += await self._cluster.api.items(path("pods", namespace), selector)
        present = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return sorted(present, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
