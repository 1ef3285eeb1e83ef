"""The lab's instruments tell the truth, checked against the stock proxy."""

from eglab import kube, node
from eglab.waiting import until


def test_the_node_shows_a_kernels_processes_until_they_end(gateway):
    audit = gateway.audit()
    kernel = gateway.start_kernel("stock_python")
    pod = kube.pod(kernel)
    notebook = gateway.notebook(kernel)
    before = node.live_pids(pod)
    assert len(before) == 4  # tini, the bootstrap script, the kernel and its listener
    assert notebook.run("import subprocess; child = subprocess.Popen(['sleep', '600']); 6 * 7").text == "42"
    assert len(node.live_pids(pod) - before) == 1
    assert "pods" in audit.created()

    assert gateway.delete(kernel).status == 204
    until(lambda: not node.live_pids(pod))
