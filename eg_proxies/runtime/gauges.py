"""The Prometheus gauges. `telemetry/metrics.py` has the counters and the histograms."""

import math
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from eg_proxies.kernel.states import Phase
from eg_proxies.launch.admission import Admission
from eg_proxies.launch.breaker import Breaker
from eg_proxies.model.variables import Shortfall
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.sessions.record import PODLESS, State


class Gauges(Collector):
    """Read afresh at each scrape."""

    def __init__(self, registry: KernelRegistry, admission: Admission, breaker: Breaker) -> None:
        self._registry = registry
        self._admission = admission
        self._breaker = breaker

    def collect(self) -> Iterator[GaugeMetricFamily]:
        registry = self._registry
        kernels = GaugeMetricFamily("eg_proxies_kernels", "Kernels, by state.", labels=["state"])
        states = Counter(kernel.shown_state for kernel in registry.kernels.values())
        for state in (*State, *Phase):
            if state is not State.ENDED:
                kernels.add_metric([state.value], states[state])
        yield kernels

        meaning, labels = "Admitted pods that do not run yet.", ["reason", "kernelspec"]
        pending = GaugeMetricFamily("eg_proxies_pending_pods", meaning, labels=labels)
        for values, count in Counter((ticket.reason, ticket.kernelspec) for ticket in self._admission.pending).items():
            pending.add_metric(values, count)
        yield pending
        yield from self._pool_gauges()
        yield from self._sleep_gauges()
        yield from self._store_gauges()

        stuck = sum(len(kernel.cleaner.stuck_pods) for kernel in registry.kernels.values())
        for name, meaning, value in (
            ("stuck_pods", "Pods that are not confirmed gone after their deletion_timeout.", stuck),
            ("queued_launches", "Launches that wait for admission.", len(self._admission.queue)),
            ("open_breakers", "Breakers that are refusing launches.", self._breaker.open_count()),
            ("watch_up", "0 while a watch on pods is failing, and 1 otherwise.", registry.reflector.healthy),
        ):
            yield GaugeMetricFamily(f"eg_proxies_{name}", meaning, value)

    def _pool_gauges(self) -> Iterator[GaugeMetricFamily]:
        meaning = "How many pods each warm pool is meant to have."
        size = GaugeMetricFamily("eg_proxies_warm_pool_size", meaning, labels=["kernelspec"])
        meaning = "The pods of each warm pool, by state."
        pods = GaugeMetricFamily("eg_proxies_warm_pool_pods", meaning, labels=["kernelspec", "state"])
        for name, pool in self._registry.pools.by_kernelspec.items():
            size.add_metric([name], pool.plan.size if pool.plan else 0)
            pods.add_metric([name, "waiting"], len(pool.ready))
            pods.add_metric([name, "starting"], pool.starting)
        yield from (size, pods)

    def _store_gauges(self) -> Iterator[GaugeMetricFamily]:
        if ledger := next((each for each in self._registry.saves.ledgers.values() if each.is_known), None):
            yield GaugeMetricFamily("eg_proxies_save_store_used_bytes", "What the store of saves holds.", ledger.used)
            if ledger.capacity < math.inf:
                meaning = "What the store of saves may hold."
                yield GaugeMetricFamily("eg_proxies_save_store_capacity_bytes", meaning, ledger.capacity)

    def _sleep_gauges(self) -> Iterator[GaugeMetricFamily]:
        kernels = self._registry.kernels.values()
        asleep = [kernel.current.memory for kernel in kernels if kernel.shown_state is State.SUSPENDED]
        meaning = "The memory requests, or limits, of the suspended kernels."
        freed = GaugeMetricFamily("eg_proxies_freed_memory_bytes", meaning, labels=["kind"])
        freed.add_metric(["request"], sum(memory.request or memory.limit or 0 for memory in asleep))
        freed.add_metric(["limit"], sum(memory.limit or 0 for memory in asleep))
        yield freed
        kept = Counter(each.variables.shortfall for kernel in kernels if (each := kernel.culler.kept_awake))
        meaning = "Idle kernels that keep their pod because they cannot be saved whole, by what the save lacked."
        awake = GaugeMetricFamily("eg_proxies_kernels_kept_awake", meaning, labels=["reason"])
        for shortfall in Shortfall:
            awake.add_metric([shortfall.value], kept[shortfall])
        yield awake
        saves = [kernel.record.save for kernel in kernels if kernel.record.state in PODLESS]
        meaning = "The size of the saves that kernels with no pod hold."
        yield GaugeMetricFamily("eg_proxies_saved_bytes", meaning, sum(save.size for save in saves if save))
