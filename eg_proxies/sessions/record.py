"""What a kernel keeps in EG's persisted session, under `process_info["eg_proxies"]`.

The format is the fields of `KernelRecord` and `StoredSession` in one JSON object, as msgspec writes them. A new field
needs only a default. Any other change needs a new version, and a migration in `read_session`.

A session holds the keys to its kernel's saves. So `our_part` is only for the session store, and never for a listing.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

import msgspec

from eg_proxies.config.policy import Adjustments, Policy
from eg_proxies.kube.lock import Holder
from eg_proxies.messaging.connection import KEEPER_PORT
from eg_proxies.messaging.inherited import UnansweredCell
from eg_proxies.model.causes import Termination
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.memory import MemorySample
from eg_proxies.model.news import Heard, News
from eg_proxies.model.types import Json
from eg_proxies.model.variables import Leftover, Save, Shortfall, Variables

KEY = "eg_proxies"
VERSION = 2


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
class RefusedRestart:
    """A restart that would have lost files. Another press before `until` goes ahead."""

    until: float
    shortfall: Shortfall | None
    news: int  # the number of the news that tells of it, or 0 if the reply to its request did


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
    rescue_secret: str = field(default="", repr=False)  # of the running pod. It names and opens a drain's save of it.
    node: str = ""
    address: Json = field(default_factory=dict)  # the pod's connection info, with its launcher's `comm_port`
    application: str = ""  # the name of its SparkApplication
    has_companions: bool = False  # a Secret, ConfigMap or Service from a site's template
    home: str = ""  # where its pod mounts the user's home
    home_uid: str = ""  # of that claim
    is_new_home: bool = False  # the pod before this one had another claim, or none
    policy: Policy | None = None
    adjustments: Adjustments = field(default_factory=Adjustments)
    launch_timeout: float = 60.0
    kernel_info: Json = field(default_factory=dict)
    saves_variables: bool | None = None  # None if the session did not say when its pod started
    failure: str = ""  # why it is FAILED
    awaits_deletion: bool = False  # it is FAILED only because its old pod is not confirmed gone
    termination: Termination | None = None  # why its last pod ended
    variables: Variables | None = None  # what was saved of that pod, and later what was restored
    save: Save | None = None  # what its next pod restores. A running pod is the same as it, and runs nothing.
    leftovers: tuple[Leftover, ...] = ()  # the newest first
    news: tuple[News, ...] = ()
    lost_state: str = ""  # why it runs no more cells, under `on_state_loss: fail`
    restart_is_due: bool = False  # its pod is to run no more cells, and to go once its files are saved
    refused_restart: RefusedRestart | None = None

    @property
    def saves(self) -> tuple[Save, ...]:
        """Every save that it names. No other save of this kernel's is kept."""
        return (*([self.save] if self.save else []), *(each.save for each in self.leftovers))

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
class NotAsleep:
    """Why a kernel that runs no cell has kept its pod. It holds until the kernel is next active."""

    at: float
    why: str
    is_work: bool = False  # `why` is then a clause about a thread or a process, and not about a save


@dataclass(frozen=True, slots=True)
class StoredSession:
    record: KernelRecord
    generation: int = 0  # rises with each change of the record, so that a replica can tell that it is behind
    writer: str = ""  # the gateway that raised it last
    # Any replica may write these at any time.
    last_active: float = 0.0
    busy: bool = False
    heard: Heard = field(default_factory=Heard)
    unanswered: tuple[UnansweredCell, ...] = ()  # the cells that a gateway had sent when it stopped
    not_asleep: NotAsleep | None = None
    forget_at: float | None = None  # for a kernel with no pod. 0 is never, and None is not known.
    presence: Mapping[str, Presence] = field(default_factory=dict)  # by gateway
    lock: Holder | None = None  # where the lock is kept in the session
    memory: MemorySample | None = None
    kernelspec: str = field(default="", compare=False)  # which EG stores, in its own part of the session

    @property
    def is_running_code(self) -> bool:
        return self.busy and self.record.state is State.RUNNING

    def connections(self, now: float) -> int:
        """How many notebooks have it open, on all replicas."""
        return sum(each.count for each in self.presence.values() if each.until > now)


def our_part(stored: StoredSession) -> Json:
    fields: Json = msgspec.to_builtins(replace(stored, record=replace(stored.record, address={})))
    fields |= fields.pop("record")
    del fields["address"], fields["kernelspec"]  # EG's own part holds these
    return {"version": VERSION, **fields, **_keeper_port(stored.record.address)}


def write_session(session: Json, stored: StoredSession) -> Json:
    """EG's whole session. The stock proxy's keys are kept true, so that it could revive a running kernel."""
    record, connection_info = stored.record, dict(stored.record.address)
    stock = dict.fromkeys(("ip", "assigned_ip", "comm_ip"), connection_info.get("ip")) | {
        "comm_port": connection_info.pop("comm_port", 0),
        "assigned_host": record.pod_name,
        "kernel_ns": record.namespace,
        "delete_ns": record.owns_namespace,
    }
    connection_info.pop(KEEPER_PORT, None)
    process_info = session["process_info"] | stock | {KEY: our_part(stored)}
    return session | {"connection_info": connection_info, "process_info": process_info}


def read_session(session: Json) -> StoredSession:
    """Read ours, or the stock proxy's, which names its pod and knows no more. Raises UnreadableSessionError."""
    try:
        info = session["process_info"]
        address = session["connection_info"] | {"comm_port": info["comm_port"]}
        if KEY not in info:
            name, place = info["assigned_host"], {"namespace": info["kernel_ns"], "owns_namespace": info["delete_ns"]}
            record = KernelRecord(State.RUNNING, first_name=name, pod_name=name, address=address, **place)
            return StoredSession(_with_rescue_secret(record), busy=True)
        if (version := int(info[KEY]["version"])) > VERSION:
            raise UnreadableSessionError(f"a newer eg-proxies stored it, in format version {version}")
        ours = _from_format_1(info[KEY]) if version == 1 else info[KEY]
        address |= _keeper_port(ours)
        stored = msgspec.convert(ours | {"record": ours | {"state": ours["state"]}}, StoredSession)
    except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        raise UnreadableSessionError(f"the stored session is damaged ({type(error).__name__}: {error})") from None
    record = _with_rescue_secret(replace(stored.record, address=address))
    return replace(stored, record=record, kernelspec=str(session.get("kernel_name", "")))


def _keeper_port(source: Json) -> Json:
    """EG's own part of the session has no place for it."""
    return {KEEPER_PORT: source[KEEPER_PORT]} if KEEPER_PORT in source else {}


def _with_rescue_secret(record: KernelRecord) -> KernelRecord:
    """Give a secret to a pod that the stock proxy or format 1 has left with none.

    Every gateway must arrive at the same one with no lock, so it comes from the key that signs the pod's messages.
    """
    if record.rescue_secret or record.state is not State.RUNNING:
        return record
    key = record.address.get("key", "")
    secret = hashlib.sha256(b"eg-proxies rescue " + (key if isinstance(key, bytes) else str(key).encode()))
    return replace(record, rescue_secret=secret.hexdigest())


def _from_format_1(old: Json) -> Json:
    """Format 1 kept the variables inside a termination, and kept what no page had heard as one more termination."""

    def as_news(ended: Json) -> Json:
        cause, variables = ended.get("exact_cause", ended["cause"]), ended.get("variables")
        remedy = ended.get("remedy", "raise_limit" if cause == "oom_killed" else "none")
        by_exit = ended["message"] == "This kernel was asked to exit."
        variables = variables and variables | {"shortfall": "room" if variables.get("lacked_room") else None}
        is_lost = not variables or bool(variables.get("failure") or variables["shortfall"])
        return {
            "termination": ended | {"cause": cause, "remedy": remedy, "by_exit": by_exit},
            "variables": variables,
            "stops_cell": is_lost and not by_exit and cause != "restarted",
            "number": 1,
        }

    untold, last, lock = old["untold"], old.get("termination") or old["untold"], old.get("lock")
    return old | {
        **(as_news(last) if last else {}),
        "save": old.get("save") and old["save"] | {"version": 1, "key": ""},
        "news": [as_news(untold)] if untold else [],
        "presence": {name: {"count": count, "until": end} for name, (count, end) in old.get("presence", {}).items()},
        "lock": lock and lock | {"expires": float(lock["expires"])},
    }
