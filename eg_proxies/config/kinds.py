"""The kinds of value that a setting can have, each with how it is read from what people type and shown again."""

import json
import posixpath
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from keyword import iskeyword
from typing import Any
from unicodedata import normalize

from eg_proxies.config.choices import parse_choices
from eg_proxies.config.parsing.durations import duration_label, parse_duration
from eg_proxies.config.parsing.locations import parse_location
from eg_proxies.config.parsing.names import parse_annotations, parse_labels, parse_name
from eg_proxies.config.parsing.quantities import cpu_quantity, memory_text, parse_cpu, parse_memory, parse_size
from eg_proxies.config.parsing.scalars import is_off, parse_count, parse_share, parse_switch, parse_text, tidy
from eg_proxies.config.parsing.structures import parse_objects, parse_words
from eg_proxies.config.parsing.user_patterns import check_spelling, parse_namespace, parse_with_user
from eg_proxies.config.tokens import parse_key
from eg_proxies.model.errors import quoted
from eg_proxies.model.types import Json

MAX_POOL_SIZE = 1000
MAX_IMPORTS = 100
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


def parse_pool_size(value: object) -> int:
    if (size := parse_count(value)) > MAX_POOL_SIZE:
        raise ValueError(f"is above the largest pool, {MAX_POOL_SIZE}")
    return size


def parse_modules(value: object) -> list[str]:
    names = [] if is_off(value) else parse_words(value)
    if len(names) > MAX_IMPORTS:
        raise ValueError(f"has {len(names)} modules, and the most is {MAX_IMPORTS}")
    for name in names:
        if not isinstance(name, str) or not all(
            part.isidentifier() and not iskeyword(part) for part in name.split(".")
        ):
            raise ValueError(f"has {quoted(name)}, which is not a module's name. Write it like numpy, sklearn.tree")
    return list(dict.fromkeys(normalize("NFKC", name) for name in names))  # as an import statement reads them


@dataclass(frozen=True)
class Kind:
    name: str  # as the reference calls it
    parse: Callable[[object], Any]  # raises ValueError with a phrase that completes "NAME=value ..."
    show: Callable[[Any], str]  # in a spelling that `parse` accepts


MEMORY = Kind("memory", parse_memory, memory_text)
SIZE = Kind("size", parse_size, lambda size: memory_text(size) if size else "off")
CPU = Kind("CPU", lambda value: parse_cpu(value) / 1000, lambda cores: cpu_quantity(round(cores * 1000)))
DURATION = Kind("duration", parse_duration, lambda seconds: duration_label(seconds) if seconds else "off")
SHARE = Kind("share", partial(parse_share, when_on=0.9), lambda share: f"{share:.0%}" if share else "off")
SWITCH = Kind("switch", parse_switch, json.dumps)
COUNT = Kind("count", parse_count, str)
TEXT = Kind("text", parse_text, str)
NAME = Kind("text", parse_name, str)
LABELS = Kind("mapping", parse_labels, json.dumps)
ANNOTATIONS = Kind("mapping", parse_annotations, json.dumps)
OBJECTS = Kind("list", parse_objects, json.dumps)
NAMESPACE = Kind("text", parse_namespace, lambda name: name or "off")
FOLDER = Kind("text", parse_folder, str)
LOCATION = Kind("text", parse_location, str)
ACCESS_MODE = Kind("ReadWriteOnce or ReadWriteMany", parse_access_mode, str)
VOLUMES = Kind("list", parse_volumes, json.dumps)
MOUNTS = Kind("list", parse_mounts, json.dumps)
ENV_SOURCES = Kind("list", parse_env_sources, json.dumps)
POD_OVERRIDES = Kind("mapping", parse_pod_overrides, json.dumps)
SECRET_NAMES = Kind("words", parse_secret_names, json.dumps)
CHOICES = Kind("words", parse_choices, json.dumps)
POOL_SIZE = Kind("count", parse_pool_size, str)
MODULES = Kind("words", parse_modules, json.dumps)
KEY = Kind("text", parse_key, lambda _: "set, and not shown")


def one_of(*choices: str) -> Kind:
    def parse(value: object) -> str:
        if (text := tidy(value)) not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}")
        return text

    return Kind(" or ".join(choices), parse, str)


ON_STATE_LOSS = one_of("continue", "fail")
