"""The kinds of value that a setting can have, each with how it is read from what people type and shown again."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from eg_proxies.config.choices import parse_choices
from eg_proxies.config.parsing import pod_parts
from eg_proxies.config.parsing.durations import duration_label, parse_duration
from eg_proxies.config.parsing.locations import parse_location
from eg_proxies.config.parsing.names import parse_annotations, parse_labels, parse_name
from eg_proxies.config.parsing.quantities import cpu_quantity, memory_text, parse_cpu, parse_memory, parse_size
from eg_proxies.config.parsing.scalars import parse_count, parse_share, parse_switch, parse_text, tidy
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.parsing.user_patterns import parse_namespace
from eg_proxies.config.parsing.warm_pool import parse_modules, parse_pool_size
from eg_proxies.config.signatures import parse_key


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
FOLDER = Kind("text", pod_parts.parse_folder, str)
LOCATION = Kind("text", parse_location, str)
ACCESS_MODE = Kind("ReadWriteOnce or ReadWriteMany", pod_parts.parse_access_mode, str)
VOLUMES = Kind("list", pod_parts.parse_volumes, json.dumps)
MOUNTS = Kind("list", pod_parts.parse_mounts, json.dumps)
ENV_SOURCES = Kind("list", pod_parts.parse_env_sources, json.dumps)
POD_OVERRIDES = Kind("mapping", pod_parts.parse_pod_overrides, json.dumps)
SECRET_NAMES = Kind("words", pod_parts.parse_secret_names, json.dumps)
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
