"""Shows a page that its widgets have died with their pod, so that none moves beside a stale answer.

A dead widget is disabled, and gets the mark that JupyterLab gives one that has lost its kernel. Closing its comm would
also do, but would take it off the page, along with any plot that it shows.

That happens as the pod ends, for the controls that this gateway has seen opened. A page may miss it, as when its laptop
was closed, so it happens again whenever a page uses a widget that the present pod does not have.
"""

import asyncio
import re

from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import LONGEST_FIELD, Message
from eg_proxies.messaging.pages import Pages
from eg_proxies.messaging.synthetic_replies import StatusLine, SyntheticReplies
from eg_proxies.model.tasks import Tasks

TARGET = "jupyter.widget"
MAX_KNOWN = 500  # of each kind. The kernel is asked about one that has been forgotten.
LONGEST_OPENING = 2**14  # a larger one carries data, and is not worth parsing

_DEAD = {"disabled": True, "tooltip": notices.DEAD_WIDGET.text, "_dom_classes": ["jupyter-widgets-disconnected"]}
_USE = re.compile(rb'"method":\s*"(update|custom)"')


class Widgets:
    """Each of its sets holds the ids of comms, the newest last."""

    def __init__(self, tasks: Tasks, replies: SyntheticReplies, pages: Pages) -> None:
        self._tasks = tasks
        self._replies = replies
        self._pages = pages
        self._line = StatusLine(replies)
        self._of_this_pod: dict[str, None] = {}
        self._controls: dict[str, None] = {}  # those of them that are open, and can be disabled
        self._doubted: dict[str, None] = {}
        self._asking: asyncio.Task[None] | None = None

    def from_kernel(self, message: Message) -> None:
        if message.kind in ("comm_open", "comm_close") and message.size <= LONGEST_OPENING:
            _add(self._of_this_pod, comm := _comm_of(message))
            self._controls.pop(comm, None)
            match message.content:
                case {"target_name": "jupyter.widget", "data": {"state": {"disabled": _}}}:
                    _add(self._controls, comm)

    def from_notebook(self, message: Message, connection: KernelConnection | None) -> None:
        """Take a message as it goes to the pod, or with no `connection` as a sleeping kernel gets it."""
        if message.is_persons_cell:
            self._line.remove()
        elif message.kind == "comm_open" and connection:
            _add(self._of_this_pod, _comm_of(message))
        elif message.kind == "comm_msg" and _USE.search(message.frames[3][:LONGEST_FIELD]):
            if connection is None:
                self._tell_user([_comm_of(message)])
            elif (comm := _comm_of(message)) not in self._of_this_pod:
                _add(self._doubted, comm)
                self._asking = self._asking or self._tasks.spawn(self._ask(connection))

    def pod_ended(self) -> None:
        if self._asking:
            self._asking.cancel()
        self._disable([*self._controls, *self._doubted])
        self._of_this_pod, self._controls, self._doubted, self._asking = {}, {}, {}, None

    async def _ask(self, connection: KernelConnection) -> None:
        """A pod that another gateway started may have widgets that this one has never seen."""
        while doubted := list(self._doubted):
            comms = (await connection.ask("shell", "comm_info_request", {"target_name": TARGET})).field("comms")
            for comm in doubted:
                self._doubted.pop(comm, None)
                if not isinstance(comms, dict) or comm in comms:
                    _add(self._of_this_pod, comm)
            if dead := [comm for comm in doubted if comm not in self._of_this_pod]:
                self._tell_user(dead)
        self._asking = None

    def _tell_user(self, comms: list[str]) -> None:
        self._disable(comms)
        self._line.show(notices.DEAD_WIDGET, self._pages.last_cells())

    def _disable(self, comms: list[str]) -> None:
        for comm in comms:
            update = {"method": "update", "state": _DEAD, "buffer_paths": []}
            self._replies.publish("comm_msg", {"comm_id": comm, "data": update})


def _comm_of(message: Message) -> str:
    return str(message.field("comm_id"))[:100]


def _add(comms: dict[str, None], comm: str) -> None:
    comms[comm] = None
    if len(comms) > MAX_KNOWN:
        del comms[next(iter(comms))]
