"""The little that we keep of a pod. Its environment and its log are not part of that."""

from dataclasses import dataclass
from datetime import datetime

from kubernetes.utils import parse_quantity

from eg_proxies.kube.shortage import Shortage, on_nodes
from eg_proxies.manifests.names import CLAIMED_ANNOTATION
from eg_proxies.manifests.pod import GPU
from eg_proxies.model.types import Json

SPOT_NOTICE = 120  # seconds, under Karpenter on AWS


@dataclass(frozen=True, slots=True)
class Reason:
    """A reason and a message, as Kubernetes gives them in many places."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    image: str
    running: bool = False
    started: float = 0  # by its node's clock, to the second
    finished: float = 0  # the same
    waiting: Reason | None = None
    exit_code: int | None = None
    exit_reason: str = ""
    last_line: str = ""
    image_id: str = ""  # which tells whether a tag still means the same image. It is known once the container runs.


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    version: int
    name: str
    namespace: str
    is_kernel: bool  # as against one of Spark's executors
    created: float  # or when it was claimed from the warm pool
    scheduled: float  # when it was given its node, or claimed, whichever is later
    node: str
    ip: str
    node_ip: str
    phase: str
    status: Reason
    deleting: bool
    forced: bool  # deleted with no grace
    grace: int  # the seconds that its deletion gives it
    deadline: float  # when those are over, in seconds since the epoch, or 0 if it is not being deleted
    has_pre_stop: bool  # without that hook, its kernel dies as soon as it is told to stop
    has_finalizers: bool
    disruption: Reason | None
    unschedulable: Reason | None
    shortage: Shortage | None  # what the nodes lack for it
    main: Container
    sidecars: tuple[Container, ...]
    inits: tuple[Container, ...]
    memory_limit: int | None  # the one in force, which follows a resize only once the kubelet has applied that
    memory_claimed: int  # the higher of that and the one in its spec
    memory_request: int | None
    resize_refusal: Reason | None  # why its node has not applied the limit in its spec
    cpu_request: int
    cpu_limit: int | None
    gpus: int
    needs: tuple[tuple[str, str], ...]  # (plural, name) of what its volumes cannot do without
    mounted_claims: tuple[tuple[str, str], ...]  # (name, path) in the kernel's container
    gone: bool = False
    spot_notice: float = 0  # when its node had one that no drain will act on. The pod itself does not show that.

    @property
    def running(self) -> bool:
        return self.main.running and bool(self.ip)

    @property
    def holds_its_address(self) -> bool:
        """Whether a signal to its address would reach it. That of a pod which vanished unwatched may be another's."""
        return not self.stopped and (self.deleting or not self.gone)

    @property
    def stopped(self) -> bool:
        """Whether the kubelet has reported that none of its processes runs, or ever will."""
        if any(container.running for container in (self.main, *self.sidecars, *self.inits)):
            return False
        exited = all(container.exit_code is not None for container in (self.main, *self.sidecars))
        return self.phase in ("Succeeded", "Failed") or (self.deleting and (exited or not self.node))


def read_pod(pod: Json) -> Pod:
    meta, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels = meta.get("labels", {})
    conditions = {(item["type"], item["status"]): _reason(item) for item in status.get("conditions", ())}
    unschedulable = conditions.get(("PodScheduled", "False"))
    states = {
        item["name"]: item for item in (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
    }
    main = _kernel_container(spec["containers"])
    inits = spec.get("initContainers", ())
    # An init container that is always restarted is a sidecar: it runs beside the kernel, and is killed after it.
    beside = [*spec["containers"], *(item for item in inits if item.get("restartPolicy") == "Always")]
    limits = main.get("resources", {}).get("limits", {})
    in_force = _memory(states.get(main["name"], {}), "limits") or _memory(main, "limits")
    created = read_time(meta.get("annotations", {}).get(CLAIMED_ANNOTATION) or meta["creationTimestamp"])
    bindings = [
        item.get("lastTransitionTime") for item in status.get("conditions", ()) if item["type"] == "PodScheduled"
    ]
    return Pod(
        uid=meta["uid"],
        version=int(meta["resourceVersion"]),
        name=meta["name"],
        namespace=meta["namespace"],
        is_kernel=labels.get("component") == "kernel",
        created=created,
        scheduled=max([created, *map(read_time, bindings)]),
        node=spec.get("nodeName", ""),
        ip=_address(status),
        node_ip=status.get("hostIP", ""),
        phase=status.get("phase", "Pending"),
        status=_reason(status),
        deleting="deletionTimestamp" in meta,
        forced=meta.get("deletionGracePeriodSeconds") == 0,
        grace=meta.get("deletionGracePeriodSeconds") or 0,
        deadline=read_time(meta.get("deletionTimestamp")),
        has_pre_stop="preStop" in main.get("lifecycle", ()),
        has_finalizers=bool(meta.get("finalizers")),
        disruption=conditions.get(("DisruptionTarget", "True")),
        unschedulable=unschedulable,
        shortage=on_nodes(pod, unschedulable.message) if unschedulable else None,
        main=_container(main, states, with_restarts=True),
        sidecars=tuple(_container(item, states) for item in beside if item is not main),
        inits=tuple(_container(item, states) for item in inits if item not in beside),
        memory_limit=in_force or None,
        memory_claimed=max(in_force, _memory(main, "limits")),
        memory_request=_memory(main, "requests") or None,
        resize_refusal=_resize_refusal(status, meta.get("generation")),
        cpu_request=int(parse_quantity(main.get("resources", {}).get("requests", {}).get("cpu", "0")) * 1000),
        cpu_limit=int(parse_quantity(limits.get("cpu", "0")) * 1000) or None,
        gpus=int(parse_quantity(limits.get(GPU, "0"))),
        needs=tuple(need for volume in spec.get("volumes", ()) if (need := _need(volume))),
        mounted_claims=tuple(
            (volume["persistentVolumeClaim"]["claimName"], mount["mountPath"])
            for volume in spec.get("volumes", ())
            for mount in main.get("volumeMounts", ())
            if "persistentVolumeClaim" in volume and mount["name"] == volume["name"]
        ),
    )


def _resize_refusal(status: Json, generation: int | None) -> Reason | None:
    """A resize that the node has accepted can still fail, as when the file cache keeps the usage above a new limit."""
    for item in status.get("conditions", ()):
        has_failed = item["type"] == "PodResizeInProgress" and item.get("reason") == "Error"
        if (has_failed or item["type"] == "PodResizePending") and item.get("observedGeneration") in (None, generation):
            return _reason(item)
    return None


def _kernel_container(containers: list[Json]) -> Json:
    """Find the container that was given the kernel's id, since a service mesh may put its sidecar first."""
    given_id = (item for item in containers if any(entry["name"] == "KERNEL_ID" for entry in item.get("env", ())))
    return next(given_id, containers[0])


def _container(spec: Json, states: dict[str, Json], *, with_restarts: bool = False) -> Container:
    status = states.get(spec["name"], {})
    state = status.get("state", {})
    ended = state.get("terminated", {})
    if with_restarts and not ended:  # a container that the kubelet has restarted is no longer the same kernel
        ended = status.get("lastState", {}).get("terminated", {})
    return Container(
        name=spec["name"],
        image=spec.get("image", ""),
        running="running" in state,
        started=read_time(state.get("running", {}).get("startedAt")),
        finished=read_time(ended.get("finishedAt")),
        waiting=_reason(state["waiting"]) if "waiting" in state else None,
        exit_code=ended.get("exitCode"),
        exit_reason=ended.get("reason", ""),
        last_line=ended.get("message", "").strip().rpartition("\n")[2].strip(),
        image_id=status.get("imageID", ""),
    )


def _memory(container: Json, section: str) -> int:
    return int(parse_quantity(container.get("resources", {}).get(section, {}).get("memory", "0")))


def _address(status: Json) -> str:
    """The pod's IPv4 address, which on a dual-stack cluster may be its second. EG's launchers listen on no other."""
    addresses = [entry["ip"] for entry in status.get("podIPs", ())]
    return str(next((address for address in addresses if ":" not in address), status.get("podIP", "")))


def read_time(stamp: str | None) -> float:
    return datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z").timestamp() if stamp else 0


def _reason(source: Json) -> Reason:
    return Reason(source.get("reason", ""), source.get("message", ""))


def _need(volume: Json) -> tuple[str, str] | None:
    for kind, plural, key in (
        ("secret", "secrets", "secretName"),
        ("configMap", "configmaps", "name"),
        ("persistentVolumeClaim", "persistentvolumeclaims", "claimName"),
    ):
        if key in volume.get(kind, ()) and not volume[kind].get("optional"):
            return plural, volume[kind][key]
    return None
