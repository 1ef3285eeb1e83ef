"""Everything that the lab downloads, fetched beforehand because the lab has no route out.

    python -m eglab.prepare [STEP...]

To add a download, add a function to STEPS, built from `fetch` and `images.build`.
"""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable

from . import fetch, images, kernel_images, r_image, science_image, spark_image, widget_images
from .last_release import last_release
from .paths import (
    CLIENTS,
    JUPYTERHUB,
    JUPYTERLAB,
    NEWEST_IPYTHON,
    OLDER_GATEWAY,
    OLDEST_IPYTHON,
    PYTHON_310,
    SCIENCE,
    SEAWEEDFS,
    SPARK,
    TOOLS,
    UPSTREAM,
)
from .shipping import shipping


def cluster() -> None:
    fetch.apt("busybox-static", "containernetworking-plugins", "iproute2", "iptables", "openssl", "procps", "tini")
    # Debian's package would displace the containerd that Docker brings.
    if not (shutil.which("containerd") and shutil.which("runc")):
        fetch.apt("containerd", "runc")
    fetch.environment(TOOLS / "kubernetes", ["kubernetes=1.34", "kubernetes-helm", "etcd"])
    fetch.source_release(UPSTREAM, "jupyter-enterprise-gateway", "3.3.0")
    images.build("pause", kernel_images.pause)
    images.build("kernel-py", kernel_images.python)
    images.build("kernel-bare", kernel_images.bare)


def jupyterlab() -> None:
    """In an environment of its own, since the gateway pins jupyter_server 1."""
    fetch.environment(JUPYTERLAB, ["python=3.11", "pip"], ["jupyterlab>=4,<5", "jupyterlab_widgets", "papermill"])


def jupyterhub() -> None:
    fetch.environment(
        JUPYTERHUB, ["python=3.11", "pip", "configurable-http-proxy"], ["jupyterhub", "jupyterlab", "pyjwt"]
    )


def clients() -> None:
    """Programs that run code on a gateway with no Jupyter server between."""
    fetch.environment(
        CLIENTS, ["python=3.11", "pip"], ["autogen-ext[docker-jupyter-executor]", "jupyter-kernel-client"]
    )


def widgets() -> None:
    kernel_images.build("kernel-ipykernel6", widget_images.ipykernel_6)
    kernel_images.build("kernel-ipykernel7", widget_images.ipykernel_7)


def science() -> None:
    kernel_images.build("kernel-science", science_image.fill)


def s3() -> None:
    fetch.environment(SEAWEEDFS, ["seaweedfs"])


def python_310() -> None:
    """The Python of Enterprise Gateway's image."""
    fetch.environment(PYTHON_310, ["python=3.10", "pip"])


def other_ipythons() -> None:
    """The oldest and the newest that a kernel may have, for the unit tests of saves."""
    fetch.environment(OLDEST_IPYTHON, ["python=3.8", "pip"], ["ipython<8"])
    fetch.environment(NEWEST_IPYTHON, ["python=3.14", "pip"], ["ipython"])


def libraries() -> None:
    """For the tests and benchmarks of saves, which need no cluster."""
    data = ["numpy", "pandas", "polars", "pyarrow", "duckdb", "scipy", "sqlalchemy", "pydantic", "tqdm"]
    models_and_plots = ["scikit-learn", "xgboost-cpu", "torch==2.13.0", "matplotlib", "plotly", "ipywidgets"]
    fetch.environment(SCIENCE, ["python=3.11", "pip"], ["ipykernel<7", *data, *models_and_plots])


def older_gateway() -> None:
    """A version of Enterprise Gateway that we cannot run on."""
    wanted = "jupyter-enterprise-gateway==3.2.3"
    fetch.once(
        OLDER_GATEWAY,
        wanted,
        lambda: fetch.pip(sys.executable, "install", "--no-deps", "--target", OLDER_GATEWAY, wanted),
    )


def browser() -> None:
    """Puts Chromium's headless shell on the lab's PATH. It opens a notebook on less CPU than the whole browser."""
    if platform.freedesktop_os_release()["ID"] == "debian":
        fetch.apt("chromium-headless-shell")
        return

    # Ubuntu's package is a snap, which cannot start inside the lab's namespaces.
    folder = TOOLS / "browser"

    def download() -> None:
        command = [sys.executable, "-m", "playwright", "install", "--with-deps", "--only-shell", "chromium"]
        subprocess.run(command, env=os.environ | {"PLAYWRIGHT_BROWSERS_PATH": str(folder)}, check=True)
        (folder / "chromium-headless-shell").symlink_to(next(folder.glob("chromium*/*/*headless?shell")))

    fetch.once(folder, "playwright's headless shell", download)


def r() -> None:
    fetch.apt(*r_image.DEBIAN_PACKAGES)
    kernel_images.build("kernel-r", r_image.fill)


def spark() -> None:
    """The gateway needs a Spark too, for spark-submit."""
    fetch.environment(SPARK, spark_image.CONDA, spark_image.PYPI)
    kernel_images.build("kernel-spark", spark_image.fill, spark_image.ENTRYPOINT)


STEPS: list[Callable[[], None]] = [
    cluster,
    jupyterlab,
    jupyterhub,
    clients,
    widgets,
    science,
    s3,
    last_release,
    older_gateway,
    python_310,
    other_ipythons,
    libraries,
    shipping,
    browser,
    r,
    spark,
]


def main(names: list[str]) -> None:
    steps = {step.__name__: step for step in STEPS}
    if unknown := set(names) - set(steps):
        sys.exit(f"No such step: {', '.join(sorted(unknown))}. The steps are: {', '.join(steps)}.")
    if os.geteuid() != 0:
        sys.exit("The lab needs root.")
    os.umask(0o022)  # kernels run as another user, and must read their image
    for name in names or steps:
        steps[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
