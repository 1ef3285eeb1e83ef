"""A restart discards the variables and keeps the files. tests/simulation has the races."""

import re

import pytest
from eglab import kube, node
from eglab.kernelspecs import BARE_IMAGE, IPYKERNEL_7_IMAGE
from eglab.scenes import await_state, history, name_of, never_two_pods, saves, sleep
from eglab.waiting import until

WORK = "x = 1; rows = open('/tmp/rows.csv', 'w'); rows.write('not flushed')"
LOOK = "import os; print('x' in dir(), os.path.exists('/tmp/rows.csv') and open('/tmp/rows.csv').read())"
HANGS = {
    "in Python": "import signal; signal.signal(2, signal.SIG_IGN); print(flush=True)\nwhile True: pass",
    "in C": "rows.flush(); print(flush=True); import time; time.sleep(0.1); sum(range(10**15))",
}
TICKS = """import subprocess, time
ticker = subprocess.Popen(['sh', '-c', 'while :; do echo >> /tmp/ticks; sleep 0.01; done'])
def ticks_go_on():
    before = os.path.getsize('/tmp/ticks')
    return any(time.sleep(0.1) or os.path.getsize('/tmp/ticks') > before for _ in range(300))"""
PACKAGE = """import subprocess, sys, zipfile
with zipfile.ZipFile('/tmp/tiny-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('tiny.py', 'ANSWER = 42')
    wheel.writestr('tiny-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n')
    wheel.writestr('tiny-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n')
    wheel.writestr('tiny-1.dist-info/RECORD', '')
subprocess.run([sys.executable, '-m', 'pip', 'install', '--no-index', wheel.filename], check=True)"""


def opened(gateway, code=WORK, **settings):
    kernel = gateway.start_kernel(gateway.spec("restarting", **settings))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


@pytest.mark.parametrize(("hang", "image"), [("in Python", IPYKERNEL_7_IMAGE), ("in C", BARE_IMAGE)])
def test_a_kernel_that_hangs_keeps_its_files_and_frees_its_memory(gateway, hang, image):
    kernel, notebook = opened(gateway, image_name=image)
    old = kube.pod(kernel)
    notebook.wait_for("stream", hanging := notebook.execute(HANGS[hang]))
    with never_two_pods(kernel):
        assert gateway.restart(kernel).status == 200
        cell = notebook.run(LOOK)
    assert (cell.text, cell.notices, cell.stderr) == ("False not flushed", [], "")
    assert (notebook.result(hanging).reply["status"], node.live_pids(old)) == ("aborted", set())
    until(lambda: not saves(gateway), what="the save to be deleted")


def test_files_that_do_not_fit_refuse_a_restart_once_and_the_second_names_them(gateway):
    code = f"import os; {WORK}; open('/tmp/large', 'wb').write(os.urandom(2**21))\n{TICKS}"
    kernel, notebook = opened(gateway, code, max_save_size="1Mi")
    old = name_of(kube.pod(kernel))
    refused = gateway.restart(kernel)
    assert (refused.status, "/tmp/large (too large" in refused.json["message"]) == (500, True)
    stopped = notebook.run("x = 2")
    assert (stopped.reply["ename"], stopped.notices) == ("RestartRefused", ["restart_refused"])
    assert (notebook.run("x, ticks_go_on()").text, name_of(kube.pod(kernel))) == ("(1, True)", old)

    assert gateway.restart(kernel).status == 200
    cell = notebook.run(LOOK)
    assert (cell.text, cell.notices, cell.stderr.count("/tmp/large")) == ("False not flushed", ["files_lost"], 1)
    assert history(gateway, kernel) == [("restart_failed", "refused"), ("end", "restarted")]


def test_a_package_outlasts_each_way_to_restart_and_only_a_shutdown_gives_a_clean_disk(gateway):
    kernel, notebook = opened(gateway, f"{PACKAGE}\n{WORK}")

    def check_new_with_its_files():
        cell = notebook.run(f"import tiny; print(tiny.ANSWER, end=' '); {LOOK}; x = 1")
        assert (cell.text, cell.errors) == ("42 False not flushed", [])

    sleep(gateway, kernel, notebook)
    assert gateway.restart(kernel).status == 200
    check_new_with_its_files()
    for code in ("exit()", "get_ipython().kernel.do_shutdown(True)"):
        old = name_of(kube.pod(kernel))
        notebook.run(code)
        until(lambda old=old: [pod for pod in kube.pods(kernel) if name_of(pod) != old], what="another pod")
        check_new_with_its_files()

    assert gateway.delete(kernel).status == 204
    until(lambda: not saves(gateway), what="the save to be deleted")
    assert opened(gateway, "1")[1].run(LOOK).text == "False False"


def test_each_switch_leaves_the_other_kind_kept(gateway):
    kernel, notebook = opened(gateway, save_files=False)
    assert gateway.restart(kernel).status == 200
    assert notebook.run(LOOK).text == "False False"

    kernel, notebook = opened(gateway, f"%kernel idle 2s\n{WORK}", save_variables=False)
    await_state(gateway, kernel, "suspended")
    assert notebook.run("%kernel idle 1h").reply["status"] == "ok"
    assert notebook.run("1").notices[-1] == "state_lost"
    assert notebook.run(LOOK).text == "False not flushed"
    assert re.search(
        r"Variables: None can be saved.*\nFiles: +\d+ files? .* can be saved", notebook.run("%kernel").text
    )
