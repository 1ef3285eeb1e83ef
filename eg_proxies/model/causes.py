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


@dataclass(frozen=True)
class Termination:
    cause: Cause
    message: str
