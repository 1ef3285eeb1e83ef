"""Pods as the API server writes them, and settings as a gateway resolves them."""

import pytest

from eg_proxies.config.policy import decide
from eg_proxies.config.precedence import resolve
from eg_proxies.kube.pod import read_pod
from eg_proxies.model.errors import Refusal

MIB, GIB = 2**20, 2**30
IMAGE = "registry.test/kernel:1"
WHEN = "2025-01-02T03:04:05Z"
RUNNING = {"running": {"startedAt": WHEN}}
LAUNCH = {
    "KERNEL_ID": "k1",
    "KERNEL_USERNAME": "jo",
    "KERNEL_LANGUAGE": "python",
    "KERNEL_IMAGE": IMAGE,
    "KERNEL_POD_NAME": "jo-222222222222",
    "KERNEL_NAMESPACE": "team",
    "KERNEL_SERVICE_ACCOUNT_NAME": "default",
    "KERNEL_UID": "1000",
    "KERNEL_GID": "100",
}


def refusal(function, *arguments, **keywords):
    with pytest.raises(Refusal) as caught:
        function(*arguments, **keywords)
    return caught.value


def policy(kernelspec=None, env=None, config=None, **keywords):
    return decide(resolve(kernelspec or {}, config or {}, {}).checked(), env or {}, **keywords)


def settings(**typed):
    return resolve(typed, {}, {}).checked().kernel


def terminated(code, reason="Error", message=""):
    return {"terminated": {"exitCode": code, "reason": reason, "message": message}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def disruption(reason, message=""):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message}]


def raw_pod(
    state=RUNNING,
    *,
    name="jo-1",
    namespace="team",
    kernel_id="k1",
    component="kernel",
    node="node-1",
    limits=None,
    deleting=False,
    finalizers=(),
    sidecar=None,
    init=None,
    native_sidecar=None,
    version=1,
    **status,
):
    """`sidecar`, `init` and `native_sidecar` are the states of further containers."""
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": f"uid-{name}",
        "resourceVersion": str(version),
        "creationTimestamp": WHEN,
        "labels": {"kernel_id": kernel_id, "component": component},
        "finalizers": list(finalizers),
    }
    kernel = {
        "name": "kernel",
        "image": IMAGE,
        "env": [{"name": "KERNEL_ID", "value": kernel_id}],
        "resources": {"limits": {"memory": "300Mi"} if limits is None else limits},
    }
    spec = {"containers": [kernel], "initContainers": []} | ({"nodeName": node} if node else {})
    status = {"phase": "Running", "podIP": "192.0.2.7", "containerStatuses": [], "initContainerStatuses": []} | status
    if state:
        status["containerStatuses"].append({"name": "kernel", "state": state})
    if sidecar:
        spec["containers"].insert(0, {"name": "mesh", "image": "mesh:1"})
        status["containerStatuses"].append({"name": "mesh", "state": sidecar})
    if native_sidecar:
        spec["initContainers"].append({"name": "proxy", "image": "proxy:1", "restartPolicy": "Always"})
        status["initContainerStatuses"].append({"name": "proxy", "state": native_sidecar})
    if init:
        spec["initContainers"].append({"name": "setup", "image": "setup:1"})
        status["initContainerStatuses"].append({"name": "setup", "state": init})
    if deleting:
        metadata["deletionTimestamp"] = WHEN
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def pod(*arguments, **keywords):
    return read_pod(raw_pod(*arguments, **keywords))
