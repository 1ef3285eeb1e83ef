"""What a notebook gets in place of a kernel's message that cannot reach it."""

from dataclasses import replace

from eg_proxies.config.parsing.quantities import MIB, memory_text
from eg_proxies.messaging.message import Message
from eg_proxies.model.notice import Code, Notice
from eg_proxies.model.types import Json

_SHOW_LESS = "Show less of it, or write it to a file."

OVERRUN = Notice(
    Code.OUTPUT_LOST,
    "Some of this cell's output may be missing, because the kernel wrote faster than the gateway could read, "
    "and dropped messages. Show less at once, or write it to a file.",
)
BINARY = Notice(
    Code.OUTPUT_DROPPED,
    "A widget's binary data was dropped, because a Jupyter server cannot take it from a gateway. "
    "Show the data without a widget, such as an image with IPython.display.Image.",
)


def too_large(size: int, limit: int) -> Notice:
    why = f"because the most for one is {memory_text(limit)} (max_output_size)"
    return Notice(Code.OUTPUT_TOO_LARGE, f"An output of {_size(size)} was dropped, {why}. {_SHOW_LESS}")


def too_large_for_server(size: int, limit: int) -> Notice:
    why = f"because a Jupyter server takes at most {memory_text(limit)} at once from a gateway"
    return Notice(Code.OUTPUT_TOO_LARGE, f"An output of {_size(size)} was dropped, {why}. {_SHOW_LESS}")


def too_many_parts(limit: int) -> Notice:
    text = f"A message from the kernel was dropped, because it had over {limit:,} parts. Send fewer buffers."
    return Notice(Code.OUTPUT_TOO_LARGE, text)


def connection_broke(limit: int) -> Notice:
    """`limit` is the size at which the gateway hangs up, or 0 if it never does."""
    text = "Some of this cell's output may be missing, because the gateway's connection to the kernel broke."
    advice = f"An output of over {memory_text(limit)} does that. If there was one, write it to a file instead."
    return Notice(Code.OUTPUT_LOST, f"{text} {advice if limit else 'Run the cell again to see everything.'}")


def dropped(count: int, size: int, setting: str) -> Notice:
    """`setting` names the limit that was met."""
    what = f"{count:,} outputs ({_size(size)}) were" if count > 1 else f"An output of {_size(size)} was"
    if setting == "max_output_backlog":
        why, remedy = "because this notebook was too far behind the kernel", "Print less, or write it to a file."
    else:
        lack = (
            "as it stayed away too long" if setting == "offline_output_timeout" else "for lack of room in the gateway"
        )
        why, remedy = f"while this notebook was disconnected, {lack}", "Run the cell again to see everything."
    return Notice(Code.OUTPUT_DROPPED, f"{what} dropped {why} ({setting}). {remedy}")


def stand_in(message: Message, notice: Notice) -> list[Message]:
    """The messages that replace this one. A reply still ends its request, and a prompt still takes an answer."""
    if message.channel == "iopub":
        return [Message.line(notice, message.parent, message.page)]
    if message.channel == "stdin":
        prompt = Message.make("stdin", message.kind, {"prompt": notice.text + " ", "password": False}, message.parent)
        return [prompt.with_header(message.header)]
    return failed_reply(notice, message.channel, message.kind, message.parent, message.page)


def failed_reply(notice: Notice, channel: str, kind: str, request: Json, session: str) -> list[Message]:
    """A line, and then an error in place of the kernel's reply, whose outcome is not known."""
    text = f"The kernel's reply did not get through. {notice.text}"
    content = {"status": "error", "ename": "ReplyLost", "evalue": text, "traceback": [text], "execution_count": None}
    reply = replace(Message.of_notice(notice, kind, content, request, session), channel=channel)
    return [Message.line(notice, request, session), reply]


def _size(size: int) -> str:
    return f"{size / MIB:.1f}Mi" if size >= MIB else f"{size:,} bytes"
