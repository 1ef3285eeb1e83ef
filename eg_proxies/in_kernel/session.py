"""What saving and restoring share: taking the gateway's connection, and the report that ends both."""

from __future__ import annotations

import hmac
import socket
import time
from contextlib import contextmanager, suppress
from typing import Iterator

from eg_proxies.in_kernel.frames import REPORT, Channel, Disconnected, encode

ACCEPT_WAIT = 10.0
TOKEN_WAIT = 1.0
MOST_NAMED = 20
LONGEST_NAME = 60


@contextmanager
def connected(descriptor: int, token: str, seconds: float) -> Iterator[Channel]:
    """`descriptor` is what `listen.py` left. Only the gateway knows the token, which came in a signed message."""
    with socket.socket(fileno=descriptor) as server:
        connection = _accept(server, token.encode())
    with connection, suppress(Disconnected):
        connection.settimeout(seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Channel(connection)


def report(channel: Channel, count: int, size: int, left_out: dict[str, str], *, lacked_room: bool = False) -> None:
    named = [[name[:LONGEST_NAME], why] for name, why in list(left_out.items())[:MOST_NAMED]]
    content = {"count": count, "size": size, "left_out": named, "unnamed": len(left_out) - len(named)}
    channel.send(encode(REPORT, {**content, "lacked_room": lacked_room}))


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
