"""What a person sees in JupyterLab when the kernel sleeps, wakes or exits."""

import re
import threading
from contextlib import contextmanager

import pytest
from eglab import kube
from eglab.kernelspecs import IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE, PYTHON_IMAGE
from eglab.scenes import await_state, never_two_pods, row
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
INTERACT = "ipywidgets.interact(lambda x=2: f'square {x * x}', x=(0, 10));"
DEAD = "no longer work"
GREYED_SLIDER = ".jupyter-widgets-disconnected .noUi-target[disabled]"
# It changes the page's own model, as a message from the kernel would, and sends nothing.
ENABLE_SLIDER = """async cell => {
    const output = jupyterapp.shell.currentWidget.content.widgets[cell].outputArea.widgets[0].widgets[1];
    const id = jupyterapp.shell.currentWidget.model.cells.get(cell).outputs.get(0).data;
    const manager = await output._manager.promise;
    const box = await manager.get_model(id['application/vnd.jupyter.widget-view+json'].model_id);
    box.get('children')[0].set_state({disabled: false, _dom_classes: []});
}"""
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


def use_as_if_the_sleep_was_missed(tab, cell):
    """Move the slider of an `interact` in a page that was offline as the pod ended. It must be disabled again."""
    tab.page.evaluate(ENABLE_SLIDER, cell)
    expect(tab.under(cell).locator(GREYED_SLIDER)).to_have_count(0)
    tab.move_slider(cell)
    expect(tab.under(cell).locator(GREYED_SLIDER)).to_be_visible()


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


def test_the_warning_goes_when_the_deadline_moves_and_otherwise_turns_into_asleep(gateway, jupyterlab, open_sleepy):
    tab = open_sleepy(cull_idle_timeout=8, cull_warning=4)
    kernel = tab.kernel_id
    first = tab.execute("x = 1")
    tab.wait_for_output(first, WARNING)
    with kept_awake(gateway, kernel):
        expect(tab.under(first)).not_to_contain_text(WARNING, timeout=SOON * 1000)
        assert WARNING not in (jupyterlab.folder / tab.save()).read_text()

    second = tab.execute("x = 2")
    tab.wait_for_output(second, WARNING)
    await_sleep(gateway, kernel)
    assert WARNING not in tab.wait_for_output(second, ASLEEP, SOON)
    assert WARNING not in (jupyterlab.folder / tab.save()).read_text()

    # The cell that wakes it leaves a prompt open until the next sleep, which must block no cell.
    prompt = tab.under(asking := tab.execute("input('Your name: ')")).locator(".jp-Stdin-input")
    prompt.wait_for()
    assert WOKEN in tab.wait_for_output(asking, "Answer its prompt to keep it")
    assert ASLEEP not in tab.output(second)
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


def test_a_tooltip_wakes_nothing_and_tab_does_and_the_next_cell_is_told_though_it_clears_itself(gateway, open_sleepy):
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
    assert not gateway.model(kernel).get("reason")
    tab.press(cell, "Escape")

    with tab.page.expect_console_message(lambda message: message.text == "complete_request"):
        tab.page.evaluate(
            "jupyterapp.shell.currentWidget.sessionContext.session.anyMessage"
            ".connect((_, {msg}) => console.log(msg.header.msg_type))"
        )
        tab.press(tab.write("divm"), "Tab")
    until(lambda: kube.pods(kernel), SOON, "Tab to wake the kernel")

    progress = "from IPython.display import clear_output\nfor n in range(4): clear_output(wait=n > 1); print('step', n)"
    cell = tab.execute(progress)
    tab.wait_for_output(cell, "step 3")
    tab.result(cell)
    output = tab.wait_for_output(cell, WOKEN, SOON)
    assert (output.count(WOKEN), "step 3" in output, "step 2" in output) == (1, True, False)


@on_both_ipykernels
def test_old_widgets_show_as_dead_a_new_one_responds_and_exit_gives_a_fresh_kernel(gateway, open_sleepy, image):
    tab = open_sleepy(image)
    kernel = tab.kernel_id
    with kept_awake(gateway, kernel):
        before = tab.execute(SLIDER)
        tab.move_slider(before)
        tab.wait_for_output(before, "the kernel saw 1")
        tab.wait_for_output(interact := tab.execute(INTERACT), "square 4")
        last = tab.execute("x = 1")
        tab.result(last)
    await_sleep(gateway, kernel)
    for cell in (before, interact):
        expect(tab.under(cell).locator(GREYED_SLIDER)).to_be_visible()
    tab.move_slider(interact)
    expect(tab.under(interact)).to_have_text("x2'square 4'")

    use_as_if_the_sleep_was_missed(tab, interact)
    assert tab.wait_for_output(last, ASLEEP, SOON).count(ASLEEP) == tab.wait_for_output(last, DEAD).count(DEAD) == 1
    assert (row(gateway, kernel)["state"], kube.pods(kernel)) == ("suspended", [])

    after = tab.execute(f"%kernel idle 1h\n{SLIDER}")
    tab.move_slider(after)
    shown = tab.wait_for_output(after, "the kernel saw 1", SOON)
    assert ("widget IntSlider x" in shown, DEAD in shown, DEAD in tab.output(last)) == (True, False, False)
    use_as_if_the_sleep_was_missed(tab, interact)
    tab.wait_for_output(after, DEAD, SOON)

    with never_two_pods(kernel):
        exiting = tab.execute("exit()")
        expect(tab.page.locator(".jp-InputPrompt").nth(exiting)).to_have_text(re.compile(r"\d"), timeout=60_000)
        cell = tab.execute("print('x is', 'kept' if 'x' in dir() else 'gone')")
        output = tab.wait_for_output(cell, "x is gone", 30)
    assert ("asked to exit" in output, tab.dialog) == (True, "")
    tab.wait_for_status("Idle")
