"""Ground truth from the node, and faults in its programs."""

import fcntl
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from . import kube
from .kube import Json
from .paths import STATE
from .waiting import until

NAME = "node1"
IP = "10.88.0.1"
CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
CGROUP = Path("/sys/fs/cgroup" if CGROUP_V2 else "/sys/fs/cgroup/memory")
LIMIT_FILE = str(CGROUP / ("memory.max" if CGROUP_V2 else "memory.limit_in_bytes"))  # as a container sees its own

_PODS = CGROUP / "kubepods"
_TIERS = ("", "burstable", "besteffort")
_RUN = Path("/run/lab")


def live_pids(pod: Json) -> set[int]:
    """The processes in a pod's containers, whatever the API says. The sandbox's own do not count."""
    return pids_on_node(pod, CGROUP, STATE)


def pids_on_node(pod: Json, cgroup: Path, state: Path) -> set[int]:
    """`live_pids` for the node that has this root cgroup and this folder of state."""
    sandboxes = state / "var-lib/containerd/io.containerd.grpc.v1.cri/sandboxes"
    pids: set[int] = set()
    for tier in _TIERS:
        # A cgroup can vanish at any point of the walk.
        with suppress(OSError):
            for container in (cgroup / "kubepods" / tier / f"pod{pod['metadata']['uid']}").iterdir():
                with suppress(OSError):
                    if not (sandboxes / container.name).exists():
                        pids.update(map(int, (container / "cgroup.procs").read_text().split()))
    return pids


def memory_limit(pod: Json) -> int:
    """What Linux enforces on the pod's one container, whatever the API says."""
    return int(Path(f"/proc/{min(live_pids(pod))}/root{LIMIT_FILE}").read_text())


def touch(pod: Json, path: str) -> None:
    """Make a file in the pod's container, while its kernel is too busy to."""
    Path(f"/proc/{min(live_pids(pod))}/root{path}").touch()


def pod_uids() -> set[str]:
    """The pods that the kubelet has taken on and not yet cleared away, whatever the API says."""
    folders = (folder for tier in _TIERS for folder in (_PODS / tier).glob("pod*"))
    return {folder.name.removeprefix("pod") for folder in folders}


def pid(program: str) -> int:
    return int((_RUN / f"{program}.pid").read_text())


@contextmanager
def _paused(program: str) -> Iterator[None]:
    target = pid(program)
    os.kill(target, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(target, signal.SIGCONT)


@contextmanager
def labelled(name: str, value: str) -> Iterator[None]:
    """The first node has that label meanwhile."""
    kube.patch("nodes", NAME, None, {"metadata": {"labels": {name: value}}})
    try:
        yield
    finally:
        kube.patch("nodes", NAME, None, {"metadata": {"labels": {name: None}}})


@contextmanager
def kubelet_paused() -> Iterator[None]:
    """A node that does not answer. Past about 50 s, Kubernetes marks it as not ready."""
    with _paused("kubelet"):
        yield
    until(_schedulable, what="the node to be ready")


@contextmanager
def api_server_paused() -> Iterator[None]:
    """A control plane that accepts connections and never answers."""
    with _paused("kube-apiserver"):
        yield
    until(_api_ready, what="the API server")


@contextmanager
def api_server_down() -> Iterator[None]:
    """Kill the API server, and start it again on the same etcd afterwards."""
    with (_RUN / "kube-apiserver.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        target = pid("kube-apiserver")
        os.kill(target, signal.SIGKILL)
        until(lambda: not Path(f"/proc/{target}").exists(), what="the API server to end")
        yield
    until(_api_ready, what="the API server")


def _api_ready() -> bool:
    try:
        return kube.request("GET", "/readyz").ok
    except (requests.ConnectionError, kube.ApiError):
        return False


def _schedulable() -> bool:
    node = kube.get("nodes", NAME)
    assert node
    return not any(taint["key"].startswith("node.kubernetes.io/") for taint in node["spec"].get("taints", []))


class Audit:
    """The API calls that one service account makes from now on."""

    def __init__(self, user: str) -> None:
        self._user = user
        self._start = (STATE / "audit.log").stat().st_size

    def calls(self) -> list[Json]:
        """Kubernetes audit events, with `verb`, `requestURI` and `objectRef`."""
        with (STATE / "audit.log").open() as log:
            log.seek(self._start)
            whole = (line for line in log if line.startswith('{"kind":"Event"') and line.endswith("\n"))
            return [event for event in map(json.loads, whole) if event["user"]["username"] == self._user]

    def created(self) -> list[str]:
        """The kinds of object that the account has asked to create.

        A review of its own rights is sent as a create too. It makes nothing, and a launch repeats it once a minute.
        """
        kinds = (call["objectRef"]["resource"] for call in self.calls() if call["verb"] == "create")
        return [kind for kind in kinds if kind != "selfsubjectaccessreviews"]
