"""Why a kernel's pod ended."""

from dataclasses import dataclass
from enum import Enum, IntEnum

from eg_proxies.model.variables import Variables


class Cause(str, Enum):
    OOM_KILLED = "oom_killed"
    EVICTED = "evicted"
    PREEMPTED = "preempted"
    NODE_LOST = "node_lost"
    DELETED = "deleted"
    CRASHED = "crashed"
    EXITED = "exited"
    RESTARTED = "restarted"
    SHUTDOWN = "shutdown"
    CULLED = "culled"
    OPERATOR = "operator"
    RESIZED = "resized"
    LAUNCH_FAILED = "launch_failed"
    PORT_CLASH = "port_clash"
    OVER_CEILING = "over_ceiling"
    ORPHANED = "orphaned"


TAKEN_AWAY = (Cause.EVICTED, Cause.PREEMPTED, Cause.NODE_LOST, Cause.DELETED)  # as against ending by itself
SLEEPS = (Cause.CULLED, Cause.OPERATOR)  # for which a kernel is put to sleep
PLANNED = (*SLEEPS, Cause.RESIZED)  # the gateway chose to give up a pod that was well
WOKEN = "woken"  # in the history only, where a wake has a row too


class Remedy(str, Enum):
    """What the kernel's user can do about it. One cause may call for several: an eviction may be anyone's doing."""

    NONE = "none"
    RUN_AGAIN = "run_again"  # the evidence shows that their code was not the cause
    RAISE_LIMIT = "raise_limit"
    USE_LESS_MEMORY = "use_less_memory"  # the node ran out, so a higher limit would not help
    WRITE_LESS = "write_less"


class Loss(IntEnum):
    """How much of the kernel's state went with its pod."""

    NONE = 0
    SOME = 1
    ALL = 2


@dataclass(frozen=True)
class Termination:
    cause: Cause
    message: str
    remedy: Remedy = Remedy.NONE
    doubt: str = ""  # what else the evidence would fit, which only the history is told
    variables: Variables | None = None  # None if there was no attempt to save them

    @property
    def saved(self) -> Variables | None:
        return self.variables if self.variables and not self.variables.failure else None

    @property
    def loss(self) -> Loss:
        if not (saved := self.saved):
            return Loss.ALL
        return Loss.SOME if saved.left_out or saved.cell_was_interrupted else Loss.NONE
