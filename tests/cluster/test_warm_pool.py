"""Kernels that wait for a start. tests/unit/pool has each way in which a start can differ from them."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from eglab import kube, node
from eglab.api_proxy import Fault
from eglab.gateway import MANAGER
from eglab.gateway_pods import gateway_pod
from eglab.kernelspecs import BARE_IMAGE, IPYKERNEL_7_IMAGE, MANAGED, PYTHON_IMAGE, SCIENCE_IMAGE
from eglab.layers import add_layer, own_tag
from eglab.pools import await_pool, outcomes, waiting_pods
from eglab.scenes import EAT_MEMORY, await_state, has_keeper, name_of, never_two_pods, place_of, quota, saves, sleep
from eglab.session_stores import FileStore
from eglab.waiting import until

AWKWARD = "$(HOME) $$ {{ 7*7 }} '\"\\\n é 名"
SEEN_INSIDE = """import json, os, sys, ipykernel, subprocess
print(json.dumps({
    'environ': dict(os.environ),
    'child': subprocess.check_output(['sh', '-c', 'echo $KERNEL_ID $KERNEL_USERNAME'], text=True),
    'names': sorted(globals()),
    'ours': [name for name in sys.modules if 'eg_proxies' in name],
    'inputs': len(In),
    'argv': sys.argv,
    'file': os.path.basename(ipykernel.get_connection_file()).split('_')[0],
    'folder': os.getcwd(),
}))"""


@pytest.fixture
def pooled(make_gateway, namespace):
    """Starts a gateway whose kernelspec `pooled` has a pool, and waits until that is full."""

    def start(size=1, env=None, *, manager=True, role=True, api_port=None, **settings):
        env = {"EG_PROXIES_INSTALLATION": namespace, "EG_CLIENT_ENVS": "PYTHONPATH,TEAM"} | (env or {})
        gateway = make_gateway(env, [MANAGER] * manager, api_port=api_port, start=False)
        gateway.spec("pooled", **{"namespace": namespace, "warm_pool": size, "memory_request": "32Mi"} | settings)
        if role:
            gateway.account.grant_optional_role()
        gateway.start()
        if manager and role:
            await_pool(gateway, size)
        return gateway

    return start


def names_in(namespace):
    return set(map(name_of, waiting_pods(namespace)))


@pytest.mark.parametrize("image", [PYTHON_IMAGE, IPYKERNEL_7_IMAGE])
def test_only_its_pods_name_tells_a_claimed_kernel_from_a_cold_one(pooled, namespace, image):
    gateway = pooled(image_name=image, labels={"team": "a"}, env={"EG_AUTHORIZED_USERS": "Zoë"})
    [waiting] = waiting_pods(namespace)
    assert has_keeper(waiting)
    annotations = waiting["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "true"
    assert "karpenter.sh/do-not-disrupt" not in annotations
    assert gateway.get("/api/kernels").json == gateway.get("/api/eg-proxies/kernels").json == []
    gateway.spec("cold", namespace=namespace, memory_request="32Mi", image_name=image, labels={"team": "a"})

    def seen(spec):
        kernel = gateway.start_kernel(spec, KERNEL_USERNAME="Zoë", KERNEL_NOTE=AWKWARD, TEAM="red")
        cell, pod = gateway.notebook(kernel).run(SEEN_INSIDE), kube.pod(kernel)
        pod["metadata"]["annotations"].pop("eg-proxies/claimed-at", None)
        outside = {part: pod["metadata"][part] for part in ("labels", "annotations")}
        text = json.dumps(json.loads(cell.text) | outside | {"count": cell.reply["execution_count"]})
        for own, word in ((kernel, "ID"), (name_of(pod), "POD"), (f'"{spec}"', '"SPEC"')):
            text = text.replace(own, word)
        return json.loads(text), name_of(pod)

    (claimed, name), (cold, _) = seen("pooled"), seen("cold")
    for each in (claimed, cold):
        del each["environ"]["JPY_PARENT_PID"]
    assert (claimed, name) == (cold, name_of(waiting))
    assert (claimed["environ"]["KERNEL_NOTE"], claimed["child"], claimed["file"]) == (AWKWARD, "ID Zoë\n", "kernel-ID")
    assert gateway.launch("pooled", KERNEL_USERNAME="warm-pool").status == 403
    assert outcomes(gateway) == {"hit": 1}


def test_a_restart_a_wake_and_each_recovery_claim_a_pod_that_has_served_nobody(pooled, namespace):
    gateway = pooled(memory_limit="256Mi")
    kernel = gateway.start_kernel("pooled", KERNEL_SECRET="not-for-the-store")
    notebook, used = gateway.notebook(kernel), [name_of(kube.pod(kernel))]

    def moves_to_the_waiting_pod(step):
        await_pool(gateway, 1)
        [waiting] = names_in(namespace)
        step()
        until(lambda: list(map(name_of, kube.pods(kernel))) == [waiting], what="the claim", every=0.1)
        await_state(gateway, kernel, "running")
        used.append(waiting)

    def wake():
        sleep(gateway, kernel, notebook)
        assert b"not-for-the-store" not in saves(gateway)[0].read_bytes()
        assert notebook.run("print(x, os.environ['MINE'], os.environ['KERNEL_ID'])").text == f"1 2 {kernel}"

    with never_two_pods(kernel):
        notebook.run("before = 1")
        moves_to_the_waiting_pod(lambda: gateway.restart(kernel))
        assert gateway.metrics()['eg_proxies_saves_total{outcome="whole"}'] == 0  # a claim changes no file
        assert notebook.run("import os; x = 1; os.environ['MINE'] = '2'; 'before' in dir()").text == "False"
        moves_to_the_waiting_pod(wake)
        moves_to_the_waiting_pod(lambda: kube.evict(kube.pod(kernel)))
        assert notebook.run("x").text == "1"
        moves_to_the_waiting_pod(lambda: notebook.run(EAT_MEMORY))
    assert notebook.run("import os; print(os.environ['KERNEL_SECRET'])").text == "not-for-the-store"
    records = [each for each in gateway.get("/api/eg-proxies/history").json if each["event"] != "wake"]
    assert [(each["kernel"], each["user"], each["pod"], each["cause"]) for each in records] == [
        (kernel, "ada", pod, cause)
        for pod, cause in zip(used, ["restarted", "culled", "evicted", "oom_killed"], strict=False)
    ]
    assert (len(set(used)), outcomes(gateway)) == (5, {"hit": 5})


def test_a_removal_is_repeated_in_a_claimed_pod(pooled):
    with own_tag() as tag:
        add_layer(tag, {"home/jovyan/sample.txt": ""})
        gateway = pooled(image_name=tag)
        notebook = gateway.notebook(kernel := gateway.start_kernel("pooled"))
        assert not notebook.run("import os; os.remove('sample.txt')").errors
        await_pool(gateway, 1)
        gateway.restart(kernel)
        assert notebook.run("import os; os.path.exists('sample.txt')").text == "False"
        assert outcomes(gateway) == {"hit": 2}


def test_a_claimed_kernels_age_counts_from_the_claim(pooled):
    gateway = pooled(max_age=4, save_variables=False)
    time.sleep(5)
    began, kernel = time.time(), gateway.start_kernel("pooled")
    await_state(gateway, kernel, "suspended")
    [record] = [each for each in gateway.get("/api/eg-proxies/history").json if each["kernel"] == kernel]
    assert 4 <= record["age"] <= time.time() - began + 1.1
    [counted] = gateway.get("/api/eg-proxies/usage").json["rows"]
    assert counted["pod_hours"] * 3600 == pytest.approx(record["age"], abs=0.1)


def test_a_start_over_its_users_memory_is_refused_and_costs_no_waiting_pod(pooled, namespace):
    gateway = pooled(2, max_memory_per_user="3Gi")
    gateway.start_kernel("pooled", KERNEL_USERNAME="warm-pool")
    await_pool(gateway, 2)
    before, refused = names_in(namespace), gateway.launch("pooled", KERNEL_USERNAME="warm-pool")
    assert (refused.status, "your kernels hold 2Gi" in refused.text) == (403, True)
    assert name_of(kube.pod(gateway.start_kernel("pooled"))) in before
    assert (before <= set(map(name_of, kube.items("pods", namespace))), outcomes(gateway)) == (True, {"hit": 2})


def test_a_start_that_no_waiting_pod_can_serve_is_cold_and_counted(pooled, namespace):
    gateway = pooled()
    waiting = names_in(namespace)
    starts = {"limits": {"KERNEL_MEMORY_LIMIT": "1Gi"}, "variable": {"PYTHONPATH": "/mine"}}
    kernels = {reason: gateway.start_kernel("pooled", **env) for reason, env in starts.items()}
    assert gateway.notebook(kernels["variable"]).run("import sys; '/mine' in sys.path").text == "True"
    assert (names_in(namespace), outcomes(gateway)) == (waiting, dict.fromkeys(starts, 1))


def test_warm_imports_are_loaded_and_bind_no_name(pooled):
    modules = "pandas, matplotlib.pyplot, no_such_module"
    gateway = pooled(image_name=SCIENCE_IMAGE, warm_imports=modules)
    notebook = gateway.notebook(gateway.start_kernel("pooled"))
    assert notebook.run("import sys; 'pandas' in sys.modules, 'pandas' in dir(), 'matplotlib' in dir()").text == (
        "(True, False, False)"
    )
    plot = notebook.run("import matplotlib.pyplot as plt; plt.plot([1, 2]);")
    assert any("image/png" in each["content"].get("data", ()) for each in plot.messages)
    await_pool(gateway, 1)
    assert gateway.log.count("could not import no_such_module (ModuleNotFoundError") == 1
    gateway.start_kernel("pooled", TEAM="a module may have read this")
    assert outcomes(gateway) == {"hit": 1, "variable": 1}


def test_dead_frozen_and_outdated_pods_are_replaced(pooled, namespace):
    gateway = pooled()
    [dead] = waiting_pods(namespace)
    kube.evict(dead)
    until(lambda: not kube.get("pods", *place_of(dead)), what="the evicted pod to go")
    await_pool(gateway, 1)

    [frozen] = waiting_pods(namespace)
    for pid in node.live_pids(frozen):
        if b"launch_ipykernel" in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGSTOP)
    kernel = gateway.start_kernel("pooled")
    assert (name_of(kube.pod(kernel))[:4], outcomes(gateway)) == ("ada-", {"claim_failed": 1})
    until(lambda: not kube.get("pods", *place_of(frozen)), what="the frozen pod to go")

    gateway.spec("pooled", namespace=namespace, warm_pool=2, image_name=BARE_IMAGE, memory_request="32Mi")
    await_pool(gateway, 2)
    assert [pod["spec"]["containers"][0]["image"] for pod in waiting_pods(namespace)] == [BARE_IMAGE] * 2
    gateway.spec("pooled", namespace=namespace)
    until(lambda: not waiting_pods(namespace), what="the pool to go", every=0.2)
    assert gateway.get("/api/eg-proxies/history").json == []


def test_with_a_class_name_and_a_site_template_it_fills_after_the_first_start(pooled, namespace):
    gateway = pooled(manager=False)
    gateway.stock_spec("adopted", MANAGED, namespace=namespace, warm_pool=1)
    file = gateway.kernels_dir / "adopted/kernel.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"argv": []}))
    gateway.start_kernel("adopted")
    await_pool(gateway, 1, "adopted")
    kernel = gateway.start_kernel("adopted")
    assert gateway.notebook(kernel).run("import os; print(os.environ['KERNEL_ID'])").text == kernel
    assert outcomes(gateway, "adopted") == {"empty": 1, "hit": 1}


def test_without_the_right_no_pod_waits_and_doctor_says_why(pooled, namespace):
    gateway = pooled(2, role=False)
    until(lambda: "It needs the right to patch pods" in gateway.log)
    gateway.start_kernel("pooled")
    assert (waiting_pods(namespace), outcomes(gateway)) == ([], {"unavailable": 1})

    def finding():
        [found] = [
            each for each in json.loads(gateway.cli("doctor", "--json").stdout) if each["subject"] == "warm pool"
        ]
        assert "That reserves 64Mi of memory, with memory limits of 4Gi in all" in found["detail"]
        return found["status"], "optional role" in found["detail"]

    assert finding() == ("warning", True)
    gateway.account.grant_optional_role()
    assert finding() == ("ok", False)
    await_pool(gateway, 2)


def test_a_claim_whose_reply_is_lost_is_a_cold_start_and_leaves_one_pod(pooled, namespace, proxy):
    gateway = pooled(api_port=proxy.port)
    [waiting] = waiting_pods(namespace)
    patches = proxy.inject(Fault.LOSE_REPLY, lambda call: call.method == "PATCH")
    with never_two_pods(kernel := "7f0c1c2e-5a4b-4c3d-8e9f-" + namespace[-8:] + "0000"):
        gateway.start_kernel("pooled", KERNEL_ID=kernel)
    assert (name_of(kube.pod(kernel))[:4], outcomes(gateway)) == ("ada-", {"claim_failed": 1})
    assert [call.status for call in patches] == [200]
    until(lambda: not kube.get("pods", *place_of(waiting)), what="the waiting pod to go")


def test_two_replicas_claim_different_pods_and_both_give_way_to_a_quota(pooled, namespace, tmp_path):
    quota(namespace, pods="4")
    pair = [pooled(2, FileStore(tmp_path).env) for _ in range(2)]
    waiting = names_in(namespace)
    with ThreadPoolExecutor() as threads:
        kernels = list(threads.map(lambda gateway: gateway.start_kernel("pooled"), [*pair, pair[0]]))
    assert len({name_of(kube.pod(kernel)) for kernel in kernels} & waiting) == 3
    assert pair[1].notebook(kernels[0]).run("import os; print(os.environ['KERNEL_ID'])").text == kernels[0]

    pair[0].start_kernel("pooled")  # whose own pool is empty, while the other's last pod fills the quota
    refused = pair[0].launch("pooled")
    assert (refused.status, "Exceeded quota" in refused.text, waiting_pods(namespace)) == (403, True, [])
    for gateway in pair:
        gateway.delete_kernels()
    for gateway in pair:
        await_pool(gateway, 2)


def test_the_pool_gives_way_in_a_quota_to_a_start_and_a_resize_that_can_then_fit(pooled, namespace):
    quota(namespace, **{"limits.memory": "4Gi"})
    gateway = pooled(4, memory_limit="1Gi")
    before = names_in(namespace)
    assert gateway.launch("pooled", KERNEL_MEMORY_LIMIT="5Gi").status == 403
    assert names_in(namespace) == before
    kernel = gateway.start_kernel("pooled", KERNEL_MEMORY_LIMIT="2Gi")
    pod = kube.pod(kernel)
    assert not gateway.notebook(kernel).run("%kernel memory 4Gi").errors
    assert (node.memory_limit(pod), waiting_pods(namespace)) == (4 * 2**30, [])


@pytest.mark.alone
def test_the_pool_gives_way_on_a_full_node_and_its_refill_waits_for_room(pooled, namespace):
    [first] = (each for each in kube.items("nodes") if name_of(each) == node.NAME)
    most = int(first["status"]["allocatable"]["memory"].removesuffix("Ki")) * 6 // 10
    large = {"memory_request": f"{most}Ki", "memory_limit": None, "max_memory_limit": None}
    gateway = pooled(**large)
    kernel = gateway.start_kernel(gateway.spec("large", namespace=namespace, **large))
    until(lambda: "waits for a node" in gateway.log, what="a refill to find no room")
    [refill] = waiting_pods(namespace)
    gateway.delete(kernel)
    await_pool(gateway, 1)
    assert list(map(name_of, waiting_pods(namespace))) == [name_of(refill)]


def test_the_pool_goes_with_its_gateway_even_one_that_keeps_its_kernels_or_is_killed(pooled, namespace, tmp_path):
    with gateway_pod() as host:
        env = FileStore(tmp_path).env | {"HOSTNAME": host, "EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"}
        gateway = pooled(2, env)
        kernel = gateway.start_kernel("pooled")
        gateway.notebook(kernel).run("x = 42")
        gateway.stop()
        assert [pod["metadata"]["labels"]["kernel_id"] for pod in kube.items("pods", namespace)] == [kernel]

        await_pool(gateway.start(), 2)
        left = names_in(namespace)
        other = pooled(1, FileStore(tmp_path).env | {"EG_PROXIES_ORPHAN_GRACE": "1"})
        gateway.kill()
        assert left < names_in(namespace)
    until(lambda: not left & names_in(namespace), what="the sweep", every=0.2)
    assert (other.notebook(kernel).run("x").text, other.get("/api/eg-proxies/history").json) == ("42", [])
