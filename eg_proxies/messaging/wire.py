"""The two formats in which Jupyter messages cross a websocket.

A kernel's message is put into either format by joining its frames, so its content is neither parsed nor copied.
"""

import json
import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise

from eg_proxies.messaging.json_members import cut_members
from eg_proxies.messaging.message import LONGEST_FIELD, Frame, Message

V1_PROTOCOL = "v1.kernel.websocket.jupyter.org"
LARGE = 2**16  # parts below this size are cheaper to join than to write one by one
MAX_PARTS = 10_000  # frames and buffers of one message
SLOW_MESSAGE = 0.005  # seconds
PAUSE_FACTOR = 4  # so that one websocket's slow messages take at most a fifth of the loop's time

_CLIENT_CHANNELS = ("shell", "control", "stdin")
_TEXT, _BINARY = 0x81, 0x82  # the first byte of a whole websocket message, from RFC 6455


async def decode(data: str | bytes, protocol: str | None) -> Message:
    """A client's message. Raises ValueError with the reason if it is none."""
    try:
        message = _decode_v1(data) if protocol == V1_PROTOCOL else await _decode_json(data)
    except (TypeError, LookupError, AttributeError, RecursionError, struct.error) as error:
        raise ValueError(f"it is not in the websocket's format ({type(error).__name__})") from None
    if message.channel not in _CLIENT_CHANNELS:
        raise ValueError("its channel is none of shell, control and stdin")
    return message


def encode(message: Message, protocol: str | None) -> list[Frame]:
    """A whole websocket frame, as parts to write in order. It is built once for all websockets."""
    if protocol not in message.encoded:
        opcode, parts = (_BINARY, _v1_parts(message)) if protocol == V1_PROTOCOL else _json_parts(message)
        size = sum(map(len, parts))
        parts.insert(0, _frame_header(opcode, size))
        message.encoded[protocol] = parts if size >= LARGE else [b"".join(parts)]
    return message.encoded[protocol]


def pause_after(used: float) -> float:
    """How long a websocket goes unread after a message that took `used` seconds."""
    return used * PAUSE_FACTOR if used > SLOW_MESSAGE else 0


def _decode_v1(data: str | bytes) -> Message:
    if isinstance(data, str):
        raise TypeError
    channel, *frames = _cut(data, _offsets(data, "<", "Q"))
    return Message.from_client(channel.decode(), [*frames])


async def _decode_json(data: str | bytes) -> Message:
    buffers: list[bytes] = []
    if isinstance(data, bytes):
        data, *buffers = _cut(data, [*_offsets(data, "!", "I"), len(data)])
    members = await cut_members(data if isinstance(data, str) else data.decode())
    parts = [members.get(name, "") for name in ("parent_header", "metadata", "content")]
    objects = [members["header"], *(part if part.startswith("{") else "{}" for part in parts)]
    channel = json.loads(members.get("channel", "null")[:LONGEST_FIELD]) or "shell"
    return Message.from_client(channel, [*(each.encode() for each in objects), *buffers])


def _offsets(data: bytes, byte_order: str, integer: str) -> Sequence[int]:
    """jupyter_server's own readers trust the count, so that eight bytes can keep them busy for hours."""
    [count] = struct.unpack_from(byte_order + integer, data)
    if count > MAX_PARTS:
        raise ValueError(f"it has more than {MAX_PARTS} parts")
    return struct.unpack_from(f"{byte_order}{count + 1}{integer}", data)[1:]


def _cut(data: bytes, offsets: Sequence[int]) -> list[bytes]:
    if list(offsets) != sorted(offsets):
        raise ValueError("its parts overlap")
    return [data[start:end] for start, end in pairwise(offsets)]


def _v1_parts(message: Message) -> list[Frame]:
    parts = [message.channel.encode(), *message.frames]
    offsets = list(accumulate(map(len, parts), initial=8 * (len(parts) + 2)))
    return [struct.pack(f"<{len(offsets) + 1}Q", len(offsets), *offsets), *parts]


def _json_parts(message: Message) -> tuple[int, list[Frame]]:
    header, parent, metadata, content, *buffers = message.frames
    names = f'"channel":"{message.channel}","msg_id":{json.dumps(message.id)},"msg_type":{json.dumps(message.kind)}'
    parts: list[Frame] = [
        b'{"header":%b,%b,"parent_header":%b,"metadata":' % (bytes(header), names.encode(), bytes(parent)),
        metadata,
        b',"content":',
        content,
        b"}" if buffers else b',"buffers":[]}',
    ]
    if not buffers:
        return _TEXT, parts
    sizes = [sum(map(len, parts)), *map(len, buffers)]
    offsets = accumulate(sizes[:-1], initial=4 * (len(sizes) + 1))
    return _BINARY, [struct.pack(f"!{len(sizes) + 1}I", len(sizes), *offsets), *parts, *buffers]


def _frame_header(opcode: int, size: int) -> bytes:
    if size < 126:
        return struct.pack("BB", opcode, size)
    return struct.pack("!BBH", opcode, 126, size) if size < 2**16 else struct.pack("!BBQ", opcode, 127, size)
