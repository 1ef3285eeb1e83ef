"""Who gets a token, where Spark may run, and what a launch puts in its namespace before the pod."""

import asyncio
import json
import logging

import pytest
from eglab.label_selectors import selects

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.namespaces import withdraw_old_bindings
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.creation import Creation
from eg_proxies.launch.footprint import Footprint
from eg_proxies.manifests.homes import lasting_namespace
from eg_proxies.manifests.isolation import ENFORCE_LABEL, TOKEN_FOLDER, network_policy
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import Tasks

from ..builders import refusal
from ..plans import plan

pytestmark = pytest.mark.looptime

SCRIPT = {"command": ["launch_kubernetes.py"]}
SPARK = {"command": ["run.sh"], "env": {"SPARK_OPTS": ""}}
OWNER = GatewayIdentity("instance", "gateway:8888", "eg/pod/uid", False).owner_metadata("site", "k1", "jo", "python")


async def launch(api, planned, role="kernel-controller"):
    """Returns the kinds of what it has created, in order."""
    before, pods = set(api.objects), PodCache(api, planned.placement.namespace, "k1", lambda: None)
    clock, tasks = asyncio.get_running_loop().time, Tasks(logging.getLogger())
    creation = Creation(clock, tasks, pods, planned, Footprint(planned.name), None)
    pod = {"kind": "ConfigMap", "metadata": OWNER.on({"name": planned.name})}  # which stands in for the pod
    await creation.create_all([pod], OWNER, role)
    return [item["kind"].replace("ConfigMap", "Pod") for where, item in api.objects.items() if where not in before]


def level(api, planned):
    return api.objects[path("namespaces", name=planned.placement.namespace)]["metadata"]["labels"].get(ENFORCE_LABEL)


@pytest.mark.parametrize(("setting", "mounted"), [(None, False), (False, False), (True, None)])
def test_the_gateways_own_pod_has_a_token_only_if_the_operator_asks(setting, mounted):
    overrides = {} if setting else {"pod_overrides": "spec: {automountServiceAccountToken: true}"}
    [pod] = plan(service_account_token=setting, **overrides).manifests(OWNER)
    assert pod["spec"].get("automountServiceAccountToken") is mounted


def test_a_scripts_pod_gets_an_empty_folder_in_place_of_its_token():
    def mounts(**options):
        env = plan(**SCRIPT, **options).env
        volumes, found = (json.loads(env.get(name, "[]")) for name in ("KERNEL_VOLUMES", "KERNEL_VOLUME_MOUNTS"))
        assert [each["name"] for each in volumes] == [each["name"] for each in found]
        return [each["mountPath"] for each in found]

    assert mounts() == mounts(service_account_token=False) == [TOKEN_FOLDER]
    assert mounts(shm_size="1Gi") == ["/dev/shm", TOKEN_FOLDER]
    assert mounts(service_account_token=True) == []
    own = {"volumes": "[{name: own, emptyDir: {}}]", "volume_mounts": [{"name": "own", "mountPath": TOKEN_FOLDER}]}
    assert mounts(**own) == [TOKEN_FOLDER]


@pytest.mark.parametrize("kind", [SPARK, {"operator": True}, {"operator": True, "command": ["launch.py"]}])
def test_spark_runs_only_where_no_other_user_does_unless_the_operator_allows_it(kind):
    named = kind | {"env": kind.get("env", {}) | {"KERNEL_NAMESPACE": "team"}}
    for private in ({}, {"namespace": "spark-{user}"}, {"home_size": "1Gi"}):
        assert plan(**kind, **private).has_token
        assert "namespace team, which others may share" in str(refusal(plan, **named, **private))
    assert "namespace class, which others may share" in str(refusal(plan, **kind, namespace="class"))
    assert plan(**kind, namespace="class", service_account_token=True).has_token
    assert "false cannot hold" in str(refusal(plan, **kind, service_account_token=False))


@pytest.mark.parametrize(
    ("options", "made", "enforced"),
    [
        ({}, [], None),
        (SCRIPT, [], None),
        ({"namespace": "class"}, [], None),
        ({"namespace": "jupyter-{user}"}, [], None),
        (SPARK, ["RoleBinding"], "baseline"),
        (SPARK | {"namespace": "jupyter-{user}"}, ["RoleBinding"], "baseline"),
        ({"service_account_token": True}, ["RoleBinding"], "baseline"),
        ({"service_account_token": True, "namespace": "class"}, ["RoleBinding"], None),
    ],
)
async def test_what_a_namespace_of_ours_gets(api, options, made, enforced):
    planned = plan(**options)
    kinds = await launch(api, planned)
    assert (kinds[:2], sorted(kinds[2:])) == (["Namespace", "NetworkPolicy"], ["Pod", *made])
    assert level(api, planned) == enforced
    assert await launch(api, planned.renamed()) == ["Pod"]


async def test_a_sites_namespace_gets_nothing(api):
    api.put(path("namespaces", name="team"), {"kind": "Namespace", "metadata": {"name": "team"}})
    for options in ({"namespace": "team"}, {"env": {"KERNEL_NAMESPACE": "team"}}):
        assert await launch(api, plan(**options, service_account_token=True)) == ["Pod"]


async def test_without_the_right_to_policies_a_start_makes_no_more_calls_in_a_row(api):
    api.latency, send = 1, api._call

    async def slow_to_refuse(method, where, *arguments, **options):
        if "networkpolicies" not in where:
            return await send(method, where, *arguments, **options)
        await asyncio.sleep(1)
        raise ApiError(403, "forbidden")

    api._call, began = slow_to_refuse, asyncio.get_running_loop().time()
    assert await launch(api, plan()) == ["Namespace", "Pod"]
    assert asyncio.get_running_loop().time() - began == pytest.approx(2)


async def test_a_policy_is_waited_for_through_an_outage_and_a_webhooks_refusal_stops_the_start(api):
    errors = [ApiError(503, "later"), None, ApiError(503, "later")]
    api.refuse = lambda _, where: errors.pop() if "networkpolicies" in where and errors else None
    assert await launch(api, plan()) == ["Namespace", "NetworkPolicy", "Pod"]
    denied = ApiError(403, 'admission webhook "site" denied the request: no policies')
    api.refuse = lambda method, where: denied if method == "POST" and "networkpolicies" in where else None
    with pytest.raises(Refusal, match="no policies"):
        await launch(api, plan())


async def test_cluster_admin_is_never_bound(api):
    await launch(api, plan(**SPARK), "cluster-admin")
    role, binding = (item for item in api.objects.values() if item["kind"].startswith("Role"))
    assert (binding["roleRef"]["kind"], binding["roleRef"]["name"]) == ("Role", role["metadata"]["name"])


@pytest.mark.parametrize(("is_ours", "labels"), [(False, {}), (True, {ENFORCE_LABEL: "privileged"})])
async def test_spark_is_refused_where_the_site_has_left_pod_security_off(api, is_ours, labels):
    planned = plan(**SPARK, namespace="jupyter-{user}")
    namespace = lasting_namespace(name := planned.placement.namespace, "jo")
    namespace["metadata"]["labels"] = labels | (namespace["metadata"]["labels"] if is_ours else {})
    api.put(path("namespaces", name=name), namespace)
    with pytest.raises(Refusal, match=f"kubectl label --overwrite namespace {name} "):
        await launch(api, planned)
    assert not [call for call in api.calls if call[0] == "PATCH" or call == ("POST", path("rolebindings", name))]


async def test_only_the_bindings_that_a_release_wrote_are_withdrawn(api):
    for name, writers in {
        "kernel-controller-default": ["eg-proxies"],
        "eg-proxies-kernel-controller-default": ["eg-proxies"],
        "a-sites": ["kubectl"],
        "changed-by-a-site": ["eg-proxies", "kubectl"],
    }.items():
        metadata = {"name": name, "managedFields": [{"manager": writer} for writer in writers]}
        api.put(path("rolebindings", "team", name), {"metadata": metadata})
    await withdraw_old_bindings(api, "team")
    kept = [item["metadata"]["name"] for item in api.objects.values()]
    assert kept == ["eg-proxies-kernel-controller-default", "a-sites", "changed-by-a-site"]


@pytest.mark.parametrize(
    ("namespace", "labels", "is_admitted"),
    [
        ("eg", {"gateway-selector": "enterprise-gateway", "component": "enterprise-gateway"}, True),
        ("eg", {}, True),
        ("eg", {"kernel_id": "k2"}, False),
        ("eg", {"component": "singleuser-server"}, False),
        ("other", {"gateway-selector": "enterprise-gateway"}, False),
        ("own", {"kernel_id": "k2", "component": "kernel"}, False),
        ("own", {"kernel_id": "k1", "spark-role": "executor"}, True),
        ("other", {"kernel_id": "k1", "spark-role": "executor"}, False),
    ],
)
def test_whom_the_policy_admits(namespace, labels, is_admitted):
    [rule] = network_policy("eg/pod/uid", "not-its-own", ["10.0.0.1"])["spec"]["ingress"]
    where = {"metadata": {"labels": {"kubernetes.io/metadata.name": namespace}}}

    def admits(peer):
        is_near = selects(peer["namespaceSelector"], where) if "namespaceSelector" in peer else namespace == "own"
        return is_near and selects(peer["podSelector"], {"metadata": {"labels": labels}})

    assert any(map(admits, rule["from"])) == is_admitted


def test_replicas_share_a_policy_and_a_gateway_elsewhere_has_its_own():
    def name(*arguments):
        return network_policy(*arguments)["metadata"]["name"]

    assert name("eg/a/1", "eg", ["10.0.0.1"]) == name("eg/b/2", "eg", ["10.0.0.2"]) != name("new/a/1", "eg", [])
    assert name("", "eg", ["10.0.0.1"]) != name("", "eg", ["10.0.0.2"])
    assert {"ipBlock": {"cidr": "10.0.0.1/32"}} in network_policy("", "eg", ["10.0.0.1"])["spec"]["ingress"][0]["from"]
