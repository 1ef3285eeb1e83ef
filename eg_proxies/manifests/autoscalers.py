"""The annotations that keep an autoscaler from moving a kernel to pack the nodes, and the pods that must lack them."""

from eg_proxies.model.types import Json

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
CAPACITY_TYPE = "karpenter.sh/capacity-type"

# The nodes' labels by which a pod asks GKE for spot capacity.
_GKE_SPOT = {
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "cloud.google.com/gke-provisioning": "spot",
    "cloud.google.com/compute-class": "autopilot-spot",
}


def for_cluster_autoscaler(spec: Json) -> dict[str, str]:
    """The annotation for a pod with that spec, if any.

    GKE Autopilot reads it as a request for an extended run time, and finds no spot node for such a pod. Elsewhere it
    is only a precaution, since the cluster autoscaler by default does not evict a pod that nothing would replace.
    """
    preferred = _node_affinity(spec).get("preferredDuringSchedulingIgnoredDuringExecution") or ()
    terms = [*_required_terms(spec), *(each.get("preference") or {} for each in preferred)]
    asks_for_spot = any(value in _values(term, label) for term in terms for label, value in _GKE_SPOT.items())
    return {} if asks_for_spot else {SAFE_TO_EVICT: "false"}


def for_karpenter(spec: Json, *, needs_drain: bool) -> dict[str, str]:
    """The annotation for a pod with that spec, if any.

    Karpenter does not drain a pod that has it even after a spot notice. `needs_drain` says that the kernel can be
    saved, and that the gateway would not otherwise hear of the notice.
    """
    capacities = [_values(term, CAPACITY_TYPE) for term in _required_terms(spec)]
    may_be_on_spot = any(not values or "spot" in values for values in capacities)
    return {} if needs_drain and may_be_on_spot else {DO_NOT_DISRUPT: "true"}


def _node_affinity(spec: Json) -> Json:
    return (spec.get("affinity") or {}).get("nodeAffinity") or {}


def _required_terms(spec: Json) -> list[Json]:
    """The terms of which a pod's node must meet one, each with the pod's node selector as a part of it."""
    selector = [
        {"key": label, "operator": "In", "values": [value]} for label, value in (spec.get("nodeSelector") or {}).items()
    ]
    required = _node_affinity(spec).get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = required.get("nodeSelectorTerms") or [{}]
    return [{"matchExpressions": selector + (term.get("matchExpressions") or [])} for term in terms]


def _values(term: Json, label: str) -> list[str]:
    """The values that a term names for a label."""
    named = (each for each in term.get("matchExpressions") or () if each.get("key") == label)
    return [value for each in named if each.get("operator") == "In" for value in each.get("values") or ()]
