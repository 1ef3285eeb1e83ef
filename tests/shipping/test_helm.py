"""The helm commands of the README, of docs/install.md and of the changelog, on the stock chart."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from eglab import kube, last_release, manual
from eglab.paths import REPO
from eglab.pools import await_pool, outcomes
from eglab.release import CHART, OUR_CHART, PAGE, built_image
from eglab.waiting import until

OURS = {folder.name for folder in (REPO / "kernelspecs").iterdir()}
STOCK = set(yaml.safe_load(Path(CHART, "values.yaml").read_text())["kernel"]["allowedKernels"])
HAS_A_TOKEN = "import os; os.path.exists('/var/run/secrets/kubernetes.io/serviceaccount/token')"


def offered(release):
    return set(release.get("/api/kernelspecs").json["kernelspecs"])


def causes(release, kernel):
    listing = json.loads(release.shell("eg-proxies history --json"))
    return sorted(record["cause"] for record in listing if record["kernel"] == kernel)


def at_work(release, spec="python_managed"):
    """A running kernel and a sleeping one, each with a variable."""
    running, sleeping = release.start_kernel(spec), release.start_kernel()
    for kernel in (running, sleeping):
        release.notebook(kernel).run(f"kept = {kernel!r}")
    assert not release.notebook(sleeping).run("%kernel sleep").errors
    return running, sleeping


def check_variables(release, *kernels):
    assert [release.notebook(kernel).run("print(kept)").text for kernel in kernels] == list(kernels)


def refusal_of(site, *options):
    done = subprocess.run(
        ["helm", "install", "eg-proxies", OUR_CHART, "--namespace", site.namespace, "--set", "image=any", *options],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, site.secret) == (1, {})
    return done.stderr


@pytest.mark.off_cluster
def test_the_readmes_install_is_two_helm_commands_with_its_own_variables():
    [variables], [commands] = (manual.blocks("README.md", each) for each in ("Install", "Install the gateway"))
    assert [line.split()[0] for line in commands.replace("\\\n", "").splitlines()] == ["helm", "helm"]
    assert set(re.findall(r"\$\W?(\w*)", commands)) == set(re.findall(r"^(\w+)=", variables, re.M))


@pytest.mark.alone
def test_a_default_storage_class_is_enough(storage, namespace):
    """It is alone because other tests' claims would take that class."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    kube.patch("storageclasses", storage.name, None, {"metadata": {"annotations": default}})
    command = ["helm", "install", "eg-proxies", OUR_CHART, "--namespace", namespace, "--set", "image=any"]
    assert "kind: PersistentVolumeClaim" in subprocess.check_output([*command, "--dry-run=server"], text=True)


def test_a_new_site_is_private_and_loses_nothing_with_its_gateways_pod(image, site):
    assert "no default storage class" in refusal_of(site)
    as_nobody = ["--set", "claim.create=false,secret.create=false", "--kube-as-user", "nobody", "--dry-run=server"]
    assert "add --set role.create=false" in refusal_of(site, *as_nobody)
    site.add_volume()
    site.install(image)

    listing = site.get("/api/kernelspecs").json
    assert (listing["default"], set(listing["kernelspecs"])) == ("python_managed", STOCK | OURS)
    proxies = [each["spec"]["metadata"]["process_proxy"] for each in listing["kernelspecs"].values()]
    assert {each["class_name"].partition(".")[0] for each in proxies} == {"eg_proxies"}
    assert site.get("/api/kernelspecs", headers={}).status == 401
    assert site.doctor() == {}

    secret, token = site.secret, site.token_of("ada")
    ada = site.holding(token)
    running, sleeping = at_work(ada, "python_kubernetes")
    assert ada.notebook(running).run(HAS_A_TOKEN).text == "False"
    resized = ada.start_kernel()
    pods = [kube.pod(each)["metadata"]["uid"] for each in (running, resized)]
    for kernel in (running, resized):
        assert "limit_set" in ada.notebook(kernel).run("%kernel memory 3Gi").notices
    assert ada.launch("python3").status == 403

    def delete_pod():
        kube.delete("pods", site.pods()[0]["metadata"]["name"], site.namespace)
        site.connect()

    def install_afresh():
        site.helm("uninstall", "eg", "eg-proxies")
        until(lambda: not site.pods(), what="the gateway to go")
        site.install(image)

    site.follow("Upgrade the release", IMAGE=image)
    for replace in (lambda: site.follow("Roll the gateway"), delete_pod, install_afresh):
        before = site.pods()[0]["metadata"]["uid"]
        replace()
        assert site.pods()[0]["metadata"]["uid"] != before
    assert site.secret == secret
    assert {each["id"] for each in site.holding(token).get("/api/kernels").json} == {running, sleeping, resized}
    assert site.holding(site.token_of("bo")).model(running) is None
    check_variables(site.holding(token), running, sleeping)
    assert [kube.pod(each)["metadata"]["uid"] for each in (running, resized)] == pods
    assert causes(site, sleeping) == ["culled", "woken"]

    site.change({"logLevel": "DEBUG"})
    check_variables(site, running)
    assert [each for each in (*secret.values(), token) if each in site.log] == []
    site.delete_kernels()

    kube.delete("secrets", "eg-proxies", site.namespace)
    kube.delete("pods", site.pods()[0]["metadata"]["name"], site.namespace)
    until(lambda: "eg-proxies stops the gateway" in site.log, what="the gateway to refuse to start", every=0.5)
    assert "which does not exist" in site.log


def test_a_stock_site_with_no_volume_is_told_what_that_costs_and_can_go_back(image, site):
    site.install_stock()
    ended_by_install = site.start_kernel("python_kubernetes")
    site.helm("install", "eg-proxies", OUR_CHART, "--set", "claim.create=false,role.create=false")
    site.follow("Without a default storage class", IMAGE=image)
    until(lambda: not kube.pods(ended_by_install), what="the stock gateway to end its kernel, as the README warns")
    assert offered(site) == STOCK | OURS
    assert site.holding(site.shared_token).launch().status == 401
    found = site.doctor()
    problems = {subject: each["detail"] for subject, each in found.items() if each["status"] == "problem"}
    assert problems.keys() == {"rollouts", "history", "saved variables"}
    assert all("with the gateway's pod" in detail for detail in problems.values())
    assert "add the optional role" in site.shell("eg-proxies doctor || true")

    notebook = site.notebook(kernel := site.start_kernel())
    notebook.run("x = 1")
    site.follow("Roll the gateway")
    notebook.wait_for_notice("shut_down")
    assert (kube.pods(kernel), site.model(kernel)) == ([], None)

    try:
        site.run("Add the optional role")
        until(lambda: "limits change in place" in site.shell("eg-proxies doctor || true"), what="the role to be seen")
    finally:
        for kind in ("clusterrolebindings", "clusterroles"):
            kube.delete(kind, f"eg-proxies-optional-in-{site.namespace}")

    last = site.start_kernel()
    site.follow("Roll back", REVISION="1")
    assert not kube.pods(last)
    assert (offered(site), site.get("/metrics").status) == (STOCK, 404)


@pytest.fixture(scope="module")
def released_image():
    with built_image("Build the kernelspec image", PAGE, last_release.SOURCE) as image:
        yield image


@pytest.mark.parametrize("has_volume", [True, False], ids=["with its volume", "without"])
def test_the_changelogs_steps_upgrade_the_last_release(image, released_image, site, has_volume):
    def as_released(heading):
        site.follow(heading, checkout=last_release.SOURCE, IMAGE=released_image, ADMIN_TOKEN=admin_token)

    admin_token = "one-that-the-sites-programs-hold"
    site.add_volume()
    site.install_stock()
    as_released("Upgrade the release")
    site.run("Add the optional role", checkout=last_release.SOURCE)
    if has_volume:
        as_released("Keep the history on a volume")
        as_released("Keep kernels through a rollout")
    kernels = running, sleeping = at_work(site)
    pod = kube.pod(running)["metadata"]["uid"]
    site.helm(
        "upgrade",
        "eg",
        CHART,
        "--reuse-values",
        "--set",
        "deployment.extraEnv.EG_PROXIES_USER_SIGNING_KEY=the-key-that-signed-usernames",
    )

    site.follow("Upgrade a helm install", "CHANGELOG.md", IMAGE=image, ADMIN_TOKEN=admin_token if has_volume else "")

    assert (site.secret["admin-token"] == admin_token) == has_volume
    assert site.doctor() == {}
    assert not kube.get("clusterroles", "eg-proxies-optional")
    assert "Give each user a token" in site.holding(site.shared_token).launch().json["message"]
    ada = site.holding(site.token_of("ada"))
    if has_volume:
        check_variables(ada, *kernels)
        assert (kube.pod(running)["metadata"]["uid"], causes(site, sleeping)) == (pod, ["culled", "woken"])
    else:
        assert (kube.pods(running), ada.model(sleeping)) == ([], None)
        ada.notebook(running := ada.start_kernel()).run("kept = 1")
    assert "1 suspended" in site.shell(f"eg-proxies suspend {running} --yes")


def test_every_command_works_as_the_manual_writes_it(release):
    def follow(heading, page="docs/commands.md", **more):
        return release.follow(heading, page, **variables, **more)

    [examples] = manual.blocks("docs/commands.md", "Where it runs")
    variables = dict(line.split()[0].split("=") for line in examples.splitlines())
    kernel = release.start_kernel()
    release.restart(kernel)
    (notebook := release.notebook(kernel)).run("kept = 42")

    follow("install")
    assert "6Gi" in follow("check")
    assert "is already managed" in follow("adopt")
    assert "rollouts" in follow("doctor")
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


def test_changes_roll_out_on_a_claim_that_only_one_pod_can_hold_and_the_warm_pool_fills(image, site, check_restart):
    """No folder of the lab's is tied to a node. The scheduler does hold back a second pod from such a claim."""
    site.add_volume()
    exclusive = {"accessModes": ["ReadWriteOncePod"]}
    kube.patch("persistentvolumes", site.volume.name, None, {"spec": exclusive})
    metadata = {"name": "eg-proxies", "namespace": site.namespace}
    spec = exclusive | {"resources": {"requests": {"storage": "1Gi"}}}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
    site.install(image)
    kernel = site.start_kernel()
    site.notebook(kernel).run(f"kept = {kernel!r}")
    try:
        site.follow("Change a setting")
        site.follow("Turn it on", "docs/warm-pool.md")
        check_variables(site, kernel)
        await_pool(site, 2, "python_managed")
        assert "keeps 2 pods waiting in namespace kernels" in site.follow("Check it")
        assert site.follow("How it stays full", "docs/warm-pool.md").count("kernels ") == 2
        check_restart(site)
        assert outcomes(site, "python_managed") == {"hit": 2}
        site.delete_kernels()
        site.helm("upgrade", "eg", CHART, "--reuse-values", "--set", "deployment.replicas=0")
        until(lambda: not kube.items("pods", "kernels"), what="the pool to go")
    finally:
        kube.delete("namespaces", "kernels")
