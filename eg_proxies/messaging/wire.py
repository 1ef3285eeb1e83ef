"""The two formats in which Jupyter messages cross a websocket, and what each kind of client can take.

A kernel's message is put into either format by joining its frames, so its content is neither parsed nor copied. The
websocket's frame is built here too. Tornado's `write_message` copies each message and writes it by itself, which takes
four times the CPU for a flood, and holds the event loop ten times as long for a large output.
"""

import asyncio
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import msgspec

from eg_proxies.messaging import output_notices
from eg_proxies.messaging.message import Frame, Message

V1_PROTOCOL = "v1.kernel.websocket.jupyter.org"
LARGE = 2**16  # parts below this size are cheaper to join than to write one by one
MAX_PARTS = 10_000  # frames and buffers of one message
SLOW_MESSAGE = 0.005  # seconds
PAUSE_FACTOR = 4  # so that one websocket's slow messages take at most a fifth of the loop's time
SERVER_LIMIT = 10 * 2**20  # Tornado's default for a message, which jupyter_server has no option to raise
MAX_SPLIT = 2**25  # a longer stream would hold the event loop while it is parsed
SPLIT_EVERY = 2**20  # characters, each of which takes at most six bytes

_CLIENT_CHANNELS = ("shell", "control", "stdin")
_TEXT, _BINARY = 0x81, 0x82  # the first byte of a whole websocket message, from RFC 6455
_EMPTY = msgspec.Raw(b"{}")
# What browsers and Python write and msgspec refuses, such as half a surrogate pair, with valid JSON of the same length.
_MASKS = {rb"\ud": rb"\u0", rb"\uD": rb"\u0", b"NaN": b"1e0", b"Infinity": b"1e000000"}


class _Envelope(msgspec.Struct):
    """A client's message in the JSON format. Its parts are only scanned, which is far quicker than parsing them."""

    header: msgspec.Raw
    parent_header: msgspec.Raw = _EMPTY
    metadata: msgspec.Raw = _EMPTY
    content: msgspec.Raw = _EMPTY
    channel: str | None = None


class _Stream(msgspec.Struct):
    name: str
    text: str


@dataclass(slots=True)
class Reader:
    """What the client at the other end of one websocket can take. Anything else would end its connection."""

    max_size: int = 0  # 0 is no bound
    takes_binary: bool = True
    _told: str | None = None  # the last request to be told of binary data, which a widget may send without end

    @classmethod
    def of(cls, protocol: str | None, user_agent: str, *, names_session: bool) -> "Reader":
        """Recognise jupyter_server's two clients, which both read a binary frame as text.

        A server relays a browser's websocket with Tornado. Its client for programs names neither itself nor a session.
        """
        if protocol == V1_PROTOCOL:
            return cls()
        if user_agent.startswith("Tornado/"):
            return cls(SERVER_LIMIT, takes_binary=False)
        return cls(takes_binary=bool(user_agent) or names_session)

    def fit(self, message: Message) -> list[Message]:
        """The message itself if the client can take it, or else its pieces, or a line that says what happened."""
        if len(message.frames) > 4 and not self.takes_binary:
            if not message.kind.startswith("comm_"):  # buffers have no meaning on any other
                return self.fit(replace(message, frames=message.frames[:4], encoded={}))
            is_told, self._told = self._told == message.parent_id, message.parent_id
            return [] if is_told else output_notices.stand_in(message, output_notices.BINARY)
        # The JSON format adds its keys, and repeats the header's id and type, whose escapes can triple their size.
        if not self.max_size or message.size + 3 * len(message.frames[0]) + 256 <= self.max_size:
            return [message]
        notice = output_notices.too_large_for_server(message.size, self.max_size)
        return _split(message) or output_notices.stand_in(message, notice)


async def decode(data: str | bytes, protocol: str | None) -> Message:
    """A client's message. Raises ValueError with the reason if it is none."""
    try:
        message = _decode_v1(data) if protocol == V1_PROTOCOL else await _decode_json(data)
    except (TypeError, LookupError, RecursionError, struct.error, msgspec.DecodeError) as error:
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
    text = data.encode() if isinstance(data, str) else data
    if len(text) >= LARGE:
        await asyncio.sleep(0)  # Tornado has just spent a turn of the event loop on it
    masked = text
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
    except msgspec.DecodeError:
        for lenient, strict in _MASKS.items():
            masked = masked.replace(lenient, strict)
        envelope = msgspec.json.decode(masked, type=_Envelope)
    parts = list(map(bytes, (envelope.header, envelope.parent_header, envelope.metadata, envelope.content)))
    if masked is not text:
        parts = [text[start : start + len(part)] if (start := masked.find(part)) >= 0 else part for part in parts]
    objects = [parts[0], *(part if part.startswith(b"{") else b"{}" for part in parts[1:])]
    return Message.from_client(envelope.channel or "shell", [*objects, *buffers])


def _split(message: Message) -> list[Message]:
    """A stream as several short ones, or nothing if it is not one that can be split."""
    if message.kind != "stream" or message.size > MAX_SPLIT or len(message.frames[2]) > LARGE:
        return []
    try:
        stream = msgspec.json.decode(message.frames[3], type=_Stream)
    except (msgspec.DecodeError, RecursionError):
        return []
    pieces = []
    for start in range(0, len(stream.text), SPLIT_EVERY):
        content = msgspec.json.encode(_Stream(stream.name[:16], stream.text[start : start + SPLIT_EVERY]))
        piece = Message(message.channel, [*message.frames[:3], content], message.header, message.parent)
        pieces.append(piece.with_header(message.header | {"msg_id": f"{message.id}-{start}"}))
    return pieces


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
