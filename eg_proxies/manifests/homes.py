"""A user's home, and the namespaces that outlast a kernel.

They carry no `kernel_id` label and no gateway's, since the sweep deletes what it finds by those. The names, labels
and annotations here are version 1 of their format, and the labels' value is that version.
"""

import json
from dataclasses import dataclass

from eg_proxies.config.parsing.quantities import memory_quantity
from eg_proxies.config.parsing.user_patterns import with_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.manifests.names import USER_ANNOTATION, USER_LABEL, user_slug
from eg_proxies.model.types import Json

VERSION = "v1"
HOME_LABEL = "eg-proxies/home"  # on the claim, and on the pods that must share a node for it
NAMESPACE_LABEL = "eg-proxies/namespace"
STORAGE_ANNOTATION = "eg-proxies/storage"  # the class and the mode as they were asked for, before any default
DEFAULT_NAMESPACE = "jupyter-{user}"
VOLUME = "eg-proxies-home"


@dataclass(frozen=True)
class Home:
    user: str
    size: int
    storage_class: str | None
    access_mode: str
    path: str

    @classmethod
    def of(cls, user: str, settings: KernelSettings) -> "Home | None":
        if not settings.home_size:
            return None
        path = with_user(settings.home_path, user_slug(user))
        return cls(user, settings.home_size, settings.home_storage_class, settings.home_access_mode, path)

    @property
    def claim_name(self) -> str:
        return f"home-{user_slug(self.user)}"

    def claim(self) -> Json:
        resources = {"requests": {"storage": memory_quantity(self.size)}}
        named_class = {"storageClassName": self.storage_class} if self.storage_class else {}
        return {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {
                "name": self.claim_name,
                "labels": {HOME_LABEL: VERSION},
                "annotations": {
                    USER_ANNOTATION: self.user,
                    STORAGE_ANNOTATION: storage_asked(self.access_mode, self.storage_class),
                },
            },
            "spec": {"accessModes": [self.access_mode], **named_class, "resources": resources},
        }


def storage_asked(access_mode: str, storage_class: str | None) -> str:
    return json.dumps({"accessMode": access_mode, "storageClass": storage_class})


def lasting_namespace(name: str, user: str | None) -> Json:
    """The manifest of a namespace that outlasts its kernels. `user` is None for a namespace that all users share."""
    annotations = {} if user is None else {USER_ANNOTATION: user}
    metadata = {"name": name, "labels": {NAMESPACE_LABEL: VERSION}, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def beside_other_kernels(pod: Json) -> Json:
    """Send a pod to the node of its user's other kernels.

    For a home that attaches to one node at a time. The first pod may go anywhere, since it matches its own term.
    """
    labels = pod["metadata"]["labels"] | {HOME_LABEL: VERSION}
    selector = {"matchLabels": {name: labels[name] for name in (HOME_LABEL, USER_LABEL)}}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = pod["spec"].get("affinity") or {}
    together = affinity.get("podAffinity") or {}
    terms = [*(together.get(required) or []), {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]
    return pod | {
        "metadata": pod["metadata"] | {"labels": labels},
        "spec": pod["spec"] | {"affinity": affinity | {"podAffinity": together | {required: terms}}},
    }
