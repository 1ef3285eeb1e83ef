"""What a kernel keeps in EG's persisted session, under `process_info["eg_proxies"]`.

Version 1 is the fields of `KernelRecord`. A later version may add fields; any other change needs a migration here.
"""

from dataclasses import asdict, dataclass, field, fields
from enum import Enum

from eg_proxies.config.policy import Policy, ResourceLimits
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.types import Json

KEY = "eg_proxies"
VERSION = 1


class State(str, Enum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUSPENDED = "suspended"  # no pod, by a cull or a death that nobody watched
    FAILED = "failed"  # no working pod, after a failed restart or wake
    ENDED = "ended"


PODLESS = (State.SUSPENDED, State.FAILED)


@dataclass
class KernelRecord:
    """Everything about a kernel that outlives a pod and a gateway. Times are seconds since the epoch."""

    generation: int = 0  # rises whenever a pod comes or goes, so that a replica can tell that it is behind
    state: State = State.QUEUED
    since: float = 0.0  # when the pod started, or when the kernel lost it
    user: str = ""
    namespace: str = ""
    owns_namespace: bool = False
    first_name: str = ""
    pod_name: str = ""
    pod_uid: str = ""
    application: str = ""  # the name of its SparkApplication
    has_companions: bool = False  # a Secret, ConfigMap or Service from a site's template
    policy: Policy | None = None
    launch_timeout: float = 60.0
    last_active: float = 0.0
    busy: bool = False
    untold: Termination | None = None  # what the next cell is to be told
    kernel_info: Json = field(default_factory=dict)

    def to_json(self) -> Json:
        untold = self.untold and {"cause": self.untold.cause.value, "message": self.untold.message}
        return asdict(self) | {"version": VERSION, "state": self.state.value, "untold": untold}


def read_stored(process_info: Json) -> KernelRecord:
    """Ours, or the stock proxy's, which names its pod and knows no more."""
    ours = process_info.get(KEY)
    if ours is None:
        name = process_info["assigned_host"]
        return KernelRecord(
            state=State.RUNNING,
            namespace=process_info["kernel_ns"],
            owns_namespace=process_info["delete_ns"],
            first_name=name,
            pod_name=name,
            busy=True,
        )
    stored = KernelRecord(**{item.name: ours[item.name] for item in fields(KernelRecord) if item.name in ours})
    stored.state = State(ours["state"])
    if policy := ours["policy"]:
        stored.policy = Policy(_allowance(policy["memory"]), _allowance(policy["cpu"]), policy["idle_timeout"])
    if untold := ours["untold"]:
        stored.untold = Termination(Cause(untold["cause"]), untold["message"])
    return stored


def _allowance(amounts: Json) -> ResourceLimits:
    return ResourceLimits(amounts["request"], amounts["limit"], amounts["ceiling"])
