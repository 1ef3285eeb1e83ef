"""Kubernetes' label selectors, for objects in plain JSON."""

from .kube import Json


def selects(selector: Json, item: Json) -> bool:
    labels = item["metadata"].get("labels", {})

    def holds(term: Json) -> bool:
        is_there, is_listed = term["key"] in labels, labels.get(term["key"]) in term.get("values", [])
        return {"Exists": is_there, "DoesNotExist": not is_there, "In": is_listed, "NotIn": not is_listed}[
            term["operator"]
        ]

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(holds, selector.get("matchExpressions", [])))
