"""One launch may take several pods, since some of what ends a starting pod need not happen to the next."""

import re
from dataclasses import replace

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.variables import quotable
from eg_proxies.kube.pod import Pod
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.messaging import notices
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import ExpectedError, Failure, Refusal
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Clock

FIRST_PAUSE, MAX_PAUSE = 0.5, 15.0
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")  # the last line of a Python traceback

PORT_CLASH = Termination(Cause.PORT_CLASH, "Its launcher took one of the kernel's ports, so the pod was replaced.")
PORTS_UNOPENED = Termination(Cause.LAUNCH_FAILED, "Its kernel never opened its ports, so the pod was stopped.")
NOT_CLAIMED = Termination(Cause.LAUNCH_FAILED, "A pod from the warm pool could not be claimed, so it was deleted.")


class ReplacePodError(ExpectedError):
    """The starting pod is lost, and another may do better."""

    def __init__(self, termination: Termination) -> None:
        super().__init__(termination.message)
        self.termination = termination


class Attempts:
    """What one launch has learnt from its pods so far. They all share its timeout."""

    def __init__(self, clock: Clock, plan: Plan, timeout: float) -> None:
        self._clock = clock
        self._timeout = timeout
        self._ends = clock() + timeout
        self._pause = FIRST_PAUSE
        self._variables: dict[str, str] = {}
        self.plan = plan
        self.setback = ""  # why the last pod was replaced
        self.may_claim = True  # only once, as all the waiting pods may be on one lost node
        self.notice: Notice | None = None  # for the user of the kernel that starts in the end
        # EG's launchers free the kernel's ports before they pick their own, which is then one of those by chance.
        self.checks_clash = True
        # EG's Python launcher calls back, and then lives on even if its kernel raises. A kernel class of the site's
        # own, Spark and other languages may rightly take long to open their ports.
        self.checks_opening = plan.kind is LaunchKind.POD and plan.is_python and "KERNEL_CLASS_NAME" not in plan.env

    @property
    def time_left(self) -> float:
        return self._ends - self._clock()

    def allow(self, seconds: float) -> None:
        """Add time to the launch, for a step that has a timeout of its own, as a restore has."""
        self._ends += seconds

    def timed_out(self, words: str, status: int = 504, reason: Failure = Failure.TIMEOUT) -> Refusal:
        earlier = f" Before that: {self.setback}" if self.setback and words != self.setback else ""
        after = f"The launch timed out after {duration_label(self._timeout)}."
        return Refusal(f"{words.rstrip('.')}. {after}{earlier}", status, reason)

    def plan_next(self, why: Termination, pod: Pod | None) -> float:
        """Plan the next pod, once that one has stopped. Returns how long to pause, or raises a Refusal."""
        pause = 0.0
        self.setback, self.may_claim = why.message, False
        if why is NOT_CLAIMED:  # the plan's own name is unused, and a first start stays one
            return 0
        if why is PORT_CLASH:
            self.checks_clash = False
        elif why is PORTS_UNOPENED:
            self.checks_opening = False
            self._learn_from(quotable(pod.main.last_line, self.plan.env) if pod else "")
        else:
            pause, self._pause = self._pause, min(MAX_PAUSE, 2 * self._pause)
        if pause >= self.time_left:
            raise Refusal(f"{self.setback} No time was left to try another pod.", 504, Failure.TIMEOUT)
        plan = self.plan.renamed()
        self.plan = replace(plan, env=plan.env | self._variables)
        return pause

    def _learn_from(self, last_line: str) -> None:
        """Act on the last line of a kernel that never opened its ports.

        A pod's status shows the end of its log only once it has been stopped. A kernel may also be merely slow.
        """
        if full := _DISK_FULL.search(last_line):
            # IPython cannot start without a profile folder, and the user needs a kernel to delete files with.
            self._variables, self.notice = {"IPYTHONDIR": "/tmp/.ipython"}, notices.home_full(full[0])
            self.setback = f"The kernel found a disk full: {last_line}"
        elif _EXCEPTION.match(last_line):
            raise Refusal(f"Kernel failed at start: {last_line} (image {self.plan.image})", 500, Failure.EXIT)
