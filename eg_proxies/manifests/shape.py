"""Checks the parts of a site's own manifests that we go on to read. The API server judges the rest.

`source` names where the manifest came from, for the refusal.
"""

from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json


def check_pod(pod: Json, source: str) -> None:
    spec = pod.get("spec")
    if not isinstance(spec, dict) or not spec.get("containers"):
        raise Refusal(f"{source} declares no Pod with a container.")
    for field in ("containers", "volumes", "tolerations", "imagePullSecrets"):
        _check_list(source, spec.get(field), f"spec.{field}")
    for field in ("nodeSelector", "securityContext"):
        _check_mapping(source, spec.get(field), f"Pod's spec.{field}")
    _check_mapping(source, spec.get("affinity"), "Pod's spec.affinity", "podAffinity")
    container = spec["containers"][0]
    _check_list(source, container.get("env"), "spec.containers[0].env", named=True)
    for field in ("volumeMounts", "envFrom"):
        _check_list(source, container.get(field), f"spec.containers[0].{field}")
    _check_mapping(source, container.get("resources"), "Pod's spec.containers[0].resources", "requests", "limits")
    _check_mapping(source, container.get("securityContext"), "Pod's spec.containers[0].securityContext")
    _check_mapping(source, container.get("lifecycle"), "Pod's spec.containers[0].lifecycle")
    check_metadata(pod, source)


def check_metadata(item: Json, source: str) -> None:
    _check_mapping(source, item.get("metadata"), f"{item['kind']}'s metadata", "labels", "annotations")


def _check_list(source: str, items: object, where: str, *, named: bool = False) -> None:
    items = items or []
    if not isinstance(items, list) or not all(isinstance(one, dict) for one in items):
        raise Refusal(f"{source}: the Pod's {where} must be a list of mappings.")
    if named and not all(isinstance(one.get("name"), str) for one in items):
        raise Refusal(f"{source}: each entry of the Pod's {where} must have a name.")


def _check_mapping(source: str, found: object, where: str, *inner: str) -> None:
    found = found or {}
    if not isinstance(found, dict):
        raise Refusal(f"{source}: the {where} must be a mapping.")
    for key in inner:
        _check_mapping(source, found.get(key), f"{where}.{key}")
