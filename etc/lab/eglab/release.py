"""A helm release of the stock chart, whose gateway runs as a pod."""

import fcntl
import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import requests

from . import images, kube, manual
from .gateway import Gateway
from .kernelspecs import PYTHON_IMAGE
from .kube import Json
from .paths import REPO, STATE, UPSTREAM
from .waiting import until

PAGE = "docs/install.md"
CHART = str(UPSTREAM / "etc/kubernetes/helm/enterprise-gateway")


class Release(Gateway):
    """Only `Gateway`'s requests apply: Kubernetes runs the process."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.token = f"t{uuid.uuid4().hex}"
        self.admin_token = f"a{uuid.uuid4().hex}"
        self.env = {"EG_AUTH_TOKEN": self.token}
        self._notebooks = []

    def follow(self, heading: str, page: str = PAGE, **variables: str) -> str:
        """Run a section of the manual on this release, and wait for the gateway that results.

        The shell is the one that the install page leaves, whose `eg-proxies` runs in the gateway's pod.
        """
        path = f"{REPO}/etc/helm/bin:{REPO}/etc/lab/stand-ins:{os.environ['PATH']}"
        shell = {"NAMESPACE": self.namespace, "RELEASE": "eg", "CHART": CHART, "ADMIN_TOKEN": self.admin_token}
        printed = manual.follow(page, heading, REPO, **shell | {"PATH": path} | variables)
        self.connect()
        return printed

    def connect(self) -> None:
        # The chart has no readiness probe, and the lab no kube-proxy.
        until(self._answers, what="one gateway pod that answers", every=0.2)

    def _answers(self) -> bool:
        pods = self.pods()
        if len(pods) == 1 and (address := pods[0]["status"].get("podIP")):
            self.url = f"http://{address}:8888"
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


@contextmanager
def stock_release() -> Iterator[Release]:
    """What a site has before it adopts the library."""
    with (STATE / "release.lock").open("w") as lock, kube.namespace() as namespace:
        # The chart's cluster roles have fixed names: one release at a time, taking over an interrupted one's.
        fcntl.flock(lock, fcntl.LOCK_EX)
        release = Release(namespace)
        helm = ["helm", "--namespace", namespace]
        values = f"image={images.load('enterprise-gateway')},kip.enabled=false,logLevel=INFO,authToken={release.token}"
        values += ",deployment.resources.requests.cpu=500m"  # with none, a busy node starves it
        subprocess.check_output([*helm, "install", "eg", CHART, "--take-ownership", "--set", values])
        try:
            release.connect()
            yield release
        finally:
            try:
                print(release.log[-20_000:])  # pytest shows it if the test failed
                with suppress(requests.ConnectionError):
                    release.delete_kernels()
            finally:
                subprocess.check_output([*helm, "uninstall", "eg"])


@contextmanager
def built_image(heading: str, extras: str = "") -> Iterator[str]:
    """The image that a section of the install page builds."""
    image = f"lab.test/eg-proxies:{uuid.uuid4().hex[:8]}"
    bases = {"GATEWAY_IMAGE": "lab.test/enterprise-gateway:1", "KERNEL_IMAGE": PYTHON_IMAGE}
    manual.follow(PAGE, heading, REPO, IMAGE=image, EXTRAS=extras, **bases)
    try:
        yield image
    finally:
        subprocess.check_output(["ctr", "images", "remove", image])
