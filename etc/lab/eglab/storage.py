"""A storage class that provisions volumes, as a cloud's does. Each is a folder that either node can mount.

The binding, the scheduling and the mounts are Kubernetes' own. Unlike a cloud's disk, a folder can be on two nodes at
once whatever its access mode, and it has no size.
"""

import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import kube
from .kube import Json
from .paths import STATE

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Storage:
    """Namespaces whose names begin with `name` are deleted with it, and so are those that hold its claims."""

    def __init__(self) -> None:
        self.name = f"disks-{uuid.uuid4().hex[:8]}"
        self.settings = {"home_size": "1Gi", "home_storage_class": self.name, "namespace": f"{self.name}-{{user}}"}
        self.root = STATE / self.name

    def claims(self) -> list[Json]:
        claims = kube.items("persistentvolumeclaims")
        return [claim for claim in claims if claim["spec"].get("storageClassName") == self.name]

    def folder(self, claim: Json) -> Path:
        return self.root / f"pv-{claim['metadata']['uid']}"

    def provision(self, stop: threading.Event) -> None:
        while not stop.wait(0.2):
            with suppress(kube.ApiError):
                for claim in self.claims():
                    if _SELECTED_NODE in claim["metadata"].get("annotations", {}) and not self.folder(claim).exists():
                        self._make_volume(claim)

    def _make_volume(self, claim: Json) -> None:
        folder, anywhere = self.folder(claim), {"key": "kubernetes.io/hostname", "operator": "Exists"}
        folder.mkdir(mode=0o755, parents=True)  # it belongs to root, as a new disk does
        spec = {
            "storageClassName": self.name,
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [anywhere]}]}},
        }
        kube.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": spec})

    def remove(self) -> None:
        holding = {claim["metadata"]["namespace"] for claim in self.claims()} - {kube.GATEWAY_NAMESPACE}
        for name in (namespace["metadata"]["name"] for namespace in kube.items("namespaces")):
            if name in holding or name.startswith(self.name):
                kube.delete("namespaces", name)
        for folder in self.root.glob("*"):
            kube.delete("persistentvolumes", folder.name)
        kube.delete("storageclasses", self.name)
        shutil.rmtree(self.root, ignore_errors=True)


@contextmanager
def storage_class() -> Iterator[Storage]:
    storage, stop = Storage(), threading.Event()
    kube.create(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": storage.name},
            "provisioner": "lab.test/folders",
            "volumeBindingMode": "WaitForFirstConsumer",
        }
    )
    provisioner = threading.Thread(target=storage.provision, args=[stop], daemon=True)
    provisioner.start()
    try:
        yield storage
    finally:
        stop.set()
        provisioner.join()
        storage.remove()
