"""Opens the port through which the gateway then reads or writes the variables, or closes one that it did not use."""

from __future__ import annotations

import socket
import sys
from threading import Thread

from eg_proxies.in_kernel.lobby import Lobby, open_port

_WITHOUT_SHELL: dict[str, Server] = {}  # in an R kernel's helper, whose modules outlast a request


class Server:
    """Takes callers from the start, on a thread, so that strangers can neither fill the queue nor stall the gateway."""

    def __init__(self, token: str) -> None:
        self._server = open_port()
        self._connection: socket.socket | None = None
        self._ending, self._end = socket.socketpair()
        self._lobby = Lobby([self._server], token.encode(), len(token), self._admit)
        self.port: int = self._server.getsockname()[1]
        self._thread = Thread(target=self._lobby.serve, args=(self._ending.fileno(),), daemon=True)
        self._thread.start()

    def close(self, after: float) -> socket.socket | None:
        """Wait at most that long for the caller with the token, and return its connection."""
        with self._server, self._ending, self._end:
            self._thread.join(after)
            self._end.send(b"\0")
            self._thread.join()
        return self._connection

    def _admit(self, connection: socket.socket, _: bytes) -> None:
        self._connection = connection
        self._lobby.stop()


def open_servers() -> dict[str, Server]:
    """Each by its token, until the gateway's next request takes it."""
    if "IPython" not in sys.modules:
        return _WITHOUT_SHELL
    servers: dict[str, Server] = sys.modules["IPython"].get_ipython().meta.setdefault("eg_proxies_servers", {})
    return servers


def main(token: str, is_wanted: bool) -> int:
    """Return the port."""
    servers = open_servers()
    if not is_wanted:
        if token in servers and (unused := servers.pop(token).close(after=0)):
            unused.close()
        return 0
    servers[token] = server = Server(token)
    return server.port
