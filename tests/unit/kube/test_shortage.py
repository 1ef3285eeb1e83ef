from dataclasses import replace

import pytest

from eg_proxies.kube.pod import Reason
from eg_proxies.kube.shortage import in_quota, on_nodes

from ..builders import pod

WAITING = {"spec": {"containers": [{"resources": {"requests": {"memory": "1Gi"}}}]}}


@pytest.mark.parametrize(
    ("requested", "helps"),
    [
        ("pods=1", True),
        ("count/pods=1", True),
        ("limits.cpu=1,requests.memory=256Mi", True),
        ("requests.nvidia.com/gpu=1", False),
        ("persistentvolumeclaims=1,requests.storage=1Gi", False),
    ],
)
def test_a_waiting_pod_is_in_a_quotas_way_only_if_it_holds_what_is_exceeded(requested, helps):
    words = f"Exceeded quota: room, requested: {requested}, used: pods=1,memory=1, limited: pods=1. Shut down another."
    assert in_quota(words, "team").is_eased_without(WAITING) == helps


@pytest.mark.parametrize(
    ("words", "resources"),
    [
        ("1 Insufficient cpu, 2 Insufficient nvidia.com/gpu. preemption: no victims", {"cpu", "nvidia.com/gpu"}),
        ("3 Too many pods.", {"pods"}),
        ("3 node(s) didn't match Pod's node affinity/selector.", None),
    ],
)
def test_the_scheduler_names_what_the_nodes_lack(words, resources):
    pending = replace(pod(), unschedulable=Reason("Unschedulable", f"0/3 nodes are available: {words}"))
    assert getattr(on_nodes(pending), "resources", None) == resources
