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
    LAUNCH_FAILED = "launch_failed"
    PORT_CLASH = "port_clash"
    OVER_CEILING = "over_ceiling"
    ORPHANED = "orphaned"


WOKEN = "woken"  # in the history only, where a wake has a row too
RECORDED_CAUSES = (*(cause.value for cause in Cause), WOKEN)


class Remedy(str, Enum):
    """What the kernel's user can do about it. One cause may call for several: an eviction may be anyone's doing."""

    NONE = "none"
    RUN_AGAIN = "run_again"  # the evidence shows that their code was not the cause
    RAISE_LIMIT = "raise_limit"
    USE_LESS_MEMORY = "use_less_memory"  # the node ran out, so a higher limit would not help
    WRITE_LESS = "write_less"


@dataclass(frozen=True)
class Termination:
    cause: Cause
    message: str
    remedy: Remedy = Remedy.NONE
