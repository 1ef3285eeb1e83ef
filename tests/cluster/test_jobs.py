"""`on_state_loss`, and the script of docs/jobs.md with nbclient and with papermill."""

import json
import os
import signal
import subprocess

import pytest
from eglab import kube, manual, node
from eglab.paths import JUPYTERLAB
from eglab.scenes import await_state, history, sleep
from eglab.waiting import until

PAGE = "docs/jobs.md"
CLIENTS = ["With nbclient", "With papermill"]
RESULT = "print(globals().get('total', 'wrong'))"
# It waits for a line on its standard input before its second cell, and keeps the outputs even if it fails.
PAUSING_JOB = """import nbformat
from gateway_kernels import KernelManager
from nbclient import NotebookClient

def pause(cell, cell_index):
    if cell_index == 1:
        print(client.km.kernel_id, flush=True)
        input()

notebook = nbformat.read("report.ipynb", as_version=4)
client = NotebookClient(notebook, kernel_manager_class=KernelManager, on_cell_start=pause)
try:
    client.execute()
finally:
    nbformat.write(notebook, "result.ipynb")
"""


def write_notebook(folder, *sources):
    """Also writes the manual's module that reaches the gateway."""
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [empty | {"id": str(number), "source": source} for number, source in enumerate(sources)]
    metadata = {"kernelspec": {"name": "python_managed", "display_name": "", "language": "python"}}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
    (folder / "report.ipynb").write_text(json.dumps(notebook))
    (folder / "gateway_kernels.py").write_text(*manual.blocks(PAGE, "Reach the gateway", "python"))


@pytest.fixture
def run_job(make_gateway, tmp_path):
    gateway = make_gateway({"EG_AUTH_TOKEN": "secret"})

    def run(client, *sources, **env):
        write_notebook(tmp_path, *sources)
        (tmp_path / "job.py").write_text(*manual.blocks(PAGE, client, "python"))
        done = subprocess.run(
            ["bash", "-ec", *manual.blocks(PAGE, "Run it")],
            env={"PATH": f"{JUPYTERLAB}/bin:/bin", "HOME": str(tmp_path), "URL": gateway.url, "TOKEN": "secret"} | env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert gateway.get("/api/kernels").json == []
        return done

    return run


@pytest.mark.parametrize("client", CLIENTS)
def test_a_job_goes_on_after_a_sleep_that_lost_nothing_and_fails_after_one_that_did(run_job, tmp_path, client):
    done = run_job(client, "total = 42", "%kernel sleep", RESULT)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "result.ipynb").read_text())["cells"][-1]["outputs"][-1]["text"] == ["42\n"]

    done = run_job(client, "total = (n for n in [7, 7]); assert next(total)", "%kernel sleep", RESULT)
    assert done.returncode == 1
    assert "KernelStateLost" in done.stderr and "total (a generator that has begun)" in done.stderr


def test_a_job_whose_pod_ends_between_two_cells_exits_non_zero(run_job):
    done = run_job(CLIENTS[0], "total = 42; exit()", RESULT)
    assert (done.returncode, "KernelStateLost" in done.stderr) == (1, True)


def test_a_job_with_nothing_set_stops_at_a_death_between_two_cells(gateway, tmp_path):
    write_notebook(tmp_path, "total = 42", RESULT, "print('published')")
    env = {"JUPYTER_GATEWAY_URL": gateway.url, "JUPYTER_GATEWAY_AUTH_TOKEN": "unused", "KERNEL_USERNAME": "ada"}
    with subprocess.Popen(
        [JUPYTERLAB / "bin/python", "-c", PAUSING_JOB],
        env=env | {"HOME": str(tmp_path)},
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        kernel = job.stdout.readline().strip()
        os.kill(min(node.live_pids(kube.pod(kernel))), signal.SIGKILL)
        until(lambda: history(gateway, kernel))
        await_state(gateway, kernel, "running")
        job.communicate("\n")
    cells = json.loads((tmp_path / "result.ipynb").read_text())["cells"]
    outputs = [[each.get("ename") for each in cell["outputs"]] for cell in cells]
    assert (job.returncode, outputs) == (1, [[], ["KernelDied"], []])


@pytest.mark.parametrize("how", ["a cull", "a forced deletion"])
def test_after_a_loss_no_cell_runs_and_no_pod_starts_until_a_restart(gateway, how):
    spec = gateway.spec("job", on_state_loss="fail", save_variables=how == "a forced deletion")
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    notebook.run("total = 42")
    if how == "a cull":
        notebook.run("%kernel idle 1s")
    else:
        metadata = kube.pod(kernel)["metadata"]
        kube.delete("pods", metadata["name"], metadata["namespace"], grace=0)
    await_state(gateway, kernel, "suspended")
    for cell in [notebook.execute(code) for code in (RESULT, "%kernel", RESULT)]:
        result = notebook.result(cell)
        assert (result.reply["status"], result.reply["ename"], result.text) == ("error", "KernelStateLost", "")
    assert kube.pods(kernel) == []
    assert gateway.restart(kernel).status == 200
    assert notebook.run(RESULT).text == "wrong"


def test_a_variable_that_does_not_load_is_a_loss_too(gateway):
    assert "continue, fail" in gateway.launch(KERNEL_ON_STATE_LOSS="stop").json["message"]
    kernel = gateway.start_kernel(gateway.spec("no-files", save_files=False), KERNEL_ON_STATE_LOSS=" Fail ")
    notebook = gateway.notebook(kernel)
    notebook.run("open('helper.py', 'w').close(); import helper")
    assert "helper" not in sleep(gateway, kernel, notebook)
    [error] = notebook.run(RESULT).errors
    assert (error["ename"], "helper" in error["evalue"]) == ("KernelStateLost", True)
    assert notebook.run(RESULT).reply["status"] == "error"
