"""The transport against a real ZMQ socket on this machine."""

import asyncio
import logging
from contextlib import closing

import pytest
import zmq
import zmq.asyncio
from jupyter_client.session import Session

from eg_proxies.messaging import losses, zmq_transport
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.wire import MAX_PARTS
from eg_proxies.model.notice import Code

from ..builders import MIB
from .outputs import codes


async def test_a_message_of_very_many_parts_is_read_over_many_turns_and_is_not_kept_whole(monkeypatch):
    monkeypatch.setattr(zmq_transport, "TURN", -1)  # one step in each turn
    session, got, turns = Session(key=b"key"), [], 0
    with zmq.Context() as context, context.socket(zmq.XPUB) as kernel:
        kernel.linger = 0
        port = kernel.bind_to_random_port("tcp://127.0.0.1")
        address = {"ip": "127.0.0.1", "iopub_port": port, "key": b"key", "signature_scheme": "hmac-sha256"}
        transport = zmq_transport.ZmqTransport(logging.getLogger(), 0, address, got.append)
        assert kernel.poll(10_000)  # the subscription
        session.send(kernel, "comm_msg", {}, buffers=[b"x"] * 3 * MAX_PARTS)
        session.send(kernel, "stream", {})
        assert transport._channels["iopub"].socket.poll(10_000)
        while len(got) < 2:
            turns += 1
            await asyncio.sleep(0)
        transport.close()
    assert (turns > 1000, codes(got)) == (True, [Code.OUTPUT_TOO_LARGE, None])


async def test_a_probe_needs_the_kernels_own_greeting_and_not_just_a_connection():
    async def probe(port):
        address = {"ip": "127.0.0.1", "iopub_port": port, "key": b"key", "signature_scheme": "hmac-sha256"}
        with closing(zmq_transport.ZmqTransport(logging.getLogger(), 0, address, print)) as transport:
            await transport.probe()

    with zmq.Context() as context, context.socket(zmq.PUB) as kernel:
        await probe(kernel.bind_to_random_port("tcp://127.0.0.1"))
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as mesh:
        with pytest.raises(ConnectionResetError):
            await probe(mesh.sockets[0].getsockname()[1])


class Kernel:
    """Real sockets on both sides. A cell is a function, which may return more content for its reply."""

    def __init__(self, context):
        self.session = Session(key=b"key")
        self.iopub, self.shell = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.iopub.linger = self.shell.linger = 0
        self.shell.router_handover = 1
        ports = {
            f"{name}_port": getattr(self, name).bind_to_random_port("tcp://127.0.0.1") for name in ("iopub", "shell")
        }
        address = {"ip": "127.0.0.1", "key": b"key", "signature_scheme": "hmac-sha256", **ports}
        self.got, self.cells, self.request = asyncio.Queue(), {}, {}
        self.transport = zmq_transport.ZmqTransport(logging.getLogger(), MIB, address, self.got.put_nowait)

    def publish(self, kind, **content):
        self.iopub.send_multipart(self.session.serialize(self.session.msg(kind, content, self.request)))

    async def serve(self):
        while True:
            identity, _, *frames = await self.shell.recv_multipart()
            self.request = self.session.deserialize(frames)["header"]
            self.publish("status", execution_state="busy")
            content = {"status": "ok"} | (self.cells.get(self.request["msg_id"], dict)() or {})
            reply = self.session.msg(self.request["msg_type"].replace("request", "reply"), content, self.request)
            await self.shell.send_multipart(self.session.serialize(reply, identity))
            self.publish("status", execution_state="idle")

    async def run(self, cell):
        """The codes of its streams and its reply's status, once it has both a reply and an idle status."""
        request = Message.make("shell", "execute_request", {})
        self.cells[request.id], status, is_idle, streams = cell, None, False, []
        self.transport.send(request)
        while not (status and is_idle):
            if (message := await self.got.get()).parent_id == request.id:
                status = message.field("status") or status
                is_idle = is_idle or message.execution_state == "idle"
                streams += [message] if message.kind == "stream" else []
        return codes(streams), status


@pytest.fixture
async def kernel(monkeypatch):
    monkeypatch.setattr(losses, "CHECK_EVERY", 0.05)
    monkeypatch.setattr(zmq_transport, "LEAST_HANG_UP", 4 * MIB)
    with zmq.asyncio.Context() as context:
        kernel = Kernel(context)
        kernel.transport._stdin_wait, kernel.transport._takes_cells = False, True  # it has no stdin
        await kernel.iopub.recv()  # the subscription
        serving = asyncio.ensure_future(kernel.serve())
        yield kernel
        serving.cancel()
        kernel.transport.close()
        context.destroy()


async def test_an_output_or_a_reply_above_the_limit_becomes_a_line_and_costs_no_other(kernel):
    def cell():
        kernel.publish("stream", text="x" * 2 * MIB)
        kernel.publish("stream", text="after")

    assert await kernel.run(cell) == ([Code.OUTPUT_TOO_LARGE, None], "ok")
    assert await kernel.run(lambda: {"payload": "x" * 2 * MIB}) == ([Code.OUTPUT_TOO_LARGE], "error")


async def test_a_far_larger_one_is_never_received_and_its_cell_is_told_and_ends(kernel):
    assert await kernel.run(lambda: kernel.publish("stream", text="x" * 5 * MIB)) == ([Code.OUTPUT_LOST], "ok")
    assert await kernel.run(lambda: {"payload": "x" * 5 * MIB}) == ([Code.OUTPUT_LOST], "error")
    assert await kernel.run(lambda: kernel.publish("stream", text="again")) == ([None], "ok")


async def test_a_hang_up_while_the_kernel_is_idle_is_mended_at_the_next_cell(kernel):
    kernel.publish("stream", text="x" * 5 * MIB)
    while await kernel.iopub.recv() != b"\0":  # until the subscription has ended
        pass
    assert await kernel.run(lambda: kernel.publish("stream", text="lost")) == ([Code.OUTPUT_LOST], "ok")
    assert await kernel.run(lambda: kernel.publish("stream", text="again")) == ([None], "ok")


async def test_a_socket_that_has_carried_a_large_message_queues_few_and_goes_on_working(kernel, monkeypatch):
    monkeypatch.setattr(zmq_transport, "SHORT_QUEUE_FROM", MIB // 2)
    for size in [1] * 7 + [MIB // 2]:  # it comes last, after messages that ZMQ has not acknowledged yet
        kernel.publish("stream", text="x" * size)
        await kernel.got.get()
    for _ in range(100):
        kernel.publish("stream", text="x")
    assert codes([await kernel.got.get() for _ in range(100)]) == [None] * 100
    assert kernel.transport._channels["iopub"].socket.rcvhwm == zmq_transport.SHORT_QUEUE


async def test_a_flood_that_overflows_the_kernels_queue_is_owned_up_to_and_its_cell_ends(kernel):
    def cell():  # which holds the event loop, as a gateway that is stopped would
        for _ in range(4000):
            kernel.publish("stream", text="x" * 10_000)

    (*outputs, last), status = await kernel.run(cell)
    assert (set(outputs), len(outputs) < 4000, last, status) == ({None}, True, Code.OUTPUT_LOST, "ok")
