import pytest

from eg_proxies.launch.failures import (
    ImageFailure,
    exited_before_callback,
    fatal,
    over_ceiling,
    progress_of,
    rejected,
    setback,
    waiting_for,
)
from eg_proxies.model.errors import Refusal

from ..builders import IMAGE, RUNNING, disruption, pod, policy, terminated, waiting

DIALOG = 60  # about what JupyterLab's dialog shows
INITIALIZING = waiting("PodInitializing")


def pending(state, **keywords):
    return pod(state, phase="Pending", **keywords)


@pytest.mark.parametrize(
    ("stuck", "reason", "value"),
    [
        (pending(waiting("InvalidImageName")), "image", IMAGE),
        (pending(waiting("ErrImageNeverPull")), "image", IMAGE),
        (pending(waiting("ErrImagePull", "failed to resolve reference: not found")), "image", IMAGE),
        (pending(waiting("ErrImagePull", "pull access denied, repository does not exist")), "image", IMAGE),
        (pending(waiting("ImagePullBackOff", "Back-off: ErrImagePull: 401 Unauthorized")), "image", IMAGE),
        (pending(INITIALIZING, init=waiting("ErrImagePull", "manifest unknown")), "image", "setup:1"),
        (pending(waiting("CreateContainerConfigError", 'secret "db" not found')), "missing_object", '"db"'),
        (
            pod(terminated(3, message="A=b\nno such module\n"), phase="Failed"),
            "exit",
            "code 3 at start: no such module",
        ),
        (pod(INITIALIZING, init=terminated(2, message="no disk"), phase="Failed"), "exit", "setup exited with code 2"),
        (pod(terminated(3), native_sidecar=terminated(143), phase="Failed"), "exit", "Kernel exited with code 3"),
        (pod(INITIALIZING, native_sidecar=terminated(143), init=terminated(2), phase="Failed"), "exit", "setup"),
        (pod(None, phase="Failed", reason="SysctlForbidden", message="Pod was rejected: sysctl"), "crashed", "sysctl"),
        (
            pending(waiting("CreateContainerConfigError", "container has runAsNonRoot and image will run as root")),
            "missing_object",
            "root",
        ),
        (pod(terminated(137), phase="Failed"), "exit", "exit code 137"),
        (pod(terminated(137, "OOMKilled"), phase="Failed"), "oom_killed", "300Mi"),
        (pending(None, deleting=True), "deleted", "someone deleted"),
    ],
)
def test_what_cannot_come_right_is_named_first(stuck, reason, value):
    refused = fatal(stuck, {})
    assert (refused.reason, setback(stuck)) == (reason, None)
    assert value in str(refused)[:DIALOG]


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (pod(None, phase="Failed", reason="OutOfcpu", message="Pod was rejected: no CPU"), "rejected the pod: no CPU."),
        (pod(None, phase="Failed", reason="UnexpectedAdmissionError", message="Pod Allocate failed"), "Allocate"),
        (pod(None, phase="Failed", reason="Evicted", message="Pod was rejected: [DiskPressure]. "), "DiskPressure"),
        (pod(INITIALIZING, init=terminated(137), phase="Failed", reason="Evicted"), "evicted"),
        (pending(None, deleting=True, conditions=disruption("PreemptionByScheduler")), "Preempted"),
    ],
)
def test_what_a_node_did_to_one_pod_is_tried_again_with_another(lost, words):
    assert words in setback(lost).message


@pytest.mark.parametrize("state", [waiting("InvalidImageName"), waiting("ErrImageNeverPull"), terminated(2)])
def test_only_a_failure_of_the_kernels_own_image_is_held_against_it(state):
    own, other = pod(state, phase="Failed"), pod(INITIALIZING, init=state, phase="Failed")
    assert (type(fatal(own, {})), type(fatal(other, {}))) == (ImageFailure, Refusal)
    assert type(exited_before_callback(fatal(own, {}), own, "gateway:8877")) is ImageFailure


@pytest.mark.parametrize("log", ["starting\nKERNEL_TOKEN=hunter2222", "bad token hunter2222"])
def test_an_exit_quotes_no_secret(log):
    message = str(fatal(pod(terminated(1, message=log), phase="Failed"), {"KERNEL_TOKEN": "hunter2222"}))
    assert message.startswith("Kernel exited with code 1")
    assert "hunter2222" not in message


NO_ROOM = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available: 1 Insufficient memory."}


@pytest.mark.parametrize(
    ("slow", "label", "words"),
    [
        (pending(None, node="", conditions=[NO_ROOM]), "unschedulable", "1 Insufficient memory"),
        (pending(None, node=""), "scheduling", "No scheduler"),
        (pending(None), "creating", "Node node-1 has not started"),
        (pending(waiting("ContainerCreating")), "pulling", f"{IMAGE} is probably still being pulled"),
        (pending(INITIALIZING, native_sidecar=RUNNING), "pulling", IMAGE),
        (pending(INITIALIZING, init=RUNNING), "initializing", "setup"),
        (pending(waiting("ErrImagePull", "503 Service Unavailable")), "pull_error", "503"),
        (pending(waiting("ErrImagePull", "429 Too Many Requests")), "pull_error", "429"),
        (pending(waiting("ImagePullBackOff", "dial tcp: i/o timeout")), "pull_error", "i/o timeout"),
        (pending(waiting("CreateContainerConfigError", "failed to sync secret cache: timed out")), "creating", "sync"),
        (
            pending(
                waiting(
                    "CreateContainerConfigError",
                    "services have not yet been read at least once, cannot construct envvars",
                )
            ),
            "creating",
            "services",
        ),
        (
            pending(waiting("ErrImagePull", "parent snapshot sha256:ab does not exist: not found")),
            "pull_error",
            "parent",
        ),
    ],
)
def test_what_may_come_right_is_waited_for(slow, label, words):
    assert (fatal(slow, {}), setback(slow)) == (None, None)
    assert waiting_for(slow)[0] == label
    assert words in waiting_for(slow)[1]


def unschedulable(message):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return pending(None, node=None, conditions=[condition])


@pytest.mark.parametrize(
    ("awaited", "line"),
    [
        (pod(deleting=True), "Waiting for node node-1 to remove the kernel's last pod"),
        (pending(None, node=None, deleting=True), "Waiting for Kubernetes to remove the kernel's last pod"),
        (pending(None, node=None), "Waiting for a node"),
        (unschedulable("1 Insufficient cpu. preemption: none helps"), "Waiting for a node: 1 Insufficient cpu."),
        (unschedulable(""), "Waiting for a node: Unschedulable"),
        (pending(waiting("ContainerCreating")), f"Pulling the image {IMAGE}, or attaching volumes, on node node-1"),
        (pending(INITIALIZING, init=RUNNING), "Init container setup is still running"),
        (pod(), "Starting the kernel on node node-1"),
    ],
)
def test_a_waiting_cell_is_told_each_stage(awaited, line):
    assert progress_of(awaited) == line


def limited(memory, cpu="1", component="kernel"):
    return pod(limits={"memory": memory, "cpu": cpu}, component=component)


CEILINGS = policy({"max_memory_limit": "2Gi", "max_cpu_limit": 2})


@pytest.mark.parametrize(
    ("pods", "words"),
    [
        ([pod(limits={})], "No memory limit on pod jo-1"),
        ([pod()], "no CPU limit"),
        ([limited("2049Mi")], "max_memory_limit=2Gi: pod jo-1 has a limit of 2049Mi"),
        ([limited("1Gi", "2001m")], "max_cpu_limit=2: pod jo-1 has a CPU limit of 2001m"),
        ([limited("1Gi"), *[limited("1Gi", component="worker")] * 2], "3 pods together have a limit of 3Gi"),
    ],
)
def test_pods_that_escape_the_ceiling(pods, words):
    assert words in over_ceiling(pods, CEILINGS)
    assert over_ceiling(pods, policy()) is None


@pytest.mark.parametrize("pods", [[], [limited("2Gi", "2")], [limited("1Gi"), pod(component="worker")]])
def test_pods_within_the_ceiling(pods):
    assert over_ceiling(pods, CEILINGS) is None


FORBIDDEN = 'pods "jo-1" is forbidden: '


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        ('namespaces "nowhere" not found', 404, ("Namespace nowhere does not exist.", 400, "missing_object")),
        (
            FORBIDDEN + 'error looking up service account team/robot: serviceaccount "robot" not found',
            403,
            ("Service account robot does not exist in namespace team.", 400, "service_account"),
        ),
        (FORBIDDEN + "exceeded quota: small, requested: pods=1", 403, ("Exceeded quota: small", 403, "quota")),
        (FORBIDDEN + 'violates PodSecurity "restricted"', 403, ("Refused: violates PodSecurity", 403, "refused")),
        ('admission webhook "gate" denied the request: no GPUs', 400, ("Refused: no GPUs (admission", 400, "refused")),
        ('Pod "jo-1" is invalid: spec.volumes[0].name: Required', 422, ("Refused: spec.volumes[0]", 400, "refused")),
    ],
)
def test_the_api_servers_refusal_begins_with_its_cause(words, status, expected):
    refused = rejected(words, status)
    assert (str(refused)[: len(expected[0])], refused.status, refused.reason) == expected
