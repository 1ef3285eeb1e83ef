"""Values in which `{user}` stands for the kernel's user. `manifests/names.py` says what takes its place."""

import json
import re
from typing import Any, TypeVar

from eg_proxies.config.parsing.scalars import is_off, parse_text
from eg_proxies.config.parsing.structures import parse_structure

T = TypeVar("T")

USER = "{user}"
LONGEST_USER = 33
_LONGEST_NAMESPACE = 63
_PLACEHOLDER = re.compile(r"(?<![${])\{user\}")
_MASK = "eg-proxies-user-placeholder"
# How Jinja, Jupyter and KubeSpawner spell it. Left as it is, such a name would be the same for every user.
_OTHER_SPELLING = re.compile(r"\$?\{+ *(?:\w+_)?user(?:_?name|_?id)? *\}+|\$KERNEL_USERNAME", re.IGNORECASE)


def parse_with_user(value: object) -> Any:
    """JSON or YAML."""
    if not isinstance(value, str):
        return value
    return json.loads(unmasked(json.dumps(parse_structure(masked(value)))))


def masked(text: str) -> str:
    """YAML would read an unquoted `{user}` as a mapping, or not at all."""
    return _PLACEHOLDER.sub(_MASK, text)


def unmasked(text: str) -> str:
    return text.replace(_MASK, USER)


def check_spelling(parsed: T) -> T:
    for spelling in _OTHER_SPELLING.findall(json.dumps(_without_commands(parsed), indent=0)):
        if spelling != USER:
            raise ValueError(f"has {spelling}, which nothing fills in. Write {USER}")
    return parsed


def _without_commands(parsed: Any) -> Any:
    """In a container's command, a shell does fill in `${NB_USER}`."""
    if isinstance(parsed, dict):
        return {key: _without_commands(value) for key, value in parsed.items() if key not in ("command", "args")}
    return list(map(_without_commands, parsed)) if isinstance(parsed, list) else parsed


def parse_namespace(value: object) -> str:
    """Empty for none."""
    if is_off(value):
        return ""
    pattern = check_spelling(parse_text(value))
    longest = pattern.replace(USER, "u" * LONGEST_USER)
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", longest):
        raise ValueError(f"is not a namespace's name. Use lower-case letters, digits and hyphens, as in jupyter-{USER}")
    if len(longest) > _LONGEST_NAMESPACE:
        counting = f", counting {LONGEST_USER} for {USER}" if USER in pattern else ""
        raise ValueError(f"is longer than {_LONGEST_NAMESPACE} characters{counting}")
    return pattern


def names_user(value: object) -> bool:
    return bool(_PLACEHOLDER.search(json.dumps(value)))


def with_user(value: T, user: str) -> T:
    """`user` holds only letters, digits and hyphens."""
    filled: T = json.loads(_PLACEHOLDER.sub(user, json.dumps(value)))
    return filled
