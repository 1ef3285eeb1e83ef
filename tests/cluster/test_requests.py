"""What a start request may carry, and what its pod gets."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from eglab import kube
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED, PYTHON_IMAGE
from eglab.scenes import name_of
from eglab.waiting import until

ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
TEXTS = ["$(HOME)", "a: b", "yes", "1e3", "{{ 7*7 }}", "two\nlines", "$$ 100% '\"", " padded "]
CGROUP_LIMIT = """
import os
files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
print(open(next(filter(os.path.exists, files))).read())
"""


def environment(gateway, kernel):
    return json.loads(gateway.notebook(kernel).run(ENVIRONMENT).text)


def test_a_username_that_kubernetes_would_refuse_starts_and_restarts(gateway):
    stems = {"Jo.Smith+ml@example.com" * 9: "jo-smith-ml", "Дарья": "darya-"}

    def live(user):
        kernel = gateway.start_kernel(KERNEL_USERNAME=user)
        first = kube.pod(kernel)
        assert gateway.restart(kernel).status == 200
        assert environment(gateway, kernel)["KERNEL_USERNAME"] == user
        for name in (name_of(first), first["metadata"]["namespace"], name_of(kube.pod(kernel))):
            assert name.startswith(stems[user])

    with ThreadPoolExecutor() as pool:
        list(pool.map(live, stems))


def test_the_pod_honours_egs_variables_and_passes_pod_security(make_gateway, make_namespace):
    gateway = make_gateway({"EG_MIRROR_WORKING_DIRS": "true"})
    namespace = make_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    kube.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "own", "namespace": namespace}})
    tags = {f"KERNEL_TAG{number}": text for number, text in enumerate(TEXTS)}
    kernel = gateway.start_kernel(
        gateway.spec("pasted", image_name=f" {PYTHON_IMAGE}\n"),
        KERNEL_NAMESPACE=namespace,
        KERNEL_SERVICE_ACCOUNT_NAME="own",
        KERNEL_POD_NAME="etl-{{ kernel_username }}",
        KERNEL_UID="1234",
        KERNEL_GID="100",
        KERNEL_WORKING_DIR="/scratch",
        KERNEL_VOLUMES="[{name: scratch, emptyDir: {}}]",
        KERNEL_VOLUME_MOUNTS='[{"name": "scratch", "mountPath": "/scratch"}]',
        KERNEL_MEMORY_LIMIT=" 0.1875 gib",
        KERNEL_MEMORY="",
        KERNEL_CPUS="0.05",
        KERNEL_CPUS_LIMIT="1500m",
        **tags,
    )
    pod, env, notebook = kube.pod(kernel), environment(gateway, kernel), gateway.notebook(kernel)
    assert {name: env[name] for name in tags} == tags
    assert env["KERNEL_POD_NAME"] == name_of(pod)
    assert name_of(pod).startswith("etl-ada-")
    assert pod["spec"]["serviceAccountName"] == "own"
    assert notebook.run("import os; print(os.getuid(), os.getgid(), os.getcwd())").text == "1234 100 /scratch"
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "50m", "memory": "192Mi"},  # the default request, lowered to the limit
        "limits": {"cpu": "1500m", "memory": "192Mi"},
    }
    assert notebook.run(CGROUP_LIMIT).text == env["MEM_LIMIT"] == str(192 * 2**20)
    assert env["CPU_LIMIT"] == "1.5"


@pytest.mark.parametrize(
    ("env", "status", "words"),
    [
        ({"KERNEL_LAUNCH_TIMEOUT": "soon"}, 400, ["KERNEL_LAUNCH_TIMEOUT"]),
        ({"KERNEL_VOLUMES": "scratch"}, 400, ["KERNEL_VOLUMES"]),
        ({"KERNEL_MEMORY_LIMIT": "9Gi"}, 400, ["KERNEL_MEMORY_LIMIT=9Gi", "8Gi"]),
        ({"KERNEL_MEMORY": "512"}, 400, ["KERNEL_MEMORY"]),
        ({"KERNEL_MEMORY": "100%"}, 400, ["KERNEL_MEMORY='100%' "]),
        ({"KERNEL_MEMORY_LIMIT": "1,5Gi"}, 400, ["KERNEL_MEMORY_LIMIT", "comma"]),
        ({"KERNEL_MEMORY": "2Gi", "KERNEL_MEMORY_LIMIT": "1Gi"}, 400, ["2Gi", "1Gi"]),
        ({"KERNEL_CULL_IDLE_TIMEOUT": "25h"}, 400, ["1 d 1 h", "max_cull_idle_timeout"]),
        ({"KERNEL_NAMESPACE": "../nodes"}, 400, ["KERNEL_NAMESPACE"]),
        ({"KERNEL_GPUS": "many"}, 400, ["KERNEL_GPUS"]),
        ({"KERNEL_USERNAME": "root"}, 403, ["'root' is not authorized"]),
        ({"KERNEL_UID": "0"}, 403, ["EG_PROHIBITED_UIDS"]),
        ({"KERNEL_UID": "1\n2"}, 403, ["KERNEL_UID"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_created(gateway, env, status, words):
    audit = gateway.audit()
    reply = gateway.launch(**env)
    assert reply.status == status
    assert all(word in reply.json["message"] for word in words), reply.json
    assert audit.created() == []


def test_the_requests_launch_timeout_beats_the_kernelspecs(gateway):
    spec = gateway.spec("timed", env={"KERNEL_LAUNCH_TIMEOUT": "90"})
    assert "'soon'" in gateway.launch(spec, KERNEL_LAUNCH_TIMEOUT="soon").json["message"]


def test_a_mistyped_setting_suggests_the_right_one(gateway):
    reply = gateway.launch(gateway.spec("typo", memory_limt="1Gi"))
    assert reply.status == 400
    assert "Did you mean memory_limit?" in reply.json["message"]
    assert "'1-2'" in gateway.launch(gateway.spec("typo", port_range="1-2")).json["message"]


def test_settings_follow_their_precedence(make_gateway):
    gateway = make_gateway(
        {"EG_PROXIES_CPU_REQUEST": "10m", "EG_PROXIES_CPU_LIMIT": "1", "EG_PROXIES_MAX_MEMORY_LIMIT": "3Gi"},
        ["--ManagedKubernetesProcessProxy.cpu_limit=2", "--ManagedKubernetesProcessProxy.memory_limit=1Gi"],
    )
    assert "max_memory_limit=3Gi" in gateway.launch(KERNEL_MEMORY_LIMIT="4Gi").json["message"]
    assert kube.pod(gateway.start_kernel())["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "10m", "memory": "256Mi"},
        "limits": {"cpu": "2", "memory": "2Gi"},
    }
    assert gateway.log.count("shadows the operator's memory_limit") == 1


def test_a_launch_script_gets_the_limit_and_cannot_escape_the_ceiling(gateway):
    spec = gateway.stock_spec("capped", class_name=MANAGED, memory_limit="300M", max_memory_limit="1Gi")
    kernel = gateway.start_kernel(spec)
    assert kube.pod(kernel)["spec"]["containers"][0]["resources"]["limits"] == {"memory": "300M"}

    template = gateway.kernels_dir / spec / "scripts/kernel-pod.yaml.j2"
    template.write_text(template.read_text().replace("kernel_memory_limit |", "'5Gi' |"))
    reply = gateway.launch(spec, KERNEL_USERNAME="escaper")
    assert reply.status == 403
    assert "max_memory_limit=1Gi" in reply.json["message"]
    until(lambda: not [pod for pod in kube.items("pods") if name_of(pod).startswith("escaper-")])


def test_no_start_gets_the_gateways_variables_or_another_users(make_gateway):
    secrets = {"GATEWAY_PASSWORD": "gateway-hunter2", "KERNEL_HIDDEN": "gateway-only"}
    gateway = make_gateway(secrets, ["--debug", "--EnterpriseGatewayApp.unauthorized_users=nobody"])
    nowhere = gateway.spec("nowhere", node_selector={"pool": "none"})

    def start_without_env():
        return gateway.request("POST", "/api/kernels", {"name": "python_managed"})

    with ThreadPoolExecutor() as pool:
        theirs = {"KERNEL_API_TOKEN": "user-hunter2"}
        slow = [pool.submit(gateway.launch, nowhere, KERNEL_LAUNCH_TIMEOUT=wait, **theirs) for wait in ("2", "3")]
        until(lambda: gateway.get("/metrics").status == 200 and len(gateway.get("/api/eg-proxies/kernels").json) == 2)
        replies = [start_without_env()]
        assert [each.result().status for each in slow] == [504, 504]
    gateway.start_kernel(**theirs)
    replies.append(start_without_env())

    for reply in replies:
        assert reply.status == 201
        assert "hunter2" not in json.dumps(kube.pod(reply.json["id"]))
        assert "KERNEL_HIDDEN" not in environment(gateway, reply.json["id"])
    assert "hunter2" not in gateway.log + gateway.get("/api/eg-proxies/history").text + gateway.get("/metrics").text


def test_a_start_without_env_borrows_none_from_a_stock_start(make_gateway):
    """The first start of ours loads the library, and so comes too early for the guard that later ones get."""
    gateway = make_gateway(options=["--EnterpriseGatewayApp.unauthorized_users=nobody"])

    def overlap(lender):
        with ThreadPoolExecutor() as pool:
            lending = pool.submit(gateway.launch, "stock_python", KERNEL_USERNAME=lender)
            until(lambda: [each for each in kube.items("namespaces") if name_of(each).startswith(lender)], every=0.01)
            reply = gateway.request("POST", "/api/kernels", {"name": "python_managed"})
            assert lending.result().status == 201
        return reply

    first, later = (overlap(f"lender-{uuid.uuid4().hex[:6]}") for _ in range(2))
    assert (first.status, later.status) == (400, 201)
    assert "overlapped another user's start" in first.json["message"]
    assert environment(gateway, later.json["id"])["KERNEL_USERNAME"] == "root"


def test_a_start_with_more_than_a_pod_can_hold_is_refused(gateway):
    reply = gateway.launch(**{f"KERNEL_BULK{number}": "x" * 4096 for number in range(500)})
    assert (reply.status, "the most that a pod can hold" in reply.json["message"]) == (400, True)


def test_a_second_start_with_the_same_id_is_refused_and_harms_nothing(gateway):
    kernel = str(uuid.uuid4())
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: gateway.launch(KERNEL_ID=kernel), range(2)))
    assert sorted(reply.status for reply in replies) == [201, 409]
    assert gateway.notebook(kernel).run("1").text == "1"


def test_a_start_of_a_kernelspec_that_is_not_installed_names_it(make_gateway):
    gateway = make_gateway(options=[MANAGER, "--EnterpriseGatewayApp.default_kernel_name=absent"])
    unnamed, named = gateway.request("POST", "/api/kernels"), gateway.launch("missing")
    assert (unnamed.status, named.status) == (404, 404)
    assert all(word in unnamed.json["message"] for word in ("'absent'", "EG_DEFAULT_KERNEL_NAME"))
    assert ("'missing'" in named.json["message"], "EG_DEFAULT" in named.json["message"]) == (True, False)
    session = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "missing"}}
    assert gateway.request("POST", "/api/sessions", session).status == 501
