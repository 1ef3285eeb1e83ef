"""What a pod has no room for, as a quota or the scheduler says it, and which pods could make that room."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from kubernetes.utils import parse_quantity

from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.types import Json

Amounts = Mapping[str, Decimal]  # as a quota names them: pods, requests.memory, limits.cpu


class NoRoom(Refusal):
    """A quota, or another rule of the namespace, has refused a pod or its new limit."""

    def __init__(self, message: str, api_words: str) -> None:
        super().__init__(message, 403, Failure.QUOTA)
        self.api_words = api_words  # for `in_quota`, since the API server gives the amounts in no other form


@dataclass(frozen=True)
class Shortage:
    amounts: Amounts
    namespace: str = ""  # whose quota is full, or empty if the nodes are

    def eased_without(self, pods: list[Json]) -> list[Json]:
        """The fewest of these to delete, taken from the front.

        Where room is made on a node, the pods that have no node go too, or they could take it.
        """
        if self.namespace:
            chosen, suffices = self._covering([pod for pod in pods if pod["metadata"]["namespace"] == self.namespace])
            return chosen if suffices else []
        # Room counts only on one node. How much that has free already is not known, so too little may be enough.
        nodes = Counter(
            pod["spec"]["nodeName"] for pod in pods if "nodeName" in pod["spec"] and self._covering([pod])[0]
        )
        if not nodes:
            return []
        fullest = max(nodes, key=nodes.__getitem__)
        unplaced = [pod for pod in pods if "nodeName" not in pod["spec"]]
        return unplaced + self._covering([pod for pod in pods if pod["spec"].get("nodeName") == fullest])[0]

    def _covering(self, pods: list[Json]) -> tuple[list[Json], bool]:
        lacking, chosen = dict(self.amounts), []
        for pod in pods:
            held = held_by(pod)
            if any(held[name] for name in lacking):
                chosen.append(pod)
                lacking = {name: amount - held[name] for name, amount in lacking.items() if amount > held[name]}
        return chosen, not lacking


def held_by(pod: Json) -> Amounts:
    """What a pod counts for in a quota or on a node. A container's limit stands in for a request that it lacks."""
    held: dict[str, Decimal] = defaultdict(Decimal, pods=Decimal(1))
    for container in pod["spec"]["containers"]:
        resources = container.get("resources") or {}
        limits = resources.get("limits") or {}
        for part, amounts in (("limits", limits), ("requests", limits | (resources.get("requests") or {}))):
            for name, amount in amounts.items():
                held[f"{part}.{name}"] += parse_quantity(amount)
    return held


def in_quota(words: str, namespace: str) -> Shortage | None:
    """Read a quota's refusal.

    The API server lists only what is exceeded: `requested: cpu=2, used: cpu=7, limited: cpu=8`.
    """
    if not (found := re.search(r"requested: (\S+), used: (\S+), limited: (\S*\w)", words)):
        return None
    requested, used, limited = map(_quota_amounts, found.groups())
    return Shortage({name: requested[name] + used[name] - limited[name] for name in requested}, namespace)


def on_nodes(pod: Json, words: str) -> Shortage | None:
    """Read what the nodes lack for a pod.

    `words` say why it is not scheduled. A pod with a nominated node has had room made for it already.
    """
    names = [f"requests.{name}" for name in re.findall(r"Insufficient ([\w./-]*\w)", words)]
    names += ["pods"] * ("Too many pods" in words)
    if not names or pod["status"].get("nominatedNodeName"):
        return None
    return Shortage({name: held_by(pod)[name] for name in names})


def _quota_amounts(text: str) -> Amounts:
    amounts: dict[str, Decimal] = defaultdict(Decimal)
    for name, amount in re.findall(r"(?:count/)?([^,=]+)=([^,]+)", text):
        is_request = name in ("cpu", "memory", "ephemeral-storage")
        amounts[f"requests.{name}" if is_request else name] = parse_quantity(amount)
    return amounts
