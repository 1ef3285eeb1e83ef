"""The transport against a real ZMQ socket on this machine."""

import asyncio
import logging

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
