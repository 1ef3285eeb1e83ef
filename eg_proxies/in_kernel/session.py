"""Takes the gateway's connection, for a save or a restore."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Iterator

from eg_proxies.in_kernel.frames import COMMIT_WAIT, Channel, Disconnected
from eg_proxies.in_kernel.listen import open_servers

ACCEPT_WAIT = 10.0


@contextmanager
def connected(token: str, seconds: float) -> Iterator[Channel]:
    """Accept on the port that `listen.py` opened. Only the gateway knows the token, which came in a signed message."""
    if (connection := open_servers().pop(token).close(after=ACCEPT_WAIT)) is None:
        raise TimeoutError("the gateway did not connect")
    with connection, suppress(Disconnected):
        connection.settimeout(2 * seconds + COMMIT_WAIT)
        yield Channel(connection)
