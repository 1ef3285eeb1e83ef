"""Every pod that kernels have had, and any moment at which a kernel had two, by the API or by the node."""

import json
import threading
from contextlib import suppress

import requests

from . import kube, node
from .kube import Json
from .second_node import SecondNode


class Ledger:
    """Use it as a context manager. It does not outlast a restart of the API server."""

    def __init__(self) -> None:
        self._pods: dict[str, dict[str, Json]] = {}  # by kernel, then by UID, oldest first
        self._live: set[str] = set()
        self._overlaps: list[tuple[str, str]] = []
        self._closing = threading.Event()
        # With no version, the watch fails if the API server's cache is behind etcd for 3 s.
        query = {"watch": "true", "resourceVersion": "0", "labelSelector": "kernel_id", "timeoutSeconds": 30 * 86400}
        self._stream = kube.request("GET", kube.path("pods"), params=query, stream=True, timeout=None)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._stream.raw.shutdown()
        self._reader.join()
        self._stream.close()

    def pods(self, kernel_id: str) -> list[Json]:
        assert self._reader.is_alive(), "The ledger's watch has ended"
        return list(self._pods.get(kernel_id, {}).values())

    def pods_of(self, user: str) -> list[Json]:
        pods = [pod for kernel_id in list(self._pods) for pod in self.pods(kernel_id)]
        return [pod for pod in pods if pod["metadata"].get("annotations", {}).get("eg-proxies/user") == user]

    def overlaps(self, *kernel_ids: str) -> list[str]:
        assert self._reader.is_alive(), "The ledger's watch has ended"
        return [words for kernel_id, words in self._overlaps if kernel_id in kernel_ids]

    def _read(self) -> None:
        with suppress(requests.RequestException):
            for line in filter(None, self._stream.iter_lines(chunk_size=None)):
                if self._closing.is_set():  # a TLS socket that has been shut down hands over its bytes undecrypted
                    return
                event = json.loads(line)
                assert event["type"] != "ERROR", event
                self._note(event["object"], event["type"] == "DELETED")

    def _note(self, pod: Json, deleted: bool) -> None:
        uid, kernel_id = pod["metadata"]["uid"], pod["metadata"]["labels"]["kernel_id"]
        known = self._pods.setdefault(kernel_id, {})
        if uid not in known:
            for other in known.values():
                if other["metadata"]["uid"] in self._live or node.live_pids(other) or SecondNode().live_pids(other):
                    words = f"{pod['metadata']['name']} was made while {other['metadata']['name']} lived"
                    self._overlaps.append((kernel_id, words))
        known[uid] = pod
        (self._live.discard if deleted or _ended(pod) else self._live.add)(uid)


def _ended(pod: Json) -> bool:
    """A busy kubelet reports a deleted pod's containers as terminated some time before it changes the phase."""
    states = {state for container in pod["status"].get("containerStatuses", []) for state in container["state"]}
    stopped = "deletionTimestamp" in pod["metadata"] and states == {"terminated"}
    return stopped or pod["status"]["phase"] in ("Succeeded", "Failed")
