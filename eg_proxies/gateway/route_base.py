"""What our routes share: how they say who may use them, read arguments and report a refusal."""

import functools
import json
from collections.abc import Awaitable, Callable
from typing import TypeVar

from enterprise_gateway.mixins import CORSMixin, JSONErrorsMixin
from tornado.web import RequestHandler

from eg_proxies.config.access import Action, Caller, Role, decide
from eg_proxies.config.variables import read
from eg_proxies.gateway.errors import Refused, as_reply
from eg_proxies.gateway.owners import CALLER
from eg_proxies.gateway.runtime import Runtime
from eg_proxies.model.errors import Refusal
from eg_proxies.telemetry.history import HistoryError

T = TypeVar("T")


class Route(CORSMixin, JSONErrorsMixin, RequestHandler):
    action: Action  # each route declares it, or the gate lets nobody through

    def initialize(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @property
    def caller(self) -> Caller:
        return CALLER.get()

    def may_see(self, user: str) -> bool:
        return not decide(self.caller, Action.SEE, user)

    def user_asked_for(self) -> str | None:
        """A user who names nobody means themselves."""
        return self.text("user") or (self.caller.name if self.caller.role is Role.USER else None)

    def text(self, name: str) -> str | None:
        """Exactly as it was sent. `get_argument` would turn a username's control characters into spaces."""
        values = self.request.query_arguments.get(name)
        return self.decode_argument(values[-1]) if values else None

    def argument(self, name: str, parse: Callable[[object], T]) -> T | None:
        return read({name: self.get_argument(name, "")}, name, parse)


def replies_with_json(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[None]]:
    @functools.wraps(method)
    async def handle(route: Route, *arguments: str) -> None:
        try:
            with as_reply():
                body = await method(route, *arguments)
        except HistoryError as error:
            raise Refused(Refusal(str(error), 500)) from None
        route.set_header("Content-Type", "application/json")
        route.finish(json.dumps(body))

    return handle
