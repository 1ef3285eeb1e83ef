"""Cells that an earlier gateway sent to the pod.

A kernel replies only to the gateway that sent a cell. If that has gone, the cell would show as running for ever. So the
reply is made up from what the kernel publishes, and says that the outcome is unknown where that is too little.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from eg_proxies.messaging import notices
from eg_proxies.messaging.message import LONGEST_FIELD, Message
from eg_proxies.messaging.outbox import Client
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Clock, Json

MAX_CELLS = 1000  # that one gateway leaves to the next
MAX_OTHERS = 32  # of other replicas' cells, which are followed in case they are left to this one
RECONNECT_WAIT = 600.0  # how long a reply is repeated to websockets that open, since any of them may be its page's
JUST_JOINED = 0.5  # a cell that ends this soon after the gateway began to listen may have failed just before


_HEADER_FIELDS = ("msg_id", "msg_type", "session", "username", "version", "date")


@dataclass(slots=True)
class _Cell:
    header: Json
    is_owed: bool = False  # no other gateway will answer it
    was_left: bool = False  # and its own gateway said so, where otherwise that is only presumed
    has_reply: bool = False  # it lacks only its closing status
    is_silent: bool = False
    was_seen_busy: bool = False
    has_run: bool = False
    error: Json | None = None
    outcome: Json | None = None  # once it has ended
    notice: Notice | None = None  # if the kernel did not end it where this gateway could see
    ended: float = 0
    told: set[str] = field(default_factory=set)  # the keys of websockets


class InheritedCells:
    def __init__(self, clock: Clock, replies: SyntheticReplies) -> None:
        self._clock = clock
        self._replies = replies
        self._cells: OrderedDict[str, _Cell] = OrderedDict()
        self._listening_since = 0.0
        self._keys: list[str] = []  # of the websockets that were open when the last one joined
        self.running = 0  # how many are owed, and have not ended
        self.answered: frozenset[str] = frozenset()  # the ids of those whose reply a websocket has been given

    def listen(self) -> None:
        """Call it as the gateway connects to a pod that another has used."""
        self._listening_since = self._clock()

    def inherit(self, cells: Iterable[Json]) -> None:
        """Take on the cells that another gateway has left, each as `left_over` describes it."""
        for header in cells:
            if str(header.get("msg_id")) not in self.answered:
                cell = self._cell(header)
                cell.has_reply, cell.is_silent = bool(header.get("has_reply")), bool(header.get("is_silent"))
                cell.was_left = True
                self._owe(cell)

    def follow(self, output: Message, *, is_owed: bool) -> None:
        """Take note of an output of a cell that this gateway has not sent."""
        cell, state = self._cell(output.parent), output.execution_state
        if is_owed:
            self._owe(cell)
        cell.was_seen_busy |= state == "busy"
        cell.has_run |= output.kind == "execute_input"  # which a silent request lacks
        if output.kind == "error":
            cell.error = {name: output.field(name) for name in ("ename", "evalue", "traceback")}
        elif state == "idle" and cell.error:
            self._end(cell, {"status": "error", **cell.error})
        elif state == "idle" and cell.was_seen_busy:
            self._end(cell, {"status": "ok" if cell.has_run or cell.is_silent else "aborted"})
        elif state == "idle" and self._clock() > self._listening_since + JUST_JOINED:
            self._end(cell, {"status": "ok"})
        elif state == "idle":
            self._end(cell, self._replies.outcome(notices.OUTCOME_UNKNOWN), notices.OUTCOME_UNKNOWN)

    def owed(self) -> list[Json]:
        """The headers of those that have yet to end."""
        return [cell.header for cell in self._cells.values() if cell.is_owed and not cell.outcome]

    def end_all(self, notice: Notice, headers: list[Json] | None = None) -> None:
        """End those cells, or all that are owed, since the kernel's shell has got past them or its pod has ended."""
        for cell in list(self._cells.values() if headers is None else map(self._cell, headers)):
            if cell.is_owed:
                self._end(cell, self._replies.outcome(notice), notice)

    def join(self, client: Client) -> None:
        self._keys = [key for key in dict.fromkeys([*self._keys, client.key]) if key in self._replies.clients]
        for cell in self._cells.values():
            if cell.is_owed and cell.outcome and self._clock() < cell.ended + RECONNECT_WAIT:
                self._answer(cell, [client.key])

    def unanswered(self) -> list[Json]:
        owed = (cell for name, cell in self._cells.items() if cell.was_left and name not in self.answered)
        return [left_over(cell.header, has_reply=cell.has_reply, is_silent=cell.is_silent) for cell in owed]

    def _cell(self, header: Json) -> _Cell:
        if (name := str(header.get("msg_id"))) not in self._cells:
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
                cell.ended = self._clock()
                self._answer(cell, self._keys)
            else:
                self.running += 1

    def _end(self, cell: _Cell, outcome: Json, notice: Notice | None = None) -> None:
        if cell.outcome is None:
            cell.outcome, cell.notice, cell.ended = outcome, notice, self._clock()
            if cell.is_owed:
                self.running -= 1
                self._answer(cell, self._keys)

    def _answer(self, cell: _Cell, keys: list[str]) -> None:
        """A websocket that was open as the cell ended has had the kernel's own status, and one more does no harm."""
        assert cell.outcome
        replies, header = self._replies, cell.header
        messages = [
            *([replies.as_output(cell.notice, header)] if cell.notice and not cell.is_silent else []),
            Message.make("shell", "execute_reply", cell.outcome | {"execution_count": None}, header, replies.session),
            Message.make("iopub", "status", {"execution_state": "idle"}, header, replies.session),
        ]
        for key in (key for key in keys if key in replies.clients and key not in cell.told):
            cell.told.add(key)
            self.answered |= {str(header.get("msg_id"))}
            for message in messages[-1:] if cell.has_reply else messages:
                replies.clients.send(key, message)


def left_over(header: Json, *, has_reply: bool, is_silent: bool) -> Json:
    """Describe an unfinished cell for the session, and so for the next gateway."""
    return _short(header) | {"has_reply": has_reply, "is_silent": is_silent}


def _short(header: Json) -> Json:
    """All of a request's header that a client needs to know its reply by."""
    return {name: str(header[name])[:LONGEST_FIELD] for name in _HEADER_FIELDS if name in header}
