"""Takes the gateway's connection, for a save or a restore."""

from __future__ import annotations

import hmac
import socket
import time
from contextlib import contextmanager, suppress
from typing import Iterator

from IPython import get_ipython

from eg_proxies.in_kernel.frames import Channel, Disconnected
from eg_proxies.in_kernel.listen import SERVERS

ACCEPT_WAIT = 10.0
TOKEN_WAIT = 1.0
COMMIT_WAIT = 60.0  # for the gateway to put a complete save's name in the session


@contextmanager
def connected(token: str, seconds: float) -> Iterator[Channel]:
    """Accept on the port that `listen.py` opened. Only the gateway knows the token, which came in a signed message."""
    with get_ipython().meta[SERVERS].pop(token) as server:
        connection = _accept(server, token.encode())
    with connection, suppress(Disconnected):
        connection.settimeout(2 * seconds + COMMIT_WAIT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Channel(connection)


def _accept(server: socket.socket, token: bytes) -> socket.socket:
    ends = time.monotonic() + ACCEPT_WAIT
    while True:
        server.settimeout(max(0.001, ends - time.monotonic()))
        connection, _ = server.accept()
        connection.settimeout(TOKEN_WAIT)
        with suppress(Disconnected):
            if hmac.compare_digest(Channel(connection).read(len(token)), token):
                return connection
        connection.close()
