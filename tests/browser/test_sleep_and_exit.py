"""What a person sees in JupyterLab when the kernel sleeps, wakes or exits."""

import threading
from contextlib import contextmanager

import pytest
from eglab import kube
from eglab.kernelspecs import IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE, PYTHON_IMAGE
from eglab.scenes import EAT_MEMORY, await_state, never_two_pods, row
from eglab.waiting import until
from playwright.sync_api import expect

WARNING = "will be suspended"
ASLEEP = "asleep since"
WOKEN = "was suspended because it was idle for"
SOON = 15  # seconds, for what needs no new pod

# Only the kernel can change the label, so it shows that a message went there and back.
SLIDER = """import ipywidgets
slider, label = ipywidgets.IntSlider(), ipywidgets.Label('unmoved')
slider.observe(lambda change: setattr(label, 'value', f'the kernel saw {change.new}'), 'value')
ipywidgets.VBox([slider, label])"""
TWO_LINES = "a = 6\nprint(a * 7)"

on_both_ipykernels = pytest.mark.parametrize(
    "image", [IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE], ids=["ipykernel6", "ipykernel7"]
)


@pytest.fixture
def open_sleepy(gateway, jupyterlab):
    def open_tab(image=PYTHON_IMAGE, **settings):
        settings = {"cull_idle_timeout": 3, "cull_warning": 0} | settings
        return jupyterlab.open(gateway.spec("sleepy", image_name=image, **settings))

    return open_tab


@contextmanager
def kept_awake(gateway, kernel):
    """Another client runs cells meanwhile, so that a slow browser cannot lose a race with the short idle timeout."""
    done = threading.Event()

    def run_cells():
        while not done.wait(0.5):
            notebook.execute("pass", store_history=False)

    with gateway.notebook(kernel) as notebook:
        notebook.wait_for("execute_reply", notebook.execute("pass", store_history=False))
        thread = threading.Thread(target=run_cells)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def await_sleep(gateway, kernel):
    await_state(gateway, kernel, "suspended")
    until(lambda: not kube.pods(kernel), what="the pod to go")


def debugged_cell(tab):
    """It is written first. A second after an edit, the debugger sends a cell's breakpoints, which may undo a click."""
    cell = tab.write(TWO_LINES)
    tab.start_debugger()
    return cell


def set_breakpoint(tab, cell):
    tab.click_gutter(cell, 2)
    until(lambda: tab.breakpoints or not tab.debugger_on, 30, "a breakpoint, or the debugger to show as off")


def check_stops_or_shows_as_off(tab, cell):
    tab.press(cell, "Shift+Enter")
    until(lambda: tab.paused or tab.output(cell).endswith("42"), what="the cell to stop or to end")
    assert tab.paused or not tab.debugger_on, "The debugger shows as on, and ran past the breakpoint"
    assert tab.dialog == ""
    if tab.paused:
        tab.command("debugger:continue")
    assert WOKEN in tab.wait_for_output(cell, "42")


@on_both_ipykernels
def test_a_breakpoint_set_before_a_sleep_stops_unless_the_debugger_shows_as_off(gateway, open_sleepy, image):
    tab = open_sleepy(image)
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        set_breakpoint(tab, cell := debugged_cell(tab))
        tab.press(cell, "Shift+Enter")
        until(lambda: tab.paused, what="the first pod to stop at the breakpoint")
        tab.command("debugger:continue")
        tab.wait_for_output(cell, "42")
        tab.command("notebook:clear-all-cell-outputs")
    await_sleep(gateway, kernel)
    check_stops_or_shows_as_off(tab, cell)


def test_a_breakpoint_set_during_a_sleep_stops_unless_the_debugger_shows_as_off(gateway, open_sleepy):
    tab = open_sleepy(IPYKERNEL_6_IMAGE)
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        cell = debugged_cell(tab)
    await_sleep(gateway, kernel)
    set_breakpoint(tab, cell)
    check_stops_or_shows_as_off(tab, cell)


def test_shutting_down_after_a_recovery_does_not_bring_up_the_old_cause(gateway, jupyterlab):
    tab = jupyterlab.open(gateway.spec("small", memory_limit="300Mi"))
    kernel = tab.kernel_id
    tab.wait_for_output(tab.execute(EAT_MEMORY), "KernelOutOfMemory")
    tab.dismiss_dialog()
    tab.wait_for_status("Idle")
    assert tab.run("1 + 1") == "2"
    reason = gateway.model(kernel).get("reason")

    tab.command("kernelmenu:shutdown")
    expect(tab.page.locator(".jp-Toolbar-kernelName")).to_have_text("No Kernel", timeout=60_000)
    until(lambda: not gateway.model(kernel), what="the kernel to go")
    assert (tab.dialog, reason or "") == ("", "")


def test_the_notice_of_a_wake_outlasts_clear_output(gateway, open_sleepy):
    tab = open_sleepy()
    await_sleep(gateway, tab.kernel_id)
    progress = "from IPython.display import clear_output\nfor n in range(4): clear_output(wait=n > 1); print('step', n)"
    cell = tab.execute(progress)
    tab.wait_for_output(cell, "step 3")
    tab.result(cell)
    output = tab.wait_for_output(cell, WOKEN, SOON)
    assert (output.count(WOKEN), "step 3" in output, "step 2" in output) == (1, True, False)


def test_a_prompt_that_was_left_until_the_kernel_slept_blocks_no_cell(gateway, open_sleepy):
    tab = open_sleepy(cull_idle_timeout=8, cull_warning=4)
    kernel = tab.kernel_id
    prompt = tab.under(asking := tab.execute("input('Your name: ')")).locator(".jp-Stdin-input")
    prompt.wait_for()
    tab.wait_for_output(asking, "Answer its prompt to keep it")
    await_sleep(gateway, kernel)
    tab.wait_for_status("Idle")

    cell = tab.execute("6 * 7")
    until(lambda: tab.dialog or tab.output(cell).endswith("42"), what="the cell to run or to be refused")
    assert (tab.dialog, prompt.count()) == ("", 0)


def test_a_console_and_a_notebook_are_each_told_of_a_sleep_once(gateway, open_sleepy):
    tab = open_sleepy()
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        console = tab.open_console()
        console.run("1")
        tab.run("2")
    await_sleep(gateway, kernel)

    with never_two_pods(kernel) as pods:
        assert WOKEN in console.run("3")
        with kept_awake(gateway, kernel):
            assert WOKEN in tab.wait_for_output(tab.execute("6 * 7"), "42")
            again = console.run("4"), tab.run("5")
        # On a stalled machine the kernel may have slept a second time, which is rightly told too.
        assert again == ("4", "5") or pods() > 1


def test_a_tooltip_says_that_the_kernel_is_asleep_and_wakes_nothing(gateway, open_sleepy):
    tab = open_sleepy()
    kernel, tooltip = tab.kernel_id, tab.page.locator(".jp-Tooltip")
    with kept_awake(gateway, kernel):
        cell = tab.write("divmod")
        tab.press(cell, "Shift+Tab")
        expect(tooltip).to_contain_text("Signature", timeout=60_000)
        tab.press(cell, "Escape")
    await_sleep(gateway, kernel)

    tab.press(cell, "Shift+Tab")
    expect(tooltip).to_contain_text("asleep", timeout=SOON * 1000)
    assert (row(gateway, kernel)["state"], kube.pods(kernel)) == ("suspended", [])


def test_tab_wakes_the_kernel_and_the_next_cell_is_still_told(gateway, open_sleepy):
    tab = open_sleepy()
    kernel = tab.kernel_id
    await_sleep(gateway, kernel)
    reason = gateway.model(kernel).get("reason")

    with tab.page.expect_console_message(lambda message: message.text == "complete_request"):
        tab.page.evaluate(
            "jupyterapp.shell.currentWidget.sessionContext.session.anyMessage"
            ".connect((_, {msg}) => console.log(msg.header.msg_type))"
        )
        tab.press(tab.write("divm"), "Tab")
    until(lambda: kube.pods(kernel), SOON, "Tab to wake the kernel")
    assert WOKEN in tab.run("6 * 7")
    assert not reason


@on_both_ipykernels
def test_moving_a_widget_while_asleep_says_so_and_wakes_nothing(gateway, open_sleepy, image):
    tab = open_sleepy(image)
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        slider = tab.execute(SLIDER)
        tab.move_slider(slider)
        tab.wait_for_output(slider, "the kernel saw 1")
        last = tab.execute("6 * 7")
        tab.result(last)
    await_sleep(gateway, kernel)

    tab.move_slider(slider)
    tab.move_slider(slider)
    assert tab.wait_for_output(last, ASLEEP, SOON).count(ASLEEP) == 1
    assert (row(gateway, kernel)["state"], kube.pods(kernel)) == ("suspended", [])


@on_both_ipykernels
def test_widgets_made_after_a_wake_respond(gateway, open_sleepy, image):
    tab = open_sleepy(image)
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        before = tab.execute(SLIDER)
        tab.move_slider(before)
        tab.wait_for_output(before, "the kernel saw 1")
    await_sleep(gateway, kernel)

    after = tab.execute(SLIDER)
    with kept_awake(gateway, kernel):
        tab.move_slider(after)
        tab.wait_for_output(after, "the kernel saw 1", SOON)
    assert tab.dialog == ""


@on_both_ipykernels
def test_the_cell_after_exit_runs_in_a_fresh_kernel(gateway, jupyterlab, image):
    tab = jupyterlab.open(gateway.spec("exiting", image_name=image))
    tab.run("x = 1")
    with never_two_pods(tab.kernel_id):
        exiting = tab.execute("exit()")
        expect(tab.page.locator(".jp-InputPrompt").nth(exiting)).to_have_text("[2]:", timeout=60_000)
        cell = tab.execute("print('x is', 'kept' if 'x' in dir() else 'gone')")
        output = tab.wait_for_output(cell, "x is gone", 30)
    assert ("asked to exit" in output, tab.dialog) == (True, "")
    tab.wait_for_status("Idle")


def test_the_warning_turns_into_asleep_and_goes_at_the_next_cell(gateway, jupyterlab, open_sleepy):
    tab = open_sleepy(cull_idle_timeout=8, cull_warning=4)
    kernel = tab.kernel_id
    first = tab.execute("x = 1")
    tab.wait_for_output(first, WARNING)
    await_sleep(gateway, kernel)
    assert WARNING not in tab.wait_for_output(first, ASLEEP, SOON)
    assert WARNING not in (jupyterlab.folder / tab.save()).read_text()

    second = tab.execute("6 * 7")
    assert WOKEN in tab.wait_for_output(second, "42")
    assert ASLEEP not in tab.output(first)


def test_the_warning_goes_when_another_client_moves_the_deadline(gateway, jupyterlab, open_sleepy):
    tab = open_sleepy(cull_idle_timeout=8, cull_warning=4)
    kernel = tab.kernel_id
    cell = tab.execute("x = 1")
    tab.wait_for_output(cell, WARNING)
    with kept_awake(gateway, kernel):
        expect(tab.under(cell)).not_to_contain_text(WARNING, timeout=SOON * 1000)
        assert WARNING not in (jupyterlab.folder / tab.save()).read_text()
