"""The notebooks' messages that are not finished. They wait for a pod, behind a `%kernel` cell, or for a reply."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from eg_proxies.messaging.message import Message, short_fields
from eg_proxies.model.types import Json

_Key = tuple[str, str]

_DEBUG_COMMANDS = ("initialize", "dumpCell")  # how JupyterLab turns its debugger on, and sets a breakpoint


@dataclass(slots=True)
class Request:
    sender: str  # the websocket's key
    message: Message
    number: int = 0  # its place among those sent to the pod
    went_busy: bool = False  # the gateway has said so, before any pod had it
    replied: bool = False
    went_idle: bool = False


def needs_pod(message: Message) -> bool:
    """Whether it wakes a kernel that has no pod. The gateway answers all others by itself."""
    debugs = message.kind == "debug_request" and message.field("command") in _DEBUG_COMMANDS
    return message.is_cell or message.kind == "complete_request" or debugs


class HeldRequests:
    """A queue that keeps its totals, so that no question about it needs a scan."""

    def __init__(self) -> None:
        self._queue: deque[Request] = deque()
        self.size = self.cells = self.visible_cells = self.needing_pod = 0

    def __len__(self) -> int:
        return len(self._queue)

    def append(self, request: Request) -> None:
        self._queue.append(request)
        self._count(request.message, 1)

    def pop(self) -> Request:
        request = self._queue.popleft()
        self._count(request.message, -1)
        return request

    @property
    def first(self) -> Request:
        return self._queue[0]

    def first_visible_cell(self) -> Request | None:
        return next((request for request in self._queue if request.message.is_visible_cell), None)

    def first_visible_cells(self) -> list[Message]:
        """Each page's."""
        cells = (request.message for request in reversed(self._queue) if request.message.is_visible_cell)
        return list({cell.page: cell for cell in cells}.values())

    def remove(self, which: Callable[[Message], bool]) -> list[Request]:
        requests = [self.pop() for _ in range(len(self))]
        for request in requests:
            if not which(request.message):
                self.append(request)
        return [request for request in requests if which(request.message)]

    def _count(self, message: Message, change: int) -> None:
        self.size += change * message.size
        self.cells += change * message.is_cell
        self.visible_cells += change * message.is_visible_cell
        self.needing_pod += change * needs_pod(message)


class CommandQueue:
    """Cells with `%kernel` lines, which the gateway runs itself, and the cells that wait their turn behind one.

    Other messages pass them, or a cell before the command could never get its `input_reply`.
    """

    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()  # the first is a command, unless one is running
        self.size = 0
        self.running: Request | None = None
        self.is_interrupted = False  # of the one that is running
        self.early: Request | None = None  # the latest to come behind a running cell, until the kernel has seen it

    def __len__(self) -> int:
        return len(self._waiting) + (self.running is not None)

    @property
    def next(self) -> Request | None:
        return self._waiting[0] if self._waiting and not self.running else None

    def append(self, cell: Request) -> None:
        self._waiting.append(cell)
        self.size += cell.message.size

    def begin(self) -> Request:
        self.running = self._pop()
        return self.running

    def finish(self) -> list[Request]:
        """End the running command, and return the cells up to the next."""
        self.running, self.is_interrupted, cells = None, False, []
        while self._waiting and not self._waiting[0].message.commands:
            cells.append(self._pop())
        return cells

    def clear(self) -> list[Request]:
        """Remove and return all that wait."""
        return [self._pop() for _ in range(len(self._waiting))]

    def _pop(self) -> Request:
        cell = self._waiting.popleft()
        self.size -= cell.message.size
        if cell is self.early:
            self.early = None
        return cell


class SentRequests:
    """Remembers who asked, so that each reply reaches its sender, and which cells the kernel has yet to run.

    A kernel ignores some requests for good, such as a repeated one. So only the newest `most` are remembered.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._cells: OrderedDict[_Key, Request] = OrderedDict()  # on the main shell, in the order of running
        self._others: OrderedDict[_Key, Request] = OrderedDict()
        self.count = 0  # of all that were ever sent

    @property
    def cells(self) -> int:
        return len(self._cells)

    def first_visible_cell(self) -> Request | None:
        return next((request for request in self._cells.values() if request.message.is_visible_cell), None)

    def add(self, sent: Request) -> None:
        message = sent.message
        key = _key(message.header)
        if message.channel == "stdin" or not message.kind.endswith("_request") or key in self._cells:
            return
        self.count += 1
        content = short_fields(message.content)
        request = Request(
            sent.sender, Message(message.channel, [], message.header, {}, content), self.count, sent.went_busy
        )
        if message.is_cell and _on_main_shell(message):
            self._others.pop(key, None)
            self._cells[key] = request
        else:
            self._keep(request)

    def get(self, header: Json) -> Request | None:
        key = _key(header)
        return self._cells.get(key) or self._others.get(key)

    def replied(self, request: Request) -> None:
        request.replied = True
        if _on_main_shell(request.message):
            self.settle(request.number)
        self._forget_if_finished(request)

    def went_idle(self, request: Request) -> None:
        """An interrupt at the wrong moment ends a cell with no reply at all."""
        request.went_idle = True
        if self._cells.pop(_key(request.message.header), None):
            self._keep(request)
        self._forget_if_finished(request)

    def settle(self, number: int) -> None:
        """The shell answers in order. So once it has answered a request, no earlier cell is waiting to run."""
        while self._cells and next(iter(self._cells.values())).number <= number:
            self._keep(self._cells.popitem(last=False)[1])

    def unfinished(self) -> list[Request]:
        return sorted([*self._cells.values(), *self._others.values()], key=lambda request: request.number)

    def _keep(self, request: Request) -> None:
        self._others[_key(request.message.header)] = request
        if 0 < self._most < len(self._others):
            self._others.popitem(last=False)

    def _forget_if_finished(self, request: Request) -> None:
        if request.replied and (request.went_idle or not request.message.is_cell):
            self._others.pop(_key(request.message.header), None)


def _key(header: Json) -> _Key:
    """A client that numbers its messages has ids that are unique only within its session."""
    return str(header.get("session") or ""), str(header.get("msg_id", ""))


def _on_main_shell(message: Message) -> bool:
    return message.channel == "shell" and not message.header.get("subshell_id")
