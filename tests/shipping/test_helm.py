"""The helm commands of docs/install.md, on the stock chart."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from eglab import kube, manual
from eglab.paths import REPO
from eglab.pools import await_pool, outcomes
from eglab.release import CHART, built_image
from eglab.waiting import until

OURS = {folder.name for folder in (REPO / "kernelspecs").iterdir()}
KERNELS = "/usr/local/share/jupyter/kernels"
PINNED = ["enterprise_gateway", "jupyter_client", "jupyter_server", "kubernetes", "tornado", "zmq"]


def offered(release):
    return set(release.get("/api/kernelspecs").json["kernelspecs"])


def causes(release, kernel):
    listing = json.loads(release.shell(f"{KERNELS}/_bin/eg-proxies history --json --token {release.token}"))
    return sorted(record["cause"] for record in listing if record["kernel"] == kernel)


def test_adopt_roll_and_roll_back(kernelspec_image, release, check_restart):
    stock = offered(release)
    assert stock == set(yaml.safe_load(Path(CHART, "values.yaml").read_text())["kernel"]["allowedKernels"])
    ended_by_install = release.start_kernel("python_kubernetes")

    release.follow("Upgrade the release", IMAGE=kernelspec_image)
    until(lambda: not kube.pods(ended_by_install), what="the stock gateway to end its kernel, as the docs warn")
    assert offered(release) == stock | OURS
    assert release.metrics()["eg_proxies_watch_up"] == 1  # before any launch
    assert release.shell("python -V").startswith("Python 3.10.")
    library = set(release.shell(f"ls {KERNELS}/_lib").split())
    assert {"eg_proxies", "tenacity", "obstore"} <= library
    assert library.isdisjoint(PINNED)
    assert "add the optional role" in release.follow("Check it")
    release.follow("Add the optional role")
    until(lambda: "limits change in place" in release.follow("Check it"), what="doctor to see the role")
    kube.delete("clusterrolebindings", f"eg-proxies-optional-{release.namespace}")

    unchanged = release.start_kernel("python_kubernetes")
    restarted = check_restart(release)
    idle = release.start_kernel(KERNEL_CULL_IDLE_TIMEOUT="2")
    until(lambda: release.metrics()["eg_proxies_suspends_total"] == 1, what="the idle kernel to be culled")
    until(lambda: not kube.pods(idle), what="the idle kernel's pod to go")
    assert causes(release, idle) == ["culled"]

    release.follow("Roll the gateway")
    until(lambda: not kube.pods(restarted) + kube.pods(unchanged), what="the old gateway's kernels to go")
    assert causes(release, idle) == []  # as the docs warn
    last = release.start_kernel()

    release.follow("Roll back", REVISION="1")
    assert not kube.pods(last)
    assert offered(release) == stock
    assert release.get("/metrics").status == 404
    assert release.model(release.start_kernel("python_kubernetes"))


@pytest.fixture
def disk(tmp_path):
    """What a site's storage class would provide: an empty volume that belongs to root."""
    here = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(tmp_path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    name = kube.create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"generateName": "history-"}, "spec": spec}
    )["metadata"]["name"]
    yield name
    kube.delete("persistentvolumes", name)


def test_history_and_kernels_outlive_the_gateway_on_a_volume(kernelspec_image, disk, release, check_restart):
    # Reserved, so that no other claim takes it.
    reserved = {"claimRef": {"namespace": release.namespace, "name": "eg-proxies"}}
    kube.patch("persistentvolumes", disk, None, {"spec": reserved})
    release.follow("Keep the history on a volume", IMAGE=kernelspec_image)
    release.follow("Keep kernels through a rollout")
    kernel = check_restart(release)
    release.notebook(kernel).run("kept = 'through the upgrade'")
    sleeper = release.start_kernel()
    for code in ("kept = 'through a sleep'", "%kernel sleep"):
        release.notebook(sleeper).run(code)
    [old] = release.pods()

    release.follow("Keep the history on a volume", IMAGE=kernelspec_image)
    release.follow("Roll the gateway")

    assert release.pods()[0]["metadata"]["uid"] != old["metadata"]["uid"]
    assert causes(release, kernel) == ["restarted"]
    assert release.notebook(kernel).run("print(kept)").text == "through the upgrade"
    assert release.notebook(sleeper).run("print(kept)").text == "through a sleep"


def test_every_command_works_as_the_manual_writes_it(kernelspec_image, release):
    def follow(heading, page="docs/commands.md", **more):
        return release.follow(heading, page, **variables, **more)

    [examples] = manual.blocks("docs/commands.md", "Where it runs")
    variables = dict(line.split()[0].split("=") for line in examples.splitlines())
    release.follow("Upgrade the release", IMAGE=kernelspec_image, ADMIN_TOKEN="")
    kernel = release.start_kernel()
    release.restart(kernel)
    (notebook := release.notebook(kernel)).run("kept = 42")

    follow("install")
    assert "6Gi" in follow("check")
    assert "ManagedKubernetesProcessProxy" in follow("adopt")
    assert "security: admin_token" not in follow("doctor")
    assert kernel in follow("kernels")
    assert "restarted" in follow("history") and "No records." in follow("Read it", "docs/history.md")
    assert "SUGGESTED LIMIT" in follow("usage")
    assert "1 suspended, 0 skipped, 0 failed." in follow("suspend")
    assert "No managed kernel matches" in follow("stop")
    assert notebook.run("kept").text.endswith("42")

    operating = "docs/operating.md"
    assert kernel in follow("See the kernels", operating)
    assert '"user","pod_hours"' in follow("Account for usage", operating)
    assert "1 stopped, 0 skipped, 0 failed." in follow("Suspend or stop kernels", operating)
    assert not kube.pods(kernel)

    asked = [REPO / "etc/helm/bin/eg-proxies", "stop", kernel := release.start_kernel()]
    subprocess.run(asked, input=b"y\n", env=os.environ | {"NAMESPACE": release.namespace}, check=True)
    assert not kube.pods(kernel)


def test_derived_gateway_image(release, check_restart):
    stock = offered(release)
    with built_image("Build the gateway image") as image:
        release.follow("Run the gateway image", IMAGE=image)
        assert "initContainers" not in release.pods()[0]["spec"]
        assert offered(release) == stock | OURS
        assert release.metrics()["eg_proxies_watch_up"] == 1
        assert check_restart(release) in release.follow("kernels", "docs/commands.md")


def test_the_warm_pool_fills_with_the_gateway_and_goes_with_it(kernelspec_image, release, check_restart):
    release.follow("Upgrade the release", IMAGE=kernelspec_image)
    release.follow("Turn it on", "docs/warm-pool.md")
    await_pool(release, 2, "python_managed")
    assert "keeps 2 pods waiting in namespace kernels" in release.follow("Check it")
    assert release.follow("How it stays full", "docs/warm-pool.md").count("kernels ") == 2
    check_restart(release)
    assert outcomes(release, "python_managed") == {"hit": 2}
    release.follow("Roll back", REVISION="1")
    until(lambda: not kube.items("pods", "kernels"), what="the pool to go")
    kube.delete("namespaces", "kernels")
    kube.delete("clusterrolebindings", f"eg-proxies-optional-{release.namespace}")
