"""What a kernel keeps in EG's persisted session, under `process_info["eg_proxies"]`.

This is version 1 of the format. Fields may be added within it, since a reader ignores those that it does not know.
So a new field needs a default, and `state` may only ever hold the values below. Any other change needs a new version,
and a migration in `read_session`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum

from eg_proxies.config.policy import Adjustments, Policy, ResourceLimits
from eg_proxies.kube.lock import Holder
from eg_proxies.model.causes import Cause, Remedy, Termination
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.memory import MemorySample
from eg_proxies.model.types import Json
from eg_proxies.model.variables import Save, Shortfall, Variables

KEY = "eg_proxies"
VERSION = 1
# The first release cannot read a session whose `cause` it does not know. So a later one is stored as `exact_cause`.
_KNOWN_AS = {Cause.OPERATOR: Cause.CULLED, Cause.RESIZED: Cause.CULLED, Cause.PORT_CLASH: Cause.LAUNCH_FAILED}


class State(str, Enum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUSPENDED = "suspended"  # it gave up its pod, after a cull or a death that nobody watched
    FAILED = "failed"  # it has no working pod, after a failed restart or wake
    ENDED = "ended"


PODLESS = (State.SUSPENDED, State.FAILED)
IN_TRANSITION = (State.QUEUED, State.STARTING, State.STOPPING)


class StoreError(ExpectedError):
    """The session cannot be had, which says nothing about the kernel."""


class UnreadableSessionError(StoreError):
    """Asking again will not help."""


@dataclass(frozen=True, slots=True)
class KernelRecord:
    """A kernel's state, and all else that changes only with it. Times are seconds since the epoch."""

    state: State = State.QUEUED
    since: float = 0.0  # when the pod started, or when the kernel lost it
    user: str = ""
    namespace: str = ""
    owns_namespace: bool = False
    first_name: str = ""
    pod_name: str = ""
    pod_uid: str = ""
    node: str = ""
    address: Json = field(default_factory=dict)  # the pod's connection info, with its launcher's `comm_port`
    application: str = ""  # the name of its SparkApplication
    has_companions: bool = False  # a Secret, ConfigMap or Service from a site's template
    home: str = ""  # where its pod mounts the user's home
    home_uid: str = ""  # of that claim
    is_new_home: bool = False  # the pod before this one had another claim, or none
    policy: Policy | None = None
    launch_timeout: float = 60.0
    kernel_info: Json = field(default_factory=dict)
    termination: Termination | None = None  # why its last pod ended
    failure: str = ""  # why it is FAILED
    awaits_deletion: bool = False  # it is FAILED only because its old pod is not confirmed gone
    saves_variables: bool | None = None  # None if a release started its pod that did not store this
    save: Save | None = None  # what its next pod restores
    adjustments: Adjustments = field(default_factory=Adjustments)
    lost_state: str = ""  # why it runs no more cells, under `on_state_loss: fail`
    # How often it has lost all its variables, and why last. A replica may not look until after a later pod has ended.
    losses: int = 0
    last_loss: Termination | None = None

    @property
    def variables(self) -> Variables | None:
        """What became of those of its last pod."""
        return self.termination.variables if self.termination else None

    @property
    def saves(self) -> tuple[Save, ...]:
        """Every save that it names. No other save of this kernel's is kept."""
        return (self.save,) if self.save else ()

    @property
    def kept_home(self) -> str:
        """The home that this pod has from the one before it, if any."""
        return "" if self.is_new_home else self.home


@dataclass(frozen=True, slots=True)
class Presence:
    """The notebooks that are open on one replica, which renews this for as long as it lives."""

    count: int
    until: float


@dataclass(frozen=True, slots=True)
class StoredSession:
    record: KernelRecord
    generation: int = 0  # rises with each change of the record, so that a replica can tell that it is behind
    writer: str = ""  # the gateway that raised it last
    # Any replica may write these at any time.
    last_active: float = 0.0
    busy: bool = False
    untold: Termination | None = None  # what no notebook has been told yet
    forget_at: float | None = None  # for a kernel with no pod. 0 is never, and None is not known.
    presence: Mapping[str, Presence] = field(default_factory=dict)  # by gateway
    lock: Holder | None = None  # only where ConfigMaps are forbidden
    memory: MemorySample | None = None
    kernelspec: str = field(default="", compare=False)  # which EG stores, in its own part of the session


_PLAIN_RECORD = {
    "since": (int, float),
    "user": str,
    "namespace": str,
    "owns_namespace": bool,
    "first_name": str,
    "pod_name": str,
    "pod_uid": str,
    "node": str,
    "application": str,
    "has_companions": bool,
    "home": str,
    "home_uid": str,
    "is_new_home": bool,
    "launch_timeout": (int, float),
    "kernel_info": dict,
    "failure": str,
    "awaits_deletion": bool,
    "saves_variables": (bool, type(None)),
    "lost_state": str,
    "losses": int,
}
_ADJUSTMENTS = {"memory_limit": (int, type(None)), "idle_timeout": (int, float, type(None))}
_MEMORY = {"pod": str, "used": int, "peak": int, "at": (int, float)}
_VARIABLES = {
    **dict.fromkeys(("count", "size", "unnamed"), int),
    **dict.fromkeys(("cell_was_interrupted", "is_restored"), bool),
    "failure": str,
}
_PLAIN_SESSION = {
    "generation": int,
    "writer": str,
    "last_active": (int, float),
    "busy": bool,
    "forget_at": (int, float, type(None)),
}


def our_part(stored: StoredSession) -> Json:
    record = stored.record
    return {
        "version": VERSION,
        "state": record.state.value,
        **{name: getattr(record, name) for name in _PLAIN_RECORD},
        **{name: getattr(stored, name) for name in _PLAIN_SESSION},
        "policy": record.policy and asdict(record.policy, dict_factory=_policy_fields),
        "termination": _termination_json(record.termination),
        "last_loss": _termination_json(record.last_loss),
        "save": record.save and asdict(record.save),
        "adjustments": asdict(record.adjustments),
        "untold": _termination_json(stored.untold),
        "presence": {name: [each.count, each.until] for name, each in stored.presence.items()},
        "lock": stored.lock and stored.lock.to_json(),
        "memory": stored.memory and asdict(stored.memory),
    }


def write_session(session: Json, stored: StoredSession) -> Json:
    """EG's whole session. The stock proxy's keys are kept true, so that it could revive a running kernel."""
    record, connection_info = stored.record, dict(stored.record.address)
    stock = dict.fromkeys(("ip", "assigned_ip", "comm_ip"), connection_info.get("ip")) | {
        "comm_port": connection_info.pop("comm_port", 0),
        "assigned_host": record.pod_name,
        "kernel_ns": record.namespace,
        "delete_ns": record.owns_namespace,
    }
    process_info = session["process_info"] | stock | {KEY: our_part(stored)}
    return session | {"connection_info": connection_info, "process_info": process_info}


def read_session(session: Json) -> StoredSession:
    """Ours, or the stock proxy's, which names its pod and knows no more. Raises UnreadableSessionError."""
    version = VERSION
    try:
        info = session["process_info"]
        address = session["connection_info"] | {"comm_port": info["comm_port"]}
        if KEY not in info:
            name, place = info["assigned_host"], {"namespace": info["kernel_ns"], "owns_namespace": info["delete_ns"]}
            record = KernelRecord(State.RUNNING, first_name=name, pod_name=name, address=address, **place)
            return StoredSession(record, busy=True)
        version = int(info[KEY]["version"])
        return _read_ours(info[KEY], address, str(session.get("kernel_name", "")))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        if version > VERSION:
            raise UnreadableSessionError(f"a newer eg-proxies stored it, in format version {version}") from None
        raise UnreadableSessionError(f"the stored session is damaged ({type(error).__name__}: {error})") from None


def _read_ours(ours: Json, address: Json, kernelspec: str) -> StoredSession:
    untold, policy = _termination(ours["untold"]), ours["policy"]
    record = KernelRecord(
        state=State(ours["state"]),
        address=address,
        policy=policy and _policy(policy),
        termination=_termination(ours.get("termination")) or untold,
        last_loss=_termination(ours.get("last_loss")),
        save=(save := ours.get("save")) and Save(str(save["location"]), str(save["name"]), int(save["size"])),
        adjustments=Adjustments(**_plain(ours.get("adjustments", {}), _ADJUSTMENTS)),
        **_plain(ours, _PLAIN_RECORD),
    )
    return StoredSession(
        record,
        untold=untold,
        presence={name: Presence(int(count), float(end)) for name, (count, end) in ours.get("presence", {}).items()},
        lock=Holder.read(ours["lock"]) if ours.get("lock") else None,
        memory=MemorySample(**_plain(ours["memory"], _MEMORY)) if ours.get("memory") else None,
        kernelspec=kernelspec,
        **_plain(ours, _PLAIN_SESSION),
    )


def _plain(ours: Json, types: Json) -> Json:
    for name in types.keys() & ours.keys():
        if not isinstance(ours[name], types[name]):
            raise TypeError(f"{name} has the wrong type")
    return {name: ours[name] for name in types if name in ours}


def _policy_fields(fields: list[tuple[str, object]]) -> Json:
    """Those that the first release lacked are stored only where they are in use."""
    unused = ("max_gpus", None), ("ceiling_is_per_user", False), ("is_fixed", False), ("fails_on_loss", False)
    return dict(field for field in fields if field not in unused)


def _policy(stored: Json) -> Policy:
    memory, cpu = _limits(stored["memory"]), _limits(stored["cpu"])
    return Policy(memory, cpu, stored["idle_timeout"], stored.get("max_gpus"), bool(stored.get("fails_on_loss")))


def _limits(amounts: Json) -> ResourceLimits:
    per_user, is_fixed = bool(amounts.get("ceiling_is_per_user")), bool(amounts.get("is_fixed"))
    return ResourceLimits(amounts["request"], amounts["limit"], amounts["ceiling"], per_user, is_fixed)


def _termination(stored: Json | None) -> Termination | None:
    """A later version may know more causes and remedies. Its message still says what happened."""
    if not stored:
        return None
    names = stored.get("exact_cause"), stored["cause"]
    cause = next((cause for name in names for cause in Cause if cause.value == name), Cause.CRASHED)
    remedy = next((remedy for remedy in Remedy if remedy.value == stored.get("remedy")), _usual_remedy(cause))
    return Termination(cause, str(stored["message"]), remedy, str(stored.get("doubt", "")), _variables(stored))


def _variables(termination: Json) -> Variables | None:
    if not (stored := termination.get("variables")):
        return None
    left_out = tuple((str(name), str(why)) for name, why in stored["left_out"])
    shortfall = Shortfall(stored["shortfall"]) if stored.get("shortfall") else None
    return Variables(left_out=left_out, shortfall=shortfall, **_plain(stored, _VARIABLES))


def _termination_json(termination: Termination | None) -> Json | None:
    if termination is None:
        return None
    remedy = {} if termination.remedy is _usual_remedy(termination.cause) else {"remedy": termination.remedy.value}
    cause = termination.cause
    later = {
        "exact_cause": cause in _KNOWN_AS and cause.value,
        "doubt": termination.doubt,
        "variables": termination.variables and asdict(termination.variables),
    }
    used = {name: value for name, value in later.items() if value}
    return {"cause": _KNOWN_AS.get(cause, cause).value, "message": termination.message, **remedy, **used}


def _usual_remedy(cause: Cause) -> Remedy:
    """For a termination that is stored with none, as an earlier release stores them all."""
    return Remedy.RAISE_LIMIT if cause is Cause.OOM_KILLED else Remedy.NONE
