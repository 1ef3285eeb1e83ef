"""Where saves are kept: a folder, or a bucket with an optional prefix."""

import re
from pathlib import PurePosixPath

from eg_proxies.config.parsing.scalars import parse_text

SCHEMES = ("s3", "gs", "az")
_EXAMPLE = "Write it like /data/saves or s3://bucket/saves"


def is_url(location: str) -> bool:
    return not location.startswith("/")


def parse_location(value: object) -> str:
    text = parse_text(value)
    scheme, is_given, rest = text.partition("://")
    if not text.isprintable():
        raise ValueError(f"has a control character. {_EXAMPLE}")
    if not is_given:
        if not text.startswith("/"):
            raise ValueError(f"is not an absolute path, so it would depend on where the gateway starts. {_EXAMPLE}")
        return str(PurePosixPath(text))
    if scheme.lower() not in SCHEMES:
        raise ValueError(f"is neither a folder nor a URL that begins with s3://, gs:// or az://. {_EXAMPLE}")
    bucket, *prefix = filter(None, rest.split("/")) if rest.strip("/") else [""]
    if rest.startswith("/") or not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise ValueError(f"names no bucket, or has more than its name. Credentials go in variables. {_EXAMPLE}")
    if any(part in (".", "..") or re.search(r"[?#%\\]", part) for part in prefix):
        raise ValueError(f"has a prefix with one of .. ? # % or a backslash. {_EXAMPLE}")
    return "/".join([f"{scheme.lower()}://{bucket}", *prefix])
