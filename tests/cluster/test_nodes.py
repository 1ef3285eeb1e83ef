"""Nodes that come and go. All tests of the second node are in this file, so that none has to wait for it."""

import os
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from eglab import karpenter, kube, manual, node
from eglab.scenes import await_state, history, never_two_pods, row
from eglab.second_node import NAME, SELECTOR, TOLERATION
from eglab.waiting import until
from playwright.sync_api import expect

POOL = "lab.test/pool"
LOST = "This kernel cannot be reached"


@pytest.fixture
def pool():
    """A label's value. Kernels of `pooled` run on whichever nodes have it."""
    return uuid.uuid4().hex[:8]


def pooled(gateway, pool, **settings):
    return gateway.spec("pooled", node_selector={POOL: pool}, tolerations=[TOLERATION], **settings)


def node_of(kernel):
    return kube.pod(kernel)["spec"].get("nodeName")


def lines(notebook):
    shown = [each for each in notebook.messages if each["header"]["msg_type"].endswith("display_data")]
    return [each["content"]["data"].get("text/plain", "") for each in shown]


def test_a_node_joins_while_a_wake_waits(second_node, make_gateway, make_jupyterlab, pool):
    gateway, launch_timeout = make_gateway(), 15
    lab = make_jupyterlab(
        gateway, {"KERNEL_LAUNCH_TIMEOUT": str(launch_timeout), "JUPYTER_GATEWAY_REQUEST_TIMEOUT": "1"}
    )
    with node.labelled(POOL, pool):
        tab = lab.open(pooled(gateway, pool, cull_idle_timeout=3, cull_warning=0))
    await_state(gateway, kernel := tab.kernel_id, "suspended")

    cancelled = tab.execute("'never run'")
    tab.wait_for_output(cancelled, "Waiting for a node: 0/1 nodes are available")
    tab.interrupt()
    assert "Waiting" not in tab.wait_for_output(cancelled, "interrupted before it began")
    await_state(gateway, kernel, "suspended")
    assert not kube.pods(kernel)

    cell = tab.execute("import os; os.environ['KERNEL_LAUNCH_TIMEOUT']")
    tab.wait_for_output(cell, "didn't match Pod's node affinity/selector. Interrupt")
    waiting = kube.pod(kernel)["metadata"]["name"]
    time.sleep(launch_timeout)  # which the wake must outlast
    assert tab.output(cell).count("Interrupt the kernel to stop waiting") == 1
    second_node.join({POOL: pool})
    output = tab.result(cell)
    assert (f"'{launch_timeout}" in output, "Interrupt" in output) == (True, False)
    woken = [each for each in gateway.get("/api/eg-proxies/history?cause=woken").json if each["kernel"] == kernel]
    assert [(each["pod"], each["node"]) for each in woken] == [(waiting, NAME)]


def test_a_wake_says_that_it_is_pulling_the_image(gateway, registry, pool):
    spec = gateway.spec("pulled", image_name=(image := registry.image(0, pool)), cull_idle_timeout=1)
    container = "{name: kernel, image: {{ kernel_image }}, imagePullPolicy: Always}"
    pod = f"{{kind: Pod, apiVersion: v1, spec: {{containers: [{container}]}}}}"
    (gateway.kernels_dir / spec / "kernel-pod.yaml.j2").write_text(pod)
    await_state(gateway, kernel := gateway.start_kernel(spec), "suspended")
    registry.image(600, pool)
    notebook = gateway.notebook(kernel)
    cell = notebook.execute("6 * 7")
    until(lambda: image in notebook.cell(cell).text, what="the progress line")
    registry.hurry.set()
    assert notebook.result(cell).text == "42"


def test_a_node_is_cut_off_and_returns(second_node, make_gateway, make_jupyterlab, pool):
    second_node.join({POOL: pool})
    gateway = make_gateway()
    tab = make_jupyterlab(gateway).open(pooled(gateway, pool))
    tab.run("x = 42")
    # A kernel on the healthy node that cannot say a word, as its cell holds the interpreter's lock.
    mute = gateway.notebook(gateway.start_kernel())
    mute.wait_for("execute_input", mute.execute("import ctypes, time; time.sleep(1); ctypes.PyDLL(None).sleep(600)"))
    with second_node.cut_off():
        cell = tab.execute("x")
        tab.wait_for_output(cell, f"{LOST}: its pod on node {NAME} has not answered", timeout=60)
        assert LOST in row(gateway, tab.kernel_id)["reason"]
        time.sleep(10)  # by when the mute kernel has been silent for longer than the lost one had
    expect(tab.under(cell)).not_to_contain_text(LOST, timeout=60_000)
    assert tab.result(cell, 120) == "42"
    assert (history(gateway, tab.kernel_id), row(gateway, tab.kernel_id)["reason"], lines(mute)) == ([], "", [])


def delete_node(second_node):
    second_node.delete()


def put_out_of_service(_):
    """Kubernetes honours the taint on a node that is not ready, which it would take another minute to find out."""
    kube.patch("nodes", NAME, None, {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}, "status")
    taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
    kube.patch("nodes", NAME, None, {"spec": {"taints": [taint]}})


@pytest.mark.parametrize("give_up", [delete_node, put_out_of_service])
def test_kernels_recover_when_their_killed_node_is_given_up(second_node, make_gateway, pool, give_up):
    second_node.join({POOL: pool})
    gateway = make_gateway()
    kernels = busy, restarted = [gateway.start_kernel(pooled(gateway, pool, deletion_timeout=2)) for _ in range(2)]
    notebooks = [gateway.notebook(kernel) for kernel in kernels]
    cell = notebooks[0].execute("import time; print(flush=True); time.sleep(600)")
    notebooks[0].wait_for("stream", cell)
    with node.labelled(POOL, pool), never_two_pods(busy), never_two_pods(restarted):
        second_node.kill()
        assert "not confirmed gone" in gateway.restart(restarted).json["message"]
        assert list(map(node_of, kernels)) == [NAME, NAME]
        give_up(second_node)
        assert f"Node lost: node {NAME}" in notebooks[0].result(cell, 120).errors[0]["evalue"]
        for kernel in kernels:  # with no cell to ask for it
            until(lambda kernel=kernel: row(gateway, kernel)["state"] == "running", 90, "the kernel to recover")
    assert list(map(node_of, kernels)) == [node.NAME, node.NAME]
    assert [notebook.run("6 * 7").text for notebook in notebooks] == ["42", "42"]
    assert history(gateway, restarted) == [("end", "restarted"), ("restart_failed", "stuck")]
    # Its recovery has timed out too, if Kubernetes took longer than deletion_timeout to give the pod up.
    assert history(gateway, busy) in ([("end", "node_lost")], [("end", "node_lost"), ("wake_failed", "stuck")])


@pytest.mark.alone
def test_a_drain_moves_a_kernel_to_the_other_node(second_node, make_gateway):
    gateway = make_gateway()
    kernel = gateway.start_kernel(gateway.spec("movable", tolerations=[TOLERATION]))
    notebook = gateway.notebook(kernel)
    notebook.run("x = 6")
    second_node.join()
    drain = ["kubectl", "drain", node.NAME, "--force", f"--pod-selector=kernel_id={kernel}"]
    try:
        with never_two_pods(kernel):
            subprocess.run(drain, check=True, capture_output=True)
            cell = notebook.run("x * 7")
    finally:
        subprocess.run(["kubectl", "uncordon", node.NAME], check=True, capture_output=True)
    assert (cell.text, cell.errors, "state_kept" in cell.notices, node_of(kernel)) == ("42", [], True, NAME)


def test_a_spot_notice_under_karpenter_saves_and_a_drifted_node_waits(second_node, make_gateway, pool):
    stock, watching = make_gateway(), make_gateway()
    watching.account.grant_optional_role()

    def opened(gateway, code):
        notebook = gateway.notebook(kernel := gateway.start_kernel(pooled(gateway, pool)))
        notebook.wait_for("stream", cell := notebook.execute(f"import time; x = 42; print(flush=True); {code}"))
        return kernel, notebook, cell

    second_node.join({POOL: pool} | karpenter.SPOT)
    kernels = {gateway: opened(gateway, "data = bytes(10**8); time.sleep(600)") for gateway in (stock, watching)}
    protected = [
        "karpenter.sh/do-not-disrupt" in kube.pod(each[0])["metadata"]["annotations"] for each in kernels.values()
    ]
    assert protected == [False, True]
    with node.labelled(POOL, pool):
        with karpenter.terminating(second_node):
            until(lambda: not second_node.pods(), 110, "the kernels to leave within the notice")
        for gateway, (kernel, notebook, running) in kernels.items():
            cell = notebook.run("x, len(data)")
            assert (cell.text, "state_kept" in cell.notices, node_of(kernel)) == ("(42, 100000000)", True, node.NAME)
            assert "interrupting" in notebook.result(running).notices
            assert history(gateway, kernel) == [("end", "evicted")]

    second_node.join({POOL: pool} | karpenter.SPOT)
    kernel, notebook, _ = opened(watching, "pass")
    audit = watching.audit()
    with karpenter.terminating(second_node, "Drifted"):
        until(
            lambda: any("nodeclaims" in call["requestURI"] for call in audit.calls()), what="the NodeClaim to be read"
        )
        cell = notebook.run("time.sleep(2); x")
        assert (cell.text, cell.notices, node_of(kernel)) == ("42", [], NAME)
        assert watching.delete(kernel).status == 204


def network():
    """What the first node's network holds, apart from the links of its own pods."""
    listings = (["address"], ["route"], ["neigh", "show", "nud", "permanent"])
    lines = (line for words in listings for line in subprocess.check_output(["ip", "-o", *words]).splitlines())
    return sorted(lines), NAME in dict(socket.if_nameindex()).values()


def test_a_kernel_on_the_second_node_outlives_a_cut_and_the_node_leaves_nothing(second_node, make_gateway):
    before = network()
    second_node.join({"lab.test/pool": "spare"})
    gateway = make_gateway()
    spec = gateway.spec("there", node_selector=SELECTOR | {"lab.test/pool": "spare"}, tolerations=[TOLERATION])
    kernel = gateway.start_kernel(spec)
    pod, notebook = kube.pod(kernel), gateway.notebook(kernel)
    reach_api = f"import socket; socket.create_connection(('{kube.API_HOST}', 443)).close()"
    assert notebook.run(f"{reach_api}; x = 42; x").text == "42"
    assert kernel in kube.logs(pod)
    pids = second_node.live_pids(pod)
    assert len(pids) == 4  # tini, the bootstrap script, the kernel and its listener
    assert not node.live_pids(pod)

    with second_node.cut_off(), pytest.raises(TimeoutError):
        socket.create_connection((pod["status"]["podIP"], 1), timeout=1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((pod["status"]["podIP"], 1), timeout=10)
    assert notebook.run("x").text == "42"

    port = kube.get("nodes", NAME)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
    with socket.create_connection((pod["status"]["hostIP"], port), timeout=1) as kubelet:
        second_node.kill()
        with pytest.raises(TimeoutError):  # a FIN would give no bytes, and an RST another error
            kubelet.recv(1)
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    assert kube.get("nodes", NAME)

    second_node.remove()
    assert (kube.get("nodes", NAME), kube.get("leases", NAME, "kube-node-lease"), second_node.pods()) == (
        None,
        None,
        [],
    )
    assert not [*Path("/sys/fs/cgroup").glob(NAME), *Path("/sys/fs/cgroup").glob(f"*/{NAME}")]
    assert network() == before


def test_an_operator_empties_a_node_as_the_manual_says(second_node, make_gateway, pool):
    gateway = make_gateway({"EG_PROXIES_ADMIN_TOKEN": "an-operators-own-token"})
    second_node.join({POOL: pool})
    kernel, elsewhere = gateway.start_kernel(pooled(gateway, pool)), gateway.start_kernel()
    (notebook := gateway.notebook(kernel)).run("x = 6")
    shell = {"PATH": f"{gateway.env['PATH']}:{os.environ['PATH']}", "EG_PORT": str(gateway.port), "NODE": NAME}
    report = manual.follow(
        "docs/operating.md", "Empty a node", **shell, EG_PROXIES_ADMIN_TOKEN="an-operators-own-token"
    )
    assert "1 suspended" in report and report.endswith("No managed kernel matches, of 2.\n")
    assert (kube.pods(kernel), node_of(elsewhere)) == ([], node.NAME)
    with node.labelled(POOL, pool):
        assert (notebook.run("x * 7").text.endswith("42"), node_of(kernel)) == (True, node.NAME)
