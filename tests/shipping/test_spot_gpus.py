"""docs/spot-gpus.md and its values. The second node advertises a GPU that it does not have."""

from concurrent.futures import ThreadPoolExecutor

from eglab import kube
from eglab.kernelspecs import PYTHON_IMAGE
from eglab.second_node import NAME
from eglab.waiting import until

PAGE = "docs/spot-gpus.md"
SPEC = "python_gpu_managed"
GPU = "nvidia.com/gpu"


def add_spot_node(second_node):
    second_node.join({"kernels": "spot-gpu"})
    taints = [{"key": "kernels", "value": "spot-gpu", "effect": "NoSchedule"}, {"key": GPU, "effect": "NoSchedule"}]
    kube.patch("nodes", NAME, None, {"spec": {"taints": taints}})
    kube.patch("nodes", NAME, None, {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}}, "status")


def pods_without_a_node():
    pods = kube.items("pods", labels="component=kernel")
    return [pod for pod in pods if "kernels" in pod["spec"].get("nodeSelector", {}) and "nodeName" not in pod["spec"]]


def test_a_gpu_kernel_waits_for_its_node_and_keeps_its_variables_when_that_is_taken(second_node, release):
    release.follow("Set it up", PAGE, GPU_IMAGE=PYTHON_IMAGE)
    offered = release.get("/api/kernelspecs").json["kernelspecs"]
    assert offered[SPEC]["spec"]["display_name"] == "Python with GPU (8 GiB, sleeps after 10 min)"
    refused = release.launch(SPEC, KERNEL_GPUS="2", KERNEL_GPUS_LIMIT="2")
    assert "max_gpus" in refused.json["message"]

    with ThreadPoolExecutor() as pool:
        start = pool.submit(release.start_kernel, SPEC, KERNEL_LAUNCH_TIMEOUT="120")
        until(pods_without_a_node, what="the kernel's pod to wait for a node")
        add_spot_node(second_node)
        kernel = start.result()
    first = kube.pod(kernel)
    assert first["spec"]["containers"][0]["resources"]["limits"][GPU] == "1"
    assert "karpenter.sh/do-not-disrupt" in first["metadata"]["annotations"]  # so the install hears of spot notices
    notebook = release.notebook(kernel)
    notebook.run("x = 42")
    assert "is above" in notebook.run("%kernel idle 1h").errors[0]["evalue"]
    [row] = [line for line in release.follow("Check it", PAGE).splitlines() if kernel[:8] in line]
    assert NAME in row.split()

    release.follow("Take the node away", PAGE, NODE=NAME)
    assert not second_node.live_pids(first)
    waiting = notebook.execute("x")
    until(lambda: "Waiting for a node" in notebook.cell(waiting).text, what="the cell to say why it waits")

    assert kernel[:8] in release.follow("Give the node back", PAGE, NODE=NAME)
    cell = notebook.result(waiting)
    assert (cell.text, cell.errors) == ("42", [])
    assert "was evicted" in cell.stderr and "Restored 1 variable " in cell.stderr
    assert kube.pod(kernel)["metadata"]["uid"] != first["metadata"]["uid"]
    total = release.get("/api/eg-proxies/usage").json["total"]
    assert total["gpu_hours"] == total["pod_hours"] > 0
