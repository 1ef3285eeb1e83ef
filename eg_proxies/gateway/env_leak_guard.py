"""Keeps a start from running with another request's variables.

EG passes a request's `env` by binding it onto the shared kernel manager for as long as the start lasts, and for good
if starts overlap. A request with no `env` then inherits it, and runs as that other user.
"""

import gc
from functools import partial
from typing import Any
from weakref import WeakSet

from enterprise_gateway.services.kernels.handlers import MainKernelHandler
from enterprise_gateway.services.kernels.remotemanager import RemoteKernelManager

from eg_proxies.model.errors import Refusal


class _RequestsOwn:
    """The shared kernel manager as one request sees it. What EG binds on this stays with that request."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)


def _kernel_manager(handler: Any) -> Any:
    return vars(handler).setdefault("_eg_proxies_manager", _RequestsOwn(handler.settings["kernel_manager"]))


class EnvLeakGuard:
    def __init__(self, shared: Any) -> None:
        MainKernelHandler.kernel_manager = property(_kernel_manager)
        # With `class_name` alone we are loaded inside a start, and those that have begun by now are not covered.
        self._earlier: WeakSet[Any] = WeakSet()
        if isinstance(binding := shared.start_kernel, partial):
            shared.start_kernel = binding.func
            self._earlier.update(each for each in gc.get_objects() if issubclass(type(each), RemoteKernelManager))

    def check(self, manager: Any, env: object) -> None:
        """At a first start. Variables that were lent are the very object that the lender was launched with."""
        lenders = (each for each in self._earlier if each is not manager)
        if env and manager in self._earlier and any((each._launch_args or {}).get("env") is env for each in lenders):
            raise Refusal(
                "The start has no env, and overlapped another user's start, whose variables it would have got. "
                'Send it again, with "env" in its body.'
            )
