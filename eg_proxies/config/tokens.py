"""Users' tokens, and the names of the gateway's secrets.

A token is a JWT that is signed with HS256 under `user_signing_key`. Its `sub` is the username, and it has an `exp`.
"""

import time

import jwt

from eg_proxies.config.variables import MAX_USERNAME

ADMIN_TOKEN, ADMIN_HEADER = "EG_PROXIES_ADMIN_TOKEN", "X-EG-Proxies-Admin-Token"
SIGNING_KEY = "EG_PROXIES_USER_SIGNING_KEY"
# No pod, launch script or stored session gets these.
CREDENTIALS = (SIGNING_KEY, ADMIN_TOKEN, "EG_AUTH_TOKEN", "KG_AUTH_TOKEN")
MAX_TOKEN = 8192  # characters

_ALGORITHM = "HS256"
# The clock of whatever made the token may be a little ahead of the gateway's, so `iat` is not checked.
_JWT = jwt.PyJWT({"require": ["exp", "sub"], "verify_iat": False})


def parse_key(value: object) -> str:
    """Only white space is taken off, such as the line break that ends a Secret's file."""
    if not isinstance(value, str):
        raise ValueError("is not text. Put it in quotes")
    return value.strip()


def check_user(user: str) -> str:
    """Raise a ValueError for a name that no kernel could be started under."""
    if not user.strip():
        raise ValueError("is empty")
    if len(user) > MAX_USERNAME:
        raise ValueError(f"has more than {MAX_USERNAME} characters")
    return user


def issue(user: str, key: str, lifetime: float) -> str:
    return _JWT.encode({"sub": check_user(user), "exp": round(time.time() + lifetime)}, _secret(key), _ALGORITHM)


def user_of(token: str, key: str) -> str:
    """The username that a token proves. Raises a ValueError, whose text follows "The token"."""
    if len(token) > MAX_TOKEN:
        raise ValueError(f"has more than {MAX_TOKEN} characters")
    try:
        user: str = _JWT.decode(token.encode(errors="replace"), _secret(key), [_ALGORITHM])["sub"]
    except jwt.ExpiredSignatureError:
        raise ValueError("has expired") from None
    except jwt.InvalidSignatureError:
        raise ValueError("was not signed with this gateway's user_signing_key, or was not copied whole") from None
    except jwt.PyJWTError as error:
        raise ValueError(f"is not a user's token ({str(error)[:100]})") from None
    try:
        return check_user(user)
    except ValueError as error:
        raise ValueError(f"names a user that {error}") from None


def _secret(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
