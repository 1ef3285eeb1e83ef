"""The lab's second node is a real one, and goes without a trace."""

import socket
import subprocess
from pathlib import Path

import pytest
from eglab import kube, node
from eglab.second_node import NAME, SELECTOR, TOLERATION


def network():
    """What the first node's network holds, apart from the links of its own pods."""
    listings = (["address"], ["route"], ["neigh", "show", "nud", "permanent"])
    lines = (line for words in listings for line in subprocess.check_output(["ip", "-o", *words]).splitlines())
    return sorted(lines), NAME in dict(socket.if_nameindex()).values()


def test_a_kernel_on_the_second_node_outlives_a_cut_and_the_node_leaves_nothing(second_node, make_gateway):
    before = network()
    second_node.join({"lab.test/pool": "spare"})
    gateway = make_gateway()
    spec = gateway.spec("there", node_selector=SELECTOR | {"lab.test/pool": "spare"}, tolerations=[TOLERATION])
    kernel = gateway.start_kernel(spec)
    pod, notebook = kube.pod(kernel), gateway.notebook(kernel)
    reach_api = f"import socket; socket.create_connection(('{kube.API_HOST}', 443)).close()"
    assert notebook.run(f"{reach_api}; x = 42; x").text == "42"
    assert kernel in kube.logs(pod)
    pids = second_node.live_pids(pod)
    assert len(pids) == 4  # tini, the bootstrap script, the kernel and its listener
    assert not node.live_pids(pod)

    with second_node.cut_off(), pytest.raises(TimeoutError):
        socket.create_connection((pod["status"]["podIP"], 1), timeout=1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((pod["status"]["podIP"], 1), timeout=10)
    assert notebook.run("x").text == "42"

    port = kube.get("nodes", NAME)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
    with socket.create_connection((pod["status"]["hostIP"], port), timeout=1) as kubelet:
        second_node.kill()
        with pytest.raises(TimeoutError):  # a FIN would give no bytes, and an RST another error
            kubelet.recv(1)
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    assert kube.get("nodes", NAME)

    second_node.remove()
    assert (kube.get("nodes", NAME), kube.get("leases", NAME, "kube-node-lease"), second_node.pods()) == (
        None,
        None,
        [],
    )
    assert not [*Path("/sys/fs/cgroup").glob(NAME), *Path("/sys/fs/cgroup").glob(f"*/{NAME}")]
    assert network() == before
