"""The routes that we add to the gateway's port."""

import time
from dataclasses import asdict
from functools import partial
from typing import Any
from urllib.parse import quote

from jupyter_server.utils import url_path_join
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from eg_proxies.config.access import Action, decide
from eg_proxies.config.kinds import one_of
from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.config.parsing.scalars import parse_count, parse_switch
from eg_proxies.gateway.route_base import Route, replies_with_json
from eg_proxies.gateway.runtime import Runtime
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.messaging.variable_notices import summary
from eg_proxies.model.errors import RECORDED_CAUSES, Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.runtime.listing import Listing
from eg_proxies.runtime.selection import FILTERS, INCOMPLETE_HEADER, KernelFilter, near_names, read_message
from eg_proxies.sessions.record import PODLESS, State, StoreError
from eg_proxies.telemetry.history import MAX_RECORDS, USUAL_RECORDS
from eg_proxies.telemetry.usage import GroupBy, UsageQuery, read_window, sleep_key


class _Metrics(Route):
    action = Action.READ_METRICS

    def get(self) -> None:
        self.set_header("Content-Type", CONTENT_TYPE_LATEST)
        self.finish(generate_latest(self.runtime.metrics.registry))


class _Kernels(Route):
    action = Action.LIST

    @replies_with_json
    async def get(self) -> list[Json]:
        # A command that will act learns of a bad token before it asks to go on.
        if self.argument("admin", parse_switch) and (refusal := decide(self.caller, Action.OPERATE)):
            raise refusal
        wanted = _filter(self)
        rows, trouble = await _listing(self.runtime).rows()
        if trouble:
            self.set_header(INCOMPLETE_HEADER, quote(trouble, safe=" ()"))
        return [row for row in rows if self.may_see(row["user"]) and wanted.matches(row)]


class _Action(Route):
    """Its status is 409 for a kernel that is left as it is, and 410 for one that is not there."""

    action = Action.OPERATE

    @replies_with_json
    async def post(self, kernel_id: str, action: str) -> Json:
        message, force = read_message(self.text("message") or ""), bool(self.argument("force", parse_switch))
        wanted, kernel = _filter(self), await self._load(kernel_id)
        await kernel.until_known()
        if wanted != KernelFilter() and not wanted.matches(await _listing(self.runtime).fresh_row(kernel)):
            raise Refusal("It no longer matches the filters.", 409)
        if action == "stop":
            await kernel.stop(message)
            return {"detail": ""}
        saved = await kernel.suspend(message, force=force)
        return {"detail": summary(saved) if saved and not saved.failure else "Its variables were not saved."}

    async def _load(self, kernel_id: str) -> Kernel:
        kernels, store = self.runtime.registry.kernels, self.runtime.store
        try:
            if store and kernel_id not in kernels and (stored := await store.read(kernel_id)) and stored.kernelspec:
                await store.revive(kernel_id)
        except StoreError as error:
            raise Refusal(f"It cannot be loaded: {error}.", 503) from None
        if kernel_id not in kernels:
            raise Refusal("There is no such managed kernel.", 410)
        return kernels[kernel_id]


class _History(Route):
    action = Action.LIST

    @replies_with_json
    async def get(self) -> list[Json]:
        age = self.argument("since", parse_duration)
        most = self.argument("limit", parse_count) or USUAL_RECORDS
        cause = self.get_argument("cause", "").lower() or None
        if most > MAX_RECORDS:
            raise Refusal(f"limit={most} is above the most that one reply holds, {MAX_RECORDS}.")
        if cause and cause not in RECORDED_CAUSES:
            raise Refusal(f"cause={quoted(cause)} is none of {', '.join(RECORDED_CAUSES)}.")
        records = await self.runtime.history.read(time.time() - age if age else 0, self.user_asked_for(), cause, most)
        return [asdict(record) for record in records if self.may_see(record.user)]


class _HistoryExtent(Route):
    action = Action.LIST

    @replies_with_json
    async def get(self) -> Json:
        everyone, user = await self.runtime.history.oldest_by_user(), self.text("user")
        oldest = {name: when for name, when in everyone.items() if self.may_see(name)}
        return {
            "oldest": min(oldest.values(), default=None),
            "gateway_started": self.runtime.started,
            "near_users": near_names(user, oldest) if user and user not in oldest else [],
        }


class _Usage(Route):
    action = Action.SEE_ALL

    @replies_with_json
    async def get(self) -> Json:
        runtime, by = self.runtime, self.argument("by", one_of(*GroupBy).parse) or GroupBy.USER
        window = partial(read_window, self.text("since"), self.text("until"))
        window(runtime.clock())  # so that a bad one costs nothing
        stored, _ = await _listing(runtime).stored()
        await runtime.registry.sample_memory()
        await runtime.registry.renew_usage()
        going_on = {
            (kernel_id, sleep_key(record.since) if record.state in PODLESS else record.pod_name)
            for kernel_id, session in stored.items()
            if (record := session.record).state in (*PODLESS, State.RUNNING)
        }
        now = runtime.clock()
        return await runtime.history.usage(UsageQuery(*window(now), GroupBy(by), now, going_on))


def add_routes(app: Any, runtime: Runtime) -> None:
    routes = {
        "metrics": _Metrics,
        "api/eg-proxies/kernels": _Kernels,
        r"api/eg-proxies/kernels/([\w-]+)/(suspend|stop)": _Action,
        "api/eg-proxies/history": _History,
        "api/eg-proxies/history/extent": _HistoryExtent,
        "api/eg-proxies/usage": _Usage,
    }
    shared = {"runtime": runtime}
    handlers = [(url_path_join("/", app.base_url, path), route, shared) for path, route in routes.items()]
    if app.authorized_origin:
        for handler in handlers:
            app._EnterpriseGatewayApp__add_authorized_hostname_match(handler)
    app.web_app.add_handlers(".*", handlers)


def _listing(runtime: Runtime) -> Listing:
    return Listing(runtime.clock, runtime.registry, runtime.store)


def _filter(route: Route) -> KernelFilter:
    return KernelFilter.read({name: text for name in FILTERS if (text := route.text(name)) is not None})
