"""A kernel's websockets and their outboxes, with no router above them."""

import asyncio
import gc

import pytest

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.message import Message
from eg_proxies.model.notice import Code

from ..builders import MIB
from .outputs import codes, output

HOUR = 3600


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


def closed_tab(*messages, **limits):
    clients = clients_with(**limits)
    clients.leave(Socket(clients))
    for message in messages:
        clients.broadcast(message)
    return clients


async def on_return(clients):
    socket = Socket(clients)
    await clients.flushed()
    return list(zip([message.kind for message in socket.got], codes(socket.got), strict=True))


KEPT, LINE, REPLY = ("stream", None), ("stream", Code.OUTPUT_DROPPED), ("execute_reply", None)


async def test_closed_tabs_share_a_total_and_the_largest_gives_up_its_outputs_first():
    reply = output(1, "execute_reply", "shell")
    tabs = [closed_tab(output(size * MIB), reply, max_offline_total=10 * MIB) for size in (1, 6, 4)]
    assert [await on_return(tab) for tab in tabs] == [[KEPT, REPLY], [LINE, REPLY], [KEPT, REPLY]]


async def test_the_total_holds_for_replies_and_statuses_too():
    large = closed_tab(output(2 * MIB, "execute_reply", "shell"), max_offline_total=MIB)
    assert await on_return(large) == [LINE, ("execute_reply", Code.OUTPUT_DROPPED)]
    many = await on_return(closed_tab(*[output(1, "status")] * 1000, max_offline_total=MIB))
    assert (many[0], len(many) < 512) == (LINE, True)


async def test_a_tab_that_is_back_or_whose_kernel_has_gone_takes_none_of_the_total():
    back = closed_tab(output(4 * MIB), max_offline_total=6 * MIB)
    Socket(back, reads=False)
    closed_tab(output(4 * MIB), max_offline_total=6 * MIB)
    gc.collect()
    assert await on_return(closed_tab(output(5 * MIB), max_offline_total=6 * MIB)) == [KEPT]


@pytest.mark.looptime
async def test_kept_output_expires_for_each_tab_in_its_turn_and_leaves_a_line():
    def tab():
        return closed_tab(output(1), output(1, "execute_reply", "shell"), offline_output_timeout=2 * HOUR)

    first = tab()
    await asyncio.sleep(HOUR)
    second, third = tab(), tab()
    await asyncio.sleep(1.5 * HOUR)
    assert (await on_return(first), await on_return(second)) == ([LINE, REPLY], [KEPT, REPLY])
    await asyncio.sleep(HOUR)
    third.broadcast(output(1))
    await asyncio.sleep(3 * HOUR)
    assert await on_return(third) == [LINE, REPLY]
