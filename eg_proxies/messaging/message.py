"""Jupyter messages as raw frames, with only the headers read, and which of them mean that someone is working."""

import json
import uuid
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from eg_proxies.model.types import Json

# Marks the gateway's own probes, whose echoes no notebook needs. Every replica knows it.
PROBE_PREFIX = "eg-proxies-probe-"

_WORK = frozenset(
    {"execute_request", "complete_request", "inspect_request", "input_reply", "comm_open", "comm_msg", "comm_close"}
)


@dataclass(frozen=True, slots=True)
class Message:
    channel: str
    frames: list[bytes]  # header, parent header, metadata, content, then buffers
    header: Json
    parent: Json

    @classmethod
    def read(cls, channel: str, frames: list[bytes]) -> "Message":
        try:
            header, parent = json.loads(frames[0]), json.loads(frames[1]) or {}
        except (IndexError, RecursionError):
            raise ValueError("not a Jupyter message") from None
        if len(frames) < 4 or not isinstance(header, dict) or not isinstance(parent, dict):
            raise ValueError("not a Jupyter message")
        return cls(channel, frames, header, parent)

    @classmethod
    def make(
        cls, channel: str, kind: str, content: Json, parent: Json | None = None, session: str = "", prefix: str = ""
    ) -> "Message":
        header = {
            "msg_id": prefix + uuid.uuid4().hex,
            "msg_type": kind,
            "session": session,
            "username": "eg-proxies",
            "date": datetime.now(timezone.utc).isoformat().replace("+00:00", "Z"),
            "version": "5.3",
        }
        parts: list[Json] = [header, parent or {}, {}, content]
        return cls(channel, [json.dumps(part).encode() for part in parts], header, parent or {})

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id", ""))

    @property
    def kind(self) -> str:
        return str(self.header.get("msg_type", ""))

    @property
    def parent_id(self) -> str:
        return str(self.parent.get("msg_id", ""))

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))

    @property
    def is_cell(self) -> bool:
        return self.kind == "execute_request"

    @property
    def content(self) -> Json:
        content = json.loads(self.frames[3])
        return content if isinstance(content, dict) else {}

    def field(self, name: str) -> Any:
        return self.content.get(name)


def is_work(header: Json) -> bool:
    """Everything else, such as kernel_info, history and usage requests, is sent by an open tab on its own."""
    return str(header.get("msg_type")) in _WORK
