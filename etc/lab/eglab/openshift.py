"""Admission policies that refuse what OpenShift's security context constraints (SCCs) refuse of a kernel's pod.

They cover the ids and the seccomp profile of the pod's own securityContext. Unlike an SCC, they assign nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from . import kube
from .kube import Json
from .waiting import until

FIRST_UID = 1_000_620_000  # of the range that the namespace is given
_CONTAINER = {"name": "probe", "image": "lab.test/pause:1"}
_CONTEXT = "object.spec.securityContext"
_RULES = {
    "anyuid": {"seccomp may not be set": f"!has({_CONTEXT}.seccompProfile)"},
    "restricted-v2": {
        "runAsUser must be in the namespace's range": (
            f"!has({_CONTEXT}.runAsUser) || "
            f"({_CONTEXT}.runAsUser >= {FIRST_UID} && {_CONTEXT}.runAsUser < {FIRST_UID + 10_000})"
        ),
        "fsGroup is not an allowed group": f"!has({_CONTEXT}.fsGroup) || {_CONTEXT}.fsGroup == {FIRST_UID}",
        "only the runtime's seccomp profile is allowed": (
            f"!has({_CONTEXT}.seccompProfile) || {_CONTEXT}.seccompProfile.type == 'RuntimeDefault'"
        ),
    },
}


@contextmanager
def constrained(namespace: str, scc: str) -> Iterator[None]:
    """The pods of `namespace`, and of no other, are held to "anyuid" or "restricted-v2"."""
    name = f"{namespace}-{scc}"
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {"resourceRules": [pods]},
        "validations": [{"expression": rule, "message": message} for message, rule in _RULES[scc].items()],
    }
    binding = {
        "policyName": name,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}},
    }
    offender = {"securityContext": {"seccompProfile": {"type": "Unconfined"}}, "containers": [_CONTAINER]}
    try:
        kube.create(common | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
        kube.create(common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})
        until(lambda: name in refusal(namespace, offender), what=f"the API server to apply {scc}")
        yield
    finally:
        kube.delete("validatingadmissionpolicybindings", name)
        kube.delete("validatingadmissionpolicies", name)


def refusal(namespace: str, spec: Json) -> str:
    """Why a pod with this spec would be refused, or "". Nothing is created."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}
    try:
        kube.request("POST", kube.path("pods", None, namespace), json=pod, params={"dryRun": "All"})
    except kube.ApiError as error:
        return str(error)
    return ""
