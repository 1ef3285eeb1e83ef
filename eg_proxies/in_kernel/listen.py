"""Opens the port through which the gateway then reads or writes the variables, or closes one that it did not use."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from IPython import get_ipython

SERVERS = "eg_proxies_servers"  # in the shell's `meta`, by token, until the gateway's next request takes one


def main(token: str, is_wanted: bool) -> int:
    """Return the port. Like the kernel's own, it is within the gateway's `port_range`."""
    servers = get_ipython().meta.setdefault(SERVERS, {})
    if not is_wanted:
        if token in servers:
            servers.pop(token).close()
        return 0
    first, _, last = os.environ.get("PORT_RANGE", "0..0").partition("..")
    for port in range(int(first), int(last) + 1):
        with suppress(OSError):
            servers[token] = socket.create_server(("", port))
            return int(servers[token].getsockname()[1])
    raise OSError(f"no port from {first} to {last} is free")
