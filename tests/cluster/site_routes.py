"""A site's kernel manager, which adds one route that says nothing of who may use it, and one that shows the table."""

import asyncio

from tornado.web import RequestHandler

from eg_proxies import ManagedMappingKernelManager
from eg_proxies.config.access import Action


class Forgetful(RequestHandler):
    def get(self):
        self.finish("served")


class Table(RequestHandler):
    action = Action.NOTHING

    def get(self):
        def patterns(router):
            for rule in router.rules:
                yield from patterns(rule.target) if hasattr(rule.target, "rules") else [rule.matcher.regex.pattern]

        self.finish({"patterns": list(patterns(self.application.default_router))})


class SiteManager(ManagedMappingKernelManager):
    def __init__(self, **options):
        super().__init__(**options)
        routes = [("/forgetful", Forgetful), ("/table", Table)]
        asyncio.get_event_loop().call_soon(lambda: self.parent.web_app.add_handlers(".*", routes))
