"""JSON or YAML from a user or a kernelspec, read within stated limits."""

import json
from typing import Any

import yaml

from eg_proxies.model.types import Json

LONGEST_TEXT = 16_384
DEEPEST_NESTING = 16
MAX_YAML_PARTS = 1000  # keys, values and collections: PyYAML is slow, and runs on the event loop
_TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"


class PlainLoader(yaml.SafeLoader):
    """Reads only what JSON can carry to the API server: a date stays the text that was typed."""


for _tag in ("timestamp", "binary"):
    PlainLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


class _Unsafe(ValueError):
    """Readable, but past a limit."""


def parse_structure(value: object, *, as_typed: bool = False) -> Any:
    """Read text as JSON or YAML. What is already a list or a mapping passes through.

    With `as_typed`, `1.10` and `010` stay that text.
    """
    if not isinstance(value, str):
        return value
    if len(value) > LONGEST_TEXT:
        raise ValueError(f"is longer than {LONGEST_TEXT} characters")
    try:
        parsed = json.loads(value, parse_constant=str, parse_float=str if as_typed else float)
    except (ValueError, RecursionError):
        # YAML forbids tabs as white space.
        return _read_yaml(value.replace("\t", " "), yaml.BaseLoader if as_typed else PlainLoader)
    _check_depth(parsed, DEEPEST_NESTING)
    return parsed


def _check_depth(parsed: object, room: int) -> None:
    if isinstance(parsed, list | dict):
        if not room:
            raise ValueError(_TOO_DEEP)
        for item in parsed.values() if isinstance(parsed, dict) else parsed:
            _check_depth(item, room - 1)


def _read_yaml(text: str, loader: type[yaml.BaseLoader | PlainLoader]) -> Any:
    try:
        depth = parts = 0
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.AliasEvent):
                raise _Unsafe("uses a YAML alias, which could expand without limit")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise _Unsafe(_TOO_DEEP)
            parts += isinstance(event, yaml.NodeEvent)
            if parts > MAX_YAML_PARTS:
                raise _Unsafe(f"has more than {MAX_YAML_PARTS} parts, the most for YAML. Write it as JSON")
        return json.loads(json.dumps(yaml.load(text, loader)), parse_constant=str)
    except _Unsafe:
        raise
    except Exception:  # a bad tag or escape makes PyYAML raise whatever its conversion does
        raise ValueError("is neither JSON nor YAML") from None


def parse_objects(value: object) -> list[Json]:
    parsed = parse_structure(value)
    if not isinstance(parsed, list) or not all(isinstance(item, dict) for item in parsed):
        raise ValueError('is not a list of mappings. Write it like [{"name": "data"}]')
    return parsed


def parse_text_mapping(value: object) -> dict[str, str]:
    """Labels and the like. Kubernetes wants text, so `true` and `3` become "true" and "3"."""
    parsed = parse_structure(value, as_typed=True)
    if not isinstance(parsed, dict) or not all(isinstance(item, str | int | float) for item in parsed.values()):
        raise ValueError('is not a mapping of names to text. Write it like {"pool": "spot"}')
    return {str(key): item if isinstance(item, str) else json.dumps(item) for key, item in parsed.items()}
