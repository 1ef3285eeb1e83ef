"""Restarts and deletions: a fresh pod, and only once the old one is confirmed gone."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import websocket
from eglab import kube, node
from eglab.kernelspecs import BARE_IMAGE, MANAGED, PYTHON_IMAGE
from eglab.scenes import (
    await_nothing_left,
    has_keeper,
    history,
    name_of,
    never_two_pods,
    place_of,
    quota,
    row,
    sockets_to,
)
from eglab.waiting import until
from typer.testing import CliRunner

from eg_proxies.cli.main import app

STUBBORN = """
import subprocess
subprocess.Popen(["bash", "-c", "trap '' TERM; while true; do sleep 1; done"], start_new_session=True)
print("spinning", flush=True)
import time; time.sleep(0.1)
sum(range(10**15))
"""


def cli_kernels(gateway):
    return CliRunner().invoke(app, ["kernels", "--url", gateway.url]).stdout


@pytest.mark.parametrize(("image", "script"), [(PYTHON_IMAGE, False), (BARE_IMAGE, True)])
def test_restart_ends_stubborn_processes_before_a_fresh_pod_exists(gateway, image, script):
    write = (lambda *a, **k: gateway.stock_spec(*a, class_name=MANAGED, **k)) if script else gateway.spec
    kernel = gateway.start_kernel(write("restarting", image_name=image), KERNEL_TAG="$(HOME) $$")
    notebook, old = gateway.notebook(kernel), kube.pod(kernel)
    spinning = notebook.execute("x = 1" + STUBBORN)
    notebook.wait_for("stream", spinning)
    assert len(node.live_pids(old)) > 2
    assert sockets_to(gateway.pid, old["status"]["podIP"]) >= 3

    with never_two_pods(kernel):
        assert gateway.restart(kernel).json["id"] == kernel

    new = kube.pod(kernel)
    assert (name_of(new) != name_of(old), has_keeper(new)) == (True, True)
    assert name_of(new).startswith("ada-")
    assert new["metadata"]["namespace"] == old["metadata"]["namespace"]
    for item in (new, kube.get("namespaces", new["metadata"]["namespace"])):
        labels = item["metadata"]["labels"]
        assert (labels["kernel_id"], labels["component"], labels["app"]) == (kernel, "kernel", "enterprise-gateway")
    assert notebook.result(spinning).reply["status"] == "aborted"
    seen = notebook.run("import os; print('x' in dir(), os.environ['KERNEL_POD_NAME'], os.environ['KERNEL_TAG'])")
    assert seen.text == f"False {name_of(new)} $(HOME) $$"
    assert sockets_to(gateway.pid, old["status"]["podIP"]) == 0

    assert gateway.delete(kernel).status == 204
    assert not node.live_pids(new)
    assert not kube.pods(kernel)
    assert history(gateway, kernel) == [("end", "restarted"), ("end", "shutdown")]
    await_nothing_left(kernel)


def test_restarts_under_a_quota_for_one_and_recovers_from_a_failed_one(gateway, namespace):
    quota(namespace, pods="1")
    kernel = gateway.start_kernel(KERNEL_NAMESPACE=namespace)
    notebook = gateway.notebook(kernel)
    assert gateway.restart(kernel).status == 200

    quota(namespace, pods="0")
    reply = gateway.restart(kernel)
    assert (reply.status, reply.json["message"][:14]) == (500, "Exceeded quota")
    assert "Exceeded quota" in gateway.model(kernel)["reason"]
    failed = notebook.run("1")
    assert failed.reply["status"] == "error"
    assert ["Exceeded quota" in error["evalue"] for error in failed.errors] == [True]

    quota(namespace, pods="1")
    assert gateway.restart(kernel).status == 200
    assert "reason" not in gateway.model(kernel)
    again = notebook.run("1 + 1")
    assert (again.text, again.errors) == ("2", [])
    assert gateway.delete(kernel).status == 204
    assert "deletionTimestamp" not in kube.get("namespaces", namespace)["metadata"]


def test_a_finalizer_on_a_finished_pod_does_not_block(gateway):
    kernel = gateway.start_kernel()
    old = kube.pod(kernel)
    kube.patch("pods", *place_of(old), {"metadata": {"finalizers": ["example.com/hold"]}})
    try:
        with never_two_pods(kernel):
            assert gateway.restart(kernel).status == 200
        assert kube.get("pods", *place_of(old))
        assert gateway.notebook(kernel).run("1").text == "1"
        assert gateway.delete(kernel).status == 204
    finally:
        kube.patch("pods", *place_of(old), {"metadata": {"finalizers": None}})


def test_two_restarts_at_once_then_a_delete_during_one(gateway):
    kernel = gateway.start_kernel()
    with never_two_pods(kernel) as count, ThreadPoolExecutor() as pool:
        assert [reply.status for reply in pool.map(gateway.restart, [kernel] * 2)] == [200, 200]
        assert history(gateway, kernel) == [("end", "restarted")]

        restart = pool.submit(gateway.restart, kernel)
        until(lambda: count() == 3, every=0.01)
        assert gateway.delete(kernel).status == 204
        assert not kube.pods(kernel)
        assert restart.result().status == 409
    assert gateway.model(kernel) is None
    assert [cause for _, cause in history(gateway, kernel)] == ["restarted", "restarted", "shutdown"]
    await_nothing_left(kernel)


def test_a_pod_that_is_already_gone_counts_as_stopped(gateway):
    kernel = gateway.start_kernel()
    kube.delete("pods", *place_of(kube.pod(kernel)), grace=0)
    assert gateway.delete(kernel).status == 204
    await_nothing_left(kernel)


@pytest.mark.alone
def test_a_node_that_does_not_answer(gateway):
    patient = gateway.spec("patient", deletion_timeout=2)
    forceful = gateway.spec("forceful", deletion_timeout=2, on_deletion_timeout="force")
    with ThreadPoolExecutor() as pool:
        retried, deleted, forced, bystander = pool.map(gateway.start_kernel, [patient, patient, forceful, patient])
        pods = {kernel: kube.pod(kernel) for kernel in (retried, deleted, forced)}
        kube.patch("pods", *place_of(pods[forced]), {"metadata": {"finalizers": ["example.com/hold"]}})
        with node.kubelet_paused():
            forcing, deleting = pool.submit(gateway.restart, forced), pool.submit(gateway.delete, deleted)
            assert gateway.restart(retried).status == 500
            assert gateway.model(retried)["reason"].startswith(f"Pod {name_of(pods[retried])} is not confirmed gone")
            assert name_of(kube.pod(retried)) == name_of(pods[retried])
            assert row(gateway, retried)["state"] == "failed"

            assert deleting.result().status == 204
            assert gateway.model(deleted) is None
            assert "deletionTimestamp" in kube.pod(deleted)["metadata"]
            until(lambda: row(gateway, deleted)["stuck"])
            assert (row(gateway, deleted)["state"], row(gateway, deleted)["pod"]) == (
                "stopping",
                name_of(pods[deleted]),
            )
            assert name_of(pods[deleted]) in cli_kernels(gateway)
            assert f"Pod {name_of(pods[deleted])} is not confirmed gone" in gateway.log

            until(lambda: [name_of(pod) for pod in kube.pods(forced)] not in ([], [name_of(pods[forced])]))
            assert gateway.notebook(bystander).run("1").text == "1"
            assert gateway.metrics()["eg_proxies_stuck_pods"] == 2
        assert forcing.result().status == 200
    kube.patch("pods", *place_of(pods[forced]), {"metadata": {"finalizers": None}})
    until(lambda: not kube.pods(retried))
    assert gateway.restart(retried).status == 200
    await_nothing_left(deleted)
    until(lambda: not row(gateway, deleted) and gateway.metrics()["eg_proxies_stuck_pods"] == 0)


def test_interrupt_is_reliable_and_replies_reach_only_their_sender(gateway):
    kernel = gateway.start_kernel()
    notebook, other = gateway.notebook(kernel), gateway.notebook(kernel)
    asking = notebook.execute("print(input())")
    prompt = notebook.wait_for("input_request", asking)
    notebook.send("input_reply", {"value": "typed"}, "stdin", prompt["header"])
    assert notebook.result(asking).text == "typed"

    for _ in range(15):  # each at once, with no wait for the cell to begin
        cell = notebook.execute("import time; time.sleep(600)")
        until(lambda: gateway.model(kernel)["execution_state"] == "busy", every=0)
        assert gateway.interrupt(kernel).status == 204
        assert notebook.result(cell, 20).reply["ename"] == "KeyboardInterrupt"

    assert notebook.run("import os; print(os.fsdecode(b'caf\\xe9.csv'))").text == "caf\ufffd.csv"

    other.wait_for("stream", asking)
    assert {message["channel"] for message in other.messages} == {"iopub"}


def test_every_new_websocket_hears_the_kernel_go_idle_and_replaces_an_abandoned_one_of_its_session(gateway):
    kernel = gateway.start_kernel()

    def open_notebook(_):
        with gateway.notebook(kernel) as notebook:
            return notebook.result(notebook.send("kernel_info_request"), 20).reply["status"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(open_notebook, range(40))) == {"ok"}

    until(lambda: not gateway.model(kernel)["connections"])
    url = f"ws://127.0.0.1:{gateway.port}/api/kernels/{kernel}/channels?session_id=twice"
    with closing(websocket.create_connection(url)):  # it reads nothing, so it never answers a close
        assert gateway.notebook(kernel, "twice").run("1").text == "1"
        assert gateway.model(kernel)["connections"] == 1


@pytest.mark.logs_unexpected_error("terminate_container_resources")
def test_a_site_subclass_can_wait_for_confirmation_off_the_loop(make_gateway):
    gateway = make_gateway({"PYTHONPATH": str(Path(__file__).parent)})
    spec = gateway.stock_spec("site", class_name="site_proxy.SiteProxy")
    kernel = gateway.start_kernel(spec)
    pod = kube.pod(kernel)
    assert gateway.get(f"/terminate/{kernel}").json == {"before": None, "result": None, "after": False}
    assert not node.live_pids(pod)
    assert not kube.pods(kernel)
    assert gateway.notebook(kernel).run("import os; print(os.environ['KERNEL_SITE'])").text == "added once"
    assert kube.pod(kernel)["spec"]["containers"][0]["resources"]["limits"]["memory"] == "300Mi"
    second = name_of(kube.pod(kernel))
    gateway.delete(kernel)
    calls = re.findall(r"site: (\w+ \S+)", gateway.log)
    assert calls == [f"{call} {name}" for name in (name_of(pod), second) for call in ("launched", "terminating")]

    for name, status, remedy in (
        ("DeclaringProxy", 400, "EG_PROXIES_ORPHAN_GRACE"),
        ("AssigningProxy", 400, "override_settings"),
        ("ClumsyProxy", 500, "KeyError"),
    ):
        reply = gateway.launch(spec := gateway.stock_spec(name.lower(), class_name=f"site_proxy.{name}"))
        assert (reply.status, remedy in reply.json["message"]) == (status, True)
    clumsy = gateway.start_kernel(spec, KERNEL_PATIENCE="4")
    assert gateway.delete(clumsy).status == 204
    assert not kube.pods(clumsy)


def test_rights_in_one_namespace_are_enough(make_gateway, namespace):
    gateway = make_gateway(only_in=namespace)
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    assert gateway.restart(kernel).status == 200
    notebook.run("x = 1")
    kube.evict(kube.pod(kernel))
    until(lambda: ("end", "evicted") in history(gateway, kernel))
    assert notebook.run("x").text == "1"
    assert gateway.delete(kernel).status == 204
    assert not kube.items("pods", namespace)


def test_a_stopping_gateway_takes_its_pods_along_even_those_still_starting(make_gateway):
    gateway = make_gateway()
    running = gateway.start_kernel()
    nowhere = gateway.spec("nowhere", node_selector={"pool": "none"})
    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.launch, nowhere)
        starting = until(
            lambda: [
                each for each in gateway.get("/api/eg-proxies/kernels").json if each["id"] != running and each["pod"]
            ]
        )
        assert gateway.stop() == 0
    for kernel in (running, starting[0]["id"]):
        assert not kube.pods(kernel)
        await_nothing_left(kernel)


def test_a_gateway_stops_even_if_sigterm_interrupts_its_log(make_gateway):
    gateway = make_gateway(start=False)
    gateway.command = [sys.executable, str(Path(__file__).with_name("sigterm_in_log.py"))]
    kernel = gateway.start().start_kernel()
    gateway.get("/api?sigterm-now")
    assert (gateway.wait(), kube.pods(kernel), "Logging error" in gateway.log) == (0, [], False)
