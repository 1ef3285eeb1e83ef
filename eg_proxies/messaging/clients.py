"""The websockets that are open to one kernel, and the last one to close, whose messages are kept for its return."""

from collections.abc import Callable

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.outbox import Client, Outbox
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Clock, Json


class Clients:
    def __init__(
        self, clock: Clock, limits: MessageLimits, buffers_offline: bool, as_output: Callable[[Notice, Json], Message]
    ) -> None:
        self._clock = clock
        self._limits = limits
        self._buffers_offline = buffers_offline
        self._as_output = as_output
        self._outboxes: dict[str, Outbox] = {}  # all open, or else the one that closed last
        self.alone_since: float | None = clock()

    def __len__(self) -> int:
        return len(self._outboxes) if self.alone_since is None else 0

    def __contains__(self, key: str) -> bool:
        return self.alone_since is None and key in self._outboxes

    @property
    def may_be_editor(self) -> bool:
        """Whether an open one may be JupyterLab, as it has not shown that it is a program."""
        return bool(self) and not all(outbox.is_program for outbox in self._outboxes.values())

    def see(self, key: str, message: Message) -> None:
        if message.is_persons_cell and (outbox := self._outboxes.get(key)) and outbox.is_program is not False:
            outbox.is_program = not message.is_from_editor

    def has_room_for(self, key: str) -> bool:
        return key in self or not 0 < self._limits.max_connections <= len(self)

    def join(self, client: Client) -> None:
        outbox = self._outboxes.get(client.key) or Outbox(self._limits, self._as_output)
        if self.alone_since is not None:
            self._outboxes, self.alone_since = {}, None
        self._outboxes[client.key] = outbox
        outbox.connect(client)

    def leave(self, client: Client) -> None:
        outbox = self._outboxes.get(client.key)
        if outbox is None or outbox.client is not client:
            return
        outbox.connect(None)
        if len(self._outboxes) == 1:
            self.alone_since = self._clock()
        if self.alone_since is None or not self._buffers_offline:
            del self._outboxes[client.key]

    def broadcast(self, message: Message) -> None:
        for outbox in list(self._outboxes.values()):
            outbox.put(message)

    def send(self, key: str, message: Message) -> None:
        if outbox := self._outboxes.get(key):
            outbox.put(message)

    async def flushed(self) -> None:
        """Return once every open websocket has been given all that is queued for it. The caller bounds the wait."""
        for outbox in list(self._outboxes.values()):
            await outbox.flushed()
