"""Why a pod ended, from its status. Where the evidence fits two causes, the user reads the likelier one."""

import re
import signal

from kubernetes.utils import parse_quantity

from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.kube.pod import Pod
from eg_proxies.model.causes import Cause, Remedy, Termination

KILLED = 128 + signal.SIGKILL
FAR_BELOW_LIMIT = 0.5

VANISHED = Termination(
    Cause.DELETED,
    "Deleted: this kernel's pod disappeared while the gateway could not watch it.",
    doubt="A deletion cannot be told apart from an eviction or a lost node.",
)
STOPPED_BY_NODE = Termination(
    Cause.NODE_LOST,
    "This kernel's node stopped its pod, for a shutdown or an eviction.",
    Remedy.RUN_AGAIN,
    "Only the pod's preStop hook reported this, and it cannot tell the two apart.",
)

# The kubelet's words for a pod that has passed a cap on its own files, each with the place that the cap is for.
_OWN_FILES = {
    r"exceeds the total limit of containers (?P<cap>[\w.]*\w)": "outside volumes",
    r'exceeded its local ephemeral storage limit "(?P<cap>[^"]+)"': "outside volumes",
    r'EmptyDir volume "(?P<volume>[^"]+)" exceeds the limit "(?P<cap>[^"]+)"': "in volume {volume}",
}


def diagnose(pod: Pod, idle_memory: int | None = None) -> Termination | None:
    """Say why the pod has ended, or return None while its kernel lives.

    A DisruptionTarget alone is an intention, which the pod may survive.
    `idle_memory` is what the kernel used after its last cell, if that is known and it has run nothing since.
    """
    marked = pod.status.reason in ("Evicted", "Preempting", "Terminated", "Shutdown", "NodeShutdown", "NodeLost")
    exited = pod.main.exit_code is not None
    if not (marked or exited or pod.deleting or pod.gone or pod.spot_notice or pod.phase in ("Succeeded", "Failed")):
        return None
    if disrupted := _disruption(pod):
        return disrupted
    if pod.main.exit_reason == "OOMKilled":
        return _out_of_memory(pod, idle_memory)
    if pod.deleting:
        message = f"Deleted: someone deleted this kernel's pod, {pod.name}, or its namespace."
        return Termination(Cause.DELETED, message, Remedy.RUN_AGAIN)
    if not pod.status.reason:  # with one, the kubelet ended the pod, and the exit code says nothing
        if pod.main.exit_reason in ("ContainerStatusUnknown", "Unknown"):  # their exit codes are made up
            return _node_lost(
                pod,
                "lost this kernel's container, most likely in a reboot",
                "A reboot cannot be told apart from a spot node that was replaced under the same name.",
            )
        if pod.main.exit_code is not None:
            return _exit(pod, pod.main.exit_code, idle_memory)
        if pod.gone:
            return VANISHED
    return Termination(Cause.CRASHED, f"Crashed: this kernel's pod failed ({kubelet_words(pod)}).")


def kubelet_words(pod: Pod) -> str:
    return _message(pod)[:300].rstrip(".") or pod.status.reason or "no reason given"


def _disruption(pod: Pod) -> Termination | None:
    reason, words = pod.disruption.reason if pod.disruption else "", _message(pod)
    if "node shutdown" in words or "shutting down" in words or pod.status.reason in ("Shutdown", "NodeShutdown"):
        return _node_lost(pod, "shut down", "A reclaimed spot node cannot be told apart from any other shutdown.")
    if pod.spot_notice:
        doubt = "Karpenter is terminating the node. One that somebody has deleted looks the same."
        return _evicted(
            f"from spot node {pod.node}, which the cloud is most likely taking back", Remedy.RUN_AGAIN, doubt
        )
    if reason == "PreemptionByScheduler" or pod.status.reason == "Preempting":
        message = "Preempted: this kernel's pod gave way to one of higher priority."
        return Termination(Cause.PREEMPTED, message, Remedy.RUN_AGAIN)
    if pod.status.reason == "Evicted" or reason == "TerminationByKubelet":
        return _own_files(words) or _node_shortage(pod, words) or _evicted(f"by node {pod.node} ({kubelet_words(pod)})")
    if reason == "EvictionByEvictionAPI":
        doubt = (
            "It came through the eviction API. Maintenance, a scale-down and a spot node's notice all look like this."
        )
        return _evicted(f"from node {pod.node}, most likely for a drain", Remedy.RUN_AGAIN, doubt)
    if reason == "DeletionByTaintManager":
        return _node_lost(
            pod,
            "was taken out of service, most likely because it stopped answering",
            "It got a NoExecute taint, which cannot be told apart from one that was set on purpose.",
        )
    if reason in ("DeletionByPodGC", "DeletionByGCPControllerManager") or pod.status.reason == "NodeLost":
        return _node_lost(pod, "is gone, as after a spot reclaim or a failure")
    if reason and pod.deleting:
        return _evicted(f"from node {pod.node} ({words[:300].rstrip('.') or reason})", Remedy.RUN_AGAIN)
    return None


def _node_lost(pod: Pod, how: str, doubt: str = "") -> Termination:
    return Termination(Cause.NODE_LOST, f"Node lost: node {pod.node} {how}.", Remedy.RUN_AGAIN, doubt)


def _evicted(how: str, remedy: Remedy = Remedy.NONE, doubt: str = "") -> Termination:
    return Termination(Cause.EVICTED, f"This kernel was evicted {how}.", remedy, doubt)


def _own_files(words: str) -> Termination | None:
    for pattern, place in _OWN_FILES.items():
        if match := re.search(pattern, words):
            where, cap = place.format_map(match.groupdict()), match["cap"]
            return _evicted(
                f"because its own files {where} passed their {cap} cap on ephemeral storage", Remedy.WRITE_LESS
            )
    return None


def _node_shortage(pod: Pod, words: str) -> Termination | None:
    """Explain an eviction by a node that ran low on something.

    The kubelet names the containers that used more than they had reserved, which is why it chose their pod.
    """
    if not (short := re.search(r"low on resource: ([\w./-]*\w)", words)):
        return None
    how, amount = f"because node {pod.node} ran low on {short[1]}", r"([0-9]+(?:[KMGT]i|[kMGT])?)\b"
    if not (use := re.search(rf"Container {re.escape(pod.main.name)} was using {amount}, \D+{amount}", words)):
        return _evicted(how)
    used, reserved = (int(parse_quantity(amount)) // MIB for amount in use.groups())
    if not used:
        return _evicted(how)
    remedy = Remedy.USE_LESS_MEMORY if short[1] == "memory" else Remedy.WRITE_LESS
    return _evicted(f"{how}. It was using {used}Mi, and {reserved}Mi was reserved for it", remedy)


def _out_of_memory(pod: Pod, idle_memory: int | None) -> Termination:
    """Explain an OOMKilled. On cgroup v2, OOMKilled also stands for a kill by the node's own shortage."""
    if not pod.memory_limit:
        message = f"Out of memory: this kernel has no limit, and node {pod.node} ran out."
        return Termination(Cause.OOM_KILLED, message, Remedy.USE_LESS_MEMORY)
    if pod.main.exit_code == KILLED and (why := _not_by_its_limit(pod, idle_memory)):
        return Termination(Cause.OOM_KILLED, f"Out of memory: {why}", Remedy.USE_LESS_MEMORY)
    message = f"Out of memory: this kernel passed its {memory_text(pod.memory_limit)} limit."
    # cgroup v1 kills one process, and the flag outlasts it.
    doubt = "If that killed only a child process earlier, a later exit looks the same."
    return Termination(Cause.OOM_KILLED, message, Remedy.RAISE_LIMIT, "" if pod.main.exit_code == KILLED else doubt)


def _not_by_its_limit(pod: Pod, idle_memory: int | None) -> str:
    if idle_memory is None or not pod.memory_limit or idle_memory > pod.memory_limit * FAR_BELOW_LIMIT:
        return ""
    return (
        f"node {pod.node} most likely ran out of memory. This kernel was idle, and had last used "
        f"{idle_memory // MIB}Mi of its {memory_text(pod.memory_limit)} limit, "
        "though a background job may have grown since."
    )


def _exit(pod: Pod, code: int, idle_memory: int | None) -> Termination:
    if code == 0:
        return Termination(
            Cause.EXITED,
            "Exited: this kernel's process ended, by a crash or by a call to exit.",
            doubt="Its exit code was 0. Some images report that whatever happened, so the two cannot be told apart.",
        )
    ended = f"Crashed: this kernel's process ended with exit code {code}"
    if code == KILLED and (why := _not_by_its_limit(pod, idle_memory)):
        return Termination(Cause.CRASHED, f"{ended}: {why}", Remedy.USE_LESS_MEMORY)
    if code == KILLED and pod.memory_limit:  # containerd can miss the event that would make it OOMKilled
        why = f"it was killed, most likely for passing its {memory_text(pod.memory_limit)} memory limit."
        return Termination(Cause.CRASHED, f"{ended}: {why}", Remedy.RAISE_LIMIT)
    signalled = {128 + number: f", which usually means {number.name}" for number in signal.Signals}
    return Termination(Cause.CRASHED, f"{ended}{signalled.get(code, '')}.")


def _message(pod: Pod) -> str:
    return " ".join((pod.status.message or (pod.disruption.message if pod.disruption else "")).split())
