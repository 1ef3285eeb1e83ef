"""Whether a kernel is in use, read from the messages that pass through the gateway."""

from collections import deque
from collections.abc import Callable

from eg_proxies.messaging.message import Message, is_work

# Opened by JupyterLab's widget manager whenever a notebook loads.
_WIDGET_CONTROL = "jupyter.widget.control"
_CHORES_KEPT = 32
_RUNS_CODE = ("execute_request", "comm_open", "comm_msg")  # a widget's callback may work for hours


class Activity:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_active = clock()
        self.unproven = False  # a revived kernel may be in the middle of a cell
        self.awaits_input = False
        self.running = ""  # the id of the request that the kernel is running, which another replica may have sent
        self.running_since = 0.0
        self._chores: deque[str] = deque(maxlen=_CHORES_KEPT)  # ids of comms, and of their messages

    def touch(self) -> None:
        self.last_active = self._clock()

    def reset(self) -> None:
        self.unproven = self.awaits_input = False
        self.running = ""

    def from_notebook(self, message: Message) -> None:
        if message.kind == "input_reply":
            self.awaits_input = False
        if self._is_chore(message):
            self._chores.append(message.id)
        elif is_work(message.header):
            self.touch()

    def from_kernel(self, message: Message) -> None:
        if message.parent_id in self._chores:
            return
        if message.kind == "input_request":
            self.awaits_input = True
        if message.parent.get("msg_type") in _RUNS_CODE:
            state = message.field("execution_state") if message.kind == "status" else None
            if state == "busy":
                self.running, self.running_since = message.parent_id, self._clock()
            elif message.parent_id == self.running and (state == "idle" or message.kind == "execute_reply"):
                self.running, self.awaits_input = "", False
        # Output counts whatever its parent, since a background thread's goes under the latest request of any kind.
        if is_work(message.parent) or (message.channel == "iopub" and message.kind not in ("status", "iopub_welcome")):
            self.touch()

    def _is_chore(self, message: Message) -> bool:
        if message.kind == "comm_open" and message.field("target_name") == _WIDGET_CONTROL:
            self._chores.append(str(message.field("comm_id")))
        return message.kind in ("comm_open", "comm_msg", "comm_close") and message.field("comm_id") in self._chores
