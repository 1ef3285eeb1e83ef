"""The messages that wait for one websocket, whether it reads slowly or has closed and may come back.

Each outbox is bounded, and those of closed websockets also share one total and expire. Outputs go first, so that cells
still end, and whatever is dropped leaves a line under its cell.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging import output_notices
from eg_proxies.messaging.message import GATEWAY_USERNAME, Message
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Json

MESSAGE_OVERHEAD = 2048  # about what a message's objects cost beside its frames
BATCH = 2**18  # how much is written in one turn of the event loop, overhead included
RESERVE = 2**24  # room past the limit for replies and statuses, without which a cell never ends
RESULTS_RESERVE = RESERVE // 2  # how much of that a cell's result or traceback may use
MAX_LASTING_REPLY = 2**16  # a larger reply is dropped along with a closed websocket's outputs


class Client(Protocol):
    """An open websocket. `key` is the same again when its notebook reconnects."""

    @property
    def key(self) -> str: ...
    @property
    def is_open(self) -> bool: ...
    def write_batch(self, messages: list[Message]) -> "asyncio.Future[None]":
        """The future is done once the socket has taken them all, or has closed."""

    def disconnect(self) -> None: ...


@dataclass(slots=True)
class _Gap:
    """Stands in the queue for the outputs of one cell that did not fit, and becomes a line that says so."""

    cell: Json
    setting: str  # the limit that was met
    count: int = 0
    size: int = 0


class Outbox:
    def __init__(self, limits: MessageLimits, as_output: Callable[[Notice, Json], Message]) -> None:
        self._limits = limits
        self._as_output = as_output
        self.client: Client | None = None
        self.is_program: bool | None = None  # rather than a notebook's editor. Its first cell shows that.
        self._queue: deque[Message | _Gap] = deque()
        self._gaps: dict[str, _Gap] = {}  # those still in the queue, by their cell's id
        self.size = 0
        self._first_size = 0  # of the last message to find the queue empty, which is taken however large it is
        self._writing = False
        self._waiters: list[asyncio.Future[None]] = []

    def connect(self, client: Client | None) -> None:
        self.client, self._writing = client, False
        if client:
            _closed_outboxes().remove(self)
        else:
            _closed_outboxes().add(self, self.size, self._limits)
        self._write_soon()

    async def flushed(self) -> None:
        """Return once the websocket has taken all that is queued, or has closed."""
        if self._writing:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def put(self, message: Message) -> None:
        limits = self._limits
        setting = "max_output_backlog" if self.client else "max_offline_output"
        limit = getattr(limits, setting) or math.inf
        room = limit + RESULTS_RESERVE if message.kind in ("error", "execute_result") else limit
        if not self._queue:
            self._first_size = message.size if self.client else 0
        # What was queued before the websocket closed, or as one large output, may be past that limit already.
        if self.size > max(limit, limits.max_output_backlog, limits.max_output_size, self._first_size) + RESERVE:
            self.clear(setting)  # not even replies fit
            if self.client:
                self.client.disconnect()
            self._append(message)
        elif self.size + _cost(message) > room and _is_output(message) and (self._queue or not self.client):
            self._drop(message, setting)
        else:
            self._append(message)
        if not self.client:
            _closed_outboxes().add(self, _cost(message), limits)

    def shed(self, setting: str) -> None:
        """Drop the outputs and the large replies, because the limit of that name was met."""
        queue, self._queue, self._gaps, self.size = self._queue, deque(), {}, 0
        for item in queue:
            if isinstance(item, _Gap):
                self._gaps[str(item.cell.get("msg_id", ""))] = item
                self._append(item)
            elif _is_output(item):
                self._drop(item, setting)
            elif item.size > MAX_LASTING_REPLY:
                for each in output_notices.stand_in(item, output_notices.dropped(1, item.size, setting)):
                    self._append(each)
            else:
                self._append(item)

    def clear(self, setting: str) -> None:
        """Drop everything for one line. A websocket that reconnects asks again for the kernel's state."""
        last = self._queue[-1]
        count = sum(item.count if isinstance(item, _Gap) else 1 for item in self._queue)
        cell = last.cell if isinstance(last, _Gap) else last.parent
        gap = _Gap(cell, setting, count, sum(item.size for item in self._queue))
        self._queue, self._gaps, self.size = deque(), {}, 0
        self._append(gap)

    def _append(self, item: Message | _Gap) -> None:
        self._queue.append(item)
        self.size += _cost(item)
        self._write_soon()

    def _drop(self, message: Message, setting: str) -> None:
        if (gap := self._gaps.get(message.parent_id)) is None:
            gap = self._gaps[message.parent_id] = _Gap(message.parent, setting)
            self._append(gap)
        gap.count += 1
        gap.size += message.size

    def _write_soon(self) -> None:
        """Not at once, so that messages that arrive together leave in one write."""
        if self.client and self._queue and not self._writing:
            self._writing = True
            asyncio.get_running_loop().call_soon(self._write, self.client)
        while self._waiters and not self._writing:
            if not (waiter := self._waiters.pop()).cancelled():
                waiter.set_result(None)

    def _write(self, client: Client) -> None:
        if client is not self.client or not client.is_open:
            return
        batch, room = [], BATCH
        while self._queue and room > 0:
            item = self._queue.popleft()
            self.size -= _cost(item)
            room -= _cost(item)
            batch.append(self._line_for(item) if isinstance(item, _Gap) else item)
        client.write_batch(batch).add_done_callback(lambda _: self._written(client))

    def _written(self, client: Client) -> None:
        if client is self.client:
            self._writing = False
            self._write_soon()

    def _line_for(self, gap: _Gap) -> Message:
        self._gaps.pop(str(gap.cell.get("msg_id", "")), None)
        return self._as_output(output_notices.dropped(gap.count, gap.size, gap.setting), gap.cell)


class _ClosedOutboxes:
    """Bounds what all of a gateway's closed websockets hold together, and for how long. It has one timer for all."""

    def __init__(self) -> None:
        # When each expires. An outbox leaves by itself when its kernel ends or another page joins.
        self._expiries: WeakKeyDictionary[Outbox, float] = WeakKeyDictionary()
        self._total = 0  # at least what they hold. It is counted afresh before anything is dropped.
        self._has_timer = False

    def add(self, outbox: Outbox, growth: int, limits: MessageLimits) -> None:
        if not growth:
            return
        if self._expiries.get(outbox, math.inf) == math.inf:
            self._expiries[outbox] = asyncio.get_running_loop().time() + (limits.offline_output_timeout or math.inf)
            self._wake_at(self._expiries[outbox])
        self._total += growth
        if 0 < limits.max_offline_total < self._total:
            self._make_room(limits.max_offline_total)

    def remove(self, outbox: Outbox) -> None:
        self._expiries.pop(outbox, None)

    def _make_room(self, limit: int) -> None:
        """The largest gives way, so that one kernel's flood costs no other its few lines."""
        outboxes = sorted(self._expiries, key=lambda outbox: outbox.size)
        self._total = sum(outbox.size for outbox in outboxes)
        while self._total > limit and outboxes:
            largest = outboxes.pop()
            before = largest.size
            largest.shed("max_offline_total")
            if largest.size > before // 2:  # or this would all be done again for the next message
                largest.clear("max_offline_total")
            self._total -= before - largest.size

    def _wake_at(self, moment: float) -> None:
        if not self._has_timer and moment < math.inf:
            self._has_timer = True
            asyncio.get_running_loop().call_at(moment, self._expire, moment)

    def _expire(self, moment: float) -> None:
        self._has_timer = False
        for outbox, expiry in list(self._expiries.items()):
            if expiry <= moment:
                outbox.shed("offline_output_timeout")
                self._expiries[outbox] = math.inf  # until its next message
        self._wake_at(min(self._expiries.values(), default=math.inf))


_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, _ClosedOutboxes] = WeakKeyDictionary()


def _closed_outboxes() -> _ClosedOutboxes:
    """Those of this gateway, which is one event loop."""
    loop = asyncio.get_running_loop()
    return _BY_LOOP.get(loop) or _BY_LOOP.setdefault(loop, _ClosedOutboxes())


def _cost(item: Message | _Gap) -> int:
    return MESSAGE_OVERHEAD + (item.size if isinstance(item, Message) else 0)


def _is_output(message: Message) -> bool:
    return (
        message.channel == "iopub" and message.kind != "status" and message.header.get("username") != GATEWAY_USERNAME
    )
