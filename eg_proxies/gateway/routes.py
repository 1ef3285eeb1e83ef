"""The routes that we add to the gateway's port."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from enterprise_gateway.mixins import CORSMixin, JSONErrorsMixin, TokenAuthorizationMixin
from jupyter_server.utils import url_path_join
from prometheus_client import CONTENT_TYPE_LATEST
from tornado.web import HTTPError, RequestHandler

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import parse_count
from eg_proxies.config.variables import read
from eg_proxies.gateway.errors import Refused
from eg_proxies.model.causes import RECORDED_CAUSES
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.telemetry.history import MAX_RECORDS, USUAL_RECORDS, History, HistoryError

T = TypeVar("T")


@dataclass(frozen=True)
class Sources:
    metrics: Callable[[], bytes]
    kernels: Callable[[], list[Json]]
    history: History


class _Route(TokenAuthorizationMixin, CORSMixin, JSONErrorsMixin, RequestHandler):
    def initialize(self, sources: Sources) -> None:
        self.sources = sources

    def check_listing(self) -> None:
        if not self.settings["eg_list_kernels"]:
            raise HTTPError(403, "Listing kernels is off. Start the gateway with EG_LIST_KERNELS=True.")

    def reply(self, rows: list[Json]) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(rows))


class _Metrics(_Route):
    def get(self) -> None:
        self.set_header("Content-Type", CONTENT_TYPE_LATEST)
        self.finish(self.sources.metrics())


class _Kernels(_Route):
    def get(self) -> None:
        self.check_listing()
        self.reply(self.sources.kernels())


class _History(_Route):
    async def get(self) -> None:
        self.check_listing()
        age = self._argument("since", parse_duration)
        most = self._argument("limit", parse_count) or USUAL_RECORDS
        # get_argument would turn a username's control characters into spaces.
        user = self.decode_argument(self.request.query_arguments.get("user", [b""])[-1]) or None
        cause = self.get_argument("cause", "").lower() or None
        if most > MAX_RECORDS:
            raise Refused(Refusal(f"limit={most} is above the most that one reply holds, {MAX_RECORDS}."))
        if cause and cause not in RECORDED_CAUSES:
            raise Refused(Refusal(f"cause={quoted(cause)} is none of {', '.join(RECORDED_CAUSES)}."))
        try:
            records = await self.sources.history.read(time.time() - age if age else 0, user, cause, most)
        except HistoryError as error:
            raise Refused(Refusal(str(error), 500)) from None
        self.reply([asdict(record) for record in records])

    def _argument(self, name: str, parse: Callable[[object], T]) -> T | None:
        try:
            return read({name: self.get_argument(name, "")}, name, parse)
        except Refusal as refusal:
            raise Refused(refusal) from None


def add_routes(app: Any, sources: Sources) -> None:
    routes = {"metrics": _Metrics, "api/eg-proxies/kernels": _Kernels, "api/eg-proxies/history": _History}
    handlers = [(url_path_join("/", app.base_url, path), route, {"sources": sources}) for path, route in routes.items()]
    if app.authorized_origin:
        for handler in handlers:
            app._EnterpriseGatewayApp__add_authorized_hostname_match(handler)
    app.web_app.add_handlers(".*", handlers)
