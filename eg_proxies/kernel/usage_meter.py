"""Follows what one kernel's pods hold, and how long it sleeps, and reports that as spans for `eg-proxies usage`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.model.causes import Cause, Remedy
from eg_proxies.model.memory import MemorySample
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.telemetry.recorder import Recorder
from eg_proxies.telemetry.spans import ASLEEP, Resources

_Spans = dict[str, tuple[float, Resources]]  # when each began and what it holds, by pod


@dataclass
class UsageMeter:
    clock: Clock
    record: Callable[[], KernelRecord]
    pods: PodCache
    sample: Callable[[], MemorySample | None]
    recorder: Recorder
    _open: _Spans = field(default_factory=dict)

    def update(self) -> None:
        """After a change of the pods or of the record."""
        before, self._open = self._open, self._current()
        for pod, (began, resources) in before.items():
            if pod not in self._open or (pod == ASLEEP and self._open[pod][0] != began):
                self.recorder.span(pod, began, self.clock(), resources, self._peak(pod, resources))
        self._report({pod: span for pod, span in self._open.items() if span != before.get(pod)})

    def renew(self) -> None:
        self._report(self._open)

    def _report(self, spans: _Spans) -> None:
        for pod, (began, resources) in spans.items():
            self.recorder.span(pod, began, None, resources, self._peak(pod, resources))

    def _current(self) -> _Spans:
        """A pod counts while it has a node. A kernel sleeps until its next pod answers, which is when `since` moves."""
        record = self.record()
        if record.state is State.ENDED:
            return {}
        holding = [pod for pod in self.pods.present() if pod.node and self._is_live(pod)]
        spans = {pod.name: self._span_of(pod) for pod in holding}
        if record.state in PODLESS or self._open.get(ASLEEP, [None])[0] == record.since:
            spans[ASLEEP] = record.since, Resources()
        return spans

    def _is_live(self, pod: Pod) -> bool:
        """The kernel's own pod counts until the kernel has learnt why it ended, which its peak depends on."""
        record = self.record()
        if pod.name == record.pod_name and record.state not in (State.QUEUED, State.STARTING):
            return record.state is State.RUNNING
        return not pod.stopped

    def _span_of(self, pod: Pod) -> tuple[float, Resources]:
        resources = Resources(pod.memory_request, pod.memory_limit, pod.cpu_request, pod.gpus)
        if (known := self._open.get(pod.name)) is None:
            return min(pod.scheduled, self.clock()), resources
        return known if known[1] == resources else (self.clock(), resources)

    def _peak(self, pod: str, resources: Resources) -> int | None:
        """A pod that was killed at its limit had reached that, though no sample may show it."""
        record, sample = self.record(), self.sample()
        end = record.termination if record.state is State.STOPPING and pod == record.pod_name else None
        if end and end.cause is Cause.OOM_KILLED and end.remedy is Remedy.RAISE_LIMIT:
            return resources.memory_limit
        return sample.peak if sample and sample.pod == pod else None
