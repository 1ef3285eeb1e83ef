"""Background work keeps a kernel awake. The simulation tests the timing, and tests/unit the thresholds."""

import time

from eglab.scenes import await_state, row
from eglab.waiting import until

# A thread computes, and then an orphan. Each goes on until a cell makes its file.
JOBS = """import concurrent.futures, os, pathlib, subprocess, sys, threading, time
pathlib.Path('train.py').write_text("import os\\nwhile not os.path.exists('/tmp/stop-orphan'): sum(range(10**5))")
state = {'done': False}
def train():
    while not os.path.exists('/tmp/stop-thread'): sum(range(10**5))
    subprocess.run(f'{sys.executable} train.py > /dev/null 2>&1 &', shell=True)
    state['done'] = True
def poll():
    while True: time.sleep(0.05)
threading.Thread(target=poll, daemon=True).start()
subprocess.Popen(['sleep', '999'])
concurrent.futures.ThreadPoolExecutor().submit(train);"""


def test_a_kernel_sleeps_only_after_its_silent_jobs_and_then_names_what_was_waiting(gateway):
    kernel = gateway.start_kernel(KERNEL_CULL_IDLE_TIMEOUT="4s")
    notebook = gateway.notebook(kernel)
    assert not notebook.run(JOBS).errors

    def outlasts_its_timeout(who):
        since = []

        def has_been_kept():
            shown = row(gateway, kernel)
            assert (shown["state"], "idle_warning" in notebook.notices) == ("running", False)
            if who in shown["reason"] and shown["kept_by"] == "background work":
                since.append(time.monotonic())
            return since and since[-1] - since[0] > 5

        until(has_been_kept, what=f"{who} to keep the kernel", every=0.3)

    outlasts_its_timeout("a thread of the kernel was computing")
    status = notebook.run("%kernel").text
    assert "a thread of the kernel was computing" in status and "thread train" in status
    notebook.run("open('/tmp/stop-thread', 'w').close()")
    outlasts_its_timeout("process python train.py was computing")
    notebook.run("open('/tmp/stop-orphan', 'w').close()")

    await_state(gateway, kernel, "suspended")
    woken = notebook.run("state")
    assert woken.text == "{'done': True}"
    assert "Ended with the old pod: thread poll, process sleep 999.\n" in woken.stderr
