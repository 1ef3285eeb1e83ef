import pytest

from eg_proxies.kube.shortage import in_quota, on_nodes


def pod(name, node="a", namespace="team", **status):
    resources = {"requests": {"memory": "256Mi"}, "limits": {"memory": "1Gi", "cpu": "500m"}}
    spec = {"containers": [{"resources": resources}]} | ({"nodeName": node} if node else {})
    return {"metadata": {"name": name, "namespace": namespace}, "spec": spec, "status": status}


WAITING = [pod("p", node=None), pod("q", node="b"), pod("x", namespace="other"), pod("r"), pod("s")]


def deleted(shortage):
    return "".join(each["metadata"]["name"] for each in shortage.eased_without(WAITING)) if shortage else ""


@pytest.mark.parametrize(
    ("amounts", "names"),
    [
        ("pods=1, used: pods=4, limited: pods=4", "p"),
        ("count/pods=1, used: count/pods=5, limited: count/pods=4", "pq"),
        ("limits.memory=2Gi, used: limits.memory=4Gi, limited: limits.memory=4608Mi", "pq"),
        ("cpu=1,memory=1Gi, used: cpu=2,memory=1Gi, limited: cpu=2500m,memory=1280Mi", "pqr"),
        ("limits.memory=5Gi, used: limits.memory=4Gi, limited: limits.memory=4Gi", ""),
        ("requests.nvidia.com/gpu=1, used: requests.nvidia.com/gpu=1, limited: requests.nvidia.com/gpu=1", ""),
        ("requests.storage=1Gi, used: requests.storage=1Gi, limited: requests.storage=1Gi", ""),
    ],
)
def test_a_quota_takes_as_few_pods_as_make_room_and_none_if_all_would_not(amounts, names):
    assert deleted(in_quota(f"Exceeded quota: room, requested: {amounts}. Shut down another kernel.", "team")) == names


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("1 Insufficient cpu, 2 Insufficient memory. preemption: no victims", "px"),
        ("3 Too many pods.", "px"),
        ("3 Insufficient nvidia.com/gpu.", ""),
        ("3 node(s) didn't match Pod's node affinity/selector.", ""),
    ],
)
def test_full_nodes_take_pods_from_the_node_with_most_of_them_and_those_that_could_take_the_room(words, names):
    assert deleted(on_nodes(pod("mine"), f"0/3 nodes are available: {words}")) == names


def test_a_pod_that_is_preempting_a_placeholder_needs_no_more_room():
    assert on_nodes(pod("mine", nominatedNodeName="a"), "1 Insufficient memory.") is None
