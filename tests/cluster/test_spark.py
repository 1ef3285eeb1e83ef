"""Enterprise Gateway's Spark kernelspec and run.sh with our class, on PyPI's pyspark."""

import json
import os
import signal
import time

import pytest
from eglab import kube, node
from eglab.kernelspecs import MANAGED
from eglab.reach import CONFINED, tries_its_token
from eglab.scenes import has_keeper, row
from eglab.waiting import until

SLOW = 240  # three JVMs start, one after another
WHERE_TASKS_RUN = "import socket; print(*sc.parallelize([0], 1).map(lambda _: socket.gethostname()).collect())"

# Notes which of the processes listed in $0 still live as the launch script begins.
SURVIVORS = 'for pid in $(cat "$0"); do [ -e /proc/$pid ] && echo $pid; done >"$0.alive"; exec "$@"'


def start(gateway, spec, **env):
    return gateway.start_kernel(spec, KERNEL_LAUNCH_TIMEOUT=str(SLOW), **env)


def driver_and_executors(kernel):
    return sorted(kube.pods(kernel), key=lambda pod: pod["metadata"]["labels"]["spark-role"])


@pytest.mark.timeout(3 * SLOW)
def test_a_restart_waits_for_every_pod_and_the_ceiling_covers_them(make_gateway, namespace, tmp_path):
    gateway = make_gateway()
    gateway.account.grant_optional_role()  # so that the executor must pass a network policy
    spec = gateway.spark_spec("spark", MANAGED, memory_limit="1Gi", max_memory_limit="2Gi")
    file, pids = gateway.kernels_dir / spec / "kernel.json", tmp_path / "pids"
    pids.touch()
    stock = json.loads(file.read_text())
    file.write_text(json.dumps(stock | {"argv": ["sh", "-c", SURVIVORS, str(pids), *stock["argv"]]}))
    kernel = start(
        gateway,
        spec,
        KERNEL_USERNAME="Jo.Smith+ml@example.com",
        KERNEL_EXTRA_SPARK_OPTS="--conf spark.team=stats",
        KERNEL_TAG="$(HOME) a: b",
    )
    notebook = gateway.notebook(kernel)
    ran_on = notebook.run(WHERE_TASKS_RUN, SLOW).text
    driver, executor = driver_and_executors(kernel)
    assert (ran_on.endswith("-exec-1"), has_keeper(driver)) == (True, True)
    assert kube.items("networkpolicies", driver["metadata"]["namespace"])
    assert tries_its_token(notebook, namespace) == CONFINED
    assert driver["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    seen = notebook.run("import os; print(sc.getConf().get('spark.team'), os.environ['KERNEL_TAG'])")
    assert seen.text == "stats $(HOME) a: b"
    for pod in (driver, executor):
        assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "1Gi"
    until(lambda: row(gateway, kernel)["memory_used"], what="the driver to be measured")
    since = time.time()
    until(lambda: time.time() > since + 0.36)
    window = gateway.get(f"/api/eg-proxies/usage?since={since:f}&until={since + 0.36:f}").json["rows"]
    assert [each["gib_hours_limit"] for each in window if each["user"].startswith("Jo.Smith")] == [2 * 0.0001]

    for pid in node.live_pids(executor):  # so that it outlives its driver, until the kubelet kills it
        os.kill(pid, signal.SIGSTOP)
    pids.write_text(" ".join(map(str, node.live_pids(driver) | node.live_pids(executor))))
    (tmp_path / "pids.alive").unlink()
    assert gateway.restart(kernel).status == 200

    assert (tmp_path / "pids.alive").read_text() == ""
    assert notebook.run("'socket' in dir()", SLOW).text == "False"
    new = driver_and_executors(kernel)[0]["metadata"]
    assert new["name"] != driver["metadata"]["name"]
    assert new["name"].startswith("jo-smith-ml-example-com-")
    assert new["namespace"] == driver["metadata"]["namespace"]

    cell = notebook.execute(
        "import time; sc._jsc.sc().requestTotalExecutors(2, 0, sc._jvm.PythonUtils.toScalaMap({})); time.sleep(600)"
    )
    error = notebook.wait_for("error", cell, timeout=SLOW)["content"]
    assert error["evalue"].startswith("Above max_memory_limit=2Gi: this kernel's 3 pods together have a limit of 3Gi.")
    until(lambda: not kube.pods(kernel), what="the driver and its executors to go")

    assert gateway.delete(kernel).status == 204


@pytest.mark.parametrize(
    ("options", "need"),
    [
        ("--num-executors 2", "2 executors need 4299Mi"),
        ("--executor-memory 2g", "need 4300Mi"),
        ("--conf spark.executor.memoryOverhead=2g", "need 4505Mi"),
    ],
)
def test_options_above_the_ceiling_are_refused_before_spark_runs(gateway, options, need):
    spec, audit = gateway.spark_spec("spark", MANAGED, max_memory_limit="3Gi"), gateway.audit()
    reply = gateway.launch(spec, KERNEL_EXTRA_SPARK_OPTS=options)
    assert reply.status == 400
    assert reply.json["message"].startswith("Above max_memory_limit=3Gi")
    assert need in reply.json["message"]
    assert audit.created() == []


@pytest.mark.parametrize(
    ("language", "variable", "text", "named"),
    [
        ("spark", "KERNEL_USERNAME", "ada$(touch {})", "'$'"),
        ("spark", "KERNEL_USERNAME", "Ada Lovelace", "' '"),
        ("spark", "KERNEL_EXTRA_SPARK_OPTS", "--conf a=`touch {}`", "'`'"),
        ("spark", "KERNEL_IMAGE", "image;touch {}", "';'"),
        ("scala", "KERNEL_USERNAME", "o'brien", '"\'"'),
    ],
)
def test_shell_metacharacters_are_refused_where_a_script_would_evaluate_them(
    gateway, tmp_path, language, variable, text, named
):
    spec = gateway.spark_spec("spark", MANAGED) if language == "spark" else gateway.spec("scala", "scala_managed")
    reply = gateway.launch(spec, **{variable: text.format(tmp_path / "evaluated")})
    assert reply.status == 400
    assert reply.json["message"].startswith(f"{variable} holds the shell metacharacter {named}")
    assert not (tmp_path / "evaluated").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"KERNEL_EXTRA_SPARK_OPTS": "--exector-memory 1g"}, "Unrecognized option: --exector-memory"),
        ({"KERNEL_SERVICE_ACCOUNT_NAME": "absent"}, "Service account absent does not exist"),
        ({"KERNEL_EXTRA_SPARK_OPTS": "--conf spark.kubernetes.driver.label.team=a/b"}, "Refused: metadata.labels"),
    ],
    ids=["option", "account", "label"],
)
def test_a_failed_submit_gives_its_cause(gateway, namespace, env, message):
    spec = gateway.spark_spec("spark", MANAGED, service_account_token=True)
    reply = gateway.launch(spec, KERNEL_NAMESPACE=namespace, **env)
    assert reply.status >= 400
    assert message in reply.json["message"]
    assert not kube.items("pods", namespace)
