"""What a person sees in JupyterLab when an operator suspends or stops their kernel, or stops their gateway."""

import pytest
from eglab import kube
from eglab.gateway import MANAGER
from eglab.waiting import until
from playwright.sync_api import expect

from eg_proxies.messaging.notices import GATEWAY_STOPPED, Outlook

MESSAGE = "<b>Back</b> at **3**, 100%"
SUSPENDED = f"An operator suspended this kernel: {MESSAGE}."
STOPPED = f"An operator shut this kernel down: {MESSAGE}."


@pytest.fixture
def gateway(make_gateway):
    return make_gateway({"EG_PROXIES_ADMIN_TOKEN": "an-operators-own-token"}, [MANAGER])


def test_the_message_shows_at_once_or_under_the_next_cell_and_its_next_step_works(gateway, jupyterlab):
    tab = jupyterlab.open()

    def act(command):
        done = gateway.cli(command, tab.kernel_id, "--yes", "--message", MESSAGE, "--url", gateway.url)
        assert done.returncode == 0, done.stdout + done.stderr

    def reload():
        """The new page has run no cell, so no line can be shown under one."""
        tab.reload()
        tab.wait_for_status("Idle")

    def check_cell_is_refused():
        cell = tab.execute("kept")
        assert tab.error(cell) == "KernelStopped"
        shown = tab.red_output(cell)
        assert STOPPED in shown and "are gone" in shown and Outlook.ENDED.value in shown

    tab.result(last := tab.execute("kept = 42"))
    act("suspend")
    assert "Run any cell to wake it" in tab.wait_for_output(last, SUSPENDED)
    shown = tab.result(woken := tab.execute("kept"))
    assert SUSPENDED in shown and shown.endswith("42")
    assert (tab.output(last), tab.dialog) == ("", "")

    stopped = tab.kernel_id
    act("stop")
    assert Outlook.ENDED.value in tab.wait_for_output(woken, STOPPED)
    assert not kube.pods(stopped)
    check_cell_is_refused()
    check_cell_is_refused()
    tab.change_kernel("python_managed")
    assert tab.run("kept = 7; kept") == "7"
    until(lambda: not gateway.model(stopped), what="the stopped kernel to leave the list")

    reload()
    act("suspend")
    shown = tab.result(woken := tab.execute("kept"))
    assert SUSPENDED in shown and shown.endswith("7")

    act("suspend")
    reload()
    assert f": {SUSPENDED}" in tab.output(woken).partition("\n7\nAs of ")[2], "the file keeps the line, with its time"
    act("stop")
    check_cell_is_refused()
    assert ("*" in tab.prompts, tab.dialog) == (False, "")

    tab.restart()  # which cannot bring it back, and must not leave the page waiting for that
    expect(tab.page.locator(".jp-Toolbar-kernelName")).to_have_text("No Kernel", timeout=60_000)
    tab.change_kernel("python_managed")
    assert tab.run("'kept' in dir()") == "False"


def test_a_gateway_that_cannot_keep_its_kernels_tells_an_idle_notebook_and_a_sleeping_one(gateway, jupyterlab):
    idle, sleeping = jupyterlab.open(), jupyterlab.open()
    cells = {tab: tab.execute("kept = 42") for tab in (idle, sleeping)}
    for tab, cell in cells.items():
        tab.result(cell)
    assert gateway.cli("suspend", sleeping.kernel_id, "--yes", "--url", gateway.url).returncode == 0
    sleeping.wait_for_output(cells[sleeping], "Run any cell to wake it")

    assert gateway.stop() == 0
    for tab, cell in cells.items():
        shown = tab.wait_for_output(cell, GATEWAY_STOPPED.message)
        assert "are gone" in shown and Outlook.ENDED.value in shown and "wake" not in shown
