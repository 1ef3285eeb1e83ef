"""The messages that the gateway writes to notebooks in a kernel's name."""

from dataclasses import replace

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.message import GATEWAY_USERNAME, Message
from eg_proxies.messaging.notices import Notice, with_help
from eg_proxies.messaging.podless_replies import reply_kind
from eg_proxies.messaging.requests import Request
from eg_proxies.model.notice import Notice as CodedNotice
from eg_proxies.model.types import Clock, Json


class SyntheticReplies:
    def __init__(self, clock: Clock, limits: MessageLimits, buffers_offline: bool, help_message: str) -> None:
        self._help = help_message
        self.clients = Clients(clock, limits, buffers_offline, self._as_output)
        # JupyterLab drops the messages that it is still handling as soon as one bears another session.
        self.session = GATEWAY_USERNAME
        self.execution_count = 0  # of the kernel's last cell

    def publish(self, kind: str, content: Json, parent: Json | None = None) -> None:
        self.clients.broadcast(Message.make("iopub", kind, content, parent, self.session))

    def status(self, state: str, parent: Json | None = None) -> None:
        self.publish("status", {"execution_state": state}, parent)

    def tell(self, notice: Notice, cell: Json) -> None:
        self.clients.broadcast(self._as_output(notice, cell))

    def display(self, display_id: str, text: str, cell: Json, *, is_update: bool) -> None:
        """A line that can be rewritten. An empty text removes it."""
        text = with_help(text, self._help)
        data = {"text/plain": text, "application/vnd.jupyter.stderr": text} if text else {}
        content = {"data": data, "metadata": {}, "transient": {"display_id": display_id}}
        self.publish("update_display_data" if is_update else "display_data", content, cell)

    def end_cell(self, cell: Request, notice: Notice | None) -> None:
        """Send what the kernel never will. With no notice the cell is aborted, as those after any error are."""
        if notice and cell.message.is_visible_cell:
            self.tell(notice, cell.message.header)
        if not cell.replied:
            outcome = {"status": "error", **self._error(notice)} if notice else {"status": "aborted"}
            self._reply(cell, outcome | {"execution_count": None})
        if not cell.went_idle:
            self.status("idle", cell.message.header)

    def finish_cell(self, cell: Request, text: str) -> None:
        """One that the gateway has run itself. JupyterLab shows it as running until it has a number."""
        if cell.message.is_visible_cell:
            self.publish("stream", {"name": "stdout", "text": with_help(text, self._help) + "\n"}, cell.message.header)
        content = {"status": "ok", "execution_count": self.execution_count, "payload": [], "user_expressions": {}}
        self._reply(cell, content)
        self.status("idle", cell.message.header)

    def answer(self, request: Request, content: Json) -> None:
        """Anything but a cell. `content` is for the reply, if its kind has one."""
        message = request.message
        if message.channel == "stdin":
            return
        self.status("busy", message.header)
        if message.kind.endswith("_request"):
            self._reply(request, content)
        elif message.kind == "comm_open":
            self.publish("comm_close", {"comm_id": message.field("comm_id"), "data": {}}, message.header)
        self.status("idle", message.header)

    def replace_lost_reply(self, request: Json) -> None:
        """A kernel replies to the gateway that sent the cell. If that has gone, the cell would show as running."""
        if request.get("msg_type") == "execute_request":
            content = {"status": "ok", "execution_count": None}
            self.clients.broadcast(Message.make("shell", "execute_reply", content, request, self.session))

    def _as_output(self, notice: Notice | CodedNotice, cell: Json) -> Message:
        if isinstance(notice, CodedNotice):
            return Message.line(replace(notice, text=with_help(notice.text, self._help)), cell, self.session)
        if notice.error:
            return Message.make("iopub", "error", self._error(notice), cell, self.session)
        text = with_help(notice.text, self._help) + "\n"
        return Message.make("iopub", "stream", {"name": "stderr", "text": text}, cell, self.session)

    def _error(self, notice: Notice) -> Json:
        """A notebook shows only the traceback, which leaves out a name such as KernelEvicted if the text says it."""
        name, text = notice.error or "KernelStopped", with_help(notice.text, self._help)
        shown = text if name.removeprefix("Kernel").lower() in text.lower() else f"{name}: {text}"
        return {"ename": name, "evalue": text, "traceback": [f"\x1b[31m{line}\x1b[0m" for line in shown.splitlines()]}

    def _reply(self, request: Request, content: Json) -> None:
        asked = request.message
        self.clients.send(
            request.sender, Message.make(asked.channel, reply_kind(asked), content, asked.header, self.session)
        )
