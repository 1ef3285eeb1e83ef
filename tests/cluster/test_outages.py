"""The API server misbehaves. Two tests stop the real one; the others reach it through a proxy of their own."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from eglab import kube, node
from eglab.api_proxy import RETRY_AFTER, Fault
from eglab.ledger import Ledger
from eglab.scenes import await_nothing_left, await_state, history, name_of, place_of, row
from eglab.together import side_by_side
from eglab.waiting import until

HANG = 20
DIE = "import os; os._exit(1)"


@pytest.fixture
def behind(proxy, make_gateway):
    return make_gateway(api_port=proxy.port)


def opened(gateway, spec="python_managed"):
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    assert notebook.run("x = 42; x").text == "42"
    return kernel, notebook


def watch_is_up(gateway):
    return gateway.metrics()["eg_proxies_watch_up"]


def check_refused_in_time(gateway, **env):
    reply = gateway.launch(KERNEL_LAUNCH_TIMEOUT="3", **env)
    assert reply.status == 504
    assert reply.json["message"].startswith("The Kubernetes API server cannot be reached")
    assert "timed out after 3 s" in reply.json["message"]


@pytest.mark.alone
def test_the_real_api_server_hangs(make_gateway):
    gateway = make_gateway()
    (steady, notebook), (dying, other) = side_by_side(*[lambda: opened(gateway)] * 2)
    with ThreadPoolExecutor() as pool, node.api_server_paused():
        ends = time.monotonic() + HANG
        start = pool.submit(check_refused_in_time, gateway)
        fatal = other.execute(DIE)
        while time.monotonic() < ends:
            assert notebook.run("import time; time.sleep(1); x").text == "42"
        assert gateway.notebook(steady).run("x").text == "42"
        assert gateway.interrupt(steady).status == 204
        start.result()
    assert other.result(fatal).errors[0]["ename"] == "KernelDied"
    assert other.run("'x' in dir()").text == "False"
    assert (history(gateway, dying), history(gateway, steady)) == ([("end", "exited")], [])
    assert notebook.run("x").text == "42"


@pytest.mark.alone
def test_the_real_api_server_restarts(make_gateway):
    gateway = make_gateway()
    (steady, notebook), (dying, other) = side_by_side(*[lambda: opened(gateway)] * 2)
    leaving = gateway.start_kernel(gateway.spec("hasty", deletion_timeout=1))
    with node.api_server_down():
        fatal = other.execute(DIE)
        until(lambda: not watch_is_up(gateway))
        assert gateway.delete(leaving).status == 204
        check_refused_in_time(gateway)
        assert notebook.run("x").text == "42"
    assert other.result(fatal, 120).errors[0]["ename"] == "KernelDied"
    assert other.run("'x' in dir()", 120).text == "False"
    await_nothing_left(leaving)
    until(lambda: watch_is_up(gateway))
    assert (history(gateway, dying), history(gateway, steady)) == ([("end", "exited")], [])
    assert notebook.run("x").text == "42"
    assert "may not watch pods across the cluster" not in gateway.log


def test_throttling_is_waited_out_and_an_expired_watch_misses_no_death(proxy, behind):
    throttled = proxy.inject(Fault.THROTTLE, lambda call: call.asks("POST", "pods"))
    spec = behind.spec("hookless", save_variables=False)  # or its preStop hook would tell the gateway of the deletion
    (steady, notebook), (dying, other) = side_by_side(*[lambda: opened(behind, spec)] * 2)
    again = next(
        call for call in proxy.calls if call.path == throttled[0].path and call.method == "POST" and not call.fault
    )
    assert again.at - throttled[0].at >= RETRY_AFTER

    running = other.execute("import time; print(flush=True); time.sleep(600)")
    other.wait_for("stream", running)
    with proxy.losing_events():
        kube.delete("pods", *place_of(kube.pod(dying)), grace=1)
        until(lambda: not kube.pods(dying))
        expired = proxy.inject(Fault.EXPIRE, lambda call: call.is_watch)
        throttled = proxy.inject(Fault.THROTTLE, lambda call: call.path == "/api/v1/pods" and not call.is_watch)
    until(lambda: throttled, what="the list that follows the expiry")
    assert notebook.run("x").text == "42"
    assert "disappeared while the gateway could not watch" in other.result(running).errors[0]["evalue"]
    assert other.run("'x' in dir()").text == "False"
    assert expired[0].status == 410
    again = next(call for call in proxy.calls if call.path == "/api/v1/pods" and call.at > throttled[0].at)
    assert again.at - throttled[0].at >= RETRY_AFTER
    assert (history(behind, dying), history(behind, steady)) == ([("end", "deleted")], [])


def test_lost_replies_make_one_pod_and_a_delete_goes_on_until_confirmed(proxy, behind):
    kinds = ("namespaces", "rolebindings", "pods")
    lost = [proxy.inject(Fault.LOSE_REPLY, lambda call, kind=kind: call.asks("POST", kind)) for kind in kinds]
    with Ledger() as ledger:
        kernel, notebook = opened(behind, behind.spec("hasty", deletion_timeout=1, service_account_token=True))
        assert [hits[0].status for hits in lost[:2]] == [201, 201]
        assert len(ledger.pods(kernel)) == len(kube.items("namespaces", labels=f"kernel_id={kernel}")) == 1

        patient, notebook = opened(behind)
        made = proxy.inject(Fault.LOSE_REPLY, lambda call: call.asks("POST", "pods"))
        faults = (Fault.FAIL, Fault.DROP, Fault.LOSE_REPLY)
        met = [proxy.inject(fault, lambda call: call.asks("DELETE", "pods")) for fault in faults]
        assert behind.restart(patient).status == 200
        assert notebook.run("'x' in dir()").text == "False"
        assert all(met)
        assert made[0].status == 201
        assert (len(ledger.pods(patient)), ledger.overlaps(patient)) == (2, [])

    pod = kube.pod(kernel)
    refused = proxy.inject(Fault.FAIL, lambda call: call.method == "DELETE", times=float("inf"))
    assert behind.delete(kernel).status == 204
    answered = len(refused)
    until(lambda: len(refused) > answered, what="another attempt, after the gateway's reply")
    assert name_of(kube.pod(kernel)) == name_of(pod)
    proxy.heal()
    await_nothing_left(kernel)
    assert not node.live_pids(pod)


def test_deletes_that_timed_out_race_their_own_repeats(proxy, behind):
    kernels = side_by_side(*[behind.start_kernel] * 6)
    with ThreadPoolExecutor(len(kernels)) as pool, proxy.paused():
        replies = pool.map(behind.delete, kernels)
        until(lambda: proxy.held.count("DELETE") >= 2 * len(kernels), what="each delete to be sent again")
    assert {reply.status for reply in replies} == {204}
    for kernel in kernels:
        await_nothing_left(kernel)


def test_creates_that_land_after_their_start_failed_are_removed_and_the_token_rotates(proxy, behind, namespace):
    kernel, notebook = opened(behind)
    user = f"late-{kernel[:8]}"
    with proxy.paused():
        side_by_side(
            lambda: check_refused_in_time(behind, KERNEL_USERNAME=user),
            lambda: check_refused_in_time(behind, KERNEL_NAMESPACE=namespace),
        )
        landed = len(proxy.calls)

    def made(kind):
        return any(call.asks("POST", kind) and call.status == 201 for call in proxy.calls[landed:])

    until(lambda: made("pods") and made("namespaces"), what="the creates to land")
    behind.account.rotate(revoke=True)
    until(lambda: not kube.items("pods", namespace), what="the late pod to go")
    until(lambda: not any(name_of(each).startswith(user) for each in kube.items("namespaces")))
    with proxy.losing_events():  # so that the watch, too, must present a token
        assert notebook.run("x").text == "42"
    notebook.close()
    kube.evict(kube.pod(kernel))
    await_state(behind, kernel, "suspended")
    assert behind.restart(kernel).status == 200
    assert row(behind, kernel)["pod"] == name_of(kube.pod(kernel))
    assert behind.delete(kernel).status == 204
    await_nothing_left(kernel)
