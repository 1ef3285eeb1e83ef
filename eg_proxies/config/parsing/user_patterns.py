"""Values in which `{user}` stands for the kernel's user. `manifests/names.py` says what takes its place."""

import json
import re
from typing import Any, TypeVar

from eg_proxies.config.parsing.scalars import parse_text
from eg_proxies.config.parsing.structures import parse_structure

T = TypeVar("T")

USER = "{user}"
LONGEST_USER = 33
_LONGEST_NAMESPACE = 63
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
    return re.sub(r"(?<![${])\{user\}", _MASK, text)


def unmasked(text: str) -> str:
    return text.replace(_MASK, USER)


def check_spelling(parsed: T) -> T:
    for spelling in _OTHER_SPELLING.findall(json.dumps(parsed, indent=0)):
        if spelling != USER:
            raise ValueError(f"has {spelling}, which nothing fills in. Write {USER}")
    return parsed


def parse_namespace(value: object) -> str:
    pattern = check_spelling(parse_text(value))
    longest = pattern.replace(USER, "u" * LONGEST_USER)
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", longest):
        raise ValueError(f"is not a namespace's name. Use lower-case letters, digits and hyphens, as in jupyter-{USER}")
    if len(longest) > _LONGEST_NAMESPACE:
        counting = f", counting {LONGEST_USER} for {USER}" if USER in pattern else ""
        raise ValueError(f"is longer than {_LONGEST_NAMESPACE} characters{counting}")
    return pattern


def names_user(value: object) -> bool:
    return USER in json.dumps(value)


def with_user(value: T, user: str) -> T:
    """`user` holds only letters, digits and hyphens."""
    filled: T = json.loads(json.dumps(value).replace(USER, user))
    return filled
