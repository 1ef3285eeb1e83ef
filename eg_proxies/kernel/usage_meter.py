"""Follows what one kernel's pods hold, and how long it sleeps, and reports that as spans for `eg-proxies usage`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.model.memory import MemorySample
from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import PODLESS, KernelRecord, State
from eg_proxies.telemetry.recorder import Recorder, resources_of


@dataclass
class UsageMeter:
    clock: Clock
    record: Callable[[], KernelRecord]
    pods: PodCache
    sample: Callable[[], MemorySample | None]
    recorder: Recorder
    _holding: dict[str, tuple[Pod, float]] = field(default_factory=dict)  # by UID, with when each span began
    _asleep_since: float | None = None

    def update(self) -> None:
        """After a change of the pods or of the record."""
        self._update_pods()
        self._update_sleep()

    def renew(self) -> None:
        for pod, began in self._holding.values():
            self._report(pod, began, is_over=False)
        if self._asleep_since is not None:
            self.recorder.slept(self._asleep_since, is_over=False)

    def _update_pods(self) -> None:
        live = {pod.uid: pod for pod in self.pods.present() if self._counts(pod)}
        for uid in [uid for uid in self._holding if uid not in live]:
            pod, began = self._holding.pop(uid)
            self._report(self.pods.get(uid) or pod, began, is_over=True)
        for uid, pod in live.items():
            known = self._holding.get(uid)
            if known is None or resources_of(known[0]) != resources_of(pod):
                self._holding[uid] = pod, self.clock() if known else pod.scheduled
                self._report(*self._holding[uid], is_over=False)

    def _counts(self, pod: Pod) -> bool:
        """From when it has a node until it stops, or the kernel gives it up. No user pays for a stuck deletion."""
        record = self.record()
        is_given_up = pod.name == record.pod_name and record.state not in (State.STARTING, State.RUNNING)
        has_ended = pod.stopped or pod.main.exit_code is not None or record.state is State.ENDED
        return bool(pod.node) and not (has_ended or is_given_up)

    def _update_sleep(self) -> None:
        """A kernel sleeps until its next pod answers, which is when `since` moves. A wake may yet be cancelled."""
        record, before = self.record(), self._asleep_since
        sleeps = record.state in PODLESS or (record.since == before and record.state is not State.ENDED)
        self._asleep_since = since = record.since if sleeps else None
        if since != before and before is not None:
            self.recorder.slept(before, is_over=True)
        if since != before and since is not None:
            self.recorder.slept(since, is_over=False)

    def _report(self, pod: Pod, began: float, *, is_over: bool) -> None:
        sample = self.sample()
        self.recorder.held(pod, began, sample.peak if sample and sample.pod == pod.name else None, is_over=is_over)
