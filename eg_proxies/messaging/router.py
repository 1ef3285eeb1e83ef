"""Carries messages between a kernel's notebooks and whichever pod it has, or answers for it when it has none."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Protocol

from eg_proxies.gateway.managed import Client
from eg_proxies.messaging.activity import Activity
from eg_proxies.messaging.clients import Clients
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Json

MAX_HELD = 10_000
MAX_HELD_BYTES = 64 * 2**20
_LAST_CELLS_KEPT = 8
_TOO_MUCH = Notice("Too much is already waiting for this kernel's pod. Run this again later.", "KernelBusy")


class Host(Protocol):
    def kernel_info(self) -> Json: ...
    def untold(self) -> Notice | None:
        """What the next cell is to be told, once."""

    def wanted(self) -> None:
        """A cell has arrived for a kernel that has no pod."""

    def usage_changed(self) -> None: ...


class _Mode(Enum):
    PASS = "a pod answers"
    HOLD = "a pod is on its way"
    STAND_IN = "there is no pod"


class _Sent(NamedTuple):
    sender: str
    message: Message
    finished: bool = False


class MessageRouter:
    def __init__(self, host: Host, clock: Callable[[], float], buffers_offline: bool) -> None:
        self._host = host
        self.activity = Activity(clock)
        self.audience = Clients(clock, buffers_offline)
        self.voice = SyntheticReplies(self.audience)
        self.link: KernelConnection | None = None
        self.asked_to_exit = False
        self._mode = _Mode.HOLD
        self._held: list[_Sent] = []
        self._held_bytes = 0
        self._unanswered: dict[str, _Sent] = {}
        self._sent_unproven: set[str] = set()
        self._last_cells: dict[str, Json] = {}  # by the page that sent it

    @property
    def busy(self) -> bool:
        working = self.activity.unproven or self.activity.running or self._unfinished_cell()
        return self.has_waiting_cell or (bool(working) and not self.activity.awaits_input)

    @property
    def has_waiting_cell(self) -> bool:
        return any(sent.message.is_cell for sent in self._held)

    def join(self, client: Client) -> None:
        self.audience.join(client)
        if self.busy:  # its kernel_info request will wait for the cell
            self.voice.status("busy")
        self._host.usage_changed()

    def leave(self, client: Client) -> None:
        self.audience.leave(client)
        self._host.usage_changed()

    def receive(self, client: Client, message: Message) -> None:
        self.activity.from_notebook(message)
        self.asked_to_exit |= message.kind == "shutdown_request" and self._mode is _Mode.PASS
        if message.is_cell and not message.field("silent"):
            self._remember(message.header)
            if notice := self._host.untold():
                self.voice.tell(notice, message.header)
        self._route(_Sent(client.key, message))
        self._host.usage_changed()

    def attach(self, link: KernelConnection) -> None:
        """Relay what the pod says. Nothing is sent to it until `resume`."""
        self.link = link
        self.voice.session = link.session or self.voice.session
        self.asked_to_exit = False
        link.on_message = self._from_kernel

    def detach(self, notice: Notice | None) -> bool:
        """The pod is no more: end the cells that it had. Returns whether a notebook saw the notice."""
        if self.link:
            self.link.drain()
            self.link.close()
            self.link = None
        unanswered, self._unanswered = list(self._unanswered.values()), {}
        self.activity.reset()
        self._sent_unproven.clear()
        seen = False
        for sender, message, finished in unanswered:
            if finished:
                continue
            if message.is_cell:
                self.voice.fail(sender, message, notice)
                seen = seen or (notice is not None and sender in self.audience)
                notice = None
            else:
                self.voice.stand_in(sender, message, self._host.kernel_info())
        return seen

    def hold(self) -> None:
        self._mode = _Mode.HOLD

    def resume(self) -> None:
        if self.link is None:
            self._switch(_Mode.STAND_IN)
        elif self.link.heard.is_set():
            self._switch(_Mode.PASS)

    def fail_waiting_cells(self, notice: Notice | None) -> bool:
        """Returns whether a notebook saw the notice."""
        cells = [sent for sent in self._held if sent.message.is_cell]
        self._held = [sent for sent in self._held if not sent.message.is_cell]
        for position, (sender, message, _) in enumerate(cells):
            self.voice.fail(sender, message, None if position else notice)
        return bool(cells) and cells[0].sender in self.audience

    def tell_running_cell(self, notice: Notice) -> bool:
        if cell := self._unfinished_cell():
            self.voice.tell(notice, cell.header)
        return cell is not None

    def tell_waiting_cell(self, notice: Notice) -> None:
        self.voice.tell(notice, next(sent.message.header for sent in self._held if sent.message.is_cell))

    def tell_notebooks(self, notice: Notice) -> None:
        """A notebook can show text only under a cell that it has run."""
        running = self._unfinished_cell()
        cells = self._last_cells | ({str(running.header.get("session")): running.header} if running else {})
        for cell in cells.values() or [{}]:
            self.voice.tell(notice, cell)

    def _switch(self, mode: _Mode) -> None:
        self._mode = mode
        held, self._held, self._held_bytes = self._held, [], 0
        for sent in held:
            self._route(sent)
        self._host.usage_changed()

    def _route(self, sent: _Sent) -> None:
        sender, message, _ = sent
        if self._mode is _Mode.PASS and self.link:
            if message.kind.endswith("_request"):
                self._unanswered[message.id] = _Sent(sender, replace(message, frames=message.frames[:4]))
            if self.activity.unproven and message.is_cell:
                self._sent_unproven.add(message.id)
            self.link.send(message)
        elif self._mode is _Mode.STAND_IN and not message.is_cell:
            self.voice.stand_in(sender, message, self._host.kernel_info())
        elif len(self._held) < MAX_HELD and self._held_bytes < MAX_HELD_BYTES:
            self._held.append(sent)
            self._held_bytes += message.size
            if self._mode is _Mode.STAND_IN:
                self.hold()
                self.voice.status("busy", message.header)
                self._host.wanted()
        elif message.is_cell:
            self.voice.fail(sender, message, _TOO_MUCH)

    def _from_kernel(self, message: Message) -> None:
        was_busy = self.busy
        self.voice.session = str(message.header.get("session", ""))
        self.activity.from_kernel(message)
        if message.channel == "iopub":
            self.audience.broadcast(message)
            if message.kind == "status" and message.field("execution_state") == "idle":
                self._went_idle(message)
        elif asked := self._unanswered.get(message.parent_id):
            if message.channel != "stdin":
                del self._unanswered[message.parent_id]
                self.asked_to_exit |= _asks_exit(message)
            self.audience.send(asked.sender, message)
        if self.busy != was_busy:
            self._host.usage_changed()

    def _went_idle(self, status: Message) -> None:
        if asked := self._unanswered.get(status.parent_id):
            # An interrupt at the wrong moment ends a cell with no reply at all.
            self._unanswered[status.parent_id] = asked._replace(finished=True)
        elif self.activity.unproven and status.parent_id not in self._sent_unproven:
            self.voice.stand_in_for_lost_reply(status.parent)

    def _unfinished_cell(self) -> Message | None:
        unfinished = (sent.message for sent in self._unanswered.values() if not sent.finished)
        return next((message for message in unfinished if message.is_cell), None)

    def _remember(self, cell: Json) -> None:
        page = str(cell.get("session"))
        self._last_cells.pop(page, None)
        self._last_cells[page] = cell
        if len(self._last_cells) > _LAST_CELLS_KEPT:
            del self._last_cells[next(iter(self._last_cells))]


def _asks_exit(reply: Message) -> bool:
    payload = reply.field("payload") if reply.kind == "execute_reply" else None
    return any(item.get("source") == "ask_exit" and not item.get("keepkernel") for item in payload or ())
