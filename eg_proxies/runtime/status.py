"""The kernels as operators see them: the rows of `eg-proxies kernels`, and the gauges."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kernel.states import Phase
from eg_proxies.launch.admission import Admission
from eg_proxies.launch.breaker import Breaker
from eg_proxies.model.types import Json
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.sessions.record import State


def kernel_rows(registry: KernelRegistry, now: float) -> list[Json]:
    return [_row(kernel, now) for kernel in _shown(registry)]


def _shown(registry: KernelRegistry) -> list[Kernel]:
    """A kernel that has been deleted is listed for as long as it has a pod."""
    return [kernel for kernel in registry.kernels.values() if kernel.shown_state is not State.ENDED]


def _row(kernel: Kernel, now: float) -> Json:
    record, busy, deadline = kernel.record, kernel.router.busy, kernel.culler.deadline()
    pods = [*kernel.cleaner.stuck_pods, kernel.current.pod, *(pod for pod in kernel.pods.present() if pod.is_kernel)]
    pod = next(filter(None, pods), None)
    asleep_for = record.termination.message if record.termination and record.state is State.SUSPENDED else ""
    return {
        "id": kernel.options.kernel_id,
        "user": record.user,
        "kernelspec": kernel.options.kernelspec,
        "state": kernel.shown_state.value,
        "pod": pod.name if pod else "",
        "namespace": record.namespace,
        "node": pod.node if pod else "",
        "limit": pod.memory_limit if pod else kernel.current.memory.limit,
        "busy": busy,
        "connections": kernel.connections,
        "idle": 0 if busy else round(max(0, now - kernel.culler.last_active), 1),
        "time_left": round(max(0, deadline.at - now), 1) if deadline else None,
        "kept_by": kernel.culler.exemption(),
        "stuck": bool(kernel.cleaner.stuck_pods),
        "reason": kernel.reason or asleep_for,
    }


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
