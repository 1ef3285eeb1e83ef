"""Idle kernels give their pods back, and wake when needed. The timing rules are tested in tests/unit."""

import time

import pytest
from eglab import kube, node
from eglab.kernelspecs import MANAGED
from eglab.scenes import await_nothing_left, await_state, history, never_two_pods, quota, row, sleep
from eglab.together import side_by_side
from eglab.waiting import until

BRIEF = {"cull_idle_timeout": 4, "cull_warning": "off", "idle_action": "shutdown"}


def await_gone(gateway, kernel):
    until(lambda: gateway.model(kernel) is None, what="the kernel to be culled", every=0.1)


def test_a_kernel_is_warned_suspended_and_woken_by_its_next_cells(gateway):
    kernel = gateway.start_kernel(gateway.spec("unsaved", save_variables=False), KERNEL_CULL_IDLE_TIMEOUT="3s")
    before = gateway.metrics()
    notebook, old = gateway.notebook(kernel), kube.pod(kernel)
    last = notebook.execute("x = 1")
    language = notebook.result(notebook.send("kernel_info_request")).reply["language_info"]
    assert 0 < row(gateway, kernel)["time_left"] <= 3
    notebook.wait_for_notice("idle_warning", last)

    await_state(gateway, kernel, "suspended")
    assert not kube.pods(kernel)
    assert not node.live_pids(old)
    assert "deletionTimestamp" not in kube.get("namespaces", old["metadata"]["namespace"])["metadata"]

    reloaded = gateway.notebook(kernel)
    assert reloaded.result(reloaded.send("kernel_info_request")).reply["language_info"] == language
    for request in ("comm_info_request", "history_request", "inspect_request"):
        assert reloaded.result(reloaded.send(request)).reply["status"] == "ok"
    assert gateway.interrupt(kernel).status == 204
    assert (row(gateway, kernel)["state"], gateway.model(kernel)["execution_state"]) == ("suspended", "idle")

    codes = "never = 1", "seen = ['x' in dir(), 'never' in dir()]", "seen.append(2)", "seen"
    stopped, *others = map(notebook.result, [notebook.execute(code) for code in codes])
    assert (stopped.reply["ename"], stopped.notices[-1]) == ("KernelCulled", "state_lost")
    assert (others[-1].text, [each.stderr for each in others]) == ("[False, False, 2]", [""] * 3)
    assert history(gateway, kernel)[:2] == [("suspend", "culled"), ("wake", "woken")]

    await_state(gateway, kernel, "suspended")
    counted = [
        gateway.metrics()[name] - before[name] for name in ("eg_proxies_suspends_total", "eg_proxies_wakes_total")
    ]
    assert counted == [2, 1]
    assert "reason" not in gateway.model(kernel)
    assert gateway.delete(kernel).status == 204
    await_nothing_left(kernel)


def test_waiting_for_a_deadline_costs_no_api_call(make_gateway):
    gateway = make_gateway({"EG_PROXIES_ORPHAN_GRACE": "never"})
    kernel = gateway.start_kernel(gateway.spec("patient", cull_idle_timeout=8))
    notebook = gateway.notebook(kernel)
    notebook.run("pass")
    audit = gateway.audit()
    await_state(gateway, kernel, "suspended")
    assert next(call["verb"] for call in audit.calls() if call["verb"] != "watch") == "delete"


def test_a_wake_that_fails_says_why_and_can_be_tried_again(gateway, namespace):
    kernel = gateway.start_kernel(KERNEL_CULL_IDLE_TIMEOUT="1", KERNEL_NAMESPACE=namespace)
    notebook = gateway.notebook(kernel)
    await_state(gateway, kernel, "suspended")
    quota(namespace, pods="0")
    first, second = map(notebook.result, [notebook.execute("1"), notebook.execute("2")])
    assert (first.reply["ename"], "quota" in first.reply["evalue"]) == ("KernelStartFailed", True)
    assert second.reply["status"] == "aborted"
    quota(namespace, pods="1")
    again = notebook.run("3")
    assert (again.text, again.errors) == ("3", [])

    await_state(gateway, kernel, "suspended")
    wakes = history(gateway, kernel).count(("wake", "woken"))
    assert gateway.restart(kernel).status == 200
    assert history(gateway, kernel).count(("wake", "woken")) == wakes + 1


@pytest.mark.parametrize("action", ["suspend", "shutdown"])
def test_a_cell_that_meets_the_culler_is_never_lost(make_gateway, proxy, action):
    gateway = make_gateway(api_port=proxy.port)
    kernel = gateway.start_kernel(gateway.spec(action, cull_idle_timeout=2, idle_action=action))
    notebook = gateway.notebook(kernel)
    with never_two_pods(kernel) as count:
        with proxy.paused():  # so that the deletion cannot finish before the cell has come
            await_state(gateway, kernel, "stopping")
            cell = notebook.execute("1 + 1")
            notebook.wait_for("status", cell)
        notebook.wait_for("execute_result", cell, lambda content: content["data"]["text/plain"] == "2")
        until(lambda: count() == 2)


def test_a_silent_cell_is_busy_with_the_browser_closed(gateway):
    kernel = gateway.start_kernel(gateway.spec("brief", **BRIEF))
    notebook = gateway.notebook(kernel)
    cell = notebook.execute("import time; time.sleep(7); print('done')")
    notebook.wait_for("execute_input", cell)
    notebook.close()
    time.sleep(5)
    assert row(gateway, kernel)["kept_by"] == "a running cell"
    until(lambda: not row(gateway, kernel)["busy"])
    notebook.reconnect()
    assert notebook.result(cell).text == "done"
    await_gone(gateway, kernel)


def test_waiting_for_input_is_idle(gateway):
    kernel = gateway.start_kernel(gateway.spec("brief", **BRIEF))
    cell = gateway.notebook(kernel).run("input()")
    assert cell.errors[0]["ename"] == "KernelCulled"
    await_gone(gateway, kernel)
    assert history(gateway, kernel) == [("end", "culled")]
    await_nothing_left(kernel)


def test_widgets_are_activity_and_reloads_are_not(gateway):
    kernel = gateway.start_kernel(gateway.spec("brief", **BRIEF))
    notebook = gateway.notebook(kernel)
    for _ in range(12):
        notebook.send("comm_msg", {"comm_id": "slider", "data": {}})
        time.sleep(0.5)
    assert row(gateway, kernel)["state"] == "running"

    def reload():
        notebook.send("kernel_info_request")
        notebook.send("usage_request", channel="control")
        return gateway.model(kernel) is None

    notebook.reconnect()
    until(reload, every=0.3)


def test_max_age_ends_a_busy_kernel_which_is_then_forgotten(gateway):
    kernel = gateway.start_kernel(gateway.spec("mortal", max_age=3, suspend_timeout=1, save_variables=False))
    cell = gateway.notebook(kernel).run("import time; time.sleep(600)")
    assert (cell.reply["ename"], "3 s" in cell.reply["evalue"]) == ("KernelCulled", True)
    await_gone(gateway, kernel)
    assert history(gateway, kernel) == [("suspend", "culled"), ("forget", "culled")]
    await_nothing_left(kernel)


def test_cull_busy_culls_a_silent_cell(gateway):  # the gateway's own memory probes, one a second, must not keep it
    kernel = gateway.start_kernel(gateway.spec("strict", cull_idle_timeout=3, cull_busy=True, save_variables=False))
    assert gateway.notebook(kernel).run("import time; time.sleep(600)").errors[0]["ename"] == "KernelCulled"


def test_the_gateways_own_timeout_follows_idle_action_unless_a_kernel_has_one_of_ours(make_gateway):
    options = ["cull_idle_timeout=2", "cull_interval=1"]
    gateway = make_gateway(options=[f"--MappingKernelManager.{option}" for option in options])
    ours, ending = side_by_side(
        gateway.start_kernel,
        lambda: gateway.start_kernel(gateway.stock_spec("ending", MANAGED, idle_action="shutdown")),
    )
    switched = gateway.start_kernel(gateway.stock_spec("switched", MANAGED))
    with gateway.notebook(switched) as notebook:
        notebook.run("x = 42")
    await_gone(gateway, gateway.start_kernel("stock_python"))
    await_gone(gateway, ending)
    assert history(gateway, ending) == [("end", "culled")]
    await_state(gateway, switched, "suspended")
    assert (kube.pods(switched), gateway.notebook(switched).run("x").text) == ([], "42")
    assert history(gateway, switched)[-2:] == [("suspend", "culled"), ("wake", "woken")]
    assert row(gateway, ours)["idle"] > 2
    assert row(gateway, ours)["state"] == "running"


def test_a_sleeping_kernel_takes_no_place_needs_one_to_wake_and_has_a_limit_of_its_own(make_gateway):
    gateway = make_gateway({"EG_MAX_KERNELS_PER_USER": "1", "EG_PROXIES_MAX_SLEEPING_KERNELS_PER_USER": "2"})
    first = gateway.start_kernel()
    notebook = gateway.notebook(first)
    assert (notebook.run("x = 42; x").text, gateway.launch().status) == ("42", 403)
    sleep(gateway, first, notebook)

    second = gateway.start_kernel()
    assert (notebook.run("x").reply["status"], gateway.restart(first).status) == ("error", 500)
    assert (gateway.restart(second).status, kube.pods(first)) == (200, [])
    sleep(gateway, second, gateway.notebook(second))
    assert gateway.launch().status == 403
    assert gateway.delete(gateway.start_kernel("stock_python")).status == 204
    assert notebook.run("x").text == "42"
