"""Why a pod's kernel is not running yet: what can never come right, and what still may."""

import re
from collections.abc import Mapping, Sequence

from eg_proxies.config.parsing.durations import duration_label
from eg_proxies.config.parsing.quantities import cpu_quantity, memory_text
from eg_proxies.config.policy import Policy, memory_ceiling_name
from eg_proxies.config.variables import quotable
from eg_proxies.kube.diagnosis import KILLED, diagnose, kubelet_words
from eg_proxies.kube.homes import HomeHolder
from eg_proxies.kube.pod import Container, Pod, Reason
from eg_proxies.kube.shortage import NoRoom
from eg_proxies.model.causes import Cause, Remedy, Termination
from eg_proxies.model.errors import Failure, Refusal

LONG_RUNNING = 20.0  # a kernel that has not answered by then is hardly just slow

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
# What registries and runtimes say when asking again is pointless.
_HOPELESS_PULL = re.compile(
    r"not found|manifest unknown|name unknown|does not exist|access denied|: denied|unauthorized"
    r"|\b403 forbidden|no basic auth|no match for platform|no matching manifest|no such host",
    re.IGNORECASE,
)
# containerd's own races end in "not found" too.
_RUNTIME_RACE = re.compile(r"snapshot|content digest|failed to (extract|unpack) layer")
# A kubelet that has just started gives the same reason for what it has yet to read, and then recovers.
_HOPELESS_CONFIG = re.compile(r"not found|couldn't find key|runAsNonRoot|non-root|invalid|unsupported", re.IGNORECASE)
_REJECTION = re.compile(r"OutOf.+|UnexpectedAdmissionError|NodeAffinity|NodePorts|TaintToleration")
_REJECTED_BY_ANY_NODE = ("SysctlForbidden", "AppArmor", "PodOSNotSupported")


class ImageFailure(Refusal):
    """The kernel's own image cannot be pulled, or has exited at start. The breaker counts only these."""


def setback(pod: Pod) -> Termination | None:
    """What has ended a starting pod, if that was its node's doing and so need not happen to another."""
    if pod.status.reason in _REJECTED_BY_ANY_NODE or (termination := diagnose(pod)) is None:
        return None
    if pod.status.message.startswith("Pod was rejected") or _REJECTION.fullmatch(pod.status.reason):
        words = kubelet_words(pod).removeprefix("Pod was rejected: ")
        return Termination(Cause.LAUNCH_FAILED, f"Node {pod.node} rejected the pod: {words}.")
    disrupted = termination.cause in (Cause.EVICTED, Cause.PREEMPTED, Cause.NODE_LOST)
    return termination if disrupted and termination.remedy is not Remedy.WRITE_LESS else None


def fatal(pod: Pod, env: Mapping[str, str]) -> Refusal | None:
    for container in (*pod.inits, pod.main, *pod.sidecars):
        if refusal := _cannot_start(pod, container):
            return refusal
    termination = diagnose(pod)
    if termination is None:
        return None
    if termination.cause in (Cause.CRASHED, Cause.EXITED) and not pod.status.reason:
        if pod.main.exit_code == KILLED and termination.remedy is Remedy.RAISE_LIMIT:
            return Refusal(f"{termination.message} It had not finished starting.", 500, Failure.EXIT)
        if failed := next((init for init in pod.inits if init.exit_code), None):
            return _exited(f"Init container {failed.name}", pod, failed, env)
        if pod.main.exit_code is not None:
            return _exited("Kernel", pod, pod.main, env)
    return Refusal(f"{termination.message} It had not finished starting.", 500, termination.cause)


def _cannot_start(pod: Pod, container: Container) -> Refusal | None:
    if container.waiting is None:
        return None
    reason, words = container.waiting.reason, container.waiting.message
    if reason == "InvalidImageName":
        return _failure_of(pod, container)(f"Image {container.image!r} is not a valid image name.", 400, Failure.IMAGE)
    hopeless = (
        reason in _PULL_ERRORS
        and _HOPELESS_PULL.search(words)
        and not _RUNTIME_RACE.search(words.replace(container.image, ""))
    )
    if reason == "ErrImageNeverPull" or hopeless:
        return _failure_of(pod, container)(f"Image {container.image} cannot be pulled: {words}", 400, Failure.IMAGE)
    if reason == "CreateContainerConfigError" and _HOPELESS_CONFIG.search(words):
        return Refusal(f"{words}: the container cannot be created.", 400, Failure.MISSING_OBJECT)
    return None


def _exited(what: str, pod: Pod, container: Container, env: Mapping[str, str]) -> Refusal:
    line = quotable(container.last_line, env) if container.exit_code else ""
    detail = f": {line}" if line else ""
    return _failure_of(pod, container)(
        f"{what} exited with code {container.exit_code} at start{detail} (image {container.image})", 500, Failure.EXIT
    )


def _failure_of(pod: Pod, container: Container) -> type[Refusal]:
    """The kind of refusal for a container that has failed.

    A failure inside another image, such as a sidecar's, says nothing about the kernel's.
    """
    return ImageFailure if container.image == pod.main.image else Refusal


def exited_before_callback(exited: Refusal, pod: Pod, address: str) -> Refusal:
    """Add to an exit's refusal that the launcher had not called back.

    EG's Python and R images exit with 0 whatever happened, and their launchers try the call only once.
    """
    mesh = (
        " If a service mesh carries that call, have its proxy start first, "
        "as Istio's holdApplicationUntilProxyStarts does."
    )
    never = f"{exited}. It had not called back to {address}."
    return type(exited)(never + (mesh if pod.sidecars else ""), exited.status, exited.reason)


def why_silent(pod: Pod, ran: float, address: str, *, called_back: bool) -> str:
    """Words that begin a timeout's message, for a container that has run for `ran` seconds."""
    if called_back:
        what, cause = f"but its kernel at {pod.ip} has not answered", "A network policy may block it"
    else:
        what = f"but never called back to {address}"
        cause = "A service mesh or a network policy may block that response address"
    if ran < LONG_RUNNING:
        return f"The container has run for only {duration_label(ran)}, {what}. It may just need longer"
    return f"The container has run for {duration_label(ran)}, {what}. {cause}, unless node {pod.node} is overloaded"


def waiting_for(pod: Pod) -> tuple[str, str]:
    """A metric label, and words that begin a timeout's message."""
    if pod.unschedulable:
        return "unschedulable", f"No node for the pod: {pod.unschedulable.message or pod.unschedulable.reason}"
    if not pod.node:
        return "scheduling", f"No scheduler has placed pod {pod.name}"
    for container in (*pod.inits, pod.main, *pod.sidecars):
        if container.waiting and container.waiting.reason in _PULL_ERRORS:
            return "pull_error", f"Image {container.image} keeps failing to pull: {container.waiting.message}"
        if container.waiting and container.waiting.message:
            return "creating", f"Container {container.name} cannot start yet: {container.waiting.message}"
    if busy := next((init for init in pod.inits if init.running), None):
        return "initializing", f"Init container {busy.name} is still running"
    if pod.main.waiting is None and not pod.main.running:
        return "creating", f"Node {pod.node} has not started pod {pod.name}"
    return "pulling", f"Image {pod.main.image} is probably still being pulled (or a volume attached) on node {pod.node}"


def progress_of(pod: Pod) -> str:
    """What a pod waits for, in words for the person whose cell waits for it."""
    label, words = waiting_for(pod)
    if pod.deleting:
        return f"Waiting for {f'node {pod.node}' if pod.node else 'Kubernetes'} to remove the kernel's last pod"
    if pod.running:
        return f"Starting the kernel on node {pod.node}"
    if pod.unschedulable:
        return f"Waiting for a node: {scheduler_words(pod.unschedulable)}"
    if label == "pulling":
        return f"Pulling the image {pod.main.image}, or attaching volumes, on node {pod.node}"
    return "Waiting for a node" if label == "scheduling" else words


def scheduler_words(unschedulable: Reason) -> str:
    """Why the scheduler has not placed a pod, without the part on why it cannot make room."""
    return re.split(" no new claims to deallocate| preemption:", unschedulable.message)[0] or unschedulable.reason


def over_ceiling(pods: Sequence[Pod], policy: Policy) -> str | None:
    """Say how a kernel's pods pass a ceiling, if they do.

    A launch script may ignore our variables, and Spark adds executors later: judge the pods that exist.

    A kernel's pods share the ceilings for memory and GPUs. The CPU ceiling is for the kernel's own.
    """
    memory, cpu, setting = policy.memory.ceiling, policy.cpu.ceiling, memory_ceiling_name(policy.memory)
    for pod in pods:
        if memory and not pod.memory_limit:
            return f"No memory limit on pod {pod.name}, which escapes {setting}={memory_text(memory)}."
        if cpu and pod.is_kernel and (pod.cpu_limit or cpu + 1) > cpu:
            has = f"a CPU limit of {cpu_quantity(pod.cpu_limit)}" if pod.cpu_limit else "no CPU limit"
            return f"Above max_cpu_limit={cpu_quantity(cpu)}: pod {pod.name} has {has}."
    if policy.max_gpus is not None and (gpus := sum(pod.gpus for pod in pods)) > policy.max_gpus:
        return f"Above max_gpus={policy.max_gpus}: this kernel's pods ask for {gpus}."
    total = sum(pod.memory_limit or 0 for pod in pods)
    if memory and total > memory:
        whose = f"pod {pods[0].name} has" if len(pods) == 1 else f"this kernel's {len(pods)} pods together have"
        return f"Above {setting}={memory_text(memory)}: {whose} a limit of {memory_text(total)}."
    return None


def no_storage(claim: str, storage_class: str | None) -> Refusal:
    """The refusal for a home that no provisioner will make.

    The stock role may read neither storage classes nor events, so the causes cannot be told apart.
    """
    if storage_class:
        why = f"Storage class {storage_class} does not exist, or has no volume to give"
    else:
        why = "The cluster has no default storage class"
    remedy = "An operator must set home_storage_class to one that provisions volumes."
    return Refusal(f"{why}, so your home ({claim}) cannot be made. {remedy}", 400, Failure.MISSING_OBJECT)


def home_is_held(holders: Sequence[HomeHolder]) -> str:
    """Why a pod has no node, if its user's other kernels keep their home on one that cannot take it."""
    named = ", ".join(f"{each.kernelspec} ({each.kernel_id[:8]})" for each in holders)
    whose, which = ("kernel", "that kernel") if len(holders) == 1 else ("kernels", "each of those")
    return (
        f"Your home folder is in use by your {whose} {named} on node {holders[0].node}, and can be on only one node "
        f"at a time. That node cannot take this kernel. Run `%kernel sleep` in {which}, or shut it down"
    )


def rejected(words: str, status: int) -> Refusal:
    """The API server's refusal to create something, with the offending value moved to the front."""
    words = re.sub(r'^\S+ "[^"]*" is (forbidden|invalid): ', "", words)
    if match := re.search(r'^namespaces "([^"]*)" not found', words):
        return Refusal(f"Namespace {match[1]} does not exist.", 400, Failure.MISSING_OBJECT)
    if match := re.search(r'service account ([^/]*)/.*serviceaccount "([^"]*)" not found', words):
        return Refusal(
            f"Service account {match[2]} does not exist in namespace {match[1]}.", 400, Failure.SERVICE_ACCOUNT
        )
    if re.match(r"exceeded quota|status unknown for quota", words):
        remedy = "Shut down another kernel to make room, or ask an operator to raise the quota."
        return NoRoom(f"{words[0].upper()}{words[1:].rstrip('.')}. {remedy}", words)
    if match := re.search(r"denied (?:the )?request: (.*)", words, re.DOTALL):
        words = f"{match[1]} ({words[: match.start()].strip()})"
    return Refusal(f"Refused: {words[:1000]}", 403 if status == 403 else 400, Failure.REFUSED)
