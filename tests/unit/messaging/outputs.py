"""A kernel's outputs, and the codes of the notices among them."""

import json

from eg_proxies.messaging.message import Message

CELL = Message.make("shell", "execute_request", {})


def output(size, kind="stream", channel="iopub", buffers=()):
    made = Message.make(channel, kind, {"name": "stdout", "text": "x" * size}, CELL.header)
    return Message.read(channel, [*made.with_header(made.header | {"username": "kernel"}).frames, *buffers])


def codes(messages):
    """None stands for a message that is no notice."""
    return [json.loads(message.frames[2]).get("eg_proxies", {}).get("notice") for message in messages]
