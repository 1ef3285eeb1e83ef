"""The limits that a user cannot step round, and who may start what."""

import uuid
from functools import partial
from pathlib import Path

import pytest
from eglab import kube
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED, PYTHON_IMAGE
from eglab.ledger import Ledger
from eglab.scenes import await_state
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

from eg_proxies.config.choices import CHOICES
from eg_proxies.manifests.names import user_slug

OPERATOR = "eg_proxies.ManagedSparkOperatorProcessProxy"


@pytest.fixture
def user(namespace):
    """A name that no other test has, since a user's pods count wherever they are."""
    return f"user of {namespace}"


def test_a_choice_that_is_not_allowed_is_named_on_every_kind_of_launch(gateway):
    only = {"client_may_choose": ["memory"]}
    specs = [
        gateway.spec("pod", **only),
        gateway.stock_spec("script", MANAGED, **only),
        gateway.stock_spec("template", MANAGED, **only),
        gateway.stock_spec("spark", MANAGED, "spark_python_kubernetes", **only),
        gateway.stock_spec("operator", OPERATOR, "spark_python_operator", **only),
        gateway.stock_spec("application", OPERATOR, "spark_python_operator", **only),
    ]
    for in_process in ("template", "application"):
        assert gateway.cli("adopt", "--in-process", gateway.kernels_dir / in_process).returncode == 0
    variables = [name for choice, names in CHOICES.items() if choice != "memory" for name in names]
    for spec in specs:
        for variable in (*variables, "KERNEL_image"):
            reply = gateway.launch(spec, **{variable: "1"})
            assert (reply.status, reply.json["message"].split()[0]) == (403, variable), spec
    kernel = gateway.start_kernel("pod", KERNEL_MEMORY_LIMIT="300Mi", KERNEL_IMAGE="", KERNEL_COURSE="stats")
    assert kube.pod(kernel)["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"


def test_what_the_kernelspec_gives_is_no_choice_of_the_clients(gateway):
    mounts = "[{name: data, mountPath: /data, readOnly: true}]"
    env = {"KERNEL_UID": "1234", "KERNEL_VOLUMES": "[{name: data, emptyDir: {}}]", "KERNEL_VOLUME_MOUNTS": mounts}
    spec = gateway.spec("fixed", env=env | {"KERNEL_IMAGE": PYTHON_IMAGE}, client_may_choose=[])
    assert gateway.launch(spec, KERNEL_VOLUME_MOUNTS="[{name: data, mountPath: /data}]").status == 403
    kernel = gateway.start_kernel(spec, KERNEL_VOLUME_MOUNTS=" ", KERNEL_UID="")
    assert gateway.restart(kernel).status == 200
    assert (
        gateway.notebook(kernel).run("import os; print(os.getuid(), os.access('/data', os.W_OK))").text == "1234 False"
    )


def test_gpus_above_the_ceiling_are_refused(gateway):
    spec = gateway.spec("few_gpus", max_gpus=1)
    assert (
        gateway.launch(spec, KERNEL_GPUS_LIMIT="2")
        .json["message"]
        .startswith("KERNEL_GPUS_LIMIT=2 is above max_gpus=1")
    )
    overrides = "spec: {containers: [{name: kernel, resources: {limits: {nvidia.com/gpu: 1}}}]}"
    reply = gateway.launch(gateway.spec("no_gpus", max_gpus=0, pod_overrides=overrides))
    assert reply.json["message"].startswith("Above max_gpus=0")


def test_simultaneous_starts_on_two_replicas_stay_within_the_users_memory(make_gateway, user, tmp_path):
    env = FileStore(tmp_path).env | {"EG_PROXIES_MAX_MEMORY_PER_USER": "1Gi"}
    replicas = side_by_side(*[partial(make_gateway, env, [MANAGER])] * 2)
    mine = {"KERNEL_USERNAME": user, "KERNEL_MEMORY_LIMIT": "400Mi"}
    with Ledger() as ledger:
        replies = side_by_side(*(partial(replica.launch, **mine) for replica in replicas * 4))
        assert sorted(reply.status for reply in replies) == [201] * 2 + [403] * 6
        started = {
            reply.json["id"]: replica
            for reply, replica in zip(replies, replicas * 4, strict=True)
            if reply.status == 201
        }
        until(lambda: all(map(ledger.pods, started)), what="the ledger to catch up")
        assert len(ledger.pods_of(user)) == 2, "no pod was made for a start that was refused"

    refusal = replicas[0].launch(**mine).json["message"]
    assert refusal.startswith("Over your 1Gi of memory. Shut down python_managed (")
    assert "needs 400Mi, and your kernels hold 800Mi" in refusal
    assert all(kernel[:8] in refusal and kernel not in refusal for kernel in started)
    replicas[1].start_kernel(**mine | {"KERNEL_USERNAME": f"another {user}"})

    kernel, replica = next(iter(started.items()))
    assert replica.restart(kernel).status == 200
    assert replica.delete(kernel).status == 204
    replicas[1].start_kernel(**mine)
    lock = f"eg-proxies-memory-{user_slug(user)}"
    until(lambda: not kube.get("configmaps", lock, kube.GATEWAY_NAMESPACE), what="the user's lock to go")


def test_one_kernel_id_on_two_gateways_counts_twice(gateway, make_gateway, user):
    mine, statuses = {"KERNEL_USERNAME": user, "KERNEL_ID": str(uuid.uuid4())}, []
    for each in (gateway, make_gateway()):
        statuses.append(each.launch(each.spec("shared", max_memory_per_user="2Gi"), **mine).status)
    assert statuses == [201, 403]


def test_what_the_gateway_passes_on_is_no_choice_of_the_clients(make_gateway, namespace):
    env = {"EG_INHERITED_ENVS": "PATH,KERNEL_NAMESPACE", "KERNEL_NAMESPACE": namespace}
    gateway = make_gateway(env | {"EG_PROXIES_CLIENT_MAY_CHOOSE": "none"})
    for other in ("default", ""):
        assert gateway.launch(KERNEL_NAMESPACE=other).status == 403
    assert kube.pod(gateway.start_kernel())["metadata"]["namespace"] == namespace


def test_a_sleeping_kernel_counts_nothing_and_needs_room_to_wake(gateway, user):
    spec = gateway.spec("shared", memory_limit="600Mi", max_memory_per_user="1Gi")
    sleeper = gateway.start_kernel(spec, KERNEL_USERNAME=user, KERNEL_CULL_IDLE_TIMEOUT="2")
    await_state(gateway, sleeper, "suspended")
    awake = gateway.start_kernel(spec, KERNEL_USERNAME=user)
    notebook = gateway.notebook(sleeper)
    [error] = notebook.run("6 * 7").errors
    assert f"Shut down shared ({awake[:8]})" in error["evalue"]
    assert gateway.delete(awake).status == 204
    assert notebook.run("6 * 7").text.endswith("42")


def test_a_scripts_pod_and_a_stock_pod_count_towards_the_users_memory(gateway, namespace):
    mine = {"KERNEL_USERNAME": namespace, "KERNEL_MEMORY": "100Mi", "KERNEL_MEMORY_LIMIT": "400Mi"}
    script = gateway.stock_spec("script", MANAGED, max_memory_per_user="1Gi")
    side_by_side(*(partial(gateway.start_kernel, spec, **mine) for spec in ("stock_python", script)))
    assert "your kernels hold 800Mi" in gateway.launch(script, **mine).json["message"]
    assert "above max_memory_per_user=1Gi" in gateway.launch(script, KERNEL_MEMORY_LIMIT="2Gi").json["message"]


def test_managed_only_lists_and_starts_only_what_is_ours_and_allowed(make_gateway):
    allowed = [
        f"--KernelSpecManager.whitelist={name}" for name in ("python_managed", "stock_python", "site", "python3")
    ]
    env = {"EG_PROXIES_MANAGED_ONLY": "true", "PYTHONPATH": str(Path(__file__).parent)}
    gateway = make_gateway(env, [MANAGER, *allowed, "--EnterpriseGatewayApp.default_kernel_name=stock_python"])
    gateway.spec("hidden")
    gateway.stock_spec("site", "site_proxy.SiteProxy")
    assert set(gateway.get("/api/kernelspecs").json["kernelspecs"]) == {"python_managed", "site"}
    for name in ("stock_python", "STOCK_python", "hidden", None):
        reply = gateway.launch(name)
        assert (reply.status, "is not offered here" in reply.json["message"]) == (403, True), name
        assert gateway.get(f"/api/kernelspecs/{name or 'stock_python'}").status == 404
    assert [gateway.launch(name).status for name in ("missing", "")] == [404, 404]
    assert gateway.request("POST", "/api/kernels").status == 403
    session = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "stock_python"}}
    assert gateway.request("POST", "/api/sessions", session).status >= 400
    assert gateway.get("/api/kernels").json == []
    side_by_side(gateway.start_kernel, partial(gateway.start_kernel, "site"))


def test_an_access_setting_that_cannot_be_read_refuses_every_start(make_gateway):
    gateway = make_gateway({"EG_PROXIES_MANAGED_ONLY": "ture"}, [MANAGER])
    assert "managed_only='ture' is not a switch" in gateway.launch("stock_python").json["message"]
