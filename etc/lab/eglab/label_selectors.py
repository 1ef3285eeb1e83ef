"""Reads a network policy's selectors, since the lab's network stores such policies and does not enforce them."""

from .kube import Json


def selects(selector: Json, item: Json) -> bool:
    """It knows `matchLabels` and the operator `DoesNotExist`, which are all that the shipped policies use."""
    labels = item["metadata"]["labels"]
    absent = [each["key"] for each in selector.get("matchExpressions", []) if each["operator"] == "DoesNotExist"]
    return bool(selector["matchLabels"].items() <= labels.items() and labels.keys().isdisjoint(absent))
