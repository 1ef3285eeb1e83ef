"""Names and labels for what we create."""

import base64
import hashlib
import re
import secrets
from collections.abc import Mapping

from anyascii import anyascii

INSTALLATION_LABEL = "eg-proxies/installation"
GATEWAY_LABEL = "eg-proxies/gateway"
USER_LABEL = "eg-proxies/user"  # as `user_slug` writes it
USER_ANNOTATION = "eg-proxies/user"  # as the client sent it
LAUNCH_ANNOTATION = "eg-proxies/launch"  # the pod that a claim or a Secret was made for
POOL_LABEL = "eg-proxies/warm-pool"  # on a pod that waits for a kernel, and gone once it has been claimed
CLAIMED_ANNOTATION = "eg-proxies/claimed-at"

# A name may have 63 characters. Ours add 13 to the stem, and Spark adds its own suffix, such as "-driver".
MAX_STEM = 32
_MAX_CHOSEN_STEM = 40
MAX_LABEL = 63
_HASH_LENGTH = 10


def slug(text: str, longest: int = MAX_STEM) -> str:
    """What can be read of `text` in a Kubernetes name. It may be empty."""
    # Transliteration writes some letters, such as the Cyrillic soft sign, as apostrophes inside a word.
    letters = re.sub("['`]", "", anyascii(text)).lower()
    return re.sub(r"[^a-z0-9]+", "-", letters).strip("-")[:longest].rstrip("-")


def installation_label(name: str | None, gateway_namespace: str = "") -> str:
    """The label value for an installation. Different names get different values, even if their slugs are equal."""
    name = name or gateway_namespace or "default"
    if name == slug(name, MAX_LABEL):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_HASH_LENGTH]
    return f"{slug(name, MAX_LABEL - _HASH_LENGTH - 1)}-{digest}".lstrip("-")


def user_slug(username: str) -> str:
    """What `{user}` stands for. Homes are found by it, so it must never change.

    The hash is of the exact name, and every name gets one, so that nobody can pick a name that spells another's.
    """
    digest = base64.b32encode(hashlib.sha256(username.encode()).digest()).decode().lower()
    return f"{slug(username, 20) or 'user'}-{digest[:12]}"


def fresh_name(env: Mapping[str, str], *, for_operator: bool = False) -> str:
    """A pod name never used before, beginning with KERNEL_POD_NAME or the username.

    The Spark operator names Services after an application, so it refuses one whose name begins with a digit.
    """
    chosen = slug(_filled(env.get("KERNEL_POD_NAME", ""), env), _MAX_CHOSEN_STEM)
    stem = chosen or slug(env["KERNEL_USERNAME"]) or "kernel"
    if for_operator and stem[0].isdigit():
        stem = slug(f"spark-{stem}", _MAX_CHOSEN_STEM)
    return f"{stem}-{secrets.token_hex(6)}"


def _filled(template: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1].strip().upper()
        if not name.startswith("KERNEL_") or name not in env:
            raise KeyError(name)
        return env[name][:200]

    try:
        return re.sub(r"\{\{([^{}]*)\}\}", value, template)
    except KeyError:
        return ""  # as on the stock proxy, a template that cannot be filled yields to the username


def kernel_labels(kernel_id: str) -> dict[str, str]:
    """The labels by which EG, its documentation and its users find a kernel."""
    return {"kernel_id": kernel_id, "app": "enterprise-gateway", "component": "kernel"}
