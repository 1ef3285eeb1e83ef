"""The transport against a real ZMQ socket on this machine."""

import asyncio
import logging
from contextlib import closing

import pytest
import zmq
from jupyter_client.session import Session

from eg_proxies.messaging import zmq_transport
from eg_proxies.messaging.wire import MAX_PARTS


async def test_a_message_of_very_many_parts_is_read_over_many_turns_and_is_not_kept_whole(monkeypatch):
    monkeypatch.setattr(zmq_transport, "TURN", -1)  # one step in each turn
    session, got, turns = Session(key=b"key"), [], 0
    with zmq.Context() as context, context.socket(zmq.XPUB) as kernel:
        kernel.linger = 0
        port = kernel.bind_to_random_port("tcp://127.0.0.1")
        address = {"ip": "127.0.0.1", "iopub_port": port, "key": b"key", "signature_scheme": "hmac-sha256"}
        transport = zmq_transport.ZmqTransport(logging.getLogger(), address, got.append)
        assert kernel.poll(10_000)  # the subscription
        session.send(kernel, "comm_msg", {}, buffers=[b"x"] * 3 * MAX_PARTS)
        session.send(kernel, "stream", {})
        assert transport._channels["iopub"].socket.poll(10_000)
        while len(got) < 2:
            turns += 1
            await asyncio.sleep(0)
        transport.close()
    assert (turns > 1000, MAX_PARTS < len(got[0].frames) < 3 * MAX_PARTS, got[1].kind) == (True, True, "stream")


async def test_a_probe_needs_the_kernels_own_greeting_and_not_just_a_connection():
    async def probe(port):
        address = {"ip": "127.0.0.1", "iopub_port": port, "key": b"key", "signature_scheme": "hmac-sha256"}
        with closing(zmq_transport.ZmqTransport(logging.getLogger(), address, print)) as transport:
            await transport.probe()

    with zmq.Context() as context, context.socket(zmq.PUB) as kernel:
        await probe(kernel.bind_to_random_port("tcp://127.0.0.1"))
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as mesh:
        with pytest.raises(ConnectionResetError):
            await probe(mesh.sockets[0].getsockname()[1])
