"""Our encodings against jupyter_server's own."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_server.base import zmqhandlers as upstream

from eg_proxies.messaging import wire
from eg_proxies.messaging.message import Message
from eg_proxies.model.notice import Code

from ..builders import MIB
from .outputs import codes, output

CELL = Message.make("shell", "execute_request", {"code": "'é'"})


def payload(message, protocol):
    frame = b"".join(wire.encode(message, protocol))
    start = {126: 4, 127: 10}.get(frame[1], 2)
    assert int.from_bytes(frame[2:start] or frame[1:2], "big") == len(frame) - start
    return frame[0], frame[start:]


@pytest.mark.parametrize("size", [0, 200, 70_000])
@pytest.mark.parametrize("buffers", [[], [b"\x00\xff", b""]])
def test_a_kernels_message_reads_back_in_both_formats(size, buffers):
    made = Message.make("iopub", 'odd "type"', {"text": "é" * size}, CELL.header)
    message = Message.read("iopub", [*made.frames, *buffers])
    assert upstream.deserialize_msg_from_ws_v1(payload(message, wire.V1_PROTOCOL)[1]) == ("iopub", message.frames)

    opcode, data = payload(message, None)
    whole = upstream.deserialize_binary_message(data) if buffers else json.loads(data)
    assert (opcode, whole["buffers"], whole["content"]) == (0x82 if buffers else 0x81, buffers, made.content)
    assert (whole["channel"], whole["msg_type"], whole["parent_header"]["msg_id"]) == ("iopub", made.kind, CELL.id)


def test_large_content_is_neither_parsed_nor_copied_for_any_number_of_websockets():
    content = memoryview(b"not even JSON" * 100_000)
    message = Message.read("iopub", [*CELL.frames[:3], content])
    for protocol in (None, wire.V1_PROTOCOL):
        assert any(part is content for part in wire.encode(message, protocol))
        assert wire.encode(message, protocol) is wire.encode(message, protocol)


async def test_a_clients_message_is_read_from_all_three_forms():
    whole = {"header": CELL.header, "parent_header": {}, "metadata": {}, "content": CELL.content, "channel": "shell"}
    assert await wire.decode(json.dumps(whole), None) == CELL
    assert await wire.decode(json.dumps(whole | {"channel": None}), None) == CELL
    with_buffer = await wire.decode(upstream.serialize_binary_message(whole | {"buffers": [b"\xff"]}), None)
    assert with_buffer.frames[4:] == [b"\xff"]
    assert await wire.decode(upstream.serialize_msg_to_ws_v1(CELL.frames, "shell"), wire.V1_PROTOCOL) == CELL


@pytest.mark.parametrize(
    "data",
    ["", "[]", "{}", '{"header": 1}', '{"header": {}, "channel": "iopub"}', "[" * 100_000, struct.pack("<Q", 2**60)],
    ids=range(7),
)
@pytest.mark.parametrize("protocol", [None, wire.V1_PROTOCOL])
async def test_anything_else_is_a_value_error(data, protocol):
    with pytest.raises(ValueError):
        await wire.decode(data, protocol)


@given(st.binary(max_size=60), st.sampled_from([None, wire.V1_PROTOCOL]))
async def test_so_is_noise(data, protocol):
    with pytest.raises(ValueError):
        await wire.decode(data, protocol)


@pytest.mark.parametrize("protocol", [None, wire.V1_PROTOCOL])
async def test_a_clients_content_is_passed_on_as_it_was_written_and_is_not_kept_parsed(protocol):
    content = '{"silent":true,"data":[1.50, [],"é"]}'
    data = f' {{ "header" : {{}},\n"metadata":null, "content":{content} }} '
    if protocol:
        data = upstream.serialize_msg_to_ws_v1([b"{}", b"{}", b"{}", content.encode()], "shell")
    message = await wire.decode(data, protocol)
    assert (message.frames, message.content) == ([b"{}", b"{}", b"{}", content.encode()], {"silent": True})


def test_only_a_slow_message_pauses_its_websocket():
    assert (wire.pause_after(0.001), wire.pause_after(0.5)) == (0, 2)


@pytest.mark.parametrize("value", ["\ud83d", "\udc00 \\ud NaN", float("nan"), float("-inf")], ids=range(4))
async def test_what_only_a_lenient_parser_takes_is_passed_on_unchanged(value):
    content = json.dumps({"value": value})
    message = await wire.decode(f'{{"header": {{"a": "\\uD800"}}, "content": {content}}}', None)
    assert message.frames == [b'{"a": "\\uD800"}', b"{}", b"{}", content.encode()]


async def test_content_that_is_nested_past_all_parsing_is_a_value_error():
    with pytest.raises(ValueError):
        await wire.decode('{"header": {}, "content": {"a": ' + "[" * MIB + "]" * MIB + "}}", None)


def server():
    return wire.Reader.of(None, "Tornado/6.5", names_session=True)


@pytest.mark.parametrize(
    ("protocol", "user_agent", "names_session", "takes_large", "takes_binary"),
    [
        (None, "Tornado/6.5", True, False, False),
        (None, "", False, True, False),
        (wire.V1_PROTOCOL, "Tornado/6.5", False, True, True),
        (None, "Mozilla/5.0", False, True, True),
        (None, "", True, True, True),
    ],
)
def test_only_jupyter_servers_clients_are_spared_anything(
    protocol, user_agent, names_session, takes_large, takes_binary
):
    reader = wire.Reader.of(protocol, user_agent, names_session=names_session)
    large, binary = output(11 * MIB, "display_data"), output(1, "comm_msg", buffers=[b"\xff"])
    assert codes(reader.fit(large)) == [None if takes_large else Code.OUTPUT_TOO_LARGE]
    assert codes(reader.fit(binary)) == [None if takes_binary else Code.OUTPUT_DROPPED]


@pytest.mark.parametrize("short_by", [0, 300, 600, 900, 1200, 2000])
def test_no_frame_for_a_server_is_over_its_limit(short_by):
    [message] = server().fit(output(wire.SERVER_LIMIT - short_by, "display_data"))
    assert len(payload(message, None)[1]) <= wire.SERVER_LIMIT
    assert short_by < 2000 or message.kind == "display_data"


def test_a_long_stream_reaches_a_server_whole_in_pieces():
    text = '\x01é"😀' * MIB
    pieces = server().fit(Message.make("iopub", "stream", {"name": "stdout", "text": text}, CELL.header))
    frames = [payload(piece, None)[1] for piece in pieces]
    assert "".join(json.loads(frame)["content"]["text"] for frame in frames) == text
    assert (max(map(len, frames)) < wire.SERVER_LIMIT, len({piece.id for piece in pieces})) == (True, len(pieces))
    assert codes(server().fit(output(wire.MAX_SPLIT))) == [Code.OUTPUT_TOO_LARGE]


def test_a_reply_or_a_prompt_that_a_server_cannot_take_still_does_its_job():
    reply = output(11 * MIB, "execute_reply", "shell")
    line, error = server().fit(reply)
    assert (line.channel, error.channel, error.kind, error.parent) == ("iopub", "shell", reply.kind, reply.parent)
    assert error.field("status") == "error"
    [prompt] = server().fit(asked := output(11 * MIB, "input_request", "stdin"))
    assert (prompt.channel, prompt.header, prompt.size < MIB) == ("stdin", asked.header, True)
    [plain] = server().fit(output(1, "execute_reply", "shell", [b"\xff"]))
    assert (payload(plain, None)[0], plain.field("text")) == (0x81, "x")


def test_a_cell_is_told_once_of_binary_data():
    reader = server()
    assert [len(reader.fit(output(1, "comm_msg", buffers=[b""]))) for _ in range(3)] == [1, 0, 0]
