"""Names and labels for what we create."""

import re
import secrets
import unicodedata
from collections.abc import Mapping

INSTALLATION_LABEL = "eg-proxies/installation"
GATEWAY_LABEL = "eg-proxies/gateway"
LAUNCH_ANNOTATION = "eg-proxies/launch"  # the pod that a claim or a Secret was made for

# A name may have 63 characters. Ours add 13 to the stem, and Spark adds its own suffix, such as "-driver".
LONGEST_STEM = 32

_CYRILLIC = "а б в г д е ж з и к л м н о п р с т у ф х ц ч ш щ ъ ы ь э ю я і є ґ"  # noqa: RUF001
_LATIN = "a b v g d e zh z i k l m n o p r s t u f kh ts ch sh shch _ y _ e yu ya i ye g"
_GREEK = "α β γ δ ε ζ η θ ι κ λ μ ν ξ ο π ρ σ τ υ φ χ ψ ω ø æ œ ł đ ð þ ı"  # noqa: RUF001
_LATIN_TOO = "a v g d e z i th i k l m n x o p r s t y f ch ps o o ae oe l d d th i"
_SPELLED = {
    ord(letter): spelling.strip("_")
    for letter, spelling in zip(f"{_CYRILLIC} {_GREEK}".split(), f"{_LATIN} {_LATIN_TOO}".split(), strict=True)
}


def slug(text: str, longest: int = LONGEST_STEM) -> str:
    """What can be read of `text` in a Kubernetes name. It may be empty."""
    letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^a-z0-9]+", "-", letters.casefold().translate(_SPELLED)).strip("-")[:longest].rstrip("-")


def fresh_name(env: Mapping[str, str]) -> str:
    """A pod name never used before, beginning with KERNEL_POD_NAME or the username."""
    stem = slug(_filled(env.get("KERNEL_POD_NAME", ""), env), 40) or slug(env["KERNEL_USERNAME"]) or "kernel"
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
