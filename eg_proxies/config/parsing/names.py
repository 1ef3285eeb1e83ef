"""Names, labels and images as people type them, checked against Kubernetes' rules."""

import re

from eg_proxies.config.parsing.scalars import parse_text
from eg_proxies.config.parsing.structures import parse_text_mapping
from eg_proxies.model.errors import Refusal, quoted

_DOTTED = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_RULE = "up to 63 letters, digits, hyphens, underscores and points"
_IMAGE = re.compile(r"(\w[\w.-]*(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@[\w+.-]+:[0-9a-fA-F]+)?", re.ASCII)


def check_name(variable: str, name: str, *, dots: bool = False) -> str:
    """A name from a user goes into API paths, so it must be one that Kubernetes allows."""
    longest = 253 if dots else 63
    if len(name) > longest or not re.fullmatch(_DOTTED, name) or ("." in name and not dots):
        raise Refusal(
            f"{variable}={quoted(name)} is not a Kubernetes name. "
            f"Use up to {longest} lower-case letters, digits and hyphens."
        )
    return name


def check_image(source: str, image: str) -> str:
    if not _IMAGE.fullmatch(image.strip()):
        raise Refusal(f"{source} {quoted(image)} is not an image name. Write it like my-team/kernel:1.")
    return image.strip()


def parse_name(value: object) -> str:
    if not re.fullmatch(_DOTTED, name := parse_text(value)):
        raise ValueError("is not a Kubernetes name. Use lower-case letters, digits and hyphens")
    return name


def parse_annotations(value: object) -> dict[str, str]:
    """YAML reads {pool:spot} and {pool=spot} as a key with no value, which only the key's spelling gives away."""
    mapping = parse_text_mapping(value)
    for key in mapping:
        if not re.fullmatch(f"({_DOTTED}/)?{_LABEL}", key.lower()):
            raise ValueError(f'has the key {quoted(key)}, which Kubernetes refuses. Write it like {{"pool": "spot"}}')
    return mapping


def parse_labels(value: object) -> dict[str, str]:
    mapping = parse_annotations(value)
    for text in mapping.values():
        if text and not re.fullmatch(_LABEL, text):
            raise ValueError(f"has the value {quoted(text)}, which Kubernetes refuses. Use {_LABEL_RULE}")
    return mapping
