"""Finds out whether a kernel that runs no cell has threads or processes at work, which counts as activity.

A *look* reads the pod's counters, and compares them with those of the look before (`in_kernel/work.py`). The first
comes soon after the kernel was last active. While work is seen, they follow each other at a sixteenth of the idle
timeout. Otherwise each pause is twice as long as the last, so an idle kernel is looked at some six times in all. No
warning is shown, and no idle kernel gives up its pod, without a look at that very moment.

What is seen goes into the idle clock, which all replicas share and the next gateway takes over. So nothing here has to
be stored, and any number of gateways may look.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from eg_proxies.kernel.context import Context
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import Expire, Restart, RunCommand, Suspend
from eg_proxies.messaging.control import KernelControl
from eg_proxies.messaging.jobs import NoKeeper, run_as_job
from eg_proxies.messaging.kernel_code import KernelCodeError, printable
from eg_proxies.model.tasks import within
from eg_proxies.sessions.record import NotAsleep

STEPS = 16  # in an idle timeout
LEAST_STEP = 0.5
SETTLES_IN, LONGEST_SETTLING = 0.25, 30.0  # a library's threads spin for a moment after a cell
SHORT_WINDOW = 3.0  # between two looks, when the second cannot wait for a whole step
GLANCE = 0.3  # the same while a person waits
LOOK_WAIT, GLANCE_WAIT = 10.0, 2.0
# A pod that does not answer is given its idle timeout to do so, within these bounds. It then counts as idle.
LEAST_PATIENCE, MOST_PATIENCE = 20.0, 600.0
MAX_COUNTERS, MAX_CLAUSE = 2**15, 100  # characters


@dataclass
class _Pod:
    """What is known of one pod."""

    control: KernelControl
    can_tell: bool = True  # False for one with no keeper
    has_answered: bool = False
    counters: str = ""  # of the last look, unless a cell or a save has used the processor since
    looked_at: float = 0.0
    calm_since: float = 0.0  # when a cell or a save last ended
    judged_at: float = 0.0  # when two looks were last compared
    silent_since: float | None = None
    work: NotAsleep | None = None  # the last that was seen, unless a cell has run since


class WorkWatch:
    def __init__(self, context: Context, current: CurrentPod) -> None:
        self._context = context
        self._current = current
        self._pod: _Pod | None = None
        self._looking: asyncio.Task[None] | None = None
        self._is_disturbed = False

    @property
    def latest(self) -> NotAsleep | None:
        """The work that was the kernel's last activity, if any was. Another gateway may have seen it."""
        context, stored = self._context, self._context.session.latest
        seen = self._pod and self._pod.work, stored and stored.not_asleep
        since = max(context.last_active, context.record.since)
        return next((each for each in seen if each and each.is_work and each.at >= since), None)

    def has_looked_since(self, moment: float) -> bool:
        """Whether the idle clock is known to have been right at that moment, or cannot be known any better."""
        pod = self._follow_pod()
        return not (pod and pod.can_tell) or self._context.demand.busy or pod.judged_at >= moment

    def update(self, timeout: float, moments: Sequence[float]) -> float | None:
        """Begin a look if one is due, and otherwise return when one will be. `moments` are those that need one."""
        context, pod = self._context, self._follow_pod()
        if not (pod and pod.can_tell and timeout) or context.events.last:
            return None
        is_saved = context.events.holds(Expire, Suspend, Restart, RunCommand) or pod.control.is_saved_elsewhere
        was_disturbed, self._is_disturbed = self._is_disturbed, context.demand.busy or is_saved
        if was_disturbed or self._is_disturbed:
            self._stop_looking()
            pod.counters, pod.calm_since = "", context.clock()
            pod.work = None if context.demand.busy else pod.work
        if self._is_disturbed or self._looking:
            return None
        if (at := self._next_look(pod, timeout, moments)) > context.clock():
            return at
        self._looking = context.tasks.spawn(self._look(pod, timeout))
        return None

    async def glance(self, timeout: float) -> NotAsleep | None:
        """For `%kernel`: the work that goes on now, or else the last within the timeout. A job may be in a pause."""
        context, pod = self._context, self._follow_pod()
        if not (pod and pod.can_tell and timeout):
            return None
        with suppress(KernelCodeError, OSError, asyncio.TimeoutError):
            counters, _ = await within(GLANCE_WAIT, self._read(pod, ""))
            for _ in range(2):  # the first may see only the end of the cell before
                await asyncio.sleep(GLANCE)
                counters, work = await within(GLANCE_WAIT, self._read(pod, counters))
                if not work:
                    break
            else:
                pod.work = NotAsleep(context.clock(), work, is_work=True)
        return pod.work if pod.work and pod.work.at + timeout > context.clock() else None

    def _follow_pod(self) -> _Pod | None:
        control = self._current.control
        if control is not (self._pod and self._pod.control):
            self._stop_looking()
            self._pod = _Pod(control, calm_since=self._context.clock()) if control else None
        return self._pod

    def _stop_looking(self) -> None:
        if self._looking:
            self._looking.cancel()
            self._looking = None

    def _next_look(self, pod: _Pod, timeout: float, moments: Sequence[float]) -> float:
        step, last_active = max(LEAST_STEP, timeout / STEPS), self._context.last_active
        window = min(step, SHORT_WINDOW)
        needed = min((each for each in moments if each > pod.judged_at), default=float("inf"))
        if pod.looked_at < last_active:  # what the kernel did for a request is no work of its own
            pod.counters = ""
        if pod.counters or pod.silent_since is not None:
            pause = max(step, pod.looked_at - last_active)
            return max(pod.looked_at + window, min(pod.looked_at + pause, needed))
        calm = max(last_active, pod.calm_since)
        return max(calm + SETTLES_IN, min(calm + min(step / 2, LONGEST_SETTLING), needed - window))

    async def _look(self, pod: _Pod, timeout: float) -> None:
        context, before = self._context, pod.counters
        began, requests = context.clock(), context.demand.requests
        try:
            counters, work = await within(LOOK_WAIT, self._read(pod, before))
        except (KernelCodeError, OSError, asyncio.TimeoutError) as error:
            pod.can_tell = pod.has_answered or not isinstance(error, NoKeeper)
            pod.silent_since = pod.silent_since or began
            if context.clock() - pod.silent_since >= min(MOST_PATIENCE, max(LEAST_PATIENCE, timeout)):
                pod.judged_at = context.clock()
        else:
            # A job that another gateway last saw long ago may be in a pause, which a short window would not outlast.
            is_unwatched = not (before or pod.judged_at) and self.latest and self.latest.at < began - timeout / 2
            if (work and context.demand.requests == requests) or is_unwatched:
                context.router.note_work()
                pod.work = NotAsleep(context.clock(), work, is_work=True) if work else pod.work
            pod.counters, pod.silent_since, pod.has_answered = counters, None, True
            pod.judged_at = began if before else pod.judged_at
        pod.looked_at, self._looking = context.clock(), None
        context.changed()

    async def _read(self, pod: _Pod, before: str) -> tuple[str, str]:
        """Return the counters, and what has worked since those `before`."""
        match await run_as_job(pod.control.connection, "work", {"before": before}):
            case {"counters": str(counters), "work": str(work)} if 0 < len(counters) <= MAX_COUNTERS:
                return counters, printable(work[:MAX_CLAUSE])
        raise KernelCodeError("its answer has the wrong shape")
