"""All of one gateway's warm pools, as its launcher sees them."""

import asyncio
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.shortage import Shortage
from eg_proxies.kube.waiting_pods import delete_unclaimed
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.warm_pods import HeldPod
from eg_proxies.manifests.names import INSTALLATION_LABEL, POOL_LABEL
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.pool.pool import Planner, WarmPool
from eg_proxies.pool.waiting_pod import Cluster

GIVE_WAY_EVERY = 1.0  # for one shortage, however many launches meet it


class WarmPools:
    """With no `planner` it keeps none, as in a program whose event loop runs only during its own calls."""

    def __init__(self, cluster: Cluster, planner: Planner | None) -> None:
        self._cluster = cluster
        self._planner = planner
        self._pools: dict[str, WarmPool] = {}
        self._giving_way: dict[Shortage, asyncio.Task[bool]] = {}

    def keep(self, kernelspec: str) -> WarmPool | None:
        """From now on, that kernelspec's pool follows its settings."""
        name = kernelspec.lower()  # as Jupyter finds it
        if self._planner and name not in self._pools:
            self._pools[name] = WarmPool(self._cluster, name, self._planner)
        return self._pools.get(name)

    def hold(self, plan: Plan, owner: OwnerMetadata) -> HeldPod | None:
        pool = self.keep(plan.kernelspec.name) if plan.settings.kernel.warm_pool else None
        return pool.hold(plan, owner) if pool else None

    async def give_way(self, shortage: Shortage) -> bool:
        """Other replicas' pods go too, since those never hear of this launch. Each pool pauses when it loses a pod."""
        if shortage not in self._giving_way:
            task = self._giving_way[shortage] = self._cluster.launcher.tasks.spawn(self._delete_for(shortage))
            later = asyncio.get_running_loop().call_later
            task.add_done_callback(lambda _: later(GIVE_WAY_EVERY, self._giving_way.pop, shortage))
        return await asyncio.shield(self._giving_way[shortage])

    async def close(self) -> None:
        self._planner = None
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    def gauges(self) -> Iterator[GaugeMetricFamily]:
        meaning = "How many pods each warm pool is meant to have."
        size = GaugeMetricFamily("eg_proxies_warm_pool_size", meaning, labels=["kernelspec"])
        meaning = "The pods of each warm pool, by state."
        pods = GaugeMetricFamily("eg_proxies_warm_pool_pods", meaning, labels=["kernelspec", "state"])
        for name, pool in self._pools.items():
            size.add_metric([name], pool.plan.size if pool.plan else 0)
            pods.add_metric([name, "waiting"], len(pool.ready))
            pods.add_metric([name, "starting"], pool.starting)
        yield from (size, pods)

    async def _delete_for(self, shortage: Shortage) -> bool:
        cluster, found = self._cluster, False
        places = {(plan.namespace, cluster.installation(plan)) for pool in self._pools.values() if (plan := pool.plan)}
        try:
            for namespace, installation in sorted(each for each in places if shortage.namespace in ("", each[0])):
                listed = await cluster.api.items(
                    path("pods", namespace), f"{POOL_LABEL},{INSTALLATION_LABEL}={installation}"
                )
                pods = [pod["metadata"] for pod in listed if shortage.is_eased_without(pod)]
                found |= bool(pods)
                await asyncio.gather(
                    *(delete_unclaimed(cluster.api, pod) for pod in pods if "deletionTimestamp" not in pod)
                )
        except ApiError as error:  # the launch asks again
            cluster.log.debug("eg-proxies could not make the warm pool give way: %s", error)
        return found
