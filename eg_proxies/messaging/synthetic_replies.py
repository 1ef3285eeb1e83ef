"""The messages that the gateway writes to notebooks in a kernel's name."""

import uuid
from dataclasses import replace

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging import notices
from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.message import GATEWAY_USERNAME, Message
from eg_proxies.messaging.requests import Request
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Clock, Json

_ANY_KERNEL: Json = {
    "protocol_version": "5.3",
    "implementation": "unknown",
    "implementation_version": "",
    "language_info": {"name": "unknown"},
    "banner": "",
}


class SyntheticReplies:
    def __init__(self, clock: Clock, limits: MessageLimits, buffers_offline: bool, help_message: str) -> None:
        self._clock = clock
        self._help = help_message
        self.clients = Clients(clock, limits, buffers_offline, self.as_output)
        # JupyterLab drops the messages that it is still handling as soon as one bears another session.
        self.session = GATEWAY_USERNAME
        self.execution_count = 0  # of the kernel's last cell

    def publish(self, kind: str, content: Json, parent: Json | None = None) -> None:
        self.clients.broadcast(Message.make("iopub", kind, content, parent, self.session))

    def status(self, state: str, parent: Json | None = None) -> None:
        self.publish("status", {"execution_state": state}, parent)

    def begin_cell(self, cell: Request) -> None:
        if not cell.went_busy:
            cell.went_busy = True
            self.status("busy", cell.message.header)

    def tell(self, notice: Notice, cell: Json) -> None:
        self.clients.broadcast(self.as_output(notice, cell))

    def print(self, notice: Notice, cell: Message) -> None:
        """Show it as the cell's own output, on stdout."""
        if cell.is_visible_cell:
            content = {"name": "stdout", "text": self._text(notice) + "\n"}
            self.clients.broadcast(Message.of_notice(notice, "stream", content, cell.header, self.session))

    def display(self, display_id: str, notice: Notice | None, cell: Json, *, is_update: bool) -> None:
        """Show a line that can be rewritten, or with no notice remove it.

        A notebook's file may keep the line after the last chance to rewrite it has gone, so it says when it was true.
        """
        kind = "update_display_data" if is_update else "display_data"
        content: Json = {"data": {}, "metadata": {}, "transient": {"display_id": display_id}}
        if notice is None:
            self.publish(kind, content, cell)
            return
        text = notices.as_of(self._clock(), self._text(notice))
        content["data"] = {"text/plain": text, "application/vnd.jupyter.stderr": text}
        self.clients.broadcast(Message.of_notice(notice, kind, content, cell, self.session))

    def end_cell(self, cell: Request, notice: Notice | None) -> None:
        """Send what the kernel never will. With no notice the cell is aborted, as those after any error are."""
        if notice and cell.message.is_visible_cell:
            self.tell(notice, cell.message.header)
        if not cell.replied:
            self._reply(cell, self.outcome(notice) | {"execution_count": None})
        if not cell.went_idle:
            self.status("idle", cell.message.header)

    def finish_cell(self, cell: Request) -> None:
        """End a cell that the gateway has run itself. JupyterLab shows it as not run unless its number is above 0."""
        count = max(1, self.execution_count)
        self._reply(cell, {"status": "ok", "execution_count": count, "payload": [], "user_expressions": {}})
        self.status("idle", cell.message.header)

    def answer(self, request: Request, content: Json) -> None:
        """Answer anything but a cell. `content` is for the reply, if its kind has one."""
        message = request.message
        if message.channel == "stdin":
            return
        self.status("busy", message.header)
        if message.kind.endswith("_request"):
            self._reply(request, content)
        elif message.kind == "comm_open":
            self.publish("comm_close", {"comm_id": message.field("comm_id"), "data": {}}, message.header)
        self.status("idle", message.header)

    def outcome(self, notice: Notice | None) -> Json:
        return {"status": "error", **self._error(notice)} if notice else {"status": "aborted"}

    def as_output(self, notice: Notice, cell: Json) -> Message:
        if notice.error:
            return Message.of_notice(notice, "error", self._error(notice), cell, self.session)
        return Message.line(replace(notice, text=self._text(notice)), cell, self.session)

    def _text(self, notice: Notice) -> str:
        return f"{notice.text}\n{self._help}" if self._help and notice.needs_operator else notice.text

    def _error(self, notice: Notice) -> Json:
        """A notebook shows only the traceback, which leaves out a name such as KernelEvicted if the text says it."""
        name, text = notice.error or "KernelStopped", self._text(notice)
        shown = text if name.removeprefix("Kernel").lower() in text.lower() else f"{name}: {text}"
        return {"ename": name, "evalue": text, "traceback": [f"\x1b[31m{line}\x1b[0m" for line in shown.splitlines()]}

    def _reply(self, request: Request, content: Json) -> None:
        asked = request.message
        kind = asked.kind.removesuffix("_request") + "_reply"
        self.clients.send(request.sender, Message.make(asked.channel, kind, content, asked.header, self.session))


class StatusLine:
    """A line that is rewritten in place under some cells, and removed at the end."""

    def __init__(self, replies: SyntheticReplies) -> None:
        self._replies = replies
        self._notice: Notice | None = None
        self._shown: dict[str, tuple[Json, str]] = {}  # by the cell's id: its header, and the line's display id

    @property
    def cells(self) -> list[Json]:
        """The headers of those that show it."""
        return [header for header, _ in self._shown.values()]

    def show(self, notice: Notice | None, cells: list[Json]) -> None:
        """Show it under the cells with those headers, and under no others."""
        wanted = {str(header.get("msg_id")): header for header in cells} if notice else {}
        for cell_id, (header, display_id) in list(self._shown.items()):
            if cell_id not in wanted:
                del self._shown[cell_id]
                self._replies.display(display_id, None, header, is_update=True)
            elif notice != self._notice:
                self._replies.display(display_id, notice, header, is_update=True)
        for cell_id, header in wanted.items():
            if cell_id not in self._shown:
                self._shown[cell_id] = header, uuid.uuid4().hex
                self._replies.display(self._shown[cell_id][1], notice, header, is_update=False)
        self._notice = notice

    def remove(self) -> None:
        if self._shown:
            self.show(None, [])


def reply_content(request: Message, kernel_info: Json, *, asleep: bool) -> Json:
    """The reply of a kernel with no pod, so that opening its notebook does not wake it.

    Without `asleep`, the request was lost with its pod, or there was no room for it.
    """
    cursor = request.field("cursor_pos") or 0
    known: dict[str, Json] = {
        "kernel_info_request": kernel_info or _ANY_KERNEL,
        "comm_info_request": {"comms": {}},
        "history_request": {"history": []},
        "complete_request": {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}},
        "inspect_request": {"found": asleep, "data": {"text/plain": notices.ASLEEP} if asleep else {}, "metadata": {}},
        "is_complete_request": {"status": "unknown"},
        "interrupt_request": {},
        "shutdown_request": {"restart": bool(request.field("restart"))},
        "create_subshell_request": {"subshell_id": str(uuid.uuid4())},  # the next pod's main shell serves it
        "delete_subshell_request": {},
        "list_subshell_request": {"subshell_id": []},
    }
    name, why = (
        ("KernelSuspended", "The kernel has no pod.") if asleep else ("KernelBusy", "The kernel did not get it.")
    )
    return {"status": "ok"} | known.get(
        request.kind, {"status": "error", "ename": name, "evalue": why, "traceback": []}
    )
