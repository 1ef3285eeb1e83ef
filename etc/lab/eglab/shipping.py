"""What tests/shipping needs downloaded."""

import subprocess

from . import fetch, gateway_images, grafana, images, kernel_images
from .paths import PYTHON_310, REPO, TOOLS

PROMETHEUS = TOOLS / "prometheus"
PROMTOOL = TOOLS / "promtool"
WHEELS = TOOLS / "wheels"
OLDEST = TOOLS / "oldest"
OLDEST_CLIENT = "18.20.0"


def shipping() -> None:
    fetch.apt("buildah", "git")
    # Debian's Prometheus is built without Kubernetes discovery, and conda-forge's comes without promtool.
    fetch.once(PROMTOOL, "from apt", _promtool)
    fetch.environment(PROMETHEUS, ["prometheus"])
    grafana.grafana_sdk()
    images.build("busybox", gateway_images.busybox)
    kernel_images.build("enterprise-gateway", gateway_images.gateway)
    recipe = REPO, (REPO / "pyproject.toml").read_text()
    fetch.once(WHEELS, recipe, _wheels)
    fetch.once(OLDEST, recipe, _oldest)


def _promtool() -> None:
    """Unpacked, since installing the package starts a server. Newer releases split promtool off."""
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    download = ["apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", "?name(^prometheus$)|?name(^promtool$)"]
    subprocess.run(download, cwd=PROMTOOL, check=True)
    for package in PROMTOOL.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, PROMTOOL], check=True)


def _wheels() -> None:
    """All that it takes to build and install the project on Python 3.10, but the project."""
    fetch.pip(PYTHON_310 / "bin/python", "wheel", "--wheel-dir", WHEELS, "hatchling", f"{REPO}[object-storage]")
    next(WHEELS.glob("eg_proxies-*.whl")).unlink()


def _oldest() -> None:
    fetch.install_conda(OLDEST, ["python=3.10", "pip"])
    fetch.pip(OLDEST / "bin/python", "install", "--editable", f"{REPO}[dev]", f"kubernetes=={OLDEST_CLIENT}")
