"""The rows of `eg-proxies kernels`: this gateway's kernels, and those that only the session store tells it of."""

import asyncio
from dataclasses import dataclass

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.messaging.notices import at_work
from eg_proxies.model.errors import Refusal
from eg_proxies.model.memory import MemorySample, latest_of
from eg_proxies.model.types import Clock, Json
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.sessions.record import PODLESS, KernelRecord, NotAsleep, State, StoredSession, StoreError
from eg_proxies.sessions.store import SessionStore, answered_within

STORE_WAIT = 5.0
UNSAVED, WORK = "unsaved variables", "background work"


@dataclass(frozen=True)
class Listing:
    """It loads no kernel and calls no API server."""

    clock: Clock
    registry: KernelRegistry
    store: SessionStore | None

    async def rows(self) -> tuple[list[Json], str]:
        """Also returns why the other replicas' kernels are missing, if they are."""
        loaded = {name: kernel.session.latest for name, kernel in self.registry.kernels.items()}
        (stored, trouble), _ = await asyncio.gather(self.stored(), self.registry.sample_memory(of_all=True))
        rows = {name: _stored_row(name, session, self.clock()) for name, session in stored.items()}
        for name, kernel in self.registry.kernels.items():
            is_deleted_elsewhere = name not in stored and not trouble and loaded.get(name)
            if kernel.cleaner.pods_left or not (is_deleted_elsewhere and kernel.record.state in PODLESS):
                rows[name] = kernel_row(kernel, self.clock(), stored.get(name))
        # A kernel that has been deleted is listed for as long as it has a pod.
        return [row for row in rows.values() if row["state"] != State.ENDED], trouble

    async def fresh_row(self, kernel: Kernel) -> Json:
        """For a decision, since its user may have come back on another replica. Raises a Refusal."""
        try:
            stored = (
                await answered_within(STORE_WAIT, self.store.read(kernel.options.kernel_id)) if self.store else None
            )
        except StoreError as error:
            raise Refusal(f"Whether it still matches the filters is not known: {error}.", 503) from None
        return kernel_row(kernel, self.clock(), stored)

    async def stored(self) -> tuple[dict[str, StoredSession], str]:
        try:
            return await answered_within(STORE_WAIT, self.store.read_all()) if self.store else {}, ""
        except StoreError as error:
            return {}, str(error)


def kernel_row(kernel: Kernel, now: float, stored: StoredSession | None = None) -> Json:
    """`stored` is its session as just read, which wins if another replica has changed it since this one followed."""
    if stored and kernel.session.lags(stored):
        return _stored_row(kernel.options.kernel_id, stored, now)
    record, busy, deadline = kernel.record, kernel.busy, kernel.culler.deadline()
    pods = [*kernel.cleaner.stuck_pods, kernel.current.pod, *(pod for pod in kernel.pods.present() if pod.is_kernel)]
    pod = next(filter(None, pods), None)
    row = _common(
        kernel.options.kernel_id,
        kernel.options.kernelspec,
        record,
        kernel.memory.latest,
        stored.memory if stored else None,
    )
    not_asleep = kernel.not_asleep
    if pod:
        row |= {"pod": pod.name, "node": pod.node, "request": pod.memory_request, "limit": pod.memory_limit}
    return row | {
        "state": kernel.shown_state.value,
        "saves_variables": kernel.saves_variables,
        "busy": busy,
        "connections": kernel.connections,
        "idle": 0 if busy else _seconds(now - max(kernel.last_active, stored.last_active if stored else 0)),
        "time_left": _seconds(deadline.at - now) if deadline else None,
        "kept_by": kernel.culler.exemption() or _kept_by(not_asleep),
        "stuck": bool(kernel.cleaner.stuck_pods),
        "reason": kernel.reason or _why_awake(not_asleep) or row["reason"],
    }


def _stored_row(kernel_id: str, stored: StoredSession, now: float) -> Json:
    """A running kernel's deadline depends on settings that only a replica which has loaded it knows."""
    busy = stored.is_running_code
    row, kept = _common(kernel_id, stored.kernelspec, stored.record, stored.memory), stored.not_asleep
    is_kept = kept and stored.record.state is State.RUNNING and kept.at >= max(stored.last_active, stored.record.since)
    return row | {
        "state": stored.record.state.value,
        "busy": busy,
        "connections": stored.connections(now),
        "idle": 0 if busy else _seconds(now - stored.last_active),
        "time_left": _seconds(stored.forget_at - now) if stored.forget_at else None,
        "kept_by": _kept_by(kept if is_kept else None),
        "reason": _why_awake(kept if is_kept else None) or row["reason"],
        "stuck": False,
    }


def _common(kernel_id: str, kernelspec: str, record: KernelRecord, *samples: MemorySample | None) -> Json:
    is_running, memory = record.state is State.RUNNING, record.policy.memory if record.policy else ResourceLimits()
    sample = latest_of(record.pod_name, *samples) if is_running else None
    asleep_for = record.termination.message if record.termination and record.state is State.SUSPENDED else ""
    return {
        "id": kernel_id,
        "user": record.user,
        "kernelspec": kernelspec,
        "pod": record.pod_name if is_running else "",
        "namespace": record.namespace,
        "node": record.node if is_running else "",
        "request": memory.request or memory.limit,  # as Kubernetes fills it in
        "limit": memory.limit,
        "memory_used": sample.used if sample else None,
        "memory_peak": sample.peak if sample else None,
        "saves_variables": record.saves_variables,
        "saved_bytes": sum({save.name: save.size for save in record.saves}.values()),
        "reason": record.failure or asleep_for,
    }


def _kept_by(kept: NotAsleep | None) -> str:
    return "" if kept is None else WORK if kept.is_work else UNSAVED


def _why_awake(kept: NotAsleep | None) -> str:
    if kept and kept.is_work:
        return f"Not idle. {at_work(kept.why, kept.at)}"
    return f"Idle, but kept awake. {kept.why}" if kept else ""


def _seconds(seconds: float) -> float:
    return round(max(0, seconds), 1)
