"""ManagedSparkOperatorProcessProxy on the real API server, with the lab's stand-in for the operator."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from eglab import kube, node, spark_operator
from eglab.kernelspecs import PYTHON_IMAGE
from eglab.waiting import until

CLASS = "eg_proxies.ManagedSparkOperatorProcessProxy"
BOTH_WAYS = pytest.mark.parametrize("way", ["script", "in-process"])


@pytest.fixture
def operator():
    with spark_operator.controller():
        yield


def kernelspec(gateway, way, **config):
    config["service_account_token"] = True  # since most tests name a namespace
    spec = gateway.stock_spec(way, CLASS, "spark_python_operator", executor_image_name=PYTHON_IMAGE, **config)
    if way == "in-process":
        file = gateway.kernels_dir / spec / "kernel.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"argv": []}))
    return spec


def applications(namespace):
    return [each["metadata"]["name"] for each in kube.items("sparkapplications", namespace)]


def running_pods(kernel):
    def all_three():
        pods = kube.pods(kernel)
        return len(pods) == 3 and all(map(node.live_pids, pods)) and pods

    return until(all_three, what="a driver and two executors")


@BOTH_WAYS
def test_a_missing_operator_is_named(gateway, namespace, way):
    spark_operator.uninstall()
    reply = gateway.launch(kernelspec(gateway, way), KERNEL_NAMESPACE=namespace)
    assert reply.status >= 400
    assert "operator" in reply.json["message"].lower()
    assert "installed" in reply.json["message"]


@BOTH_WAYS
def test_a_restart_makes_a_fresh_application_once_all_the_old_pods_are_gone(gateway, operator, way):
    kernel = gateway.start_kernel(kernelspec(gateway, way), KERNEL_TAG="$(HOME) a: b")
    notebook = gateway.notebook(kernel)
    assert notebook.run("import os; print(os.environ['KERNEL_TAG'])").text == "$(HOME) a: b"
    old = running_pods(kernel)
    namespace = old[0]["metadata"]["namespace"]
    [first] = applications(namespace)

    with ThreadPoolExecutor() as pool:
        restart = pool.submit(gateway.restart, kernel)
        both = until(lambda: (found := applications(namespace)) not in ([], [first]) and found, every=0.01)
        assert not any(map(node.live_pids, old))
        assert restart.result().status == 200

    [second] = both
    assert second.startswith("ada-")
    assert notebook.run("'os' in dir()").text == "False"
    new = running_pods(kernel)
    assert all(pod["metadata"]["name"].startswith(second) for pod in new)

    assert gateway.delete(kernel).status == 204
    assert not any(map(node.live_pids, new))
    assert applications(namespace) == kube.pods(kernel) == []


def test_a_limit_holds_and_a_cull_deletes_the_application(gateway, operator, namespace):
    spec = kernelspec(gateway, "in-process", memory_limit="900Mi", cull_connected=True, cull_idle_timeout=4)
    kernel = gateway.start_kernel(spec, KERNEL_NAMESPACE=namespace)
    notebook = gateway.notebook(kernel)
    error = notebook.wait_for("error", notebook.execute("x = b'x' * 2**30"))["content"]
    assert error["ename"] == "KernelOutOfMemory"
    assert "900Mi" in error["evalue"]
    assert notebook.run("x = 6 * 7; x").text == "42"

    until(lambda: not kube.pods(kernel) + applications(namespace), what="the kernel to be suspended")

    assert notebook.run("x").text == "42"
    assert len(applications(namespace)) == 1


@BOTH_WAYS
def test_the_ceiling_covers_the_executors(gateway, operator, namespace, way):
    reply = gateway.launch(kernelspec(gateway, way, max_memory_limit="4Gi"), KERNEL_NAMESPACE=namespace)
    assert reply.status in (400, 403)
    assert reply.json["message"].startswith("Above max_memory_limit=4Gi")
    assert "4299Mi" in reply.json["message"]
    until(lambda: not kube.items("pods", namespace) + applications(namespace), what="all of it to go")


@BOTH_WAYS
def test_a_failed_submission_is_quoted(gateway, operator, namespace, way):
    reply = gateway.launch(kernelspec(gateway, way), KERNEL_NAMESPACE=namespace, **{spark_operator.FAILING: "1"})
    assert reply.status == 500
    assert reply.json["message"].startswith("The Spark operator failed: Exception in thread main: no such queue")
    until(lambda: not applications(namespace), what="the application to go")


def test_an_operator_that_does_not_watch_the_namespace_is_suspected(gateway, namespace):
    spark_operator.install()  # with no controller
    reply = gateway.launch(kernelspec(gateway, "in-process"), KERNEL_NAMESPACE=namespace, KERNEL_LAUNCH_TIMEOUT="3")
    assert f"no driver pod. Check that it runs and watches namespace {namespace}" in reply.json["message"]


def test_an_application_that_will_not_go_stops_the_restart(gateway, operator, namespace):
    kernel = gateway.start_kernel(kernelspec(gateway, "in-process", deletion_timeout=5), KERNEL_NAMESPACE=namespace)
    [held] = applications(namespace)
    kube.patch("sparkapplications", held, namespace, {"metadata": {"finalizers": ["lab.test/hold"]}})
    try:
        assert gateway.restart(kernel).status == 500
        assert f"SparkApplication {held}" in gateway.model(kernel)["reason"]
        assert applications(namespace) == [held]
    finally:
        kube.patch("sparkapplications", held, namespace, {"metadata": {"finalizers": None}})

    assert gateway.restart(kernel).status == 200
    [fresh] = applications(namespace)
    assert fresh != held
