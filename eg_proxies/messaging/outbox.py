"""The messages that wait for one websocket, whether it reads slowly or has closed and may come back."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging import notices
from eg_proxies.messaging.message import GATEWAY_USERNAME, Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.model.types import Json

MESSAGE_OVERHEAD = 2048  # about what a message's objects cost beside its frames
BATCH = 2**18  # how much is written in one turn of the event loop, overhead included
RESERVE = 2**24  # room past the limit for replies and statuses, without which a cell never ends
RESULTS_RESERVE = RESERVE // 2  # how much of that a cell's result or traceback may use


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
    offline: bool
    count: int = 0
    size: int = 0


class Outbox:
    def __init__(self, limits: MessageLimits, as_output: Callable[[Notice, Json], Message]) -> None:
        self._limits = limits
        self._as_output = as_output
        self.client: Client | None = None
        self._queue: deque[Message | _Gap] = deque()
        self._gaps: dict[str, _Gap] = {}  # those still in the queue, by their cell's id
        self._size = 0
        self._first_size = 0  # of the last message to find the queue empty, which is taken however large it is
        self._writing = False
        self._waiters: list[asyncio.Future[None]] = []

    def connect(self, client: Client | None) -> None:
        self.client, self._writing = client, False
        self._write_soon()

    async def flushed(self) -> None:
        """Return once the websocket has taken all that is queued, or has closed."""
        if self._writing:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def put(self, message: Message) -> None:
        limits = self._limits
        limit = (limits.max_output_backlog if self.client else limits.max_offline_output) or math.inf
        room = limit + RESULTS_RESERVE if message.kind in ("error", "execute_result") else limit
        if not self._queue:
            self._first_size = message.size if self.client else 0
        # What was queued before the websocket closed, or as one large output, may be past that limit already.
        if self._size > max(limit, limits.max_output_backlog, limits.max_output_size, self._first_size) + RESERVE:
            self._overflow(message)
        elif self._size + _cost(message) > room and _is_output(message) and (self._queue or not self.client):
            self._drop(message)
        else:
            self._append(message)

    def _append(self, item: Message | _Gap) -> None:
        self._queue.append(item)
        self._size += _cost(item)
        self._write_soon()

    def _drop(self, message: Message) -> None:
        if (gap := self._gaps.get(message.parent_id)) is None:
            gap = self._gaps[message.parent_id] = _Gap(message.parent, self.client is None)
            self._append(gap)
        gap.count += 1
        gap.size += message.size

    def _overflow(self, message: Message) -> None:
        """Not even replies fit. A websocket that is closed reconnects, and asks again for the kernel's state."""
        count = sum(item.count if isinstance(item, _Gap) else 1 for item in self._queue)
        gap = _Gap(message.parent, self.client is None, count, sum(item.size for item in self._queue))
        self._queue, self._gaps, self._size = deque(), {}, 0
        if self.client:
            self.client.disconnect()
        self._append(gap)
        self._append(message)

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
            self._size -= _cost(item)
            room -= _cost(item)
            batch.append(self._line_for(item) if isinstance(item, _Gap) else item)
        client.write_batch(batch).add_done_callback(lambda _: self._written(client))

    def _written(self, client: Client) -> None:
        if client is self.client:
            self._writing = False
            self._write_soon()

    def _line_for(self, gap: _Gap) -> Message:
        self._gaps.pop(str(gap.cell.get("msg_id", "")), None)
        return self._as_output(notices.output_dropped(gap.count, gap.size, offline=gap.offline), gap.cell)


def _cost(item: Message | _Gap) -> int:
    return MESSAGE_OVERHEAD + (item.size if isinstance(item, Message) else 0)


def _is_output(message: Message) -> bool:
    return (
        message.channel == "iopub" and message.kind != "status" and message.header.get("username") != GATEWAY_USERNAME
    )
