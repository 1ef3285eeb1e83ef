"""A helm release of the stock chart, whose gateway runs as a pod."""

import base64
import fcntl
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml

from . import images, kube, manual
from .gateway import Gateway
from .kernelspecs import PYTHON_IMAGE
from .kube import Json
from .paths import REPO, STATE, UPSTREAM
from .waiting import until

PAGE = "docs/install.md"
CHART = str(UPSTREAM / "etc/kubernetes/helm/enterprise-gateway")
OUR_CHART = str(REPO / "etc/helm/eg-proxies")
BASES = {"GATEWAY_IMAGE": "lab.test/enterprise-gateway:1", "KERNEL_IMAGE": PYTHON_IMAGE, "EXTRAS": ""}


class Release(Gateway):
    """Only `Gateway`'s requests apply: Kubernetes runs the process. They carry the admin token, once there is one."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.shared_token = f"t{uuid.uuid4().hex}"
        self.volume = STATE / f"volume-{namespace}"
        self.env = {"EG_AUTH_TOKEN": self.shared_token}
        self._notebooks = []

    def run(self, heading: str, page: str = PAGE, checkout: Path = REPO, **variables: str) -> str:
        """Run a section of the manual, in the shell that the README and the install page leave."""
        path = f"{checkout}/etc/helm/bin:{REPO}/etc/lab/stand-ins:{os.environ['PATH']}"
        shell = {"NAMESPACE": self.namespace, "RELEASE": "eg", "CHART": CHART, "PATH": path}
        return manual.follow(str(checkout / page), heading, checkout, **shell | variables)

    def follow(self, heading: str, page: str = PAGE, checkout: Path = REPO, **variables: str) -> str:
        """The same, and then wait for the gateway that results."""
        printed = self.run(heading, page, checkout, **variables)
        self.connect()
        return printed

    def install(self, image: str) -> None:
        self.follow("Install the gateway", "README.md", IMAGE=image)

    def install_stock(self) -> None:
        """What a site has before it adopts the library."""
        values = f"image={images.load('enterprise-gateway')},kip.enabled=false,logLevel=INFO"
        self.helm("install", "eg", CHART, "--set", f"{values},authToken={self.shared_token}")
        self.connect()

    def change(self, values: Json) -> None:
        self.helm("upgrade", "eg", CHART, "--reuse-values", "--wait", "-f", "-", stdin=yaml.safe_dump(values))
        self.connect()

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return subprocess.check_output(["helm", "--namespace", self.namespace, *arguments], input=stdin, text=True)

    def add_volume(self) -> None:
        """An empty one that belongs to root, as a new disk does. A default storage class would affect other tests."""
        self.volume.mkdir(mode=0o755)
        anywhere = {"key": "kubernetes.io/hostname", "operator": "Exists"}
        spec = {
            "capacity": {"storage": "50Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": self.namespace, "name": "eg-proxies"},
            "local": {"path": str(self.volume)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [anywhere]}]}},
        }
        metadata = {"name": self.volume.name}
        kube.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})

    @property
    def secret(self) -> dict[str, str]:
        found = kube.get("secrets", "eg-proxies", self.namespace) or {"data": {}}
        return {key: base64.b64decode(value).decode() for key, value in found["data"].items()}

    def token_of(self, user: str) -> str:
        return self.shell(f"eg-proxies token '{user}'")

    def doctor(self) -> dict[str, Json]:
        """The findings that are not ok, by subject."""
        findings = json.loads(self.shell("eg-proxies doctor --json || test $? = 1"))
        return {each["subject"]: each for each in findings if each["status"] != "ok"}

    def connect(self) -> None:
        # The chart has no readiness probe, and the lab no kube-proxy.
        until(self._answers, what="one gateway pod that answers", every=0.2)

    def _answers(self) -> bool:
        pods = self.pods()
        if len(pods) != 1 or "deletionTimestamp" in pods[0]["metadata"] or not pods[0]["status"].get("podIP"):
            return False
        self.url = f"http://{pods[0]['status']['podIP']}:8888"
        reads_secret = any(
            each["name"] == "EG_PROXIES_ACCESS_SECRET" for each in pods[0]["spec"]["containers"][0]["env"]
        )
        self.env = {"EG_AUTH_TOKEN": self.secret["admin-token"] if reads_secret else self.shared_token}
        with suppress(requests.ConnectionError):
            return self.get("/api").status == 200
        return False

    def pods(self) -> list[Json]:
        return kube.items("pods", self.namespace, "gateway-selector=enterprise-gateway")

    @property
    def log(self) -> str:
        return "".join(kube.logs(pod) for pod in self.pods() if pod["status"]["phase"] != "Pending")

    def shell(self, command: str) -> str:
        inside = ["kubectl", "exec", "--namespace", self.namespace, "deployment/enterprise-gateway", "--"]
        return subprocess.check_output([*inside, "sh", "-ec", command], text=True).strip()

    def close(self) -> None:
        """The kernels outlive the gateway, so whatever has this installation's label goes too."""
        try:
            print(self.log[-20_000:])  # pytest shows it if the test failed
            with suppress(requests.ConnectionError, AttributeError):  # there may never have been a gateway
                self.delete_kernels()
        finally:
            self.helm("uninstall", "eg", "eg-proxies", "--ignore-not-found")
            for each in kube.items("namespaces", labels=f"eg-proxies/installation={self.namespace}"):
                kube.delete("namespaces", each["metadata"]["name"])
            kube.delete("persistentvolumes", self.volume.name)
            shutil.rmtree(self.volume, ignore_errors=True)


@contextmanager
def empty_site() -> Iterator[Release]:
    """A namespace with nothing installed yet."""
    with (STATE / "release.lock").open("w") as lock:
        # The stock chart's cluster roles have fixed names: one release at a time, after any that was interrupted.
        fcntl.flock(lock, fcntl.LOCK_EX)
        kube.delete("clusterrolebindings", "enterprise-gateway-controller")
        for role in ("enterprise-gateway-controller", "kernel-controller"):
            kube.delete("clusterroles", role)
        with kube.namespace() as namespace:
            # The chart requests no CPU, and a busy node would starve the gateway.
            spec = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "500m"}}]}
            metadata = {"name": "cpu", "namespace": namespace}
            kube.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": spec})
            release = Release(namespace)
            try:
                yield release
            finally:
                release.close()


@contextmanager
def built_image(heading: str = "Build the image", page: str = "README.md", checkout: Path = REPO) -> Iterator[str]:
    """The image that a section of the manual builds."""
    image = f"lab.test/eg-proxies:{uuid.uuid4().hex[:8]}"
    manual.follow(str(checkout / page), heading, checkout, IMAGE=image, **BASES)
    try:
        yield image
    finally:
        subprocess.check_output(["ctr", "images", "remove", image])
