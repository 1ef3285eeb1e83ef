"""Where `doctor` tries each kernelspec, and what it makes of each answer. tests/cluster/test_cli.py has real ones."""

import pytest
from traitlets.config import Config

from eg_proxies.cli.trials import Trials
from eg_proxies.kube.access import Access
from eg_proxies.kube.api import ApiError
from eg_proxies.specs.dry_run import dry_run_of
from eg_proxies.specs.gateway_config import GatewayConfig

from ..commands import kernel_json, kernelspec

OPERATOR = "eg_proxies.ManagedSparkOperatorProcessProxy"
SHARED = {"EG_SHARED_NAMESPACE": "True"}
FULL = "exceeded quota: q, requested: limits.memory=2Gi, used: limits.memory=3Gi, limited: limits.memory=4Gi"
TEMPLATE = """
kind: Pod
spec: {securityContext: {runAsUser: {{ kernel_uid | int }} }, containers: [{name: k}]}
---
kind: Secret
metadata: {name: login}
"""


def forbidden(words):
    return ApiError(403, f'pods "user-1" is forbidden: {words}')


class Server(Access):
    """`judge` gets each manifest. It may change it, as admission does, or return an error."""

    def __init__(self):
        self.judge = lambda manifest: None
        self.sent = []

    def refuses(self, kind, error):
        self.judge = lambda manifest: error if manifest["kind"] == kind else None

    async def _call(self, method, where, query=None, body=None, accept=""):
        if method == "GET" and where.endswith("/secrets/login"):
            return {"kind": "Secret"}
        if method == "GET":
            raise ApiError(404, "not found")
        assert (method, query) == ("POST", {"dryRun": "All"})
        self.sent.append((where, body))
        if error := self.judge(body):
            raise error
        return body


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def tried(server, tmp_path):
    async def run(environ=None, namespaces=(), lacking=(), name="python", **changes):
        folder = kernelspec(tmp_path, **changes)
        gateway = GatewayConfig(Config(), {"EG_NAMESPACE": "eg"} | (environ or {}))
        found = dry_run_of(folder, kernel_json(folder), gateway)
        findings = await Trials(server, "eg", lacking).findings({name: found}, list(namespaces))
        assert all(finding.subject == name for finding in findings)
        return [f"{finding.status}: {finding.detail}" for finding in findings]

    return run


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({}, ["eg, which stands in for the one that each kernel gets"]),
        ({"environ": SHARED}, ["eg"]),
        ({"env": {"KERNEL_NAMESPACE": "team"}}, ["team"]),
        ({"env": {"KERNEL_NAMESPACE": "team"}, "namespaces": ["a", "b"]}, ["a", "b"]),
        *(
            ({"env": {"KERNEL_NAMESPACE": name}}, ["eg, which stands in for the one that a client's variables choose"])
            for name in ("${KERNEL_TEAM}", "of-${KERNEL_USERNAME}")
        ),
    ],
)
async def test_where_the_pod_is_tried(tried, server, options, places):
    assert await tried(**options) == [f"ok: Its pod is admitted in namespace {place}" for place in places]
    paths = [f"/api/v1/namespaces/{place.split(',')[0]}/pods" for place in places]
    assert [where for where, _ in server.sent] == paths + ["/api/v1/namespaces"] * (not options)


async def test_a_launch_script_is_not_tried(tried, server):
    assert await tried(argv=["launch.py"]) == ["ok: Its pod is not tried, because a launch script cannot be dry-run"]
    assert server.sent == []


async def test_the_service_account_is_the_launchs_unless_it_cannot_be_known_or_exist(tried, server):
    robot = {"EG_DEFAULT_KERNEL_SERVICE_ACCOUNT_NAME": "robot"}
    await tried(SHARED | robot)
    await tried(SHARED, env={"KERNEL_SERVICE_ACCOUNT_NAME": "${KERNEL_USERNAME}"})
    assert (await tried(robot))[1].startswith("warning: A kernel's new namespace has no service account robot.")
    assert [body["spec"]["serviceAccountName"] for _, body in server.sent[:3]] == ["robot", "default", "default"]


@pytest.mark.parametrize(
    ("environ", "error", "status", "words"),
    [
        (SHARED, forbidden(FULL), "warning", "until the quota has room"),
        (SHARED, forbidden(FULL.replace("3Gi", "0")), "problem", "Change the quota"),
        (SHARED, forbidden("failed quota: q: must specify limits.cpu for: kernel"), "problem", "limits.cpu"),
        ({}, forbidden(FULL.replace("3Gi", "0")), "warning", "this namespace only"),
        ({}, forbidden("maximum memory usage per Container is 1Gi, but limit is 2Gi"), "warning", "namespace only"),
        (SHARED, forbidden("maximum memory usage per Container is 1Gi, but limit is 2Gi"), "problem", "is 1Gi"),
        ({}, ApiError(404, 'namespaces "eg" not found'), "problem", "Set EG_NAMESPACE"),
        ({}, ApiError(400, 'admission webhook "w" denied the request: no team'), "problem", ": no team"),
        (SHARED, ApiError(500, 'failed calling webhook "w"'), "problem", "could not be tried"),
        (SHARED, ApiError(0, "no reply"), "problem", "could not be tried"),
    ],
)
async def test_what_each_refusal_counts_as(tried, server, environ, error, status, words):
    server.refuses("Pod", error)
    [finding] = await tried(environ)
    assert finding.startswith(f"{status}: Its pod ")
    assert words in finding
    assert "EG_PROXIES_" not in finding


@pytest.mark.parametrize(
    ("fields", "config", "cure"),
    [
        ({"seccompProfile"}, {}, "EG_PROXIES_SECCOMP_PROFILE=false on the gateway"),
        ({"fsGroup"}, {}, "EG_PROXIES_CLUSTER_ASSIGNS_IDS=true on the gateway"),
        (
            {"seccompProfile", "runAsUser"},
            {"seccomp_profile": True},
            "seccomp_profile=false in the kernelspec and EG_PROXIES_CLUSTER_ASSIGNS_IDS=true on the gateway",
        ),
    ],
)
async def test_the_smallest_cure_is_named_even_while_the_quota_is_full(tried, server, fields, config, cure):
    server.judge = lambda pod: forbidden("no" if fields & pod["spec"]["securityContext"].keys() else FULL)
    assert await tried(SHARED, config=config) == [
        f"problem: Its pod is refused in namespace eg: no. It passes the policies once you set {cure}."
    ]


async def test_a_uid_that_nobody_assigns(tried, server):
    [finding] = await tried(SHARED, config={"cluster_assigns_ids": True})
    assert finding.startswith("warning: Its pod is admitted in namespace eg, but the cluster assigned it no UID")
    server.judge = lambda pod: pod["spec"]["containers"][0]["securityContext"].update(runAsUser=10**9)
    assert await tried(SHARED, config={"cluster_assigns_ids": True}) == ["ok: Its pod is admitted in namespace eg"]


async def test_a_refusal_of_what_was_only_guessed_is_a_warning_and_quotes_no_secret(tried, server):
    server.refuses("Pod", forbidden("hunter22 may not use that image"))
    [finding] = await tried(SHARED, env={"KERNEL_IMAGE": "team/kernel:${KERNEL_TAG}", "API_TOKEN": "hunter22"})
    assert finding.startswith("warning: Its pod is refused in namespace eg: <API_TOKEN> may not")
    assert finding.endswith("its client completes KERNEL_IMAGE.")


async def test_a_templates_objects(tried, server, tmp_path):
    (tmp_path / "kernel-pod.yaml.j2").write_text(TEMPLATE)
    server.refuses("Secret", ApiError(409, "already exists"))
    assert await tried(SHARED) == ["ok: Its pod is admitted in namespace eg"]
    for kind, named in (("Secret", "Secret"), ("Pod", "pod")):
        server.refuses(kind, forbidden("no"))
        [finding] = await tried(SHARED)
        assert finding.startswith(f"problem: Its {named} is refused in namespace eg: no. Change the kernelspec")


async def test_a_spark_application(tried, server):
    config = {"executor_image_name": "executor:1", "service_account_token": True}
    [finding] = await tried(SHARED, class_name=OPERATOR, config=config)
    assert finding == "ok: Its SparkApplication is admitted in namespace eg. The operator's pods cannot be dry-run"
    assert server.sent[0][1]["spec"]["executor"]["image"] == "executor:1"
    server.refuses("SparkApplication", ApiError(404, "HTTP 404"))
    assert (await tried(class_name=OPERATOR))[0].endswith("Install the Spark operator.")
    assert (await tried(class_name=OPERATOR, name="spark_python_operator"))[0].startswith("ok: It is the chart's")


async def test_a_namespace_that_is_refused(tried, server):
    server.refuses("Namespace", forbidden("it needs an owner"))
    assert (await tried())[1].startswith("problem: A kernel cannot get a namespace: it needs an owner. Set EG_SHARED")


async def test_a_missing_right_is_reported_once(tried, server):
    server.refuses("Pod", forbidden('User "eg" cannot create resource "pods" in API group ""'))
    assert await tried(SHARED, lacking={"pods"}) == []
    assert (await tried(SHARED))[0].endswith("Grant that right in the gateway's role.")
