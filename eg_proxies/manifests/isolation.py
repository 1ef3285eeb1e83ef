"""What keeps a kernel's pod from its node and from other users' pods, whichever proxy launches it.

- A pod has no token for the Kubernetes API, unless it is Spark's or the operator has asked for one.
- A token's rights end at its namespace, where Pod Security refuses a pod that would reach the node.
- A network policy closes the kernels' ports to all but the gateway.

`kube/namespaces.py` creates these objects.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from ipaddress import ip_network

from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import VOLUME_LISTS, read
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json

PREFIX = "eg-proxies-"  # of these objects' names
ENFORCE_LABEL = "pod-security.kubernetes.io/enforce"
CONFINED = {ENFORCE_LABEL: "baseline"}  # the pods of Enterprise Gateway's Spark kernelspecs do not meet "restricted"
TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
# Enterprise Gateway's default outside its chart. Its holder could take the label off its own namespace.
ALL_POWERFUL_ROLE = "cluster-admin"

_RBAC = "rbac.authorization.k8s.io"
_NARROW_RULES = [
    {"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": ["get", "list", "watch", "create", "delete"]},
    {"apiGroups": [""], "resources": ["services", "persistentvolumeclaims"], "verbs": ["list"]},
]


def gets_token(settings: KernelSettings, *, is_spark: bool) -> bool:
    return is_spark if settings.service_account_token is None else settings.service_account_token


def check_spark(settings: KernelSettings, namespace: str, *, is_private: bool) -> None:
    """Refuse Spark where its token would reach other users, unless the operator has allowed it the token."""
    if settings.service_account_token is False:
        raise Refusal(
            "service_account_token=false cannot hold: Spark needs the token for its executors. "
            "An operator must set it to false only for the other kernelspecs, or leave it unset."
        )
    if settings.service_account_token is None and not is_private:
        raise Refusal(
            f"Spark would run in namespace {namespace}, which others may share, and its token could delete their pods "
            "and mount their files. An operator must give it a namespace for each kernel or each user, or allow that "
            "by setting service_account_token to true for this kernelspec.",
            403,
            Failure.REFUSED,
        )


def hiding_token(env: Mapping[str, str]) -> dict[str, str]:
    """The volume variables that keep the token out of a pod that a launch script makes.

    Kubernetes adds no token to a container that has another mount in its place.
    """
    volumes, mounts = (read(env, name, parse_objects) or [] for name in VOLUME_LISTS)
    if any(str(mount.get("mountPath")).rstrip("/") == TOKEN_FOLDER for mount in mounts):
        return {}
    name = f"{PREFIX}no-token"
    lists = (
        [*volumes, {"name": name, "emptyDir": {}}],
        [*mounts, {"name": name, "mountPath": TOKEN_FOLDER, "readOnly": True}],
    )
    return {key: json.dumps(items, ensure_ascii=False) for key, items in zip(VOLUME_LISTS, lists, strict=True)}


def kernel_namespace(metadata: Json, *, has_token: bool) -> Json:
    """A namespace for one kernel."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    return confined(namespace) if has_token else namespace


def confined(namespace: Json) -> Json:
    metadata = namespace["metadata"]
    return namespace | {"metadata": metadata | {"labels": metadata["labels"] | CONFINED}}


def is_confined(namespace: Json) -> bool:
    return namespace["metadata"].get("labels", {}).get(ENFORCE_LABEL) in ("baseline", "restricted")


def rights(namespace: str, account: str, cluster_role: str) -> list[Json]:
    """What gives a service account the kernel role in its namespace, in the order of creation."""
    objects: list[Json] = []
    role = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": cluster_role}
    if cluster_role == ALL_POWERFUL_ROLE:
        role |= {"kind": "Role", "name": f"{PREFIX}kernel"}
        objects.append({"kind": "Role", "metadata": {"name": role["name"]}, "rules": _NARROW_RULES})
    binding = {
        "kind": "RoleBinding",
        "metadata": {"name": f"{PREFIX}{role['name'].removeprefix(PREFIX)}-{account}"},
        "roleRef": role,
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
    }
    return [{"apiVersion": f"{_RBAC}/v1"} | item for item in (*objects, binding)]


def network_policy(gateway_pod: str, gateway_namespace: str, addresses: Iterable[str]) -> Json:
    """The policy that admits this gateway to a namespace's kernels. `gateway_pod` is as in its identity.

    It names none of the gateway's labels, so it also admits other replicas and whatever pod replaces them. A gateway
    that has no pod of its own in the cluster's network is admitted by its `addresses`. Policies add up, and the name
    follows from the content, so a gateway that this one does not admit adds its own.

    Spark's pods are admitted from the same namespace. No label could narrow that, since a driver may create a pod with
    any labels. What keeps other users' executors out is that they run elsewhere.
    """
    runs_no_users_code = [
        {"key": "kernel_id", "operator": "DoesNotExist"},
        {"key": "component", "operator": "NotIn", "values": ["singleuser-server"]},  # JupyterHub's
    ]
    home = gateway_pod.partition("/")[0] or gateway_namespace
    peers = [
        {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}},
            "podSelector": {"matchExpressions": runs_no_users_code},
        },
        {"podSelector": {"matchExpressions": [{"key": "spark-role", "operator": "Exists"}]}},
        *({"ipBlock": {"cidr": str(ip_network(address))}} for address in sorted(() if gateway_pod else addresses)),
    ]
    spec = {
        "podSelector": {"matchExpressions": [{"key": "kernel_id", "operator": "Exists"}]},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": peers}],
    }
    name = f"{PREFIX}kernels-{hashlib.sha256(json.dumps(spec).encode()).hexdigest()[:10]}"
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec}
