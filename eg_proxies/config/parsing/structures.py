"""JSON or YAML from a user or a kernelspec, read within stated limits."""

import json
import re
import unicodedata
from typing import Any

import yaml

from eg_proxies.model.types import Json

LONGEST_TEXT = 16_384
DEEPEST_NESTING = 16
MAX_YAML_PARTS = 1000  # keys, values and collections: PyYAML is slow, and runs on the event loop
_FALSE_SPACE = re.compile(r"^ *\t|(^ *|[:-])[\xa0\u2000-\u200b\u202f\u3000]")
_TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"


class PlainLoader(yaml.SafeLoader):
    """Reads only what JSON can carry to the API server: a date stays the text that was typed."""


for _tag in ("timestamp", "binary"):
    PlainLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


class YamlText(str):
    """A list or a mapping, written out."""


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
        return _read_yaml(value, yaml.BaseLoader if as_typed else PlainLoader)
    _check_depth(parsed, DEEPEST_NESTING)
    return parsed


def _check_depth(parsed: object, room: int) -> None:
    if isinstance(parsed, list | dict):
        if not room:
            raise ValueError(_TOO_DEEP)
        for item in parsed.values() if isinstance(parsed, dict) else parsed:
            _check_depth(item, room - 1)


def _read_yaml(typed: str, loader: type[yaml.BaseLoader | PlainLoader]) -> Any:
    text = typed.replace("\t", " ")  # YAML forbids tabs as white space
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
    except Exception as error:  # a bad tag or escape makes PyYAML raise whatever its conversion does
        raise ValueError(f"is neither JSON nor YAML{_where(typed, error)}") from None


def _where(text: str, error: Exception) -> str:
    """Say where YAML went wrong. White space that only looks right makes the parser stumble on a later line."""
    mark = getattr(error, "problem_mark", None)
    for number, line in enumerate(text.split("\n")[: mark.line + 1] if mark else (), 1):
        if found := _FALSE_SPACE.search(line):
            what = "a tab" if found[0][-1] == "\t" else f"a {unicodedata.name(found[0][-1]).lower()}"
            return f": line {number} has {what}, where YAML needs plain spaces"
    return f" at line {mark.line + 1}" if mark and "\n" in text.strip() else ""


def parse_objects(value: object) -> list[Json]:
    parsed = parse_structure(value)
    if not isinstance(parsed, list) or not all(isinstance(item, dict) for item in parsed):
        raise ValueError('is not a list of mappings. Write it like [{"name": "data"}]')
    return parsed


def parse_members(text: str) -> list[tuple[str, str | None]]:
    """A mapping's keys and values, each as the text that was typed, as a variable would hold it. A null is None."""
    if parse_structure(text, as_typed=True) in (None, ""):
        return []
    try:
        mapping = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        raise ValueError("is neither JSON nor YAML") from None
    if not isinstance(mapping, yaml.MappingNode):
        raise ValueError("is not a mapping. Write it as name: value, with a space after the colon")
    return [(key.value, _as_typed(value)) for key, value in mapping.value]


def _as_typed(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        return YamlText(yaml.serialize(node, allow_unicode=True, width=LONGEST_TEXT).strip())
    # JSON may escape one character as two surrogates, which PyYAML leaves apart.
    return None if node.tag.endswith(":null") else str(json.loads(json.dumps(node.value)))


def parse_words(value: object) -> list[Any]:
    """A list, which may also be typed with no brackets, as in `memory, cpu`."""
    parsed = parse_structure(value, as_typed=True)
    if isinstance(parsed, dict):
        raise ValueError("is not a list. Write it like [first, second]")
    items = parsed if isinstance(parsed, list) else [str(parsed)]
    return [word for item in items for word in (re.findall(r"[^\s,]+", item) if isinstance(item, str) else [item])]


def parse_text_mapping(value: object) -> dict[str, str]:
    """Labels and the like. Kubernetes wants text, so `true` and `3` become "true" and "3"."""
    parsed = parse_structure(value, as_typed=True)
    if not isinstance(parsed, dict) or not all(isinstance(item, str | int | float) for item in parsed.values()):
        raise ValueError('is not a mapping of names to text. Write it like {"pool": "spot"}')
    return {str(key): item if isinstance(item, str) else json.dumps(item) for key, item in parsed.items()}
