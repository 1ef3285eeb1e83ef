"""`on_state_loss`, and the script of docs/jobs.md with nbclient and with papermill."""

import json
import subprocess

import pytest
from eglab import kube, manual
from eglab.paths import JUPYTERLAB
from eglab.scenes import await_state, sleep

PAGE = "docs/jobs.md"
CLIENTS = ["With nbclient", "With papermill"]
RESULT = "print(globals().get('total', 'wrong'))"


@pytest.fixture
def run_job(make_gateway, tmp_path):
    gateway = make_gateway({"EG_AUTH_TOKEN": "secret"})

    def run(client, *sources, **env):
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [empty | {"id": str(number), "source": source} for number, source in enumerate(sources)]
        metadata = {"kernelspec": {"name": "python_managed", "display_name": "", "language": "python"}}
        notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        (tmp_path / "report.ipynb").write_text(json.dumps(notebook))
        (tmp_path / "gateway_kernels.py").write_text(*manual.blocks(PAGE, "Reach the gateway", "python"))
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

    done = run_job(client, "total = (n for n in ())", "%kernel sleep", RESULT)
    assert done.returncode == 1
    assert "KernelStateLost" in done.stderr and "total (a generator)" in done.stderr


@pytest.mark.parametrize("client", CLIENTS)
def test_a_job_whose_pod_ends_between_two_cells_exits_non_zero(run_job, client):
    done = run_job(client, "total = 42; exit()", RESULT)
    assert (done.returncode, "KernelStateLost" in done.stderr) == (1, True)


@pytest.mark.parametrize("how", ["a cull", "a deletion", "a forced deletion"])
def test_after_a_loss_no_cell_runs_and_no_pod_starts_until_a_restart(gateway, how):
    spec = gateway.spec("job", on_state_loss="fail", save_variables=how == "a forced deletion")
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    notebook.run("total = 42")
    if how == "a cull":
        notebook.run("%kernel idle 1s")
    else:
        metadata = kube.pod(kernel)["metadata"]
        kube.delete("pods", metadata["name"], metadata["namespace"], grace=0 if how == "a forced deletion" else None)
    await_state(gateway, kernel, "suspended")
    for cell in [notebook.execute(code) for code in (RESULT, "%kernel", RESULT)]:
        result = notebook.result(cell)
        assert (result.reply["status"], result.reply["ename"], result.text) == ("error", "KernelStateLost", "")
    assert kube.pods(kernel) == []
    assert gateway.restart(kernel).status == 200
    assert notebook.run(RESULT).text == "wrong"


def test_a_variable_that_does_not_load_is_a_loss_too(gateway):
    assert "continue, fail" in gateway.launch(KERNEL_ON_STATE_LOSS="stop").json["message"]
    kernel = gateway.start_kernel(KERNEL_ON_STATE_LOSS=" Fail ")
    notebook = gateway.notebook(kernel)
    notebook.run("open('helper.py', 'w').close(); import helper")
    assert "Not kept" not in sleep(gateway, kernel, notebook)
    assert "helper (module helper is not in the new pod)" in notebook.run(RESULT).errors[0]["evalue"]
    assert notebook.run(RESULT).reply["status"] == "error"
