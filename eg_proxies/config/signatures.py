"""Signed usernames. Every client holds the gateway's one token, so only a signature shows whose a start is."""

import hashlib
import hmac
from collections.abc import Mapping

from eg_proxies.model.errors import Failure, Refusal

SIGNATURE = "KERNEL_USER_SIGNATURE"
ADMIN_TOKEN, ADMIN_HEADER = "EG_PROXIES_ADMIN_TOKEN", "X-EG-Proxies-Admin-Token"
# No pod, launch script or stored session gets these.
CREDENTIALS = (SIGNATURE, "EG_PROXIES_USER_SIGNING_KEY", ADMIN_TOKEN)


def parse_key(value: object) -> str:
    """Only white space is taken off, such as the line break that ends a Secret's file."""
    if not isinstance(value, str):
        raise ValueError("is not text. Put it in quotes")
    return value.strip()


def check_signature(env: Mapping[str, str], key: str) -> None:
    user, given = env.get("KERNEL_USERNAME", ""), env.get(SIGNATURE, "").strip()
    wanted = hmac.new(_utf8(key), _utf8(user), hashlib.sha256).hexdigest()
    if not given:
        why = f"{SIGNATURE} is missing, and this gateway starts kernels only for a signed KERNEL_USERNAME"
    elif not user or not hmac.compare_digest(_utf8(given), _utf8(wanted)):
        why = f"{SIGNATURE} is not the lower-case hex HMAC-SHA256 of this KERNEL_USERNAME under the gateway's key"
    else:
        return
    raise Refusal(
        f"{why}. Stop and start your Jupyter server, and if that fails, tell an operator.", 403, Failure.REFUSED
    )


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
