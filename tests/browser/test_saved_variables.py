"""What a person sees in JupyterLab when their variables are saved, and when they use `%kernel`."""

from eglab import kube
from eglab.kernelspecs import SCIENCE_IMAGE
from eglab.scenes import await_state
from eglab.waiting import until

WORK = """import socket, pandas as pd, matplotlib.pyplot as plt
frame = pd.DataFrame({'x': range(9)}); conn = socket.socket()
with open('/dev/null') as f: pass
figure, axes = plt.subplots(); axes.plot(frame.x);"""
SLOW = "import time\nclass Slow:\n def __reduce__(self): return time.sleep, (4,)\nslow = Slow()"


def test_work_survives_a_sleep_and_a_drain_and_the_restart_button_empties_it(gateway, jupyterlab):
    tab = jupyterlab.open(gateway.spec("science", image_name=SCIENCE_IMAGE))
    tab.run(WORK)
    tab.run(SLOW)
    assert "These cannot be saved: conn (a socket)." in tab.run("%kernel")
    refused = tab.execute("%kernel memory 64Gi")
    tab.wait_for_output(refused, "above max_memory_limit, 8Gi")
    assert tab.red_output(refused)
    assert tab.error(tab.execute("%kernel idle 5")) == "KernelCommandError"

    last = tab.execute("%kernel idle 2s")
    await_state(gateway, tab.kernel_id, "suspended")
    tab.wait_for_output(last, "Saved 5 variables")
    cell = tab.execute("print(frame.x.sum()); figure")
    tab.wait_for_output(cell, "Restoring variables: ")
    shown = tab.result(cell)
    assert "Restored 5 variables" in shown and "36" in shown and "Restoring" not in shown
    tab.under(cell).locator("img").wait_for()

    tab.run("%kernel idle 1h")
    tab.restart()
    assert "Running in pod" in tab.run("%kernel")  # which gets a number, though this pod has run no cell
    assert tab.run("'frame' in globals()") == "False"

    # A drain ends an open prompt, and shows no dialog.
    cell = tab.execute("step = 1; input('Name? ')")
    tab.wait_for_output(cell, "Name?")
    kube.evict(old := kube.pod(tab.kernel_id))
    assert "This cell is being interrupted" in tab.result(cell)
    until(lambda: old["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in kube.pods(tab.kernel_id)])
    shown = tab.run("step")
    assert "Restored 1 variable" in shown and shown.endswith("1")
    assert not tab.dialog
