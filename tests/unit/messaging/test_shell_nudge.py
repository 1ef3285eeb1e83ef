"""When the second connection opens and closes. tests/cluster/test_messages.py shows that it frees a real kernel."""

import asyncio
import errno
from unittest.mock import Mock

import pytest
import zmq

from eg_proxies.messaging.message import Message
from eg_proxies.messaging.shell_nudge import OPEN_FOR, ShellNudge

REPLY = Message.make("shell", "execute_reply", {})


def greeted(connect, features=("kernel subshells", "debugger"), send=lambda _: None):
    nudge = ShellNudge(connect, send)
    nudge.from_kernel(Message.make("control", "kernel_info_reply", {"supported_features": features}))
    return nudge


@pytest.mark.looptime
async def test_replies_share_one_connection_which_closes_after_the_last_of_them():
    connect = Mock()
    nudge = greeted(connect)
    nudge.from_kernel(Message.make("iopub", "stream", {}))
    assert connect.call_count == 0
    for rounds in (1, 2):
        for _ in range(100):
            nudge.from_kernel(REPLY)
        assert (connect.call_count, connect.return_value.close.call_count) == (rounds, rounds - 1)
        await asyncio.sleep(2 * OPEN_FOR)
        assert connect.return_value.close.call_count == rounds


@pytest.mark.parametrize("features", [None, [], ["debugger"], 7])
async def test_a_kernel_without_subshells_is_left_alone(features):
    connect = Mock()
    greeted(connect, features).from_kernel(REPLY)
    assert connect.call_count == 0


async def test_a_socket_that_cannot_be_had_is_tried_again_at_the_next_reply():
    socket = Mock()
    nudge = greeted(Mock(side_effect=[zmq.ZMQError(errno.EMFILE), socket]))
    nudge.from_kernel(REPLY)
    nudge.from_kernel(REPLY)
    nudge.close()
    assert socket.close.call_count == 1


@pytest.mark.parametrize(
    ("version", "nudges"), [("7.0.0a1", 1), ("7.3.9", 1), (None, 1), ("7.4.0", 0), ("7.10.0", 0), ("10.0.0", 0)]
)
async def test_a_kernel_is_asked_once_for_its_version_and_is_left_alone_if_that_is_mended(version, nudges):
    connect, sent = Mock(), []
    nudge = greeted(connect, send=sent.append)
    result = {"data": {"text/plain": repr(version)}} if version else {"status": "error"}
    nudge.from_kernel(Message.make("shell", "execute_reply", {"user_expressions": {"version": result}}, sent[0].header))
    nudge.from_kernel(Message.make("shell", "kernel_info_reply", {"supported_features": ["kernel subshells"]}))
    nudge.close()
    assert (len(sent), connect.call_count) == (1, nudges)
