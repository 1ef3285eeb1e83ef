"""Every setting, declared once. Its variable, its check and its row in the reference derive from this.

Memory and sizes are in bytes, CPU is in cores, and time is in seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from eg_proxies.config import kinds
from eg_proxies.config.choices import HARMLESS
from eg_proxies.config.kinds import COUNT, CPU, DURATION, MEMORY, SIZE, SWITCH, TEXT, Kind, one_of
from eg_proxies.config.parsing.quantities import MIB
from eg_proxies.model.types import Json

WAKE_TIMEOUT = 600


def _setting(kind: Kind, default: object, meaning: str) -> Any:
    metadata = {"kind": kind, "meaning": " ".join(meaning.split())}
    return field(default=default, repr=kind is not kinds.KEY, metadata=metadata)


@dataclass(frozen=True, slots=True)
class AccessSettings:
    """Who may do what on the gateway, whatever the kernelspec. Only the operator sets these."""

    managed_only: bool = _setting(
        SWITCH, False, "Whether to list and start only kernelspecs that name a class of ours."
    )
    user_signing_key: str | None = _setting(
        kinds.KEY,
        None,
        """With it, every request must carry a token that was signed with this key.
        The token names its user, who reaches their own kernels only.""",
    )
    trust_clients: bool = _setting(
        SWITCH,
        False,
        """Whether a gateway with no `user_signing_key` believes the usernames that clients send, and lists kernels.
        It is for one person, or for a front end that has checked its users.""",
    )
    access_secret: str | None = _setting(
        kinds.NAME,
        None,
        """A Secret in EG_NAMESPACE whose keys `user-signing-key` and `admin-token` give those two settings.
        It needs our `kernel_manager_class`, and a gateway that cannot read it exits.""",
    )
    admin_token: str | None = _setting(
        kinds.KEY,
        None,
        "The operators' token, which reaches every kernel. Unset, `eg-proxies suspend` and `stop` are refused.",
    )


@dataclass(frozen=True, slots=True)
class MessageLimits:
    """What one kernel or one client can make the gateway hold. Only the operator sets these, and 0 is no bound."""

    max_output_size: int = _setting(SIZE, 128 * MIB, "The largest single output or reply that notebooks get.")
    max_output_backlog: int = _setting(
        SIZE, 128 * MIB, "How much output may wait for one websocket that reads more slowly than the kernel writes."
    )
    max_offline_output: int = _setting(
        SIZE, 64 * MIB, "How much output is kept for a kernel's last websocket after it has closed."
    )
    max_offline_total: int = _setting(SIZE, 256 * MIB, "How much is kept for all closed websockets together.")
    offline_output_timeout: float = _setting(DURATION, 24 * 3600, "How long output is kept for a closed websocket.")
    max_message_size: int | None = _setting(
        SIZE,
        None,
        """The largest single message that a client may send, such as a widget's upload.
        Unset, it is Tornado's `websocket_max_message_size`, which is 10Mi unless your gateway changes it.""",
    )
    max_waiting_messages: int = _setting(
        COUNT, 10_000, "How many of the notebooks' messages may wait for one kernel, or for its replies."
    )
    max_waiting_size: int = _setting(SIZE, 64 * MIB, "How large the messages that wait for one kernel may be together.")
    max_connections: int = _setting(COUNT, 256, "How many websockets one kernel may have on one gateway.")


@dataclass(frozen=True, slots=True)
class GatewaySettings:
    """What concerns the whole gateway. Only the operator sets these."""

    max_pending_launches: int = _setting(
        COUNT,
        64,
        "How many of the gateway's pods may be pending, deleted ones stuck in a pull included. 0 is no bound.",
    )
    max_queued_launches: int = _setting(COUNT, 256, "How many starts may wait for one of those places. 0 is no bound.")
    max_sleeping_kernels: int = _setting(
        COUNT, 10_000, "How many kernels may be without a pod before new starts are refused. 0 is no bound."
    )
    max_sleeping_kernels_per_user: int = _setting(COUNT, 1_000, "The same for one user's kernels and starts.")
    history_path: str | None = _setting(
        TEXT, None, "The history's SQLite file. Unset, it is `eg-proxies/history.sqlite` in Jupyter's data directory."
    )
    history_limit: int = _setting(
        COUNT, 10_000, "How many records of pods the history keeps. 0 keeps none, and no usage either."
    )
    keep_kernels_on_exit: bool = _setting(
        SWITCH, True, "Whether a stopping gateway leaves its kernels for the next, if their sessions outlast its pod."
    )
    orphan_grace: float = _setting(
        DURATION, 600, "How long pods and namespaces outlive a gateway that is provably gone. `never` keeps them."
    )
    installation: str | None = _setting(
        TEXT, None, "Gateways clean up after those with the same name only. Unset, it is EG_NAMESPACE."
    )
    save_location: str | None = _setting(
        kinds.LOCATION,
        None,
        """Where saved variables lie: a folder, or an `s3://`, `gs://` or `az://` URL. Unset, it is `eg-proxies/saves`
        beside the persisted sessions if those are files, and otherwise in Jupyter's data directory.""",
    )
    save_store_limit: int | None = _setting(
        SIZE,
        None,
        """How large all the saves in that location may be together.
        Unset, a folder takes what its disk can spare, and a bucket has no bound.""",
    )
    max_save_share: float = _setting(
        kinds.SHARE, 0.8, "The most that one user's saves may take of the room that other users leave."
    )
    max_concurrent_saves: int = _setting(
        COUNT, 4, "How many saves run at once. Drains have four times as many places of their own. 0 is no bound."
    )


@dataclass(frozen=True, slots=True)
class KernelSettings:
    """What may differ from one kernelspec to the next."""

    deletion_timeout: float = _setting(
        DURATION, 30, "How long a restart or a DELETE waits for the kubelet to confirm that the old pod is gone."
    )
    on_deletion_timeout: str = _setting(
        one_of("fail", "force"),
        "fail",
        """What follows `deletion_timeout`. `fail` starts no second pod. `force` makes the API server
        forget the pod and carries on, though its processes may still run.""",
    )

    memory_request: int | None = _setting(
        MEMORY, None, "Memory reserved for a kernel whose user sets no KERNEL_MEMORY."
    )
    memory_limit: int | None = _setting(MEMORY, None, "The limit of a kernel whose user sets no KERNEL_MEMORY_LIMIT.")
    max_memory_limit: int | None = _setting(
        MEMORY, None, "The most memory that a user may ask for. It is also the limit where no other is set."
    )
    cpu_request: float | None = _setting(CPU, None, "CPU reserved for a kernel whose user sets no KERNEL_CPUS.")
    cpu_limit: float | None = _setting(CPU, None, "The limit of a kernel whose user sets no KERNEL_CPUS_LIMIT.")
    max_cpu_limit: float | None = _setting(
        CPU, None, "The most CPU that a user may ask for. It is also the limit where no other is set."
    )
    memory_warning: float = _setting(
        kinds.SHARE, 0.9, "The share of its memory limit at which a Python kernel warns, once, under the running cell."
    )
    memory_growth: bool = _setting(
        SWITCH, False, "Whether a Python kernel that nears its memory limit has it doubled in place, up to the ceiling."
    )

    cull_idle_timeout: float | None = _setting(
        DURATION,
        None,
        "How long a kernel may sit idle. Unset, the gateway's own timeout holds; `never` exempts it.",
    )
    max_cull_idle_timeout: float | None = _setting(
        DURATION, None, "The longest idle timeout that a user may ask for. Unset, it is the timeout that would apply."
    )
    cull_connected: bool = _setting(SWITCH, False, "Whether a kernel with an open notebook can be culled.")
    cull_busy: bool = _setting(SWITCH, False, "Whether a cell that prints nothing for the whole timeout is culled.")
    cull_warning: float = _setting(
        DURATION, 300, "How long before a cull the notebook is warned. At most half the timeout is used."
    )
    max_age: float = _setting(DURATION, 0, "How long a pod may live, busy or not.")
    idle_action: str = _setting(
        one_of("shutdown", "suspend"),
        "suspend",
        "What a cull does. `suspend` deletes the pod and keeps the kernel for its next cell.",
    )
    suspend_timeout: float = _setting(DURATION, 30 * 86400, "How long a kernel with no pod is kept.")
    max_unsaved_idle: float | None = _setting(
        DURATION,
        None,
        """How long past its idle timeout a kernel may stay awake because it cannot be saved whole.
        It then sleeps with what can be saved. Unset, it stays awake until it can.""",
    )
    wake_timeout: float = _setting(
        DURATION,
        WAKE_TIMEOUT,
        """How long a wake, or a recovery from a death, waits for its new pod.
        Unless you set it, a longer KERNEL_LAUNCH_TIMEOUT takes its place.""",
    )

    save_variables: bool = _setting(
        SWITCH,
        True,
        "Whether a Python or R kernel's variables are saved when it gives up its pod, and restored in the next.",
    )
    save_files: bool = _setting(
        SWITCH,
        True,
        "Whether the files and packages that a kernel has changed outside its volumes outlast a sleep and a restart.",
    )
    max_save_size: int | None = _setting(
        SIZE, None, "The most that one save holds. Unset, only the store's room bounds it."
    )
    save_timeout: float = _setting(
        DURATION,
        120,
        """How long a save may take, and how long a restore may stand still.
        Except at a drain, a large save earns more time as its bytes are stored.""",
    )
    on_state_loss: str = _setting(
        kinds.ON_STATE_LOSS,
        "continue",
        """With `continue`, a loss that a notebook has not been told of stops its next cell.
        With `fail`, a kernel that has lost any state answers every cell with an error until it is restarted.""",
    )
    help_message: str | None = _setting(
        TEXT, None, "How users reach an operator. It ends every notice that tells them to ask one."
    )

    warm_pool: int = _setting(
        kinds.POOL_SIZE,
        0,
        """How many started Python kernels each gateway replica keeps waiting for this kernelspec.
        It needs a fixed `namespace`, and the right to patch pods.""",
    )
    warm_imports: list[str] | None = _setting(
        kinds.MODULES, None, "The modules that a waiting kernel imports beforehand. No name is bound."
    )

    breaker_threshold: int = _setting(
        COUNT, 3, "How many failures in a row, of one image for one reason, make further launches fail at once."
    )
    breaker_cooldown: float = _setting(DURATION, 30, "How long after such a failure one trial launch is let through.")

    priority_class: str | None = _setting(kinds.NAME, None, "The pod's `priorityClassName`.")
    scheduler_name: str | None = _setting(TEXT, None, "The pod's `schedulerName`.")
    node_selector: dict[str, str] | None = _setting(kinds.LABELS, None, "Added to the pod's `nodeSelector`.")
    tolerations: list[Json] | None = _setting(kinds.OBJECTS, None, "Added to the pod's `tolerations`.")
    labels: dict[str, str] | None = _setting(
        kinds.LABELS, None, "Added to the pod's labels. They cannot replace the labels by which a kernel is found."
    )
    annotations: dict[str, str] | None = _setting(kinds.ANNOTATIONS, None, "Added to the pod's annotations.")
    seccomp_profile: bool = _setting(
        SWITCH, True, "Whether the pod names the `RuntimeDefault` seccomp profile, which OpenShift's `anyuid` refuses."
    )
    cluster_assigns_ids: bool = _setting(
        SWITCH,
        False,
        "Whether to leave the UID, the GID and `fsGroup` to the cluster, as OpenShift's `restricted-v2` requires.",
    )

    namespace: str | None = _setting(
        kinds.NAMESPACE,
        None,
        """Where kernels run whose start names no namespace: a name, or a pattern such as `jupyter-{user}`.
        It is created if it is missing, and never deleted.""",
    )
    home_size: int | None = _setting(
        SIZE, None, "The size of the volume claim that each user gets at their first start. Unset, there are no homes."
    )
    home_storage_class: str | None = _setting(
        kinds.NAME, None, "A new home's storage class. Unset, it is the cluster's default."
    )
    home_access_mode: str = _setting(
        kinds.ACCESS_MODE, "ReadWriteOnce", "A new home's access mode. With the first, a user's kernels share a node."
    )
    home_path: str = _setting(kinds.FOLDER, "/home/jovyan", "Where the home is mounted, and where the kernel starts.")

    volumes: list[Json] | None = _setting(kinds.VOLUMES, None, "Added to the pod's `volumes`.")
    volume_mounts: list[Json] | None = _setting(kinds.MOUNTS, None, "Added to the kernel container's `volumeMounts`.")
    env_from: list[Json] | None = _setting(kinds.ENV_SOURCES, None, "Added to the kernel container's `envFrom`.")
    image_pull_secrets: list[str] | None = _setting(
        kinds.SECRET_NAMES,
        None,
        "The pod's pull secrets. They are copied from the gateway's namespace into those that eg-proxies makes.",
    )
    shm_size: int | None = _setting(SIZE, None, "The size of `/dev/shm`. Its files count against the memory limit.")
    ephemeral_storage_limit: int | None = _setting(
        SIZE, None, "How much a kernel may write outside its volumes before it is evicted."
    )
    pod_overrides: Json | None = _setting(
        kinds.POD_OVERRIDES, None, "Any other part of the pod's `metadata` and `spec`, as a strategic merge patch."
    )

    client_may_choose: Sequence[str] = _setting(
        kinds.CHOICES, HARMLESS, "What a start may choose by its variables. `all` allows every choice."
    )
    max_gpus: int | None = _setting(COUNT, None, "The most GPUs that one kernel may have. 0 allows none.")
    max_memory_per_user: int | None = _setting(
        MEMORY, None, "The most that the memory limits of one user's pods may add up to."
    )
    service_account_token: bool | None = _setting(
        SWITCH,
        None,
        "Whether the pod gets a Kubernetes token and the kernel role. Unset, only Spark's does.",
    )


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    group: type  # which of the classes above declares it
    kind: Kind
    default: object
    meaning: str

    def describe(self, value: object) -> str:
        return "unset" if value is None else self.kind.show(value)


SETTINGS = {
    item.name: Setting(item.name, group, item.metadata["kind"], item.default, item.metadata["meaning"])
    for group in (KernelSettings, GatewaySettings, AccessSettings, MessageLimits)
    for item in fields(group)
}
KERNELSPEC_SETTINGS = {name: each for name, each in SETTINGS.items() if each.group is KernelSettings}
