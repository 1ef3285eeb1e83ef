"""A kernel's websockets and their outboxes, with no router above them."""

import asyncio

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.message import Message

CELL = Message.make("shell", "execute_request", {})


class Socket:
    is_open = True

    def __init__(self, clients, key="page", reads=True):
        self.key, self.reads, self.got = key, reads, []
        clients.join(self)

    def write_batch(self, messages):
        self.got += messages
        self.written = asyncio.get_running_loop().create_future()
        if self.reads:
            self.written.set_result(None)
        return self.written


def clients_with(**limits):
    return Clients(lambda: 0, MessageLimits(**limits), True, lambda notice, cell: Message.line(notice, cell, ""))


def output(size, kind="stream", channel="iopub"):
    made = Message.make(channel, kind, {"name": "stdout", "text": "x" * size}, CELL.header)
    return made.with_header(made.header | {"username": "kernel"})


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_flushed_waits_for_every_batch_of_each_open_websocket_and_not_for_one_that_has_closed():
    clients = clients_with()
    quick, stuck = Socket(clients), Socket(clients, "stuck", reads=False)
    for _ in range(3):
        clients.broadcast(output(2**18))
    flushed = asyncio.ensure_future(clients.flushed())
    await turns()
    assert (len(quick.got), flushed.done()) == (3, False)
    clients.leave(stuck)
    await flushed
    clients.leave(quick)
    clients.broadcast(output(1))
    await clients.flushed()
