"""A kernel's conversation and its idle rules, from messages to timers, on a virtual clock."""

import asyncio

import pytest

from eg_proxies.config.settings import Settings
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.idleness import Usage, next_deadline
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.router import MAX_HELD, MessageRouter

pytestmark = pytest.mark.looptime
HOUR = 3600


class Bench:
    """A conversation and its culler, with one notebook. It stands in for the kernel, the pod and the websocket."""

    key = session = "notebook"

    def __init__(self, **settings):
        self.clock = asyncio.get_running_loop().time
        self.began = self.clock()
        self.settings = Settings(cull_connected=True, **settings)
        self.events, self.delivered = [], []
        self.heard = asyncio.Event()
        self.heard.set()
        self.room = MessageRouter(self, self.clock, buffers_offline=True)
        self.culler = Culler(self.clock, self.deadline, lambda *_: self.note("warn"), lambda: self.note("cull"))
        self.room.attach(self)
        self.room.resume()
        self.room.join(self)

    def note(self, event):
        self.events.append((event, round(self.clock() - self.began)))

    def deadline(self):
        usage = Usage(self.began, self.room.activity.last_active, self.room.busy, self.room.audience.alone_since)
        return next_deadline(usage, HOUR, self.settings)

    def usage_changed(self):
        self.culler.rearm()

    def untold(self):
        return None

    def deliver(self, message):
        self.delivered.append(message)

    def send(self, message):
        pass

    def request(self, kind, channel="shell", **content):
        message = Message.make(channel, kind, content)
        self.room.receive(self, message)
        self.answer(message, "status", execution_state="busy")
        return message

    def answer(self, request, kind, channel="iopub", **content):
        self.on_message(Message.make(channel, kind, content, request.header))

    def finish(self, request):
        self.answer(request, request.kind.replace("request", "reply"), request.channel)
        self.answer(request, "status", execution_state="idle")


async def test_a_warning_comes_once_and_then_the_cull():
    bench = Bench()
    await asyncio.sleep(2 * HOUR)
    assert bench.events == [("warn", HOUR - 300), ("cull", HOUR)]


async def test_a_cell_after_the_warning_starts_the_clock_again():
    bench = Bench()
    await asyncio.sleep(HOUR - 1)
    bench.finish(bench.request("execute_request"))
    await asyncio.sleep(2 * HOUR)
    assert bench.events == [("warn", HOUR - 300), ("warn", 2 * HOUR - 301), ("cull", 2 * HOUR - 1)]


@pytest.mark.parametrize(("cull_busy", "culled_at"), [(False, 6 * HOUR), (True, HOUR)])
async def test_a_silent_cell_is_busy_through_a_reload_and_a_closed_browser(cull_busy, culled_at):
    bench = Bench(cull_warning=0, cull_busy=cull_busy)
    cell = bench.request("execute_request")
    bench.finish(bench.request("kernel_info_request", "control"))
    bench.room.leave(bench)
    await asyncio.sleep(5 * HOUR)
    bench.finish(cell)
    await asyncio.sleep(2 * HOUR)
    assert bench.events[0] == ("cull", culled_at)


@pytest.mark.parametrize(
    ("kind", "content", "counts"),
    [
        ("comm_msg", {"comm_id": "slider"}, True),
        ("complete_request", {}, True),
        ("kernel_info_request", {}, False),
        ("usage_request", {}, False),
        ("comm_open", {"comm_id": "c", "target_name": "jupyter.widget.control"}, False),
    ],
)
async def test_what_counts_as_activity(kind, content, counts):
    bench = Bench(cull_warning=0)
    await asyncio.sleep(1000)
    bench.room.leave(bench)
    bench.room.join(bench)
    bench.answer(bench.request(kind, **content), "status", execution_state="idle")
    await asyncio.sleep(2 * HOUR)
    assert bench.events == [("cull", HOUR + 1000 * counts)]


async def test_waiting_for_input_is_idle_until_it_comes():
    bench = Bench(cull_warning=0)
    cell = bench.request("execute_request")
    bench.answer(cell, "input_request", "stdin")
    assert bench.deadline().at == bench.began + HOUR
    bench.room.receive(bench, Message.make("stdin", "input_reply", {}))
    assert bench.deadline() is None


async def test_a_cell_whose_reply_is_lost_does_not_stay_busy():
    bench = Bench(cull_warning=0)
    bench.answer(bench.request("execute_request"), "status", execution_state="idle")
    await asyncio.sleep(2 * HOUR)
    assert bench.events == [("cull", HOUR)]


async def test_cells_past_the_limit_of_those_held_are_refused():
    bench = Bench()
    bench.room.hold()
    for _ in range(MAX_HELD + 1):
        bench.room.receive(bench, Message.make("shell", "execute_request", {}))
    assert [message.field("ename") for message in bench.delivered if message.kind == "error"] == ["KernelBusy"]


async def test_a_cell_that_an_earlier_gateway_sent_gets_a_reply_when_it_ends():
    bench = Bench()
    bench.room.activity.unproven = True
    inherited, own = Message.make("shell", "execute_request", {}), bench.request("execute_request")
    bench.answer(inherited, "status", execution_state="idle")
    bench.finish(own)
    assert [reply.parent_id for reply in bench.delivered if reply.kind == "execute_reply"] == [inherited.id, own.id]


async def test_a_widgets_callback_is_busy_until_it_ends():
    bench = Bench(cull_warning=0)
    click = bench.request("comm_msg", comm_id="train")
    await asyncio.sleep(5 * HOUR)
    bench.answer(click, "status", execution_state="idle")
    await asyncio.sleep(2 * HOUR)
    assert bench.events == [("cull", 6 * HOUR)]
