"""Why a kernel's pod ended."""

from dataclasses import dataclass
from enum import Enum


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
PLANNED = (Cause.CULLED, Cause.OPERATOR, Cause.RESIZED)  # the gateway chose to give up a pod that was well
WOKEN = "woken"  # in the history only, where a wake has a row too


class Remedy(str, Enum):
    """What the kernel's user can do about it. One cause may call for several: an eviction may be anyone's doing."""

    NONE = "none"
    RUN_AGAIN = "run_again"  # the evidence shows that their code was not the cause
    RAISE_LIMIT = "raise_limit"
    USE_LESS_MEMORY = "use_less_memory"  # the node ran out, so a higher limit would not help
    WRITE_LESS = "write_less"


@dataclass(frozen=True)
class Termination:
    """Why a pod ended, and no more. `Variables` says what was saved, and a `Notice` is what a user reads."""

    cause: Cause
    message: str  # the evidence in one sentence, as the history keeps it
    remedy: Remedy = Remedy.NONE
    doubt: str = ""  # what else the evidence would fit, which only the history is told
    by_exit: bool = False  # the notebook itself asked the kernel to exit
