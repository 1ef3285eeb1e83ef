"""The settings that hold parts of a pod. Only their shape is checked here, and the API server judges the rest."""

import posixpath
from collections import Counter

from eg_proxies.config.parsing.names import parse_name
from eg_proxies.config.parsing.scalars import is_off, parse_text, tidy
from eg_proxies.config.parsing.structures import parse_objects, parse_words
from eg_proxies.config.parsing.user_patterns import check_spelling, parse_with_user
from eg_proxies.model.errors import quoted
from eg_proxies.model.types import Json

_ACCESS_MODES = {"readwriteonce": "ReadWriteOnce", "rwo": "ReadWriteOnce"}
_ACCESS_MODES |= {"readwritemany": "ReadWriteMany", "rwx": "ReadWriteMany"}


def parse_volumes(value: object) -> list[Json]:
    return _keyed(value, "name")


def parse_mounts(value: object) -> list[Json]:
    return _keyed(value, "mountPath")


def parse_env_sources(value: object) -> list[Json]:
    sources = _objects(value)
    for source in sources:
        reference = source.get("secretRef") or source.get("configMapRef")
        if not isinstance(reference, dict) or not reference.get("name"):
            raise ValueError('has an entry that names no source. Write it like [{"secretRef": {"name": "database"}}]')
    return sources


def parse_secret_names(value: object) -> list[str]:
    """As plain names, or as a pod spells them: `[{"name": "registry"}]`."""
    if is_off(value):
        return []
    names = (item.get("name", "") if isinstance(item, dict) else item for item in parse_words(value))
    return list(dict.fromkeys(map(parse_name, names)))


def parse_pod_overrides(value: object) -> Json:
    overrides = check_spelling(parse_with_user(value))
    if not isinstance(overrides, dict):
        raise ValueError('is not a mapping. Write it like {"spec": {"runtimeClassName": "gvisor"}}')
    for key in overrides:
        if key not in ("apiVersion", "kind", "metadata", "spec"):
            raise ValueError(f"has {quoted(key)} at its top, where a pod has only metadata and spec. Move it into one")
    return {key: overrides[key] for key in ("metadata", "spec") if key in overrides}


def parse_folder(value: object) -> str:
    folder = posixpath.normpath(parse_text(value))
    if not folder.startswith("/") or not folder.strip("/") or ":" in folder or not folder.isprintable():
        raise ValueError("is not the full path of a folder. Write it like /home/jovyan")
    return check_spelling("/" + folder.lstrip("/"))


def parse_access_mode(value: object) -> str:
    """The other modes would give a user only one kernel, or no way to write."""
    if (mode := tidy(value)) not in _ACCESS_MODES:
        raise ValueError("is not one of ReadWriteOnce, ReadWriteMany")
    return _ACCESS_MODES[mode]


def _objects(value: object) -> list[Json]:
    parsed = parse_with_user(value)
    return check_spelling(parse_objects(None if isinstance(parsed, str) else parsed))


def _keyed(value: object, key: str) -> list[Json]:
    items = _objects(value)
    if not all(isinstance(item.get(key), str) and item[key] for item in items):
        raise ValueError(f"has an entry with no {key}")
    for name, count in Counter(item[key] for item in items).items():
        if count > 1:
            raise ValueError(f"has two entries with the {key} {quoted(name)}")
    return items
