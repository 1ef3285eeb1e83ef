"""A stand-in for Karpenter's termination of the second node. Unlike `kubectl drain`, it honours `do-not-disrupt`."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import kube
from .second_node import NAME, SecondNode

SPOT = {"karpenter.sh/capacity-type": "spot"}
_GROUP = "karpenter.sh"


@contextmanager
def terminating(node: SecondNode, disruption: str | None = None) -> Iterator[None]:
    """Delete the Node, taint and label it, and evict the pods that allow it. The Node goes when the block ends.

    `disruption` is Karpenter's own reason, such as Drifted. After a spot notice it has none.
    """
    _define_node_claims()
    conditions = [{"type": "DisruptionReason", "status": "True", "reason": disruption}] if disruption else []
    kind = {"apiVersion": f"{_GROUP}/v1", "kind": "NodeClaim"}
    details = {"spec": {"expireAfter": "720h"}, "status": {"conditions": conditions}}
    claim = kube.create(kind | {"metadata": {"generateName": "spot-"}} | details)["metadata"]
    owner = kind | {"name": claim["name"], "uid": claim["uid"]}
    held = {"finalizers": [f"{_GROUP}/termination"], "ownerReferences": [owner]}
    taints = kube.patch("nodes", NAME, None, {"metadata": held})["spec"].get("taints", [])
    try:
        node.delete()
        labels = {"node.kubernetes.io/exclude-from-external-load-balancers": "karpenter"}
        taints.append({"key": f"{_GROUP}/disrupted", "effect": "NoSchedule"})
        kube.patch("nodes", NAME, None, {"metadata": {"labels": labels}, "spec": {"taints": taints}})
        for pod in node.pods():
            if pod["metadata"].get("annotations", {}).get(f"{_GROUP}/do-not-disrupt") != "true":
                kube.evict(pod)
        yield
    finally:
        node.kill()
        kube.patch("nodes", NAME, None, {"metadata": {"finalizers": None}})
        kube.delete("nodeclaims", claim["name"])


def _define_node_claims() -> None:
    """The definition is left in place: removing one stalls the quota controller, and so other tests."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    kube.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"nodeclaims.{_GROUP}"},
            "spec": {
                "group": _GROUP,
                "scope": "Cluster",
                "names": {"kind": "NodeClaim", "plural": "nodeclaims"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
    )
