"""The kernels as operators see them: the rows of `eg-proxies kernels`, and the gauges."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client import generate_latest

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services
from eg_proxies.sessions.record import State


def _shown(kernels: Iterable[Kernel]) -> list[Kernel]:
    return [kernel for kernel in kernels if kernel.stored.state is not State.ENDED]


def kernel_rows(services: Services, kernels: Iterable[Kernel]) -> list[Json]:
    now = services.now()
    return [_row(kernel, now) for kernel in _shown(kernels)]


def _row(kernel: Kernel, now: float) -> Json:
    stored, room, deadline = kernel.stored, kernel.room, kernel.deadline()
    pod = kernel.tenure.pod or next((pod for pod in kernel.tenure.lodging.group.present() if pod.is_kernel), None)
    return {
        "id": kernel.seat.kernel_id,
        "user": stored.user,
        "kernelspec": kernel.seat.kernelspec,
        "state": stored.state.value,
        "pod": pod.name if pod else "",
        "namespace": stored.namespace,
        "node": pod.node if pod else "",
        "limit": pod.memory_limit if pod else kernel.tenure.memory.limit,
        "busy": room.busy,
        "connections": len(room.audience),
        "idle": 0 if room.busy else round(max(0, now - room.activity.last_active), 1),
        "time_left": round(max(0, deadline.at - now), 1) if deadline else None,
        "reason": kernel.view().reason,
    }


def metrics_page(services: Services, kernels: Iterable[Kernel]) -> bytes:
    metrics, admission = services.metrics, services.admission
    states = Counter(kernel.stored.state for kernel in _shown(kernels))
    for state in State:
        if state is not State.ENDED:
            metrics.kernels.labels(state.value).set(states[state])
    metrics.pending_pods.clear()
    for ticket in admission.pending:
        metrics.pending_pods.labels(ticket.reason, ticket.kernelspec).inc()
    metrics.queued.set(len(admission.queue))
    metrics.open_breakers.set(services.breaker.open_count())
    metrics.watch_up.set(services.feed.healthy)
    return generate_latest(metrics.registry)
