"""Opens the port through which the gateway then reads or writes the variables, or closes one that it did not use."""

from __future__ import annotations

import socket
from threading import Thread

from IPython import get_ipython

from eg_proxies.in_kernel.lobby import Lobby, open_port

SERVERS = "eg_proxies_servers"  # in the shell's `meta`, by token, until the gateway's next request takes one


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


def main(token: str, is_wanted: bool) -> int:
    """Return the port."""
    servers = get_ipython().meta.setdefault(SERVERS, {})
    if not is_wanted:
        if token in servers and (unused := servers.pop(token).close(after=0)):
            unused.close()
        return 0
    servers[token] = server = Server(token)
    return server.port
