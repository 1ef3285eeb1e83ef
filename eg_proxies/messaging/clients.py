"""The notebooks that are connected to one kernel, and what the last to leave has missed."""

from collections import deque
from collections.abc import Callable

from eg_proxies.gateway.managed import Client
from eg_proxies.messaging.message import Message

MAX_MISSED_BYTES = 8 * 2**20


class Clients:
    def __init__(self, clock: Callable[[], float], buffers_offline: bool) -> None:
        self._clock = clock
        self._buffers_offline = buffers_offline
        self._clients: dict[str, Client] = {}
        self._absent = ""
        self._missed: deque[Message] = deque()
        self._missed_bytes = 0
        self.alone_since: float | None = clock()

    def __len__(self) -> int:
        return len(self._clients)

    def __contains__(self, key: str) -> bool:
        return key in self._clients

    def join(self, client: Client) -> None:
        self._clients[client.key] = client
        self.alone_since = None
        missed = self._missed if client.key == self._absent else ()
        self._absent, self._missed, self._missed_bytes = "", deque(), 0
        for message in missed:
            client.deliver(message)

    def leave(self, client: Client) -> None:
        if self._clients.get(client.key) is client:
            del self._clients[client.key]
            if not self._clients:
                self.alone_since = self._clock()
                self._absent = client.key if self._buffers_offline else ""

    def broadcast(self, message: Message) -> None:
        for client in list(self._clients.values()):
            client.deliver(message)
        if self._absent:
            self._keep(message)

    def send(self, key: str, message: Message) -> None:
        if client := self._clients.get(key):
            client.deliver(message)
        elif key == self._absent:
            self._keep(message)

    def _keep(self, message: Message) -> None:
        self._missed.append(message)
        self._missed_bytes += message.size
        while self._missed_bytes > MAX_MISSED_BYTES:
            self._missed_bytes -= self._missed.popleft().size
