"""How the metadata of a pod in the warm pool differs from a kernel's."""

from datetime import datetime, timezone

from eg_proxies.manifests.names import CLAIMED_ANNOTATION, POOL_LABEL
from eg_proxies.manifests.pod import DO_NOT_DISRUPT, NOT_SAFE_TO_EVICT, OwnerMetadata
from eg_proxies.model.types import Json


def as_waiting(pod: Json) -> Json:
    """Autoscalers may evict it. It keeps a kernel's labels, so that a site's network and admission policies apply."""
    metadata = OwnerMetadata({POOL_LABEL: "waiting"}, dict.fromkeys(NOT_SAFE_TO_EVICT, "true")).on(pod["metadata"])
    del metadata["annotations"][DO_NOT_DISRUPT]
    return pod | {"metadata": metadata}


def claim_changes(waiting: Json, wanted: Json, now: float) -> Json:
    """The patch from the first pod's metadata to the second's. What a webhook has added or changed stays."""
    changes = {}
    for part in ("labels", "annotations"):
        before, after = waiting["metadata"][part], wanted["metadata"][part]
        changes[part] = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    changes["annotations"][CLAIMED_ANNOTATION] = f"{datetime.fromtimestamp(now, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    return changes
