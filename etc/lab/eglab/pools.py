"""Looking at a gateway's warm pool."""

from . import kube
from .gateway import Gateway
from .kube import Json
from .waiting import until

PODS = "eg_proxies_warm_pool_pods"
_MISSES = "eg_proxies_warm_pool_misses_total"


def waiting_pods(namespace: str) -> list[Json]:
    """Of all gateways, whether they have started or not."""
    pods = kube.items("pods", namespace, "eg-proxies/warm-pool")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def await_pool(gateway: Gateway, size: int, spec: str = "pooled", timeout: float = 90) -> None:
    def is_full() -> bool:
        metrics = gateway.metrics() if gateway.get("/metrics").status == 200 else {}
        counts = [metrics.get(f'{PODS}{{kernelspec="{spec}",state="{state}"}}') for state in ("waiting", "starting")]
        return counts == [size, 0]

    until(is_full, timeout, f"{size} pods to wait for {spec}", every=0.2)


def outcomes(gateway: Gateway, spec: str = "pooled") -> dict[str, float]:
    """How many launches were a `hit`, and how many missed for each reason."""
    metrics, prefix = gateway.metrics(), f'{_MISSES}{{kernelspec="{spec}",reason="'
    counts = {name.removeprefix(prefix)[:-2]: count for name, count in metrics.items() if name.startswith(prefix)}
    counts["hit"] = metrics.get(f'eg_proxies_warm_pool_hits_total{{kernelspec="{spec}"}}', 0)
    return {name: count for name, count in counts.items() if count}
