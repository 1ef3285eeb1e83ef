"""A cell that waits on `input()`: whether its prompt is open, and how to remove that from a page once the pod ends."""

from eg_proxies.messaging.activity import Activity
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.requests import SentRequests
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Json

MAX_REDRAWN = 2**16  # bytes of a cell's output that are kept, in case its prompt has to be removed

_OUTPUTS = ("stream", "display_data", "execute_result", "error", "clear_output")


class Prompt:
    """It lasts as long as one pod."""

    def __init__(self, replies: SyntheticReplies, sent: SentRequests, activity: Activity) -> None:
        self._replies = replies
        self._sent = sent
        self._activity = activity
        self._asker: Json | None = None  # the header of the request that has asked for input and got none
        self._cell_id = ""  # of the cell that is running
        self._outputs: list[Message] | None = None  # all that it has shown, unless that is too much
        self._outputs_size = 0

    @property
    def is_open(self) -> bool:
        """A prompt has its own socket, so it may come before its cell is known to run, or after that has ended."""
        if self._asker is None:
            return False
        if request := self._sent.get(self._asker):
            return not (request.replied or request.went_idle)
        return self._asker.get("msg_id") in self._activity.running.values()

    def from_notebook(self, message: Message) -> None:
        if message.kind == "input_reply":
            self._asker = None

    def from_kernel(self, message: Message) -> None:
        if message.kind == "input_request":
            self._asker = message.parent
        elif message.parent == self._asker and (message.kind == "execute_reply" or message.execution_state == "idle"):
            self._asker = None

    def close(self, cell: Json) -> None:
        """JupyterLab runs no cell while a prompt is open. Short of a restart, only a `shutdown_reply` ends that.

        The prompt itself goes only with all the cell's output. So it stays, if that output cannot be sent again.
        """
        self._asker = None
        self._replies.publish("shutdown_reply", {"status": "ok", "restart": False})
        if self._outputs is not None and self._cell_id == cell.get("msg_id"):
            self._replies.publish("clear_output", {"wait": False}, cell)
            for output in self._outputs:
                self._replies.clients.broadcast(output)

    def keep_output(self, output: Message) -> None:
        if output.kind == "status" and output.parent.get("msg_type") == "execute_request":
            self._cell_id, self._outputs_size = output.parent_id, 0
            self._outputs = [] if output.execution_state == "busy" else None
        elif self._outputs is not None and output.parent_id == self._cell_id and output.kind in _OUTPUTS:
            self._outputs.append(output)
            self._outputs_size += output.size
            if self._outputs_size > MAX_REDRAWN:
                self._outputs = None
