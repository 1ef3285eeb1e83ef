"""Writes kernelspecs that use the lab's images. In `config`, None removes a key."""

import json
import shutil
from pathlib import Path

from . import images
from .kube import Json
from .paths import REPO, SPARK, SPARK_HOME, UPSTREAM

STOCK = "enterprise_gateway.services.processproxies.k8s.KubernetesProcessProxy"
MANAGED = "eg_proxies.ManagedKubernetesProcessProxy"
PYTHON_IMAGE = "lab.test/kernel-py:1"
BARE_IMAGE = "lab.test/kernel-bare:1"
# These two have ipywidgets and debugpy. The node gets each when a kernelspec first names it.
IPYKERNEL_6_IMAGE = "lab.test/kernel-ipykernel6:1"
IPYKERNEL_7_IMAGE = "lab.test/kernel-ipykernel7:1"
SCIENCE_IMAGE = "lab.test/kernel-science:1"  # the libraries of science_image.py, loaded in the same way

_QUICK_JVM = "-XX:TieredStopAtLevel=1"  # a test's JVM ends before the optimizing compiler's work would pay off

Env = dict[str, str]


def packaged(folder: Path, base: str, config: Json, env: Env, checkout: Path = REPO) -> None:
    """A copy of one in a checkout's kernelspecs/."""
    shutil.copytree(checkout / "kernelspecs" / base, folder, dirs_exist_ok=True)
    _edit(folder, None, config, env)


def upstream(folder: Path, base: str, class_name: str, config: Json, env: Env) -> None:
    """A copy of one of Enterprise Gateway's, with its launch script."""
    shutil.copytree(UPSTREAM / "etc/kernelspecs" / base, folder, dirs_exist_ok=True)
    launcher = "operators" if base.endswith("_operator") else "kubernetes"
    shutil.copytree(UPSTREAM / "etc/kernel-launchers" / launcher, folder, dirs_exist_ok=True)
    file = folder / "kernel.json"
    file.write_text(file.read_text().replace(f"/usr/local/share/jupyter/kernels/{base}", str(folder)))
    _edit(folder, class_name, config, env)


def spark(folder: Path, class_name: str, config: Json, env: Env) -> None:
    """Enterprise Gateway's Spark kernelspec and run.sh, with one executor and CPU requests that fit the node."""
    base, image = "spark_python_kubernetes", images.load("kernel-spark")
    stock = json.loads((UPSTREAM / "etc/kernelspecs" / base / "kernel.json").read_text())["env"]["SPARK_OPTS"]
    small = "--conf spark.executor.instances=1" + "".join(
        f" --conf spark.kubernetes.{role}.request.cores=100m --conf spark.{role}.extraJavaOptions={_QUICK_JVM}"
        for role in ("driver", "executor")
    )
    lab = {
        "SPARK_OPTS": f"{small} {stock}",
        "SPARK_SUBMIT_OPTS": _QUICK_JVM,
        "SPARK_HOME": str(SPARK / SPARK_HOME),
        "JAVA_HOME": str(SPARK / "lib/jvm"),
        "EG_POD_TEMPLATE_DIR": str(folder),
    }
    upstream(folder, base, class_name, {"image_name": image, "executor_image_name": image} | config, lab | env)
    (folder / "bin/run.sh").chmod(0o755)


def set_display_name(folder: Path, name: str) -> None:
    file = folder / "kernel.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"display_name": name}, indent=2))


def _edit(folder: Path, class_name: str | None, config: Json, env: Env) -> None:
    spec = json.loads((folder / "kernel.json").read_text())
    proxy = spec["metadata"]["process_proxy"]
    proxy["class_name"] = class_name or proxy["class_name"]
    merged = proxy["config"] | {"image_name": PYTHON_IMAGE} | config
    if merged["image_name"] in (IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE, SCIENCE_IMAGE):
        images.load(merged["image_name"].removeprefix("lab.test/").removesuffix(":1"))
    proxy["config"] = {key: value for key, value in merged.items() if value is not None}
    spec["env"] = spec.get("env", {}) | env
    (folder / "kernel.json").write_text(json.dumps(spec, indent=2))
