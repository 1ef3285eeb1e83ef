"""Cells that an earlier gateway sent to the pod.

A kernel replies only to the gateway that sent a cell. If that has gone, the cell would show as running for ever. So the
reply is made up from what the kernel publishes, and says that the outcome is unknown where that is too little.

A gateway that stops leaves its unfinished cells in the session. Their pages may come back to any replica, and under
another key. So each replica gives the reply to every websocket, until the one that sent the cell has had it. Clients
ignore a reply to a request that is not theirs. After a gateway is killed, only the cells that still run are known.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from eg_proxies.messaging import notices
from eg_proxies.messaging.message import LONGEST_FIELD, Message
from eg_proxies.messaging.requests import Request
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Clock, Json

MAX_CELLS = 1000  # that one gateway leaves to the next
MAX_OTHERS = 32  # of other replicas' cells, which are followed in case they are left to this one
RECONNECT_WAIT = 600.0  # how long a reply is kept for its page
JUST_JOINED = 0.5  # a cell that ends this soon after the gateway began to listen may have failed just before

_HEADER_FIELDS = ("msg_id", "msg_type", "session", "username", "version", "date")


@dataclass(frozen=True, slots=True)
class UnansweredCell:
    """What the session keeps of a cell whose gateway has stopped."""

    id: str
    header: Json
    sender: str  # its websocket's key
    has_reply: bool = False  # it lacks only its closing status
    is_silent: bool = False

    @classmethod
    def of(cls, request: Request) -> "UnansweredCell":
        message, sender = request.message, request.sender[:LONGEST_FIELD]
        return cls(_id(message.header), _short(message.header), sender, request.replied, not message.is_visible_cell)


@dataclass(slots=True)
class _Cell:
    header: Json
    left: UnansweredCell | None = None
    is_owed: bool = False  # it was left, or it ran while this gateway took the pod over
    was_seen_busy: bool = False
    has_run: bool = False
    error: Json | None = None
    outcome: Json | None = None  # once it has ended
    notice: Notice | None = None  # if the kernel did not end it where this gateway could see
    kept_until: float = 0
    told: set[str] = field(default_factory=set)  # the keys of websockets


class InheritedCells:
    def __init__(self, clock: Clock, replies: SyntheticReplies) -> None:
        self._clock = clock
        self._replies = replies
        self._cells: OrderedDict[str, _Cell] = OrderedDict()
        self._listening_since = 0.0
        self._keys: list[str] = []  # of the websockets that were open when the last one joined
        self.running = 0  # how many are owed, and have not ended
        self.answered: frozenset[str] = frozenset()  # the ids of those that no gateway need answer again

    def listen(self) -> None:
        """Call it as the gateway connects to a pod that another has used."""
        self._listening_since = self._clock()

    def inherit(self, cells: Iterable[UnansweredCell]) -> None:
        """Take on all the cells that the session holds now. One that it no longer holds was answered elsewhere."""
        left = {each.id: each for each in cells}
        for name, cell in self._cells.items():
            if cell.left and cell.outcome and (name not in left or self._clock() > cell.kept_until):
                self.answered |= {name}
        for each in left.values():
            if each.id not in self.answered:
                cell = self._cell(each.header)
                cell.left = each
                self._owe(cell)

    def follow(self, output: Message, *, is_owed: bool) -> None:
        """Take note of a status, an input or an error of a cell that this gateway has not sent."""
        cell, state = self._cell(output.parent), output.execution_state
        if is_owed:
            self._owe(cell)
        cell.was_seen_busy |= state == "busy"
        cell.has_run |= output.kind == "execute_input"
        if output.kind == "error":
            cell.error = {name: output.field(name) for name in ("ename", "evalue", "traceback")}
        if state != "idle":
            return
        is_silent = cell.left and cell.left.is_silent  # which publishes no input, whether it runs or not
        if cell.error:
            self._end(cell, {"status": "error", **cell.error})
        elif cell.has_run or (not cell.was_seen_busy and self._clock() > self._listening_since + JUST_JOINED):
            self._end(cell, {"status": "ok"})
        elif cell.was_seen_busy and not is_silent:
            self._end(cell, {"status": "aborted"})
        else:
            self._end(cell, self._replies.outcome(notices.OUTCOME_UNKNOWN), notices.OUTCOME_UNKNOWN)

    def owed(self) -> list[Json]:
        """The headers of those that have yet to end."""
        return [cell.header for cell in self._cells.values() if cell.is_owed and not cell.outcome]

    def end_all(self, notice: Notice, headers: list[Json] | None = None) -> None:
        """End those cells, or all that are owed, since the kernel's shell has got past them or its pod has ended."""
        for header in self.owed() if headers is None else headers:
            if cell := self._cells.get(_id(header)):
                self._end(cell, self._replies.outcome(notice), notice)

    def join(self, key: str) -> None:
        self._keys = [each for each in dict.fromkeys([*self._keys, key]) if each in self._replies.clients]
        for cell in self._cells.values():
            if cell.is_owed and cell.outcome and self._clock() < cell.kept_until:
                self._answer(cell)

    def _cell(self, header: Json) -> _Cell:
        if (name := _id(header)) not in self._cells:
            self._cells[name] = _Cell(_short(header))
            others = [key for key, cell in self._cells.items() if not cell.is_owed]
            if len(others) > MAX_OTHERS:
                del self._cells[others[0]]
            elif len(self._cells) > MAX_CELLS + MAX_OTHERS:
                _, oldest = self._cells.popitem(last=False)
                self.running -= oldest.is_owed and not oldest.outcome
        return self._cells[name]

    def _owe(self, cell: _Cell) -> None:
        if not cell.is_owed:
            cell.is_owed = True
            if cell.outcome:
                self._deliver(cell)
            else:
                self.running += 1

    def _end(self, cell: _Cell, outcome: Json, notice: Notice | None = None) -> None:
        if cell.outcome is None:
            cell.outcome, cell.notice = outcome, notice
            if cell.is_owed:
                self.running -= 1
                self._deliver(cell)

    def _deliver(self, cell: _Cell) -> None:
        cell.kept_until = self._clock() + RECONNECT_WAIT
        self._answer(cell)

    def _answer(self, cell: _Cell) -> None:
        """A websocket that was open as the cell ended has had the kernel's own status, and one more does no harm."""
        replies, header, left = self._replies, cell.header, cell.left
        keys = [key for key in self._keys if key in replies.clients and key not in cell.told]
        if not keys or _id(header) in self.answered:
            return
        content = {**(cell.outcome or {}), "execution_count": None}
        messages = [Message.make("iopub", "status", {"execution_state": "idle"}, header, replies.session)]
        if not (left and left.has_reply):
            messages.insert(0, Message.make("shell", "execute_reply", content, header, replies.session))
            if cell.notice and not (left and left.is_silent):
                messages.insert(0, replies.as_output(cell.notice, header))
        for key in keys:
            for message in messages:
                replies.clients.send(key, message)
        cell.told.update(keys)
        if left and left.sender in keys:
            self.answered |= {left.id}


def _id(header: Json) -> str:
    return str(header.get("msg_id"))[:LONGEST_FIELD]


def _short(header: Json) -> Json:
    """All of a request's header that a client needs to know its reply by."""
    return {name: str(header[name])[:LONGEST_FIELD] for name in _HEADER_FIELDS if name in header}
