"""Whether a kernel is in use, read from the messages that pass through the gateway."""

from collections import deque

from eg_proxies.messaging.message import Message, is_work
from eg_proxies.messaging.requests import needs_pod
from eg_proxies.model.types import Clock

# Opened by JupyterLab's widget manager whenever a notebook loads.
_WIDGET_CONTROL = "jupyter.widget.control"
_AUTOMATIC_KEPT = 32
_MAX_SHELLS = 64
_RUNS_CODE = ("execute_request", "comm_open", "comm_msg")  # a widget's callback may work for hours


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
