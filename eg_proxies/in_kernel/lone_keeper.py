"""Starts a keeper beside a kernel that is not Python's. It has a port of its own, and relays nothing."""

from __future__ import annotations

import os
import sys

from eg_proxies.in_kernel.keeper import LONGEST_OPENING, Keeper
from eg_proxies.in_kernel.lobby import Lobby, open_port


def main(password: bytes, job_secret: bytes) -> None:
    """Print the port, and leave the keeper in the background. The first argument is the kernel's process id."""
    kernel, server = int(sys.argv[1]), open_port()
    port = server.getsockname()[1]
    if os.fork():
        os.write(sys.stdout.fileno(), b"%d\n" % port)
        return
    os.setsid()  # so that no signal for the kernel's group reaches it
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(nothing, number)
    os.closerange(3, server.fileno())  # the kernel's files, which its own language may have left inheritable
    os.closerange(server.fileno() + 1, 2**16)
    keeper = Keeper(kernel, job_secret, "", port, cancels_jobs=False)
    never, _ = os.pipe()  # it ends with the container
    Lobby([server], password, LONGEST_OPENING, keeper.on_admitted, keeper.on_arrived).serve(never)
