"""What a pod has no room for, read from the words of a quota or of the scheduler."""

import re
from dataclasses import dataclass

from eg_proxies.kube.pod import Pod
from eg_proxies.model.types import Json


@dataclass(frozen=True)
class Shortage:
    resources: frozenset[str]  # as a container names them, and "pods"
    namespace: str = ""  # whose quota is full, or empty if the nodes are

    def is_eased_without(self, pod: Json) -> bool:
        amounts = (container.get("resources", {}) for container in pod["spec"]["containers"])
        held = {"pods", *(name for each in amounts for part in ("requests", "limits") for name in each.get(part, ()))}
        return bool(held & self.resources)


def in_quota(words: str, namespace: str) -> Shortage | None:
    """The API server lists only what is exceeded, as in `requested: pods=1,limits.memory=2Gi, used: ...`."""
    requested = re.search(r"requested: (\S+)", words)
    names = re.findall(r"(?:requests\.|limits\.|count/)?([^,=]+)=", requested[1]) if requested else []
    return Shortage(frozenset(names), namespace) if names else None


def on_nodes(pod: Pod) -> Shortage | None:
    words = pod.unschedulable.message if pod.unschedulable and not pod.deleting else ""
    names = re.findall(r"Insufficient ([\w./-]*\w)", words) + ["pods"] * ("Too many pods" in words)
    return Shortage(frozenset(names)) if names else None
