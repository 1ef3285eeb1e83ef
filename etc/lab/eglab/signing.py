"""Signs usernames as docs/security.md says, without the library's own code."""

import hmac

KEY = "a-key-for-the-lab-0123456789abcdef"


def signed(user: str, key: str = KEY) -> dict[str, str]:
    """The variables of a start."""
    return {"KERNEL_USERNAME": user, "KERNEL_USER_SIGNATURE": hmac.digest(key.encode(), user.encode(), "sha256").hex()}
