"""The packaged r_managed, on Debian's IRkernel under Enterprise Gateway's R launcher."""

import socket

import pytest
from eglab import images, kube, node
from eglab.reach import listening_ports
from eglab.scenes import row
from eglab.waiting import until


@pytest.fixture
def start(gateway):
    def start(**config):
        return gateway.start_kernel(gateway.spec("r", "r_managed", image_name=images.load("kernel-r"), **config))

    return start


def test_interrupt_restart_limit_and_delete(gateway, start):
    kernel = start(memory_limit="400Mi")
    notebook = gateway.notebook(kernel)
    assert notebook.run("x <- 6 * 7; cat(x, R.version$language)").text == "42 R"
    assert [row(gateway, kernel)[key] for key in ("memory_used", "saves_variables")] == [None, False]

    cell = notebook.execute("cat('began\\n'); flush.console(); Sys.sleep(600)")
    notebook.wait_for("stream", cell)
    assert gateway.interrupt(kernel).status == 204
    assert notebook.result(cell).reply["status"] != "ok"
    assert notebook.run("cat(x)").text == "42"

    # A port scan ends the launcher's listener, and IRkernel reads no message during a cell. Its user is told so.
    first = kube.pod(kernel)
    for port in (ports := listening_ports(first)):
        socket.create_connection((first["status"]["podIP"], port)).close()
    until(lambda: len(listening_ports(first)) < len(ports), what="the listener to end")
    cell = notebook.execute("cat('began\\n'); flush.console(); while (!file.exists('/tmp/go')) Sys.sleep(0.1)")
    notebook.wait_for("stream", cell)
    assert gateway.interrupt(kernel).status == 504
    node.touch(first, "/tmp/go")
    assert (notebook.result(cell).reply["status"], notebook.run("cat(x)").text) == ("ok", "42")

    assert gateway.restart(kernel).status == 200
    assert not node.live_pids(first)
    assert notebook.run("cat(exists('x'))").text == "FALSE"

    second = kube.pod(kernel)
    error = notebook.wait_for("error", notebook.execute("x <- runif(1e8)"))["content"]
    assert error["ename"] == "KernelOutOfMemory"
    assert "400Mi" in error["evalue"]
    until(lambda: [pod for pod in kube.pods(kernel) if pod["metadata"]["uid"] != second["metadata"]["uid"]])
    assert notebook.run("cat(6 * 7)").text == "42"

    third = kube.pod(kernel)
    assert len({pod["metadata"]["name"] for pod in (first, second, third)}) == 3
    assert gateway.delete(kernel).status == 204
    assert not node.live_pids(third)
    assert not kube.pods(kernel)


def test_suspend_and_wake(gateway, start):
    kernel = start(cull_idle_timeout=2)
    notebook = gateway.notebook(kernel)
    # Silent for longer than the timeout.
    assert notebook.run("x <- 42; Sys.sleep(3); cat(x)").text == "42"
    until(lambda: not kube.pods(kernel), what="the kernel to be suspended")

    reopened = gateway.notebook(kernel)
    assert reopened.result(reopened.send("kernel_info_request")).reply["language_info"]["name"] == "R"
    assert not kube.pods(kernel)

    stopped = notebook.run("x <- 1")
    assert (stopped.reply["ename"], stopped.notices[-1]) == ("KernelCulled", "state_lost")
    assert notebook.run("cat(exists('x'))").text == "FALSE"
