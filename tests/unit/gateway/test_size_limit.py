"""How a websocket ends after too large a message, on a real Tornado server on loopback."""

import asyncio
import sys
from contextlib import closing, suppress

import pytest
import websocket
from tornado.httpserver import HTTPServer
from tornado.testing import bind_unused_port
from tornado.web import Application
from tornado.websocket import WebSocketHandler, websocket_connect
from websocket import ABNF

from eg_proxies.config.parsing.quantities import MAX_MEMORY
from eg_proxies.gateway import size_limit

MIB = 2**20


class Server:
    def __init__(self):
        self.messages, self.refusals, self.closed = [], [], asyncio.Event()
        server = self

        class Handler(WebSocketHandler):
            max_message_size = MIB

            def get_websocket_protocol(self):
                server.protocol = size_limit.SizeLimitedProtocol(
                    super().get_websocket_protocol(), server.refusals.append
                )
                return server.protocol

            def on_message(self, message):
                server.messages.append(len(message))

            def on_close(self):
                server.closed.set()

        listener, port = bind_unused_port()
        self.url = f"ws://127.0.0.1:{port}/"
        self.http = HTTPServer(Application([("/", Handler)]))
        self.http.add_sockets([listener])

    async def connect(self):
        return closing(await asyncio.to_thread(websocket.create_connection, self.url, timeout=20))

    async def ends(self):
        await asyncio.wait_for(self.closed.wait(), 20)


@pytest.fixture
async def server(monkeypatch):
    """Neither timeout passes, unless a test shortens it."""
    monkeypatch.setattr(size_limit, "QUIET", 600)
    monkeypatch.setattr(size_limit, "LONGEST_DISCARD", 600)
    server = Server()
    yield server
    server.http.stop()


async def test_tornados_own_client_is_told_why_and_nothing_later_is_passed_on(server):
    client = await websocket_connect(server.url)
    for size in (MIB, MIB + 1, 1):
        client.write_message(bytes(size), binary=True)
    assert await client.read_message() is None
    await server.ends()
    assert (client.close_code, "max_message_size=1Mi" in client.close_reason) == (1009, True)
    assert (server.messages, server.refusals) == ([MIB], ["max_message_size=1Mi"])


async def test_a_message_in_fragments_as_browsers_send_it(server):
    def send(client):
        for opcode in (ABNF.OPCODE_BINARY, *[ABNF.OPCODE_CONT] * 95):
            client.send_frame(ABNF.create_frame(bytes(MIB // 8), opcode, fin=0))
        return client.recv_frame()

    with await server.connect() as client:
        assert (await asyncio.to_thread(send, client)).data[:2] == (1009).to_bytes(2, "big")
        client.shutdown()
    await server.ends()


async def test_a_client_that_goes_quiet_is_let_go(server, monkeypatch):
    monkeypatch.setattr(size_limit, "QUIET", 0.05)
    with await server.connect() as client:
        client.sock.sendall(ABNF.create_frame(bytes(2 * MIB), ABNF.OPCODE_BINARY).format()[:100])
        await server.ends()


async def test_a_client_that_never_stops_sending_is_cut_off(server, monkeypatch):
    def flood(client):
        with suppress(OSError, websocket.WebSocketException):
            while True:
                client.send_binary(bytes(2 * MIB))

    monkeypatch.setattr(size_limit, "LONGEST_DISCARD", 0.2)
    with await server.connect() as client:
        await asyncio.gather(asyncio.to_thread(flood, client), server.ends())


async def test_a_client_that_closes_with_the_same_code_has_not_met_our_limit(server):
    (await websocket_connect(server.url)).close(1009)
    await server.ends()
    assert server.refusals == []


async def test_the_reason_fits_a_close_frame_for_any_limit(server):
    with await server.connect() as client:
        server.protocol.params.max_message_size = MAX_MEMORY - 1
        client.sock.sendall(b"\x82\xff" + sys.maxsize.to_bytes(8, "big"))  # the head of a frame of that length
        assert (await asyncio.to_thread(client.recv_frame)).data.endswith(b"raise it.")
        client.shutdown()
    await server.ends()
