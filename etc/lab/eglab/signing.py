"""Makes users' tokens as RFC 7519 describes them, without the library's own code."""

import base64
import hmac
import json
import time

KEY = "a-key-for-the-lab-0123456789abcdef"


def token_of(user: object, key: str = KEY, *, algorithm: str = "HS256", **claims: object) -> str:
    """It lasts for an hour. A claim of None is left out."""
    claims = {"sub": user, "exp": int(time.time()) + 3600} | claims
    parts = {"alg": algorithm, "typ": "JWT"}, {name: value for name, value in claims.items() if value is not None}
    signed = b".".join(_encoded(json.dumps(part).encode()) for part in parts)
    signature = b"" if algorithm == "none" else hmac.digest(key.encode(), signed, f"sha{algorithm[2:]}")
    return b".".join([signed, _encoded(signature)]).decode()


def _encoded(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
