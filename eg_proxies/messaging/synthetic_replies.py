"""The messages that the gateway writes to notebooks in a kernel's name."""

from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.podless_replies import reply_content, reply_kind
from eg_proxies.model.types import Json


class SyntheticReplies:
    def __init__(self, audience: Clients) -> None:
        self._audience = audience
        # JupyterLab drops the messages that it is still handling as soon as one bears another session.
        self.session = "eg-proxies"

    def status(self, state: str, parent: Json | None = None) -> None:
        self._publish("status", {"execution_state": state}, parent)

    def tell(self, notice: Notice, cell: Json) -> None:
        if notice.error:
            self._publish("error", _error(notice), cell)
        else:
            self._publish("stream", {"name": "stderr", "text": notice.text + "\n"}, cell)

    def fail(self, sender: str, cell: Message, notice: Notice | None) -> None:
        """End a cell that the kernel will never finish. With no notice it is aborted, as after any error."""
        if notice:
            self.tell(notice, cell.header)
        outcome = {"status": "error", **_error(notice)} if notice else {"status": "aborted"}
        self._reply(sender, cell, outcome | {"execution_count": None})
        self.status("idle", cell.header)

    def stand_in(self, sender: str, message: Message, kernel_info: Json) -> None:
        if message.channel == "stdin":
            return
        self.status("busy", message.header)
        if message.kind.endswith("_request"):
            self._reply(sender, message, reply_content(message, kernel_info))
        elif message.kind == "comm_open":
            self._publish("comm_close", {"comm_id": message.field("comm_id"), "data": {}}, message.header)
        self.status("idle", message.header)

    def stand_in_for_lost_reply(self, request: Json) -> None:
        """A kernel replies to the gateway that sent the cell. If that has gone, the cell would show as running."""
        if request.get("msg_type") == "execute_request":
            content = {"status": "ok", "execution_count": None}
            self._audience.broadcast(Message.make("shell", "execute_reply", content, request, self.session))

    def _publish(self, kind: str, content: Json, parent: Json | None) -> None:
        self._audience.broadcast(Message.make("iopub", kind, content, parent, self.session))

    def _reply(self, sender: str, request: Message, content: Json) -> None:
        reply = Message.make(request.channel, reply_kind(request), content, request.header, self.session)
        self._audience.send(sender, reply)


def _error(notice: Notice) -> Json:
    lines = f"{notice.error}: {notice.text}".splitlines()
    return {"ename": notice.error, "evalue": notice.text, "traceback": [f"\x1b[31m{line}\x1b[0m" for line in lines]}
