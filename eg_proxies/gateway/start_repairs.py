"""Repairs to how EG begins a start, and to what it leaves after one that fails."""

from collections.abc import Callable
from typing import Any

_TIMEOUT = "KERNEL_LAUNCH_TIMEOUT"


def before_capturing_overrides(manager: Any, check: Callable[[object], None]) -> None:
    """`check` gets the request's `env` itself. EG would read the timeout with a bare float(), and fail unexplained."""

    def capture(**arguments: Any) -> None:
        check(arguments.get("env"))
        env = dict(arguments.get("env", {}))
        timeout = env.pop(_TIMEOUT, None)
        type(manager)._capture_user_overrides(manager, env=env)
        if timeout is not None:
            manager.user_overrides[_TIMEOUT] = timeout

    manager._capture_user_overrides = capture


def forget_start(manager: Any, has_namesake: bool) -> None:
    """EG keeps a failed start for ever. Another start with the same KERNEL_ID shares its entry."""
    if hasattr(manager.parent, "_starting_kernels") and not has_namesake:
        manager.parent._starting_kernels.pop(manager.kernel_id, None)
    unlink(manager)


def unlink(manager: Any) -> None:
    """The application's settings are linked to every kernel manager, which keeps each one in memory."""
    while getattr(manager, "_links", None):
        manager._links.pop().unlink()
