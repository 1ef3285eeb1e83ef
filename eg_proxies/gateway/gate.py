"""Stands before every route of the gateway, and lets through only what `config/access.py` allows.

Tornado makes each request's handler from a subclass that asks first, so no handler has a check to remember. A route
that `ACTIONS` does not know, and that declares no `action`, serves nobody. The gate takes over EG's check of its shared
token, and of `list_kernels`.

A request would revive a stored kernel, so its owner is read from the session before any handler runs (`owners.py`).
"""

import gc
from collections import ChainMap
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import unquote_plus

from enterprise_gateway.base.handlers import APIVersionHandler, NotFoundHandler
from enterprise_gateway.services.api.handlers import BaseSpecHandler
from enterprise_gateway.services.kernelspecs import handlers as kernelspecs
from jupyter_server.services.kernels import handlers as kernels
from jupyter_server.services.sessions import handlers as sessions
from tornado.web import ErrorHandler, RequestHandler

from eg_proxies.config.access import NO_SUCH_KERNEL, Access, Action, Caller, decide
from eg_proxies.config.precedence import Settings
from eg_proxies.config.tokens import ADMIN_HEADER
from eg_proxies.gateway.errors import as_reply
from eg_proxies.gateway.owners import CALLER, Owners, OwnKernels, OwnSessions
from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.model.errors import Refusal

# What a request to each of EG's handlers does, by its method. "*" stands for any other method.
ACTIONS: dict[type, dict[str, Action]] = {
    NotFoundHandler: {"*": Action.NOTHING},
    ErrorHandler: {"*": Action.NOTHING},
    APIVersionHandler: {"*": Action.ENTER},
    BaseSpecHandler: {"*": Action.NOTHING},
    kernelspecs.MainKernelSpecHandler: {"*": Action.ENTER},
    kernelspecs.KernelSpecHandler: {"*": Action.ENTER},
    kernelspecs.KernelSpecResourceHandler: {"*": Action.ENTER},
    kernels.MainKernelHandler: {"POST": Action.ENTER, "*": Action.LIST},
    sessions.SessionRootHandler: {"POST": Action.ENTER, "*": Action.LIST},
    kernels.KernelHandler: {"*": Action.USE},
    kernels.KernelActionHandler: {"*": Action.USE},
    kernels.ZMQChannelsHandler: {"*": Action.USE},
    sessions.SessionHandler: {"*": Action.USE},
}
_STARTS = (kernels.MainKernelHandler, sessions.SessionRootHandler)


def action_of(handler: type, method: str) -> Action | None:
    """None for a route that nobody has declared."""
    actions = next((ACTIONS[each] for each in handler.__mro__ if each in ACTIONS), None)
    action = actions.get(method, actions["*"]) if actions else getattr(handler, "action", None)
    if not isinstance(action, Action):
        return None
    return Action.NOTHING if method == "OPTIONS" else action


class Gate:
    """Creating it gives the handlers their views at once, since a start may be under way."""

    def __init__(self, app: Any, settings: Settings, store: GatewaySessionStore | None) -> None:
        self._app = app
        self.owners = owners = Owners(app.kernel_manager, store)
        self.access = Access(settings, app.auth_token or "", bool(app.list_kernels))
        for handler in (*_STARTS, sessions.SessionHandler):
            handler.kernel_manager = _for_each_request("_own_kernels", partial(OwnKernels, app.kernel_manager, owners))
            handler.session_manager = _for_each_request(
                "_own_sessions", partial(OwnSessions, app.session_manager, owners)
            )

    def install(self) -> None:
        """Call it once the gateway has its web application."""
        web_app, guarded = self._app.web_app, cache(self._subclass)
        stock = web_app.get_handler_delegate
        web_app.get_handler_delegate = lambda request, handler, *rest, **named: stock(
            request, guarded(handler), *rest, **named
        )

    def caller_of_starts_under_way(self) -> Caller | None:
        """Who sent the starts that Tornado is serving now, or None if they have several senders."""
        under_way = (each for each in gc.get_objects() if issubclass(type(each), _STARTS) and not each._finished)
        callers = [self._identify(each) for each in under_way if each.request.method == "POST"]
        return callers[0] if len({(each.role, each.name) for each in callers}) == 1 else None

    def _subclass(self, stock: Any) -> type:
        async def prepare(handler: Any) -> None:
            with as_reply():
                await self._admit(handler)
            if preparing := stock.prepare(handler):
                await preparing

        settings = ChainMap({"eg_auth_token": "", "eg_list_kernels": True}, self._app.web_app.settings)
        return type(stock.__name__, (stock,), {"prepare": prepare, "settings": settings})

    async def _admit(self, handler: Any) -> None:
        """Raise a Refusal, or else note the caller for what the handler goes on to do."""
        caller = self._identify(handler)
        _forget_token(handler.request)
        action = action_of(type(handler), handler.request.method)
        kernel_id, session_id = (handler.path_kwargs.get(name) for name in ("kernel_id", "session_id"))
        owner = None
        # The session is read whoever asks, since EG would delete one that it cannot read, and its save's key with it.
        if action is Action.USE and not caller.why_no_entry:
            if kernel_id:
                owner = await self.owners.find(kernel_id)
            elif session := self._app.session_manager.get_session_by_key("session_id", session_id):
                owner = self.owners.of_loaded(session["kernel_id"])
        refusal = decide(caller, action, owner)
        if refusal is NO_SUCH_KERNEL:  # in EG's own words
            raise Refusal(
                f"Kernel does not exist: {kernel_id}" if kernel_id else f"Session not found: {session_id}", 404
            )
        if refusal:
            raise refusal
        CALLER.set(caller)

    def _identify(self, handler: RequestHandler) -> Caller:
        request = handler.request
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        if scheme.lower() not in ("token", "bearer"):
            token = ""
        if in_query := request.arguments.get("token", [b""])[-1]:
            token = in_query.decode(errors="replace")
        return self.access.identify(token.strip(), request.headers.get(ADMIN_HEADER, ""))


def _for_each_request(name: str, make: Callable[[], object]) -> property:
    return property(lambda handler: vars(handler).setdefault(name, make()))


def _forget_token(request: Any) -> None:
    """Take a token out of the URL, which Tornado logs."""
    if "token" in request.query_arguments:
        kept = [pair for pair in request.query.split("&") if unquote_plus(pair.partition("=")[0]) != "token"]
        request.uri = f"{request.path}?{'&'.join(kept)}".removesuffix("?")
