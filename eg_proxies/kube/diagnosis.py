"""Why a pod ended, from the pod alone. Where the evidence fits two causes, the text says so."""

import re
import signal

from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.kube.pod import Pod
from eg_proxies.model.causes import Cause, Termination

VANISHED = Termination(
    Cause.DELETED,
    "Deleted: this kernel's pod disappeared while the gateway could not watch it. "
    "A deletion cannot be told apart from an eviction or a lost node.",
)


def diagnose(pod: Pod) -> Termination | None:
    """None while the kernel lives. A DisruptionTarget alone is an intention, which the pod may survive."""
    marked = pod.status.reason in ("Evicted", "Preempting", "Terminated", "Shutdown", "NodeShutdown", "NodeLost")
    exited = pod.main.exit_code is not None
    if not (marked or exited or pod.deleting or pod.gone or pod.phase in ("Succeeded", "Failed")):
        return None
    if disrupted := _disruption(pod):
        return disrupted
    if pod.main.exit_reason == "OOMKilled":
        return _out_of_memory(pod)
    if pod.deleting:
        return Termination(Cause.DELETED, f"Deleted: someone deleted this kernel's pod, {pod.name}, or its namespace.")
    if not pod.status.reason:  # with one, the kubelet ended the pod, and the exit code says nothing
        if pod.main.exit_reason in ("ContainerStatusUnknown", "Unknown"):  # their exit codes are made up
            return Termination(
                Cause.NODE_LOST,
                f"Node lost: node {pod.node} lost this kernel's container. "
                "A reboot cannot be told apart from a spot node that was replaced under the same name.",
            )
        if pod.main.exit_code is not None:
            return _exit(pod.main.exit_code)
        if pod.gone:
            return VANISHED
    why = _words(pod) or pod.status.reason or "no reason given"
    return Termination(Cause.CRASHED, f"Crashed: this kernel's pod failed ({why}).")


def _disruption(pod: Pod) -> Termination | None:
    reason = pod.disruption.reason if pod.disruption else ""
    words = _words(pod)
    if "node shutdown" in words or "shutting down" in words or pod.status.reason in ("Shutdown", "NodeShutdown"):
        return Termination(
            Cause.NODE_LOST,
            f"Node lost: node {pod.node} shut down. "
            "A reclaimed spot node cannot be told apart from any other shutdown.",
        )
    if reason == "PreemptionByScheduler" or pod.status.reason == "Preempting":
        return Termination(Cause.PREEMPTED, "Preempted: this kernel's pod gave way to one of higher priority.")
    if pod.status.reason == "Evicted" or reason == "TerminationByKubelet":
        if short := re.search(r"low on resource: ([\w./-]*\w)", words):
            return Termination(
                Cause.EVICTED, f"Evicted: this kernel was evicted, as node {pod.node} ran low on {short[1]}."
            )
        return Termination(Cause.EVICTED, f"Evicted: this kernel was evicted by node {pod.node} ({words}).")
    if reason == "EvictionByEvictionAPI":
        return Termination(
            Cause.EVICTED,
            f"Evicted: this kernel was evicted from node {pod.node} through the eviction API, as in a drain. "
            "Maintenance, a scale-down and a spot node's notice all look like this.",
        )
    if reason == "DeletionByTaintManager":
        return Termination(
            Cause.NODE_LOST,
            f"Node lost: node {pod.node} got a NoExecute taint. "
            "A node that stopped answering cannot be told apart from one that was tainted on purpose.",
        )
    if reason == "DeletionByPodGC" or pod.status.reason == "NodeLost":
        return Termination(
            Cause.NODE_LOST, f"Node lost: node {pod.node} is gone, as after a spot reclaim or a failure."
        )
    if reason and pod.deleting:
        return Termination(Cause.EVICTED, f"Evicted: this kernel was evicted from node {pod.node} ({words or reason}).")
    return None


def _out_of_memory(pod: Pod) -> Termination:
    if not pod.memory_limit:
        return Termination(Cause.OOM_KILLED, f"Out of memory: this kernel has no limit, and node {pod.node} ran out.")
    message = f"Out of memory: this kernel passed its {memory_text(pod.memory_limit)} limit."
    if pod.main.exit_code != 137:  # cgroup v1 kills one process, and the flag outlasts it
        message += " (If that killed only a child process earlier, a later exit looks the same.)"
    return Termination(Cause.OOM_KILLED, message)


def _exit(code: int) -> Termination:
    if code == 0:
        return Termination(
            Cause.EXITED,
            "Exited: this kernel's process ended. Its image reports exit code 0 whatever happened, "
            "so a crash cannot be told apart from a call to exit.",
        )
    signalled = {128 + number: f", which usually means {number.name}" for number in signal.Signals}
    return Termination(
        Cause.CRASHED, f"Crashed: this kernel's process ended with exit code {code}{signalled.get(code, '')}."
    )


def _words(pod: Pod) -> str:
    message = pod.status.message or (pod.disruption.message if pod.disruption else "")
    return " ".join(message.split()).rstrip(".")[:300]
