"""The two ends of a router: fake websockets, and a pod whose every message the test writes."""

import asyncio
import json
import logging

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.router import MessageRouter, Mode
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.news import News, with_news
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.tasks import Tasks

LOG = logging.getLogger(__name__)
DIED = Termination(Cause.OOM_KILLED, "It died.")


class Page:
    is_open = True

    def __init__(self, router, key="page", reads=True):
        self.router, self.key, self.reads = router, key, reads
        self.batches = []
        router.join(self)

    def write_batch(self, messages):
        self.batches.append(messages)
        self.written = asyncio.get_running_loop().create_future()
        if self.reads:
            self.written.set_result(None)
        return self.written

    def disconnect(self):
        self.is_open = False
        self.router.leave(self)

    def send(self, kind="execute_request", channel="shell", header=None, **content):
        message = Message.make(channel, kind, content, session=self.key)
        message = message.with_header(message.header | (header or {}))
        self.router.receive(self, message)
        return message

    async def received(self, *kinds, under=None):
        count = None
        while count != len(self.batches):
            count = len(self.batches)
            for _ in range(5):
                await asyncio.sleep(0)
        messages = [message for batch in self.batches for message in batch]
        return [each for each in messages if each.kind in kinds and (under is None or each.parent_id == under.id)]

    async def text(self, under=None):
        return [
            each.field("text") or each.field("evalue") for each in await self.received("stream", "error", under=under)
        ]

    async def codes(self, under=None):
        """Those of the gateway's notices, in the order in which they were shown."""
        outputs = await self.received("stream", "error", "display_data", "update_display_data", under=under)
        marks = (json.loads(bytes(each.frames[2])).get("eg_proxies") for each in outputs)
        return [Code(mark["notice"]) for mark in marks if mark]

    async def outcomes(self, *cells):
        """The status of each cell's one reply, or None if it has none."""
        replies = [await self.received("execute_reply", under=cell) for cell in cells]
        assert max(map(len, replies)) <= 1
        return [each[0].field("status") if each else None for each in replies]

    async def statuses(self, under):
        return [each.execution_state for each in await self.received("status", under=under)]


class Pod:
    unsent_count = unsent_size = 0

    def __init__(self, router):
        self.got = []
        self.connection = KernelConnection(lambda address, on_message: self, {})
        self.control = router.attach(self.connection, {})
        router.set_mode(Mode.FORWARD)

    def send(self, message):
        self.got.append(message)

    def drain(self):
        pass

    def close(self):
        pass

    def say(self, request, kind, channel="iopub", **content):
        made = Message.make(channel, kind, content, request.header)
        self.connection._received(made.with_header(made.header | {"username": "kernel"}))

    def begin(self, request):
        self.say(request, "status", execution_state="busy")

    def finish(self, request, **content):
        self.say(request, request.kind.replace("request", "reply"), request.channel, **content)
        self.say(request, "status", execution_state="idle")


class Router(MessageRouter):
    """With the part of a kernel that keeps the news."""

    news = ()

    def set_mode(self, mode):
        self.update(mode, self.news)


def describe(news, outlook):
    return Notice(Code.STATE_LOST, " ".join(each.termination.message for each in news), "Died")


def setting(clock=None, reads=True, **limits):
    clock = clock or asyncio.get_running_loop().time
    router = Router(LOG, clock, Tasks(LOG), MessageLimits(**limits), describe, lambda: None)
    return router, Pod(router), Page(router, reads=reads)


def lose_pod(router, termination=DIED, stops_cell=False):
    router.news = with_news(router.news, News(termination, stops_cell=stops_cell))
    router.detach(router.news, Outlook.WAITING)
    router.set_mode(Mode.ANSWER)
