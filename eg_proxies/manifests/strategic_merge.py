"""Kubernetes' strategic merge patch, for a pod that does not exist yet. No Python client library has it."""

from typing import Any

from eg_proxies.model.errors import quoted
from eg_proxies.model.types import Json

# The lists of a pod whose items are matched by a key: the `patchMergeKey` tags of Kubernetes' core/v1 types.
# Any other list is replaced whole.
MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "resourceClaims": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "ownerReferences": "uid",
}
_DIRECTIVE = "$patch"


def merged(original: Json, patch: Json) -> Json:
    """Apply the patch. New items of a list go last, so the kernel's container stays first.

    Raises ValueError with a phrase that completes "The patch ...".
    """
    directive = patch.get(_DIRECTIVE, "merge")
    if directive not in ("merge", "replace", "delete"):
        raise ValueError(f"has {_DIRECTIVE}: {quoted(directive)}. Write replace or delete")
    if directive == "delete":
        return {}
    result = dict(original) if directive == "merge" else {}
    for field, value in patch.items():
        if field.startswith("$") and field != _DIRECTIVE:
            raise ValueError(f"has {quoted(field)}, and the only directive that it may have is {_DIRECTIVE}")
        if value is None:
            result.pop(field, None)
        elif field != _DIRECTIVE:
            result[field] = _merged_field(field, result.get(field), value)
    return result


def _merged_field(field: str, old: Any, new: Any) -> Any:
    if isinstance(new, dict):
        return merged(old if isinstance(old, dict) else {}, new)
    if isinstance(new, list) and field in MERGE_KEYS:
        return _merged_list(field, old if isinstance(old, list) else [], new)
    if isinstance(new, list) and isinstance(old, list) and field == "finalizers":
        return old + [item for item in new if item not in old]
    return new


def _merged_list(field: str, old: list[Any], new: list[Any]) -> list[Any]:
    key, replace_all = MERGE_KEYS[field], {_DIRECTIVE: "replace"}
    items = [] if replace_all in new else list(old)
    for item in (item for item in new if item != replace_all):
        if not isinstance(item, dict) or key not in item:
            raise ValueError(f"has an entry of {field} with no {key}, by which Kubernetes matches them")
        same = [place for place, each in enumerate(items) if isinstance(each, dict) and each.get(key) == item[key]]
        if item.get(_DIRECTIVE) == "delete":
            items = [each for place, each in enumerate(items) if place not in same]
        elif same:
            items[same[0]] = merged(items[same[0]], item)
        else:
            items.append(merged({}, item))
    return items
