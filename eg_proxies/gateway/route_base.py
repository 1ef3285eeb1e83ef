"""What our routes share: who may use them, and how they read arguments and report a refusal."""

import functools
import hmac
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from enterprise_gateway.mixins import CORSMixin, JSONErrorsMixin, TokenAuthorizationMixin
from tornado.web import RequestHandler

from eg_proxies.config.signatures import ADMIN_HEADER, ADMIN_TOKEN
from eg_proxies.config.variables import read
from eg_proxies.gateway.errors import Refused, as_reply
from eg_proxies.gateway.runtime import Runtime
from eg_proxies.model.errors import Refusal
from eg_proxies.telemetry.history import HistoryError

T = TypeVar("T")


class Route(TokenAuthorizationMixin, CORSMixin, JSONErrorsMixin, RequestHandler):
    def initialize(self, runtime: Runtime, admin_token: str | None) -> None:
        self.runtime = runtime
        self._admin_token = admin_token

    def prepare(self) -> Any:
        """The admin token is enough by itself."""
        return super().prepare() if self._why_not_admin() else None

    def check_admin(self) -> None:
        if why := self._why_not_admin():
            raise Refusal(why, 403)

    def check_listing(self) -> None:
        if not self.settings["eg_list_kernels"] and (why := self._why_not_admin()):
            raise Refusal(f"Listing kernels is off (EG_LIST_KERNELS), so this needs the admin token. {why}", 403)

    def text(self, name: str) -> str | None:
        """Exactly as it was sent. `get_argument` would turn a username's control characters into spaces."""
        values = self.request.query_arguments.get(name)
        return self.decode_argument(values[-1]) if values else None

    def argument(self, name: str, parse: Callable[[object], T]) -> T | None:
        return read({name: self.get_argument(name, "")}, name, parse)

    def _why_not_admin(self) -> str:
        wanted, given = self._admin_token, self.request.headers.get(ADMIN_HEADER, "")
        if not wanted:
            return f"The gateway has no admin_token. Set {ADMIN_TOKEN} there, and restart it."
        if wanted == self.settings.get("eg_auth_token"):
            return f"The gateway's admin_token is its auth token, which every user holds. Give {ADMIN_TOKEN} its own."
        if not hmac.compare_digest(given.encode(errors="replace"), wanted.encode(errors="replace")):
            return f"The admin token is {'wrong' if given else 'missing'}. Give it with --admin-token or {ADMIN_TOKEN}."
        return ""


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
