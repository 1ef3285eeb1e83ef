"""What a person sees in JupyterLab. With SCREENSHOTS=docs, this also redraws the manual's picture."""

import os
from pathlib import Path

from eglab import kube
from eglab.gateway import MANAGER
from eglab.kernelspecs import set_display_name
from eglab.pools import await_pool, outcomes
from eglab.scenes import EAT_MEMORY, await_state, name_of, never_two_pods, row
from eglab.waiting import until
from playwright.sync_api import expect

from eg_proxies.messaging.notices import RESTARTED

ENDLESS = "print('began', flush=True); import time; time.sleep(600)"


def test_the_restart_button_brings_a_fresh_pod(gateway, jupyterlab):
    tab = jupyterlab.open()
    old = kube.pod(tab.kernel_id)
    assert tab.run("x = 6 * 7; x") == "42"
    with never_two_pods(tab.kernel_id):
        assert tab.restart() == 200
    tab.wait_for_status("Idle")
    new = name_of(kube.pod(tab.kernel_id))
    assert new != name_of(old)
    assert tab.run("import os; print('x' in dir(), os.environ['KERNEL_POD_NAME'])") == f"False {new}"

    tab.wait_for_output(cell := tab.execute(ENDLESS), "began")
    tab.interrupt()
    assert tab.error(cell) == "KeyboardInterrupt"

    tab.wait_for_output(cell := tab.execute(ENDLESS), "began")
    assert gateway.restart(tab.kernel_id).status == 200  # as from another tab
    tab.wait_for_output(cell, RESTARTED.text)
    until(lambda: "*" not in tab.prompts, what="the cell to end")


def test_out_of_memory_and_eviction_show_in_red_and_each_ends_one_cell(gateway, jupyterlab):
    spec = gateway.spec("small", memory_limit="300Mi", save_variables=False)
    set_display_name(gateway.kernels_dir / spec, "Python (300 MiB, sleeps after 1 h)")
    tab = jupyterlab.open(spec)
    cell = tab.execute(EAT_MEMORY)
    tab.wait_for_output(cell, "KernelOutOfMemory")
    assert "300Mi" in tab.red_output(cell)
    assert "restart" in tab.dismiss_dialog()
    tab.wait_for_status("Idle")
    assert tab.run("1 + 1") == "2"

    kube.evict(kube.pod(tab.kernel_id))
    tab.dismiss_dialog()
    tab.wait_for_status("Idle")
    cell = tab.execute("2 + 2")
    assert tab.error(cell) == "KernelEvicted"
    assert "evicted" in tab.red_output(cell) and tab.output(cell) == tab.red_output(cell)
    assert tab.run("2 + 2") == "4"
    if folder := os.environ.get("SCREENSHOTS"):
        tab.screenshot(Path(folder, "deaths.png"))

    # A shutdown must not bring up a dialog with the cause of an earlier death.
    kernel = tab.kernel_id
    assert not gateway.model(kernel).get("reason")
    tab.command("kernelmenu:shutdown")
    expect(tab.page.locator(".jp-Toolbar-kernelName")).to_have_text("No Kernel", timeout=60_000)
    until(lambda: not gateway.model(kernel), what="the kernel to go")
    assert tab.dialog == ""


def test_a_suspended_kernel_survives_a_reload_and_wakes_at_the_next_cell(gateway, jupyterlab):
    tab = jupyterlab.open(gateway.spec("sleepy", cull_idle_timeout=8))
    kernel = tab.kernel_id
    cell = tab.execute("x = 1")
    tab.wait_for_output(cell, "will be suspended")
    tab.reload()  # which saves the warning, where no message can rewrite it any more
    await_state(gateway, kernel, "suspended")

    tab.reload()
    tab.wait_for_status("Idle")
    assert all(line.startswith("As of ") for line in tab.output(cell).splitlines())
    assert (tab.kernel_id, row(gateway, kernel)["state"], kube.pods(kernel)) == (kernel, "suspended", [])
    output = tab.run("'x' in dir()")
    assert "was suspended because it was idle for 8 s" in output
    assert output.endswith("True")


def test_a_notebook_starts_restarts_and_wakes_on_pods_from_the_warm_pool(make_gateway, make_jupyterlab, namespace):
    gateway = make_gateway(options=[MANAGER], start=False)
    gateway.spec("pooled", namespace=namespace, warm_pool=3, memory_request="32Mi")
    gateway.account.grant_optional_role()
    await_pool(gateway.start(), 3)
    tab = make_jupyterlab(gateway).open("pooled")
    assert tab.run("import os; x = 1; print(os.environ['KERNEL_ID'])") == tab.kernel_id
    with never_two_pods(tab.kernel_id):
        assert tab.restart() == 200
    tab.wait_for_status("Idle")
    assert tab.run("y = 2; 'x' in dir()") == "False"
    tab.run("%kernel sleep")
    await_state(gateway, tab.kernel_id, "suspended")
    assert tab.run("y * 21").endswith("42")
    assert outcomes(gateway) == {"hit": 3}
