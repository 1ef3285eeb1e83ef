"""What a kernel is doing, read from the messages that pass through the gateway: whether it is in use, and whether a
cell waits on `input()`.
"""

from collections import deque

from eg_proxies.messaging.message import Message, is_work
from eg_proxies.messaging.requests import SentRequests, needs_pod
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Clock, Json

# Opened by JupyterLab's widget manager whenever a notebook loads.
_WIDGET_CONTROL = "jupyter.widget.control"
_AUTOMATIC_KEPT = 32
_MAX_SHELLS = 64
_RUNS_CODE = ("execute_request", "comm_open", "comm_msg")  # a widget's callback may work for hours
MAX_REDRAWN = 2**16  # bytes of a cell's output that are kept, in case its prompt has to be removed

_OUTPUTS = ("stream", "display_data", "execute_result", "error", "clear_output")


class Activity:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.last_active = clock()
        self.requests = 0  # how many a person has sent
        self.presumed_busy = False  # a kernel taken over from another gateway may be in the middle of a cell
        self.running: dict[str, str] = {}  # each subshell's request, which another replica may have sent
        self.running_since = 0.0
        self._automatic: deque[str] = deque(maxlen=_AUTOMATIC_KEPT)  # ids of a page's own comms and their messages

    def touch(self) -> None:
        self.last_active = self._clock()

    def reset(self) -> None:
        self.presumed_busy = False
        self.running.clear()

    def from_notebook(self, message: Message) -> bool:
        """Returns whether a person caused it."""
        if self._is_automatic(message):
            self._automatic.append(message.id)
            return False
        if work := is_work(message.header) or needs_pod(message):
            self.requests += 1
            self.touch()
        return work

    def from_kernel(self, message: Message) -> None:
        if message.parent_id in self._automatic:
            return
        if message.kind in ("status", "execute_reply") and message.parent.get("msg_type") in _RUNS_CODE:
            shell, state = str(message.parent.get("subshell_id") or ""), message.execution_state
            if state == "busy" and (shell in self.running or len(self.running) < _MAX_SHELLS):
                self.running[shell], self.running_since = message.parent_id, self._clock()
            elif state != "busy" and self.running.get(shell) == message.parent_id:
                del self.running[shell]
        # Output counts whatever its parent, since a background thread's goes under the latest request of any kind.
        if is_work(message.parent) or (message.channel == "iopub" and message.kind not in ("status", "iopub_welcome")):
            self.touch()

    def _is_automatic(self, message: Message) -> bool:
        if message.kind == "comm_open" and message.field("target_name") == _WIDGET_CONTROL:
            self._automatic.append(str(message.field("comm_id"))[:100])
        return message.kind in ("comm_open", "comm_msg", "comm_close") and message.field("comm_id") in self._automatic


class Prompt:
    """Whether a cell's prompt is open, and how to remove it from a page. It lasts as long as one pod."""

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
