"""Tells the history and the metrics what has happened to one kernel's pods."""

from dataclasses import dataclass

from prometheus_client import Counter, Histogram

from eg_proxies.kube.pod import Pod
from eg_proxies.model.causes import WOKEN, Cause, Remedy, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Clock
from eg_proxies.model.variables import Variables
from eg_proxies.telemetry.history import History
from eg_proxies.telemetry.metrics import Metrics
from eg_proxies.telemetry.records import FailureEvent, HistoryRecord
from eg_proxies.telemetry.spans import ASLEEP, Resources, Span

MAX_NAME, MAX_MESSAGE = 256, 2000  # in the record of a failure, whose words no check may have bounded yet


@dataclass(frozen=True, slots=True)
class Recorder:
    clock: Clock
    history: History
    metrics: Metrics
    kernel_id: str
    user: str
    kernelspec: str

    def pod_ended(self, termination: Termination, pod: Pod | str, event: str = "end") -> None:
        """`pod` is only a name if the pod itself is not known."""
        self.metrics.ends.labels(termination.cause.value).inc()
        if isinstance(pod, Pod) and pod.node:
            # A pod that was killed at its limit had reached that, though no sample may show it.
            is_at_limit = termination.cause is Cause.OOM_KILLED and termination.remedy is Remedy.RAISE_LIMIT
            self.held(pod, pod.scheduled, pod.memory_limit if is_at_limit else None, is_over=True)
        self._add(event, termination.cause.value, f"{termination.message} {termination.doubt}".rstrip(), pod)

    def woken(self, pod: Pod | str, seconds: float) -> None:
        self.metrics.wakes.inc()
        self.metrics.wake_seconds.observe(seconds)
        self._add("wake", WOKEN, "This kernel was woken.", pod)

    def saved(self, variables: Variables, seconds: float, *, is_stored: bool) -> None:
        if is_stored:
            _count(self.metrics.saves, self.metrics.save_seconds, variables, seconds)
        else:
            self.metrics.saves.labels("failed").inc()

    def restored(self, variables: Variables, seconds: float) -> None:
        _count(self.metrics.restores, self.metrics.restore_seconds, variables, seconds)

    def forgotten(self, termination: Termination, last_pod: str = "", limit: int | None = None) -> None:
        self._add("forget", termination.cause.value, termination.message, last_pod, limit)

    def failed(self, event: FailureEvent, refusal: Refusal) -> None:
        if refusal.reason is not Failure.CANCELLED:
            kernel, user, spec = (str(name)[:MAX_NAME] for name in (self.kernel_id, self.user, self.kernelspec))
            why = refusal.reason.value, str(refusal)[:MAX_MESSAGE]
            record = HistoryRecord(self.clock(), event.value, kernel, user, spec, "", "", *why, None, None)
            self.history.add(record)

    def held(self, pod: Pod, began: float, peak: int | None, *, is_over: bool) -> None:
        """What a pod has held since `began`. One that died while no gateway watched counts only until then."""
        self._span(pod.name, began, pod.main.finished if is_over else 0, not is_over, resources_of(pod), peak)

    def slept(self, since: float, *, is_over: bool) -> None:
        self._span(ASLEEP, since, 0, not is_over, Resources(), None)

    def _span(self, pod: str, began: float, ended: float, is_open: bool, held: Resources, peak: int | None) -> None:
        now = self.clock()
        began, seen = min(began, now), min(max(began, ended or now), now)  # a node's clock may be ahead
        span = Span(self.kernel_id, self.user, self.kernelspec, pod, began, seen, is_open, held, peak)
        self.history.add_span(span)

    def _add(self, event: str, cause: str, message: str, pod: Pod | str, limit: int | None = None) -> None:
        now, name, node, age = self.clock(), pod, "", None
        if isinstance(pod, Pod):
            name, node, limit, age = pod.name, pod.node, pod.memory_limit, round(max(0, now - pod.created), 1)
        who = self.kernel_id, self.user, self.kernelspec
        self.history.add(HistoryRecord(now, event, *who, str(name), node, cause, message, limit, age))


def resources_of(pod: Pod) -> Resources:
    return Resources(pod.memory_request, pod.memory_limit, pod.cpu_request, pod.gpus)


def _count(attempts: Counter, durations: Histogram, variables: Variables, seconds: float) -> None:
    attempts.labels("failed" if variables.failure else "partial" if variables.left_out else "whole").inc()
    if not variables.failure:
        durations.observe(seconds)
