"""Variables that outlast a pod. tests/unit/saves has each kind of value."""

import pytest
from eglab import kube, node
from eglab.kernelspecs import BARE_IMAGE, IPYKERNEL_7_IMAGE, SCIENCE_IMAGE
from eglab.ledger import Ledger
from eglab.scenes import await_state, history, name_of, never_two_pods, place_of, row, saves, sleep
from eglab.waiting import until

LONG_CELL = "import time; step = 1; print(flush=True); time.sleep(600)"
# Its saving, or its loading, waits for a file that the test makes.
GATED = """import os, time
def gate():
    while not os.path.exists('/tmp/go'): time.sleep(0.01)
    return 1
class Slow:
    def __reduce__(self): return {}
slow = Slow()"""
SLOW_TO_SAVE, SLOW_TO_LOAD = GATED.format("int, (gate(),)"), GATED.format("gate, ()")
GREEDY = """class Greedy:
    def __reduce__(self): return int, (len(b'x' * 2**28),)
greedy = Greedy()"""
SCIENCE = """import io, numpy as np, pandas as pd, matplotlib.pyplot as plt
from sklearn.linear_model import LinearRegression
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
frame = pd.DataFrame({'x': np.arange(50.), 'name': list('ab') * 25}); frame['y'] = 3 * frame.x
groups = frame.groupby('name')
model = make_pipeline(FunctionTransformer(lambda x: x * scale), LinearRegression())
scale = 1; model.fit(frame[['x']], frame.y)
forest = RandomForestRegressor(5).fit(frame[['x']], frame.y); guess = forest.predict(frame[['x']])
figure, axes = plt.subplots(); [line] = axes.plot(frame.x, frame.y)
grid = np.zeros((3, 3)); corner = grid[:2, :2]"""


def opened(gateway, code, **settings):
    kernel = gateway.start_kernel(gateway.spec("saving", **settings))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


def sleep_by_force(kernel, notebook, cause, *names):
    """`%kernel sleep` must refuse and keep the pod, and go ahead with `force`. A refusal ends at its first name."""
    pod = name_of(kube.pod(kernel))
    refused = notebook.run("%kernel sleep")
    assert (refused.reply["status"], refused.notices[-1], name_of(kube.pod(kernel))) == ("error", "kept_awake", pod)
    forced = notebook.run("%kernel sleep force")
    assert (forced.reply["status"], forced.notices[-1]) == ("ok", "state_lost")
    assert cause in refused.reply["evalue"] and any(name in refused.reply["evalue"] for name in names)
    assert [fact for fact in (cause, *names) if fact not in forced.text] == []
    until(lambda: not kube.pods(kernel), what="the pod to go")


@pytest.mark.parametrize("image", [BARE_IMAGE, IPYKERNEL_7_IMAGE])
def test_an_idle_kernel_wakes_with_its_work_in_an_image_that_has_nothing_for_it(gateway, image):
    code = """import os, socket, sys, os.path as osp
os.mkdir('/tmp/work'); os.chdir('/tmp/work'); sys.path.append('/mine'); os.environ['STAGE'] = 'two'
rate = 1; conn = socket.socket(); rows = (n for n in [7, 7]); assert next(rows)
def fee(): return rate
first = second = []
names = {name for name in globals() if name[0] != '_'} - {'conn', 'rows'} | {'names'}"""
    kernel, notebook = opened(gateway, code, image_name=image, cull_idle_timeout=2)
    await_state(gateway, kernel, "suspended")
    [file] = saves(gateway)
    assert (kube.pods(kernel), file.stat().st_mode & 0o777) == ([], 0o600)

    cell = notebook.run(
        "assert {name for name in globals() if name[0] != '_'} == names\n"
        "assert not [name for name in sys.modules if 'cloudpickle' in name or 'eg_proxies' in name]\n"
        "assert os.environ['KERNEL_POD_NAME'] == socket.gethostname()\n"
        "rate = 2; print(fee(), first is second, os.getcwd(), sys.path[-1], os.environ['STAGE'], osp.sep)"
    )
    assert (cell.text, cell.reply["execution_count"]) == ("2 True /tmp/work /mine two /", 2)
    assert ("state_kept" in cell.notices, "conn" in cell.stderr, "rows" in cell.stderr) == (True, True, True)
    until(lambda: not file.exists(), what="the restored save to be deleted")


def test_frames_models_and_figures_come_back(gateway):
    kernel, notebook = opened(gateway, SCIENCE, image_name=SCIENCE_IMAGE)
    for _ in range(2):  # what has been restored can be saved again
        sleep(gateway, kernel, notebook)
        cell = notebook.run("""scale = 2; corner[0, 0] += 1
assert round(model.predict(frame[['x']])[1]) == 6 and (forest.predict(frame[['x']]) == guess).all()
assert groups.y.sum().sum() == frame.y.sum() == 3675 and grid[0, 0] == corner[0, 0] > 0
assert figure.axes == [axes] and line.axes is axes
figure.savefig(io.BytesIO())""")
        assert (cell.errors, "state_kept" in cell.notices, "15 variables" in cell.stderr) == ([], True, True)


def test_a_kernel_at_four_fifths_of_its_limit_survives_its_own_save(gateway):
    code = """import numpy as np, psutil
arrays = []
while psutil.Process().memory_info().rss < 0.8 * 600 * 2**20: arrays.append(np.ones(2**20))
dates = arrays.pop().view('M8[s]'); rows = arrays[0][::2]; count = len(arrays)"""
    kernel, notebook = opened(gateway, code, image_name=SCIENCE_IMAGE, memory_limit="600Mi")
    sleep(gateway, kernel, notebook)
    cell = notebook.run("print(count > 40, sum(each.sum() for each in arrays) == count * 2**20, len(dates), len(rows))")
    assert (cell.text, "state_kept" in cell.notices) == (f"True True {2**20} {2**19}", True)


def test_values_whose_saving_needs_more_memory_than_is_left_keep_the_pod(gateway):
    code = f"words = [str(n) for n in range(3 * 10**6)]; small = 1\n{GREEDY}"
    kernel, notebook = opened(gateway, code, memory_limit="340Mi")
    sleep_by_force(kernel, notebook, "memory", "greedy")
    assert notebook.run("small, len(words)").text == "(1, 3000000)"


def test_with_the_optional_role_such_a_save_is_lent_the_memory(resizing):
    with Ledger() as ledger:
        kernel, notebook = opened(resizing, GREEDY, memory_limit="256Mi")
        sleep(resizing, kernel, notebook)
        assert notebook.run("greedy").text == str(2**28)
        assert ledger.pods(kernel)[0]["spec"]["containers"][0]["resources"]["limits"]["memory"] == "512Mi"
    assert node.memory_limit(kube.pod(kernel)) == 256 * 2**20


def test_many_instances_come_back_and_one_whose_module_is_missing_can_be_restored_later(gateway):
    write_module = "import pathlib; pathlib.Path('helper.py').write_text('class Model: pass');"
    code = f"""{write_module}
import helper; model = helper.Model(); model.auc = 0.9
class Row:
    def __init__(self, i): self.i = i
rows = [Row(i) for i in range(20000)]"""
    kernel, notebook = opened(gateway, code, save_files=False)
    sleep(gateway, kernel, notebook)
    cell = notebook.run("print(len(rows), rows[-1].i, 'model' in dir()); rows = 'newer'")
    assert (cell.text, "state_left_over" in cell.notices, "model" in cell.stderr) == ("20000 19999 False", True, True)
    assert (notebook.run("%kernel restore").reply["status"], len(saves(gateway))) == ("error", 1)
    notebook.run(write_module)
    cell = notebook.run("%kernel restore\nprint(model.auc, rows)")
    assert (cell.notices[-1], cell.text.splitlines()[-1]) == ("restored", "0.9 newer")
    until(lambda: not saves(gateway), what="the save to be deleted")


def test_a_value_whose_loading_kills_the_kernel_gets_one_try_and_stays_saved(gateway):
    kernel, notebook = opened(gateway, GATED.format("os._exit, (1,)"))
    sleep(gateway, kernel, notebook)
    with never_two_pods(kernel) as pods:
        stopped = notebook.run("ran = 1")
        assert (stopped.reply["status"], stopped.notices[-1]) == ("error", "state_lost")
        assert (notebook.run("{'slow', 'gate', 'ran'} & set(dir())").text, pods()) == ("set()", 2)
    assert ("%kernel restore" in stopped.reply["evalue"], len(saves(gateway))) == (True, 1)


def test_a_value_whose_loading_freezes_the_kernel_fails_the_wake_and_stays_saved_until_a_restart(gateway):
    kernel, notebook = opened(gateway, GATED.format("eval, ('sum(range(10**15))',)"), save_timeout=4)
    sleep(gateway, kernel, notebook)
    with never_two_pods(kernel):
        cell = notebook.run("slow")
        assert (cell.reply["ename"], cell.notices[-1], len(saves(gateway))) == ("KernelStartFailed", "start_failed", 1)
        assert gateway.restart(kernel).status == 200
    assert notebook.run("'gate' in dir()").text == "False"
    until(lambda: not saves(gateway), what="the save to be deleted")


def test_a_cell_during_an_idle_kernels_save_keeps_its_pod(gateway):
    kernel, notebook = opened(
        gateway, f"{SLOW_TO_SAVE}\nrows = (n for n in [7, 7]); assert next(rows)", cull_idle_timeout=2
    )
    pod = name_of(kube.pod(kernel))
    notebook.wait_for_notice("saving")
    assert row(gateway, kernel)["state"] == "saving"
    cell = notebook.run("del slow; next(rows)")
    assert (cell.text, cell.stderr, name_of(kube.pod(kernel))) == ("7", "", pod)


@pytest.mark.parametrize(("code", "state"), [(SLOW_TO_SAVE, "saving"), (SLOW_TO_LOAD, "restoring")])
def test_cells_during_a_save_or_a_restore_run_once_and_in_order(gateway, code, state):
    kernel, notebook = opened(gateway, f"{code}\nlog = []")
    notebook.execute("%kernel sleep")
    cells = [notebook.execute("log.append(1)")]
    await_state(gateway, kernel, state)
    cells += [notebook.execute("log.append(2)"), notebook.execute("log")]
    notebook.wait_for_notice(state)
    node.touch(kube.pod(kernel), "/tmp/go")
    assert [notebook.result(cell).text for cell in cells] == ["", "", "[1, 2]"]


@pytest.mark.parametrize("moment", ["saving", "restoring"])
def test_the_restart_button_always_gives_an_empty_kernel_and_aborts_the_cells_that_wait(gateway, moment):
    kernel, notebook = opened(gateway, SLOW_TO_SAVE if moment == "saving" else SLOW_TO_LOAD, save_timeout="1h")
    notebook.execute("%kernel sleep")
    waiting = [notebook.execute("gate = 1") for _ in range(3)]
    await_state(gateway, kernel, moment)
    assert gateway.restart(kernel).status == 200
    assert [notebook.result(cell).reply["status"] for cell in waiting] == ["aborted"] * len(waiting)
    cell = notebook.run("'gate' in globals()")
    assert (cell.text, cell.stderr) == ("False", "")
    until(lambda: not saves(gateway), what="the save to be deleted")


def test_an_interrupted_restore_keeps_the_save_and_a_delete_removes_it(gateway):
    kernel, notebook = opened(gateway, SLOW_TO_LOAD)
    sleep(gateway, kernel, notebook)
    cell = notebook.execute("slow")
    await_state(gateway, kernel, "restoring")
    assert gateway.interrupt(kernel).status == 204
    assert notebook.result(cell).errors[0]["ename"] == "KeyboardInterrupt"
    await_state(gateway, kernel, "suspended")
    assert "3 variables" in notebook.run("%kernel").text and saves(gateway)
    assert gateway.delete(kernel).status == 204
    until(lambda: not saves(gateway), what="the save to be deleted")


def test_at_its_maximum_age_a_running_cell_is_told_and_interrupted(gateway):
    _, notebook = opened(gateway, "pass", max_age=4)
    cell = notebook.run(LONG_CELL)
    assert "interrupting" in cell.notices
    assert [error["ename"] for error in cell.errors] == ["KeyboardInterrupt"]
    assert notebook.run("step").text == "1"


def test_a_drain_interrupts_the_cell_and_saves_the_kernel(gateway):
    kernel, notebook = opened(gateway, "pass")
    notebook.wait_for("stream", running := notebook.execute(LONG_CELL))
    with never_two_pods(kernel):
        kube.evict(kube.pod(kernel))
        until(lambda: history(gateway, kernel))
        cell = notebook.run("step")
    assert (cell.text, cell.errors, history(gateway, kernel)) == ("1", [], [("end", "evicted")])
    assert "state_kept" in cell.notices and "evicted" in cell.stderr
    assert "interrupting" in notebook.result(running).notices
    assert not [each for each in notebook.messages if each["content"].get("execution_state") == "restarting"]


def test_a_stop_that_the_api_server_does_not_show_is_reported_by_the_pod(gateway):
    """The kubelet stops a pod past its deadline as it does when a spot node shuts down: with no word beforehand."""
    kernel, notebook = opened(gateway, "step = 1")
    kube.patch("pods", *place_of(kube.pod(kernel)), {"spec": {"activeDeadlineSeconds": 1}})
    until(lambda: history(gateway, kernel), 120)
    cell = notebook.run("step")
    assert (cell.text, "state_kept" in cell.notices, "node" in cell.stderr) == ("1", True, True)


def test_a_cell_that_will_not_stop_loses_the_variables_within_the_grace_period(gateway):
    overrides = {"spec": {"terminationGracePeriodSeconds": 8}}
    kernel, notebook = opened(gateway, "import signal", pod_overrides=overrides)
    notebook.wait_for("stream", running := notebook.execute(f"signal.signal(2, signal.SIG_IGN); {LONG_CELL}"))
    kube.evict(kube.pod(kernel))
    cell = notebook.result(running)
    assert (cell.reply["ename"], cell.notices[0], cell.notices[-1]) == ("KernelEvicted", "interrupting", "state_lost")


def test_a_death_with_no_warning_never_brings_older_variables_back(gateway):
    kernel, notebook = opened(gateway, "step = 1")
    sleep(gateway, kernel, notebook)
    assert notebook.run("step = 2; import os; os._exit(1)").notices[-1] == "state_lost"
    assert notebook.run("'step' in globals()").text == "False"
