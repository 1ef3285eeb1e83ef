"""One node cannot show a spot reclaim, so these statuses are written out.

A graceful node shutdown, which is how GKE reclaims a spot node, is as Kubernetes' "Node Shutdowns" page gives it.
The other reasons and messages are those of Kubernetes' kubelet and controllers.
"""

from dataclasses import replace

import pytest

from eg_proxies.kube.diagnosis import VANISHED, diagnose
from eg_proxies.model.causes import Cause

from ..builders import RUNNING, disruption, pod, terminated, waiting

SHUTDOWN = "Pod was terminated in response to imminent node shutdown."
PRESSURE = "The node was low on resource: ephemeral-storage. Threshold quantity: 1Gi, available: 10Mi. "
STORAGE = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "
LOST = terminated(137, "ContainerStatusUnknown", "The container could not be located when the pod was terminated")
KILLED = terminated(137)


def by_kubelet(reason, message, state=KILLED, phase="Failed"):
    conditions = disruption("TerminationByKubelet", message)
    return pod(state, phase=phase, reason=reason, message=message, conditions=conditions)


DEATHS = {
    "cgroup v2 kills the whole container": (
        pod(terminated(137, "OOMKilled"), phase="Failed"),
        Cause.OOM_KILLED,
        "passed its 300Mi limit.",
    ),
    "cgroup v1 kills one process, and the image exits with 0": (
        pod(terminated(0, "OOMKilled"), phase="Succeeded"),
        Cause.OOM_KILLED,
        "300Mi limit. (If that killed only a child",
    ),
    "out of memory beside a sidecar": (pod(terminated(137, "OOMKilled"), sidecar=RUNNING), Cause.OOM_KILLED, "300Mi"),
    "out of memory with no limit": (pod(terminated(137, "OOMKilled"), limits={}), Cause.OOM_KILLED, "node-1 ran out"),
    "GKE spot reclaim": (by_kubelet("Terminated", SHUTDOWN), Cause.NODE_LOST, "spot node cannot be told apart"),
    "GKE spot reclaim, of an image that exits with 0": (
        by_kubelet("Terminated", SHUTDOWN, terminated(0, "Completed"), "Succeeded"),
        Cause.NODE_LOST,
        "node-1 shut down",
    ),
    "node shutdown, before the container has ended": (
        pod(reason="Terminated", message=SHUTDOWN),
        Cause.NODE_LOST,
        "node-1 shut down",
    ),
    "node shutdown, as Kubernetes 1.21 words it": (
        pod(None, phase="Failed", reason="Shutdown", message="Node is shutting, evicting pods"),
        Cause.NODE_LOST,
        "node-1 shut down",
    ),
    "placed on a node that is shutting down": (
        pod(None, phase="Failed", reason="NodeShutdown", message="Pod was rejected as the node is shutting down."),
        Cause.NODE_LOST,
        "node-1 shut down",
    ),
    "a spot node comes back under the same name": (pod(LOST, phase="Failed"), Cause.NODE_LOST, "cannot be told apart"),
    "the node reboots": (pod(terminated(255, "Unknown"), phase="Failed"), Cause.NODE_LOST, "cannot be told apart"),
    "EKS spot notice, which drains the node": (
        pod(deleting=True, conditions=disruption("EvictionByEvictionAPI", "Eviction API: evicting")),
        Cause.EVICTED,
        "a spot node's notice all look like this",
    ),
    "EKS spot reclaim with no drain": (
        pod(phase="Failed", conditions=disruption("DeletionByPodGC", "PodGC: node no longer exists")),
        Cause.NODE_LOST,
        "node-1 is gone",
    ),
    "the node stops answering": (
        pod(deleting=True, conditions=disruption("DeletionByTaintManager")),
        Cause.NODE_LOST,
        "cannot be told apart",
    ),
    "a disruption that we have no words for": (
        pod(deleting=True, conditions=disruption("DeletionByDeviceTaintManager", "deleting due to NoExecute taint")),
        Cause.EVICTED,
        "NoExecute taint",
    ),
    "node pressure": (by_kubelet("Evicted", PRESSURE, LOST), Cause.EVICTED, "ran low on ephemeral-storage."),
    "its own storage limit": (pod(LOST, phase="Failed", reason="Evicted", message=STORAGE), Cause.EVICTED, "storage"),
    "the scheduler preempts": (
        pod(deleting=True, conditions=disruption("PreemptionByScheduler")),
        Cause.PREEMPTED,
        "higher priority",
    ),
    "the kubelet preempts": (by_kubelet("Preempting", "Preempted for a critical pod"), Cause.PREEMPTED, "priority"),
    "kubectl delete": (pod(deleting=True), Cause.DELETED, "jo-1"),
    "kubectl delete, seen late": (pod(KILLED, deleting=True, phase="Failed"), Cause.DELETED, "jo-1"),
    "exit code 0": (pod(terminated(0, "Completed"), phase="Succeeded"), Cause.EXITED, "cannot be told apart"),
    "exit code 3": (pod(terminated(3), phase="Failed"), Cause.CRASHED, "exit code 3."),
    "a segfault": (pod(terminated(139), phase="Failed"), Cause.CRASHED, "SIGSEGV"),
    "SIGKILL is not proof of too little memory": (pod(KILLED, phase="Failed"), Cause.CRASHED, "SIGKILL"),
    "a site's activeDeadlineSeconds": (
        pod(terminated(0, "Completed"), phase="Failed", reason="DeadlineExceeded", message="Past its deadline"),
        Cause.CRASHED,
        "Past its deadline",
    ),
    "the kubelet has no room": (
        pod(None, phase="Failed", reason="OutOfmemory", message="Pod was rejected: Node didn't have enough resource"),
        Cause.CRASHED,
        "enough resource",
    ),
    "the kubelet restarted the container": (
        pod(None, containerStatuses=[{"name": "kernel", "state": RUNNING, "lastState": terminated(137, "OOMKilled")}]),
        Cause.OOM_KILLED,
        "300Mi",
    ),
}


@pytest.mark.parametrize(("dead", "cause", "words"), DEATHS.values(), ids=list(DEATHS))
def test_a_death(dead, cause, words):
    ending = diagnose(dead)
    assert ending.cause is cause
    assert words in ending.message
    assert cause is not Cause.EVICTED or "evicted" in ending.message


@pytest.mark.parametrize(
    "alive",
    [
        pod(),
        pod(waiting("ContainerCreating"), phase="Pending"),
        pod(sidecar=terminated(137, "OOMKilled")),
        pod(init=terminated(0, "Completed")),
        pod(conditions=disruption("PreemptionByScheduler")),
        pod(conditions=[{"type": "Ready", "status": "False"}]),
    ],
)
def test_not_a_death(alive):
    assert diagnose(alive) is None


def test_a_disruption_that_was_called_off_is_not_blamed():
    called_off = [{"type": "DisruptionTarget", "status": "False", "reason": "PreemptionByScheduler"}]
    assert diagnose(pod(deleting=True, conditions=called_off)).cause is Cause.DELETED


def test_a_pod_that_went_unseen_is_not_guessed_at():
    assert diagnose(replace(pod(), gone=True)) == VANISHED
