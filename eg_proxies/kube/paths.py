"""Where objects live in the API."""

from urllib.parse import quote

from eg_proxies.manifests.spark import GROUP_VERSION

_VERSIONS = {
    "networkpolicies": "networking.k8s.io/v1",
    "roles": "rbac.authorization.k8s.io/v1",
    "nodeclaims": "karpenter.sh/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
    "sparkapplications": GROUP_VERSION,
    "selfsubjectaccessreviews": "authorization.k8s.io/v1",
}
_CLUSTER_WIDE = ("namespaces", "persistentvolumes")


def plural(kind: str) -> str:
    return "networkpolicies" if kind == "NetworkPolicy" else kind.lower() + "s"


def group_of(resource: str) -> str:
    """Its API group, which is empty for the core one."""
    return _VERSIONS.get(resource, "").partition("/")[0]


def path(resource: str, namespace: str = "", name: str = "") -> str:
    """The path of a collection, or of one object. With no namespace, a namespaced resource's path spans the cluster."""
    scope = ["namespaces", namespace] if namespace and resource not in _CLUSTER_WIDE else []
    parts = [*scope, resource, *([name] if name else [])]
    root = f"apis/{_VERSIONS[resource]}" if resource in _VERSIONS else "api/v1"
    return "/".join(["", root, *(quote(part, safe="") for part in parts)])
