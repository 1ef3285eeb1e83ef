"""One node cannot show a spot reclaim, so these statuses are written out.

A graceful node shutdown, which is how GKE reclaims a spot node, is as Kubernetes' "Node Shutdowns" page gives it.
The other reasons and messages are those of Kubernetes' kubelet and controllers.
"""

from dataclasses import replace

import pytest

from eg_proxies.kube.diagnosis import VANISHED, diagnose
from eg_proxies.model.causes import Cause, Remedy

from ..builders import MIB, RUNNING, disruption, pod, terminated, waiting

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
        "300Mi limit. If that killed only a child",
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
    "SIGKILL under a limit": (pod(KILLED, phase="Failed"), Cause.CRASHED, "likely for passing its 300Mi memory limit"),
    "SIGKILL with no limit": (pod(KILLED, phase="Failed", limits={}), Cause.CRASHED, "SIGKILL"),
    "GKE removes a node": (
        pod(deleting=True, conditions=disruption("DeletionByGCPControllerManager")),
        Cause.NODE_LOST,
        "node-1 is gone",
    ),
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
    assert words in f"{ending.message} {ending.doubt}"
    assert "told apart" not in ending.message and "look" not in ending.message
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


LOW = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 5Mi. "
USED = "Container kernel was using 256000Ki, request is 100Mi, has larger consumption of memory. "


@pytest.mark.parametrize(
    ("message", "words", "remedy"),
    [
        (STORAGE, "its own files outside volumes passed their 1Gi cap", Remedy.WRITE_LESS),
        ('Container kernel exceeded its local ephemeral storage limit "8Mi". ', "their 8Mi cap", Remedy.WRITE_LESS),
        (
            'Usage of EmptyDir volume "tmp" exceeds the limit "2Gi". ',
            "in volume tmp passed their 2Gi",
            Remedy.WRITE_LESS,
        ),
        (LOW + USED, "low on memory. It was using 250Mi, and 100Mi was reserved", Remedy.USE_LESS_MEMORY),
        (PRESSURE + "Container kernel was using 5Gi, which exceeds its request of 0. ", "5120Mi", Remedy.WRITE_LESS),
        (LOW + USED.replace("kernel", "mesh"), "ran low on memory.", Remedy.NONE),
    ],
)
def test_an_eviction_by_the_kubelet_says_whose_doing_it_was(message, words, remedy):
    ending = diagnose(by_kubelet("Evicted", message))
    assert (words in ending.message, ending.remedy) == (True, remedy)


@pytest.mark.parametrize("reason", ["OOMKilled", "Error"])
@pytest.mark.parametrize(("idle_memory", "by_node"), [(None, False), (280 * MIB, False), (60 * MIB, True)])
def test_an_idle_kernel_far_below_its_limit_was_not_killed_for_that(reason, idle_memory, by_node):
    ending = diagnose(pod(terminated(137, reason), phase="Failed"), idle_memory)
    assert ("node-1 most likely ran out" in ending.message) == by_node
    assert ending.remedy is (Remedy.USE_LESS_MEMORY if by_node else Remedy.RAISE_LIMIT)


def test_a_disruption_that_was_called_off_is_not_blamed():
    called_off = [{"type": "DisruptionTarget", "status": "False", "reason": "PreemptionByScheduler"}]
    assert diagnose(pod(deleting=True, conditions=called_off)).cause is Cause.DELETED


def test_a_pod_that_went_unseen_is_not_guessed_at():
    assert diagnose(replace(pod(), gone=True)) == VANISHED
