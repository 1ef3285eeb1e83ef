"""Tells whether a start runs with another request's variables.

EG passes a request's `env` by binding it onto the shared kernel manager for as long as the start lasts,
and for good if starts overlap. A request with no `env` then inherits it, and runs as that other user.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

from enterprise_gateway.services.kernels.handlers import MainKernelHandler
from tornado.web import RequestHandler

from eg_proxies.model.errors import Refusal


def refuse_borrowed_env(manager: Any) -> None:
    if "kernel_headers" not in manager._launch_args:  # which EG binds together with `env`
        return
    scopes = _scopes_starting(manager)
    # The binding in force, and the one that this request will put back, have both been called by now.
    for binding in (manager.parent.start_kernel, *(scope.get("orig_start") for scope in scopes)):
        if isinstance(binding, partial):
            binding.keywords.clear()
    handler: Any = next((scope["self"] for scope in scopes if isinstance(scope.get("self"), RequestHandler)), None)
    if handler and not (isinstance(handler, MainKernelHandler) and "env" in (handler.get_json_body() or {})):
        raise Refusal(
            "The start has no env, and overlapped another user's start, whose variables it would have got. "
            'Send it again, with "env" in its body.'
        )


def _scopes_starting(manager: Any) -> list[dict[str, Any]]:
    """The local variables of the request that waits for this kernel manager. The launch has a task of its own."""
    for task in asyncio.all_tasks():
        scopes = list(_scopes(task.get_coro()))
        if any(scope.get("km") is manager for scope in scopes):
            return scopes
    return []


def _scopes(coroutine: Any) -> Iterator[dict[str, Any]]:
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_code.co_name in ("post", "start_kernel"):
            yield frame.f_locals
        coroutine = coroutine.cr_await
