"""The Prometheus counters and histograms. `runtime/gauges.py` adds the gauges.

Their names are public, and no label names a user or a kernel.
"""

from prometheus_client import CollectorRegistry, Counter, Histogram

from eg_proxies.model.causes import Cause
from eg_proxies.model.errors import Failure

# A quantile is never above the last bound, and a wake may wait a long time for a new node.
_SECONDS = (0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="eg_proxies", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="eg_proxies", registry=registry, buckets=_SECONDS)

        self.ends = counter("kernel_ends", "Kernel pods that ended, by cause.", "cause")
        self.suspends = counter("suspends", "Kernels that gave up their pod and were kept.")
        self.wakes = counter("wakes", "Suspended kernels that got a pod again.")
        self.launch_seconds = histogram("launch_seconds", "From a launch's beginning until its kernel answers.")
        self.restart_seconds = histogram("restart_seconds", "From a restart's beginning until the new pod answers.")
        self.wake_seconds = histogram("wake_seconds", "From a wake's beginning until the new pod answers.")
        self.deletion_seconds = histogram("deletion_seconds", "From a deletion's beginning until it is confirmed.")
        self.launch_failures = counter("launch_failures", "Launches that failed or were refused, by reason.", "reason")
        self.queue_wait_seconds = histogram("queue_wait_seconds", "How long admitted launches waited.")
        self.breaker_trips = counter("breaker_trips", "Times that a breaker opened.")
        self.history_failures = counter("history_failures", "Records that could not be written to the history.")
        self.saves = counter("saves", "Attempts to save a kernel's variables, by outcome.", "outcome")
        self.restores = counter("restores", "Attempts to restore a kernel's variables, by outcome.", "outcome")
        self.save_seconds = histogram("save_seconds", "How long the saves that worked took.")
        self.restore_seconds = histogram("restore_seconds", "How long the restores that worked took.")
        self.pool_hits = counter("warm_pool_hits", "Launches that claimed a waiting pod.", "kernelspec")
        self.pool_misses = counter(
            "warm_pool_misses",
            "Launches that could claim no waiting pod, by reason.",
            "kernelspec",
            "reason",
        )

        for outcome in ("whole", "partial", "failed"):
            self.saves.labels(outcome)
            self.restores.labels(outcome)
        for cause in Cause:  # so that increase() sees the first of each
            self.ends.labels(cause.value)
        for reason in Failure:
            self.launch_failures.labels(reason.value)
