"""Jupyter messages as raw frames. Only the two headers are read, so a message costs the same whatever it carries."""

import json
import uuid
from dataclasses import dataclass
from dataclasses import field as attribute
from functools import lru_cache
from itertools import chain
from typing import Any

from jupyter_client.session import msg_header

from eg_proxies.config.commands import Line, split_cell
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Json

Frame = bytes | memoryview

# Marks the gateway's own requests, whose replies and statuses no notebook needs. Every replica knows it.
PROBE_PREFIX = "eg-proxies-probe-"
GATEWAY_USERNAME = "eg-proxies"
LONGEST_HEADER = 8192
DEEPEST_NESTING = 64  # JSON that only just parses would raise a RecursionError when it is written again
LONGEST_FIELD = 256
LONGEST_READ = 2**20  # larger content is never parsed, so that no kernel can stall the event loop with it

_WORK = frozenset(
    {"execute_request", "complete_request", "inspect_request", "input_reply", "comm_open", "comm_msg", "comm_close"}
)
# All that the gateway reads of a client's message, unless that is for the debugger.
_CLIENT_FIELDS = (
    *("silent", "store_history", "stop_on_error", "cursor_pos", "restart", "seq", "command", "comm_id", "target_name"),
)


@dataclass(slots=True)
class Message:
    channel: str
    frames: list[Frame]  # header, parent header, metadata, content, then buffers
    header: Json
    parent: Json
    _content: Json | None = attribute(default=None, compare=False)
    _commands: list[Line] | None = attribute(default=None, compare=False)
    id: str = attribute(init=False)
    kind: str = attribute(init=False)
    parent_id: str = attribute(init=False)
    size: int = attribute(init=False)
    encoded: dict[object, list[Frame]] = attribute(default_factory=dict, compare=False)  # shared by all websockets

    def __post_init__(self) -> None:
        self.id = str(self.header.get("msg_id", ""))
        self.kind = str(self.header.get("msg_type", ""))
        self.parent_id = str(self.parent.get("msg_id", ""))
        self.size = sum(map(len, self.frames))

    @classmethod
    def read(cls, channel: str, frames: list[Frame]) -> "Message":
        """Raises ValueError."""
        if len(frames) < 4 or max(len(frames[0]), len(frames[1])) > LONGEST_HEADER:
            raise ValueError(f"it lacks a part, or has a header of over {LONGEST_HEADER} bytes")
        return cls(channel, frames, _header(bytes(frames[0])), _shared_header(bytes(frames[1])))

    @classmethod
    def from_client(cls, channel: str, frames: list[Frame]) -> "Message":
        """It may wait in a queue, so it keeps little of its parsed content, which can take 20 times the memory.

        Raises ValueError.
        """
        message = cls.read(channel, frames)
        if message.kind != "debug_request" or len(frames[3]) > LONGEST_READ:
            message._content = _parse_content(frames[3])
            message._commands, message._content = message.commands, short_fields(message._content)
        return message

    @classmethod
    def make(
        cls, channel: str, kind: str, content: Json, parent: Json | None = None, session: str = "", prefix: str = ""
    ) -> "Message":
        header = msg_header(prefix + uuid.uuid4().hex, kind, GATEWAY_USERNAME, session)
        header["date"] = header["date"].isoformat().replace("+00:00", "Z")
        parts: tuple[Json, ...] = (header, parent or {}, {}, content)
        return cls(channel, [json.dumps(part).encode() for part in parts], header, parent or {}, content)

    @classmethod
    def of_notice(cls, notice: Notice, kind: str, content: Json, cell: Json, session: str) -> "Message":
        """An output that shows that notice, with its code in the metadata."""
        message = cls.make("iopub", kind, content, cell, session)
        metadata = json.dumps({"eg_proxies": {"notice": notice.code.value}}).encode()
        return cls("iopub", [*message.frames[:2], metadata, message.frames[3]], message.header, cell, content)

    @classmethod
    def line(cls, notice: Notice, cell: Json, session: str) -> "Message":
        """That notice as a line on stderr, under that cell."""
        return cls.of_notice(notice, "stream", {"name": "stderr", "text": notice.text + "\n"}, cell, session)

    @property
    def page(self) -> str:
        """Which notebook or console sent it. Several may share one websocket, through a Jupyter server."""
        return str(self.header.get("session"))

    @property
    def is_cell(self) -> bool:
        return self.kind == "execute_request" and self.channel != "stdin"

    @property
    def is_visible_cell(self) -> bool:
        """An extension may send a silent request, under which a person sees nothing."""
        return self.is_cell and not self.field("silent")

    @property
    def is_persons_cell(self) -> bool:
        """VS Code's hidden requests are not silent. They differ from a cell only in staying out of the history."""
        return self.is_visible_cell and self.field("store_history") is not False

    @property
    def is_from_editor(self) -> bool:
        """JupyterLab and VS Code name a cell's place in the notebook in its metadata."""
        return b'"cellId"' in bytes(self.frames[2][:LONGEST_HEADER])

    @property
    def commands(self) -> list[Line]:
        """The `%kernel` lines of a cell."""
        if self._commands is None:
            code = self.field("code") if self.is_cell else None
            self._commands = split_cell(code)[0] if isinstance(code, str) else []
        return self._commands

    def without_commands(self) -> "Message | None":
        """The cell as its kernel is to run it, or None if it holds nothing else."""
        content = _parse_content(self.frames[3])
        if not (code := split_cell(content["code"])[1]):
            return None
        is_too_deep = _is_too_deep(self.frames[3], content)
        return self.with_content((short_fields(content) if is_too_deep else content) | {"code": code})

    @property
    def stops_on_error(self) -> bool:
        """Whether this cell's error aborts the cells behind it."""
        return self.is_visible_cell and self.field("stop_on_error") is not False

    @property
    def execution_state(self) -> str:
        return str(self.field("execution_state")) if self.kind == "status" else ""

    @property
    def content(self) -> Json:
        """Empty if it is too large to read, or no JSON object. Only its short fields if it is nested too deeply."""
        if self._content is None:
            content = _parse_content(self.frames[3])
            self._content = short_fields(content) if content and _is_too_deep(self.frames[3], content) else content
        return self._content

    def field(self, name: str) -> Any:
        return self.content.get(name)

    def with_header(self, header: Json) -> "Message":
        return Message(
            self.channel, [json.dumps(header).encode(), *self.frames[1:]], header, self.parent, self._content
        )

    def with_content(self, content: Json) -> "Message":
        """It has no buffers."""
        return Message(
            self.channel, [*self.frames[:3], json.dumps(content).encode()], self.header, self.parent, content
        )


def is_work(header: Json) -> bool:
    """Everything else, such as kernel_info, history and usage requests, is sent by an open tab on its own."""
    return str(header.get("msg_type")) in _WORK


def short_fields(content: Json) -> Json:
    """All that is needed to route a client's message, or to answer it in the kernel's place."""
    scalars = {name: value for name in _CLIENT_FIELDS if isinstance(value := content.get(name), str | int | float)}
    return {name: value for name, value in scalars.items() if len(str(value)) <= LONGEST_FIELD}


def _parse_content(frame: Frame) -> Json:
    try:
        content = json.loads(bytes(frame)) if len(frame) <= LONGEST_READ else {}
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_too_deep(frame: Frame, parsed: Json) -> bool:
    text = bytes(frame)
    if text.count(b"[") + text.count(b"{") <= DEEPEST_NESTING:
        return False
    level: list[Any] = [parsed]
    for _ in range(DEEPEST_NESTING):
        items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [item for item in items if isinstance(item, (dict, list))]
    return bool(level)


def _header(frame: bytes) -> Json:
    try:
        header = json.loads(frame) or {}
    except RecursionError:
        header = None
    if not isinstance(header, dict):
        raise ValueError("a header is no JSON object")
    if _is_too_deep(frame, header):
        raise ValueError(f"a header is over {DEEPEST_NESTING} levels deep")
    return header


_shared_header = lru_cache(maxsize=64)(_header)  # all the outputs of one cell have the same parent
