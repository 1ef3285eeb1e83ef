"""Where the callers of a port wait until they have shown a secret, so that no stranger costs much or holds them up.

It needs nothing but the standard library, since the keeper uses it too.
"""

from __future__ import annotations

import hmac
import os
import selectors
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

MOST_WAITING = 256  # the gateway needs one round trip, so it is the oldest caller that makes room


def open_port() -> socket.socket:
    """Listen on a free port. Like the kernel's own, it is within the gateway's `port_range`."""
    first, _, last = os.environ.get("PORT_RANGE", "0..0").partition("..")
    for port in range(int(first), int(last) + 1):
        with suppress(OSError):
            return socket.create_server(("", port))
    raise OSError(f"no port from {first} to {last} is free")


class Lobby:
    """Takes the callers of listening sockets. Each may send `most` bytes, in which the secret has to be.

    `on_admitted` gets the connection and what was read from it. `on_arrived` may speak first, or take the connection
    for itself by returning False. Both get a blocking socket, and an OSError from either only drops that caller.
    """

    def __init__(
        self,
        servers: Iterable[socket.socket],
        secret: bytes,
        most: int,
        on_admitted: Callable[[socket.socket, bytes], None],
        on_arrived: Callable[[socket.socket], bool] = lambda _: True,
    ) -> None:
        self._secret = secret
        self._most = most
        self._on_admitted = on_admitted
        self._on_arrived = on_arrived
        self._waiting: dict[socket.socket, bytes] = {}
        self._selector = selectors.DefaultSelector()
        self._is_open = True
        for server in servers:
            server.setblocking(False)
            self._selector.register(server, selectors.EVENT_READ, self._accept)

    def serve(self, until: int) -> None:
        """Return once that file is readable, or a callback has called `stop`. Those who still wait are dropped."""
        self._selector.register(until, selectors.EVENT_READ, lambda _: self.stop())
        with self._selector:
            while self._is_open:
                for key, _ in self._selector.select():
                    key.data(key.fileobj)
            for caller in self._waiting:
                caller.close()

    def stop(self) -> None:
        self._is_open = False

    def _accept(self, server: socket.socket) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._remove(next(iter(self._waiting))).close()
        with suppress(OSError):
            caller, _ = server.accept()
            caller.setblocking(True)  # whatever default the notebook has set
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._on_arrived(caller):
                self._selector.register(caller, selectors.EVENT_READ, self._hear)
                self._waiting[caller] = b""

    def _hear(self, caller: socket.socket) -> None:
        if caller not in self._waiting:  # it has just had to make room
            return
        try:
            more = caller.recv(self._most - len(self._waiting[caller]))
        except OSError:
            more = b""
        said = self._waiting[caller] = self._waiting[caller] + more
        size = len(self._secret)
        new_ends = range(max(size, len(said) - len(more) + 1), len(said) + 1)
        if any(hmac.compare_digest(said[end - size : end], self._secret) for end in new_ends):
            with suppress(OSError):
                self._on_admitted(self._remove(caller), said)
        elif not more or len(said) == self._most:
            self._remove(caller).close()

    def _remove(self, caller: socket.socket) -> socket.socket:
        self._selector.unregister(caller)
        del self._waiting[caller]
        return caller
