"""A second real node that a test can add, cut off, kill and delete. `etc/lab/second-node` is its machine.

def test_on_the_second_node(gateway, second_node):
    second_node.join()
    spec = gateway.spec("there", node_selector=SELECTOR, tolerations=[TOLERATION])
"""

import fcntl
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import images, kube, node
from .fetch import once
from .kube import Json
from .paths import REPO, STATE
from .waiting import until

NAME = "node2"
SELECTOR = {"kubernetes.io/hostname": NAME}
# The node's taint keeps the pods of other tests away.
TOLERATION = {"key": "lab.test/second-node", "operator": "Exists", "effect": "NoSchedule"}

_SCRIPT = REPO / "etc/lab/second-node"
_IMAGES = ("pause", "kernel-py")
_FOLDER = STATE / NAME
_LOG = STATE / f"{NAME}.log"


class SecondNode:
    def __init__(self) -> None:
        self._machine: subprocess.Popen[bytes] | None = None

    def join(self, labels: dict[str, str] | None = None) -> None:
        """Start the node, and wait until pods can be scheduled on it.

        After `kill` and `delete`, this starts a replacement that has the same name and an empty disk.
        """
        assert not self._machine and not kube.get("nodes", NAME), f"Kill and delete {NAME} before it joins again"
        _run("remove")
        kubelet_options = [
            f"--register-with-taints={TOLERATION['key']}:{TOLERATION['effect']}",
            "--node-labels=" + ",".join(f"{key}={value}" for key, value in (labels or {}).items()),
        ]
        command = [str(_SCRIPT), "start", str(_image_store()), *kubelet_options]
        with _LOG.open("w") as log:
            machine = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._machine = machine
        until(lambda: machine.poll() is not None or _schedulable(), what=f"{NAME} to be ready")
        if machine.poll() is not None:
            raise RuntimeError(f"{NAME} did not start:\n{self.log}")

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Silently drop every packet to and from the node and its pods, while their processes live on."""
        assert self._machine, f"{NAME} is not running"
        _run("disconnect")
        try:
            yield
        finally:
            _run("connect")

    def kill(self) -> None:
        """End every process of the node, with no word on the network. Its Node object stays."""
        _run("power_off")
        if self._machine:
            self._machine.kill()  # in case it has not reached its cgroups yet
            self._machine.wait()
            self._machine = None

    def delete(self) -> None:
        """Delete the Node object, as a cloud controller does when the machine is gone."""
        kube.delete("nodes", NAME)

    def live_pids(self, pod: Json) -> set[int]:
        """The processes in a pod's containers on this node, numbered as the test sees them."""
        return node.pids_on_node(pod, node.CGROUP / NAME, _FOLDER)

    def pods(self) -> list[Json]:
        """The pods that the API has bound to this node."""
        return [pod for pod in kube.items("pods") if pod["spec"].get("nodeName") == NAME]

    @property
    def log(self) -> str:
        """The output of its script and of its kubelet."""
        return "".join(log.read_text(errors="replace") for log in (_LOG, _FOLDER / "kubelet.log") if log.exists())

    def remove(self) -> None:
        """Leave nothing of the node, on the machine or in the API, whatever state it is in."""
        self.kill()
        _run("remove")
        self.delete()
        kube.delete("leases", NAME, "kube-node-lease")
        kube.delete("csinodes", NAME)
        # No kubelet is left to confirm that these have ended, and each would hold up its namespace's deletion.
        for metadata in (pod["metadata"] for pod in self.pods()):
            if metadata.get("finalizers"):
                kube.patch("pods", metadata["name"], metadata["namespace"], {"metadata": {"finalizers": None}})
            kube.delete("pods", metadata["name"], metadata["namespace"], grace=0)


@contextmanager
def reserved() -> Iterator[SecondNode]:
    """Wait until nobody else holds the second node, and remove it afterwards."""
    with (STATE / f"{NAME}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second = SecondNode()
        second.remove()  # the last holder may have been killed
        try:
            yield second
        finally:
            second.remove()


def _run(*arguments: str | Path) -> None:
    subprocess.run([_SCRIPT, *arguments], stdout=subprocess.DEVNULL, check=True)


def _image_store() -> Path:
    """A containerd root with the images unpacked. It is made once for each cluster, since that is the slow part."""
    folder = STATE / f"{NAME}-images"
    archives = [images.archive(name) for name in _IMAGES]
    built = [archive.stat().st_mtime for archive in archives]
    return once(folder, built, lambda: _run("import_images", folder, *archives))


def _schedulable() -> bool:
    """Whether the Node is ready, and Kubernetes has taken its own taints off it."""
    found = kube.get("nodes", NAME)
    if not found:
        return False
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in found["status"].get("conditions", []))
    return ready and [taint["key"] for taint in found["spec"]["taints"]] == [TOLERATION["key"]]
