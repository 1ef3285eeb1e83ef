"""The installed command, against the real gateway and the real API server."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from eglab import kube, manual, openshift, spark_operator
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED, PYTHON_IMAGE
from eglab.paths import UPSTREAM
from eglab.waiting import until
from traitlets.config import Config
from typer.testing import CliRunner

from eg_proxies.cli.main import app
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.specs.dry_run import dry_run_of
from eg_proxies.specs.gateway_config import GatewayConfig

BIN = Path(sys.prefix) / "bin"
PAGE = "docs/commands.md"
AS_GATEWAY = 'mount --bind "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@"'
ELSEWHERE = ("security", "rollouts")


def beside(gateway, *arguments, **env):
    """Run eg-proxies as in the gateway's pod: with its environment and its service account."""
    command = ["unshare", "--mount", "sh", "-c", AS_GATEWAY, gateway.account.folder, BIN / "eg-proxies", *arguments]
    env = gateway.env | {"EG_PORT": str(gateway.port)} | env
    return subprocess.run(command, env=env, cwd=gateway.home, capture_output=True, text=True)


def follow(gateway, heading, **variables):
    return manual.follow(PAGE, heading, PATH=gateway.env["PATH"], HOME=str(gateway.home), **variables)


def doctor(gateway, *options, **env):
    """Findings that are not ok, as (status, subject): detail. Other files have those of `ELSEWHERE`."""
    done = beside(gateway, "doctor", "--json", *options, **env)
    found = {(item["status"], item["subject"]): item["detail"] for item in json.loads(done.stdout)}
    assert done.returncode == any(status == "problem" for status, _ in found)
    return {key: detail for key, detail in found.items() if key[0] != "ok" and not key[1].startswith(ELSEWHERE)}


def test_the_documented_commands_from_install_to_history(make_gateway):
    gateway = make_gateway({"EG_AUTH_TOKEN": "secret"}, [MANAGER], start=False)
    follow(gateway, "install", PREFIX=str(gateway.home), KERNEL_IMAGE=PYTHON_IMAGE)
    [excerpt] = manual.blocks(PAGE, "check", "text")
    table = follow(gateway, "check", PREFIX=str(gateway.home), EG_PROXIES_MAX_MEMORY_LIMIT="4Gi")
    assert {tuple(row.split()) for row in excerpt.splitlines()} <= {tuple(row.split()) for row in table.splitlines()}
    (gateway.kernels_dir / "python_large").rename(gateway.kernels_dir / "renamed")
    gateway.start()
    shown = gateway.get("/api/kernelspecs").json["kernelspecs"]["renamed"]["spec"]["display_name"]
    assert shown == "Python (6 GiB, sleeps after 30 min)"

    kernel = gateway.start_kernel("renamed")
    old = kube.pod(kernel)
    assert old["spec"]["containers"][0]["resources"]["limits"]["memory"] == "6Gi"
    assert gateway.restart(kernel).status == 200
    remote = {"EG_PORT": str(gateway.port), "EG_AUTH_TOKEN": "secret"}
    _, row = follow(gateway, "kernels", **remote).splitlines()
    assert row.split()[:6] == ["ada", "renamed", kernel, kube.pod(kernel)["metadata"]["name"], "running", "6Gi"]
    assert 1500 < json.loads(beside(gateway, "kernels", "--json").stdout)[0]["time_left"] <= 1800

    _, row = follow(gateway, "history", **remote).splitlines()
    assert {"ada", "renamed", kernel, old["metadata"]["name"], "restarted", "6Gi"} <= set(row.split())
    for other in (["--user", "bo"], ["--cause", "evicted"], ["--since", "1ms"]):
        assert beside(gateway, "history", *other).stdout.startswith("No records. The history goes back to 20")
    assert "refused the token" in beside(gateway, "history", "--token", "wrong").stderr


def test_a_username_cannot_command_the_terminal(gateway):
    user = "[red]Zoë\x1b[2J\nroot"
    kernel = gateway.start_kernel(KERNEL_USERNAME=user)
    _, row = beside(gateway, "kernels").stdout.splitlines()
    assert row.startswith(r"[red]Zoë\x1b[2J\nroot  ")
    assert gateway.delete(kernel).status == 204
    [record] = json.loads(beside(gateway, "history", "--json", "--limit", "1").stdout)
    assert (record["kernel"], record["user"], record["cause"]) == (kernel, user, "shutdown")


def test_a_gateway_that_cannot_list_says_why(make_gateway):
    gateway = make_gateway({"EG_LIST_KERNELS": "False"})
    assert "ManagedMappingKernelManager" in beside(gateway, "kernels").stderr
    gateway.start_kernel()
    assert "The gateway has no admin_token" in beside(gateway, "kernels").stderr


def test_an_adopted_kernelspec_runs_without_its_script(gateway):
    folder = gateway.kernels_dir / gateway.stock_spec("adopted")
    assert f'+      "class_name": "{MANAGED}"' in follow(gateway, "adopt", KERNELSPEC=str(folder))
    (folder / "scripts/launch_kubernetes.py").unlink()
    kernel = gateway.start_kernel("adopted")
    assert kube.pod(kernel)["metadata"]["labels"]["source"] == "kernel-pod.yaml"  # from its own template
    assert gateway.notebook(kernel).run("6 * 7").text == "42"


def test_every_stock_kubernetes_kernelspec_can_be_adopted(gateway, tmp_path):
    stock = [
        spec for spec in (UPSTREAM / "etc/kernelspecs").iterdir() if spec.name.endswith(("kubernetes", "operator"))
    ]
    folders = [shutil.copytree(spec, tmp_path / spec.name) for spec in stock]
    for folder in folders:
        assert CliRunner().invoke(app, ["adopt", str(folder)]).exit_code == 0
    verdicts = json.loads(beside(gateway, "check", "--json", *folders).stdout)
    assert [(verdict["launch"], verdict["warnings"]) for verdict in verdicts] == [("by its own script", [])] * 9


# Each is a replacement in python_managed's kernel.json, and the words that a refusal has in both places.
# They are "" where Jupyter or Enterprise Gateway fails first, and gives the client no cause.
EDITS = {
    "crlf": ("\n", "\r\n", None),
    "typed": ('"2Gi"', '" 1.5 gib "', None),
    "number": ('"2Gi"', "4e9", None),
    "extra_key": ('"argv"', '"owner": "ml", "argv"', None),
    "no_argv": ('"argv": [],', "", None),
    "ports": ('"image_name"', '"port_range": "40000..42000", "image_name"', None),
    "typo": ('"memory_limit"', '"memory_limt"', "Did you mean memory_limit?"),
    "comma": ('"2Gi"', '"1,5Gi"', "has a comma"),
    "over": ('"2Gi"', '"9Gi"', "memory_limit=9Gi is above max_memory_limit=8Gi"),
    "env_over": ('"env": {}', '"env": {"KERNEL_CULL_IDLE_TIMEOUT": "25h"}', "above max_cull_idle_timeout"),
    "volumes": ('"env": {}', '"env": {"KERNEL_VOLUMES": "data"}', "KERNEL_VOLUMES='data'"),
    "timeout": ('"env": {}', '"env": {"KERNEL_LAUNCH_TIMEOUT": "soon"}', "KERNEL_LAUNCH_TIMEOUT='soon'"),
    "root": ('"env": {}', '"env": {"KERNEL_UID": "0"}', "UID"),
    "no_image": (f'"{PYTHON_IMAGE}"', "null", "image_name"),
    "language": ('"python"', '"python "', "'python '"),
    "few_ports": ('"image_name"', '"port_range": "40000..40010", "image_name"', ""),
    "env_number": ('"env": {}', '"env": {"KERNEL_GPUS": 0}', ""),
    "bom": ('{\n  "display_name"', '\ufeff{\n  "display_name"', ""),
    "comment": ('"argv"', '// none\n"argv"', ""),
    "class": ("KubernetesProcessProxy", "KubernetesProxy", "ManagedKubernetesProxy"),
}


@pytest.mark.logs_unexpected_error("Uncaught exception POST /api/kernels")  # EG's own, on files that it cannot read
def test_check_agrees_with_the_gateway(make_gateway):
    gateway = make_gateway()
    clean = (gateway.kernels_dir / "python_managed/kernel.json").read_text()
    for name, (old, new, _) in EDITS.items():
        assert old in clean
        (gateway.kernels_dir / name).mkdir()
        (gateway.kernels_dir / name / "kernel.json").write_bytes(clean.replace(old, new).encode())
    verdicts = json.loads(beside(gateway, "check", "--json", *(gateway.kernels_dir / name for name in EDITS)).stdout)

    for (name, (_, _, cause)), verdict in zip(EDITS.items(), verdicts, strict=True):
        reply = gateway.launch(name)
        assert (reply.status == 201, verdict["error"] is None) == (cause is None,) * 2, (name, reply.text, verdict)
        if cause is None:
            limits = kube.pod(reply.json["id"])["spec"]["containers"][0]["resources"]["limits"]
            assert limits["memory"] == verdict["settings"]["memory_limit"]["text"]
            gateway.delete(reply.json["id"])
        else:
            assert cause in verdict["error"]
            assert cause in reply.text, name


@pytest.fixture
def account(make_gateway):
    """A gateway's rights and environment. `doctor` does not need it running."""
    return lambda **options: make_gateway(start=False, **options)


def test_doctor_is_content_with_the_stock_chart_and_changes_nothing(account):
    gateway = account()
    assert doctor(gateway) == {}
    assert not [each for each in kube.items("rolebindings") if "doctor" in each["metadata"]["name"]]


def test_doctor_finds_a_kernel_role_that_cannot_be_bound(account):
    gateway = account()
    gateway.spec("with_token", service_account_token=True)
    for role, cause in (("cluster-admin", "rights that the gateway lacks"), ("no-such-role", "not found")):
        [(key, detail)] = doctor(gateway, EG_KERNEL_CLUSTER_ROLE=role).items()
        assert key == ("problem", "kernel role")
        assert cause in detail


def test_doctor_names_the_kernels_that_are_open_without_the_right_to_make_policies(account):
    gateway = account()
    gateway.spec("r", "r_managed")
    assert "the kernels of r. Grant" in doctor(gateway)["warning", "networkpolicies"]
    gateway.account.grant_optional_role()
    assert ("warning", "networkpolicies") not in doctor(gateway)


def test_doctor_with_rights_in_one_namespace(account, namespace):
    gateway = account(only_in=namespace)
    assert doctor(gateway) == {}
    assert doctor(gateway, "--namespace", namespace, EG_SHARED_NAMESPACE="False") == {}
    found = doctor(gateway, EG_SHARED_NAMESPACE="False")
    assert "across the cluster" in found["problem", "pods"]
    assert "EG_SHARED_NAMESPACE" in found["problem", "namespaces"]


def test_granting_the_rule_that_doctor_prints_cures_it(account, make_namespace):
    gateway, other = account(only_in=make_namespace()), make_namespace()
    spark = "eg_proxies.ManagedSparkOperatorProcessProxy", "spark_python_operator"
    gateway.stock_spec("operator", *spark, service_account_token=True)
    found = doctor(gateway, "--namespace", other)
    assert {subject for status, subject in found if status == "problem"} == {"pods", "sparkapplications"}

    rules = [yaml.safe_load(re.search(r"\{.*\}", detail)[0]) for detail in found.values()]
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "cure", "namespace": other}}
    kube.create(common | {"kind": "Role", "rules": rules})
    subjects = [{"kind": "User", "name": gateway.account.user}]
    kube.create(common | {"kind": "RoleBinding", "roleRef": {"kind": "Role", "name": "cure"}, "subjects": subjects})
    until(lambda: not doctor(gateway, "--namespace", other), what="doctor to be content")


def test_doctor_with_a_token_that_is_refused(account):
    gateway = account()
    (gateway.account.folder / "token").write_text("expired")
    assert "Unauthorized" in doctor(gateway)["problem", "API server"]


def test_doctor_names_the_setting_that_each_policy_needs(account, make_namespace):
    gateway, anyuid, restricted = account(), make_namespace(), make_namespace()
    with openshift.constrained(anyuid, "anyuid"), openshift.constrained(restricted, "restricted-v2"):
        # Each kernel would get a namespace of its own, so the gateway's stands in.
        [(key, detail)] = doctor(gateway, EG_NAMESPACE=anyuid).items()
        assert key == ("problem", "python_managed")
        assert f"refused in namespace {anyuid}, which stands in for the one that each kernel gets: seccomp" in detail
        assert re.findall(r"EG_PROXIES_\S+", detail) == ["EG_PROXIES_SECCOMP_PROFILE=false"]
        assert doctor(gateway, EG_NAMESPACE=anyuid, EG_PROXIES_SECCOMP_PROFILE="false") == {}

        detail = doctor(gateway, "--namespace", restricted)["problem", "python_managed"]
        assert re.findall(r"EG_PROXIES_\S+", detail) == ["EG_PROXIES_CLUSTER_ASSIGNS_IDS=true"]
    assert kube.items("pods", anyuid) + kube.items("pods", restricted) == []
    assert kube.items("namespaces", labels="eg-proxies/gateway=doctor") == []


def test_doctor_tries_each_kind_of_kernelspec_and_explains_each_refusal(account, make_namespace):
    gateway, small = account(), make_namespace()
    home = make_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    quota = {"metadata": {"name": "q", "namespace": small}, "spec": {"hard": {"limits.memory": "1Gi"}}}
    kube.create({"apiVersion": "v1", "kind": "ResourceQuota"} | quota)
    until(lambda: kube.get("resourcequotas", "q", small)["status"].get("used"), what="the quota to be counted")
    gateway.spec("too_large", env={"KERNEL_NAMESPACE": small})
    gateway.spec("nowhere", env={"KERNEL_NAMESPACE": f"{small}-not"})
    gateway.spec("no_account", env={"KERNEL_SERVICE_ACCOUNT_NAME": "robot"})
    gateway.stock_spec("script", MANAGED)
    gateway.stock_spec("template", MANAGED)  # Enterprise Gateway's own, which Pod Security refuses
    spark = "eg_proxies.ManagedSparkOperatorProcessProxy", "spark_python_operator"
    gateway.stock_spec("operator", *spark, service_account_token=True)
    for name in ("template", "operator"):
        assert CliRunner().invoke(app, ["adopt", "--in-process", str(gateway.kernels_dir / name)]).exit_code == 0
    spark_operator.install()

    done = beside(gateway, "doctor", "--json", EG_NAMESPACE=home, EG_SHARED_NAMESPACE="True")

    last = {item["subject"]: f"{item['status']}: {item['detail']}" for item in json.loads(done.stdout)}
    for name, pattern in {
        "python_managed": f"ok: Its pod is admitted in namespace {home}$",
        "too_large": "problem: .*Exceeded quota: q, .*Change the quota",
        "nowhere": f"problem: .*Namespace {small}-not does not exist",
        "no_account": f"problem: .*Service account robot does not exist in namespace {home}",
        "script": "ok: .*a launch script cannot be dry-run",
        "template": "problem: .*violates PodSecurity .*Change the kernelspec",
        "operator": "ok: Its SparkApplication is admitted",
    }.items():
        assert re.match(pattern, last[name]), last[name]
    assert done.returncode == 1
    assert kube.items("pods", home) + kube.items("sparkapplications", home) == []


def test_the_pod_that_doctor_tries_is_the_one_that_a_launch_creates(gateway, namespace):
    folder = gateway.kernels_dir / gateway.spec("compared", env={"KERNEL_NAMESPACE": namespace}, cpu_limit=1)
    found = dry_run_of(folder, json.loads((folder / "kernel.json").read_text()), GatewayConfig(Config(), gateway.env))
    [manifest] = found.plan.manifests(OwnerMetadata({}, {}))
    tried = kube.request("POST", kube.path("pods", None, namespace), json=manifest, params={"dryRun": "All"}).json()
    real = kube.pod(gateway.start_kernel("compared", KERNEL_USERNAME="user"))

    def comparable(spec):
        """Without what differs from one launch to the next."""
        env = {entry["name"]: entry.get("value") for entry in spec["containers"][0].pop("env")}
        env |= dict.fromkeys(env.keys() & {"KERNEL_ID", "KERNEL_POD_NAME", "PUBLIC_KEY", "RESPONSE_ADDRESS"})
        return env, json.loads(re.sub(r"kube-api-access-\w+", "token", json.dumps(spec | {"nodeName": None})))

    assert comparable(tried["spec"]) == comparable(real["spec"])
