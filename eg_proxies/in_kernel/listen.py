"""Opens the port through which the gateway then reads or writes the variables."""

from __future__ import annotations

import os
import socket
from contextlib import suppress


def main() -> dict[str, int]:
    """Like the kernel's own ports, it is within the gateway's `port_range`. Only its descriptor outlasts the call."""
    first, _, last = os.environ.get("PORT_RANGE", "0..0").partition("..")
    for port in range(int(first), int(last) + 1):
        with suppress(OSError):
            server = socket.create_server(("", port))
            return {"port": server.getsockname()[1], "descriptor": server.detach()}
    raise OSError(f"no port from {first} to {last} is free")
