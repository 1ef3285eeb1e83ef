"""Each way that a kernel can die, made to happen, and what its notebook and its operator then learn."""

import json
import os
import signal
import uuid

import pytest
from eglab import kube, node
from eglab.gateway import MANAGER
from eglab.kernelspecs import BARE_IMAGE
from eglab.scenes import EAT_MEMORY, await_state, history, name_of, never_two_pods, place_of
from eglab.waiting import until

SLEEP = "print('running', flush=True); import time; time.sleep(600)"
POD = """
kind: Pod
apiVersion: v1
spec:
  containers:
  - name: kernel
    image: {{ kernel_image }}
    %s
"""
# It writes to the container's log directly, since any output would count as activity.
WATCH_USAGE_REQUESTS = """
import asyncio, os, pathlib
log = pathlib.Path(f'/proc/{os.getppid()}/fd/1')
handlers = get_ipython().kernel.control_handlers
async def logged(*arguments, answer=handlers['usage_request']):
    await answer(*arguments)
    asyncio.get_running_loop().call_later(0.2, log.write_text, 'measured\\n')
handlers['usage_request'] = logged
"""
SIDECAR = "- {name: sidecar, image: {{ kernel_image }}, command: [tini, --, sleep, '600']}"


def unsaved(gateway, name="unsaved", **config):
    """A kernel that saves its variables outlives a warning, as test_saved_variables.py shows."""
    return gateway.spec(name, **{"save_variables": False} | config)


def with_template(gateway, name, extra, **config):
    spec = unsaved(gateway, name, **config)
    text = (POD % extra).replace("    - {name: sidecar", "  - {name: sidecar")
    (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(text)
    return spec


def dies(gateway, kernel, name, code=SLEEP, blow=None):
    """The text of the running cell's error, which has that name. The next cell must run, with nothing more to tell."""
    notebook = gateway.notebook(kernel)
    with never_two_pods(kernel):
        cell = notebook.execute(code)
        if blow:
            notebook.wait_for("stream", cell)
            blow(kube.pod(kernel))
        result = notebook.result(cell)
        after = notebook.run("1 + 1")
    assert (result.reply["status"], after.text, after.errors) == ("error", "2", [])
    [error] = result.errors
    assert (error["ename"], result.notices[-1], "state_lost" in after.notices) == (name, "state_lost", False)
    return error["evalue"]


def test_out_of_memory_names_the_limit_and_the_remedy_though_a_sidecar_lives_on(gateway):
    spec = with_template(gateway, "meshed", SIDECAR)
    kernel = gateway.start_kernel(spec, KERNEL_MEMORY_LIMIT="300Mi")
    old = kube.pod(kernel)
    message = dies(gateway, kernel, "KernelOutOfMemory", EAT_MEMORY)
    assert "300Mi" in message
    assert "`%kernel memory 600Mi`" in message
    [record] = [
        each for each in gateway.get("/api/eg-proxies/history?cause=oom_killed").json if each["kernel"] == kernel
    ]
    assert (record["user"], record["kernelspec"], record["limit"]) == ("ada", spec, 300 * 2**20)
    assert (record["pod"], record["node"]) == (name_of(old), node.NAME)
    assert record["age"] > 0
    assert json.dumps(record) in gateway.log


def test_eviction_deletion_and_exit(gateway):
    kernel = gateway.start_kernel(unsaved(gateway))
    dies(gateway, kernel, "KernelEvicted", blow=kube.evict)
    dies(gateway, kernel, "KernelDied", blow=lambda pod: kube.delete("pods", *place_of(pod)))
    dies(gateway, kernel, "KernelDied", "import ctypes; ctypes.string_at(0)")
    assert [cause for _, cause in history(gateway, kernel)] == ["evicted", "deleted", "exited"]


def test_a_disruption_is_acted_on_at_once_in_an_image_that_ignores_sigterm(gateway):
    spec = with_template(gateway, "deaf", "", image_name=BARE_IMAGE)
    template = gateway.kernels_dir / spec / "kernel-pod.yaml.j2"
    template.write_text(template.read_text().replace("spec:", "spec:\n  terminationGracePeriodSeconds: 3600"))
    dies(gateway, gateway.start_kernel(spec), "KernelEvicted", blow=kube.evict)


def test_a_crash_gives_its_exit_code(gateway):
    spec = with_template(gateway, "honest", "command: [bash, -c, '/usr/local/bin/bootstrap-kernel.sh; exit 139']")
    kernel = gateway.start_kernel(spec)
    message = dies(gateway, kernel, "KernelDied", "import os; os._exit(1)")
    assert "139" in message and "SIGSEGV" in message
    assert history(gateway, kernel) == [("end", "crashed")]


def test_a_kill_is_put_down_to_the_limit_unless_the_kernel_was_idle_and_far_below_it(gateway):
    """A SIGKILL from outside is how the node's own shortage shows on cgroup v1, and a missed event on v2."""

    def kill(pod):
        os.kill(min(node.live_pids(pod)), signal.SIGKILL)

    kernel = gateway.start_kernel()
    message = dies(gateway, kernel, "KernelDied", blow=kill)
    assert "137" in message and "2Gi" in message and "%kernel memory" in message
    notebook = gateway.notebook(kernel)
    notebook.run(WATCH_USAGE_REQUESTS)
    until(lambda: "measured" in kube.logs(kube.pod(kernel)), what="the gateway to measure the idle kernel")
    kill(kube.pod(kernel))
    notebook.wait_for("status", where=lambda content: content["execution_state"] == "restarting")
    [error] = notebook.run("1").errors
    assert node.NAME in error["evalue"]
    assert "%kernel memory" not in error["evalue"]


def test_a_deleted_namespace_is_made_again(gateway):
    kernel = gateway.start_kernel(unsaved(gateway))
    namespace = kube.pod(kernel)["metadata"]["namespace"]
    assert "namespace" in dies(gateway, kernel, "KernelDied", blow=lambda _: kube.delete("namespaces", namespace))
    assert kube.pod(kernel)["metadata"]["namespace"] == namespace


def test_a_preempted_kernel_keeps_its_variables(gateway):
    seat, important = f"example.com/seat-{uuid.uuid4().hex[:6]}", f"important-{uuid.uuid4().hex[:6]}"
    kube.patch("nodes", node.NAME, None, {"status": {"capacity": {seat: "1"}}}, "status")
    kube.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": important}, "value": 100}
    )
    try:
        resources = f"resources: {{limits: {{{seat}: 1}}}}"
        kernel = gateway.start_kernel(with_template(gateway, "humble", resources, save_variables=True))
        with gateway.notebook(kernel) as notebook:
            notebook.run("x = 1")
        proud = gateway.start_kernel(with_template(gateway, "proud", resources, priority_class=important))
        await_state(gateway, kernel, "suspended")
        assert history(gateway, kernel) == [("end", "preempted")]
        assert gateway.delete(proud).status == 204
        cell = gateway.notebook(kernel).run("x")
        assert (cell.text, cell.errors) == ("1", [])
    finally:
        kube.delete("priorityclasses", important)
        kube.patch("nodes", node.NAME, None, {"status": {"capacity": {seat: None}}}, "status")


@pytest.mark.alone
def test_a_tainted_node_counts_as_lost(gateway):
    taint = {"key": "example.com/leaving", "effect": "NoExecute"}
    kernel = gateway.start_kernel()
    kube.patch("nodes", node.NAME, None, {"spec": {"taints": [taint]}})
    try:
        await_state(gateway, kernel, "suspended")
    finally:
        kube.patch("nodes", node.NAME, None, {"spec": {"taints": None}})
    assert history(gateway, kernel) == [("end", "node_lost")]


def test_a_death_that_nobody_watched_stops_the_next_cell(gateway):
    kernel = gateway.start_kernel(unsaved(gateway))
    with gateway.notebook(kernel) as notebook:
        notebook.run("x = 1")
    until(lambda: not gateway.model(kernel)["connections"])
    kube.evict(kube.pod(kernel))
    await_state(gateway, kernel, "suspended")
    assert not kube.pods(kernel)
    assert "evicted" in gateway.model(kernel)["reason"]
    notebook = gateway.notebook(kernel)
    cell = notebook.run("ran = 1")
    assert (cell.reply["ename"], cell.notices[-1]) == ("KernelEvicted", "state_lost")
    cell = notebook.run("'ran' in dir()")
    assert (cell.text, cell.notices) == ("False", [])


def test_the_memory_warning_comes_once_and_again_only_after_the_use_has_fallen(gateway):
    kernel = gateway.start_kernel(gateway.spec("watched", memory_warning="50%"), KERNEL_MEMORY_LIMIT="400Mi")
    notebook = gateway.notebook(kernel)
    cell = notebook.execute("hoard = b'x' * 220 * 2**20\n" + SLEEP)
    notebook.wait_for_notice("memory_warning", cell)
    gateway.interrupt(kernel)
    assert "400Mi" in notebook.result(cell).stderr
    assert notebook.run("time.sleep(2.5)").notices == []
    cell = notebook.execute("del hoard; time.sleep(3); hoard = b'x' * 220 * 2**20\n" + SLEEP)
    notebook.wait_for_notice("memory_warning", cell)
    assert not [each for each in notebook.messages if each["parent_header"].get("msg_type") == "usage_request"]


def test_routes_obey_the_token_and_the_history_outlives_the_gateway(make_gateway):
    gateway = make_gateway({"EG_AUTH_TOKEN": "open-sesame"}, [MANAGER])
    routes = ["/metrics", "/api/eg-proxies/kernels", "/api/eg-proxies/history"]
    assert [gateway.get(route).status for route in routes] == [200] * 3
    assert [gateway.get(route, headers={}).status for route in routes] == [401] * 3
    kernel = gateway.start_kernel()
    gateway.restart(kernel)
    metrics = gateway.metrics()
    assert (
        metrics['eg_proxies_kernels{state="running"}']
        == metrics['eg_proxies_kernel_ends_total{cause="restarted"}']
        == 1
    )
    assert [metrics[f"eg_proxies_{what}_seconds_count"] for what in ("launch", "restart", "deletion")] == [2, 1, 1]
    assert not [name for name in metrics if "ada" in name or kernel in name]

    gateway.stop()
    gateway.start()
    assert history(gateway, kernel) == [("end", "restarted"), ("end", "shutdown")]
    assert gateway.get("/api/eg-proxies/history", params={"user": "' OR 1=1 --"}).json == []
    assert "since" in gateway.get("/api/eg-proxies/history?since=lately").json["message"]

    gateway.stop()
    gateway.env |= {"EG_LIST_KERNELS": "False", "EG_PROXIES_HISTORY_PATH": "/proc/history.sqlite"}
    gateway.start()
    assert [gateway.get(route).status for route in routes] == [200, 403, 403]
    assert gateway.restart(gateway.start_kernel()).status == 200
    until(lambda: gateway.metrics()["eg_proxies_history_failures_total"] == 1)
