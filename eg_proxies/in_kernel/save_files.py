"""A job of the keeper's, which saves only the files. It needs nothing of the kernel, so that may hang or be exiting.

The kernel and its children are paused meanwhile. The keeper lets them go on when this process ends, however it does.
"""

from __future__ import annotations

import os
import signal
import socket
import stat
import sys
import time
from contextlib import suppress

from eg_proxies.in_kernel import frames, proc
from eg_proxies.in_kernel.files.changes import Changes
from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.open_files import open_for_writing
from eg_proxies.in_kernel.frames import COMMIT_WAIT, KILL_WAIT, Channel, Disconnected
from eg_proxies.in_kernel.keeper import FLUSH, FLUSH_BEGUN, FLUSH_ENDED, JOB_CONNECTION

OTHER_JOB_WAIT = 2.0  # for one that has been called off
# A kernel whose interpreter is held in C never begins to flush. One that has begun may have many objects to search.
FLUSH_BEGINS_IN, FLUSH_ENDS_IN = 0.5, 15.0
KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}  # for a gateway's lost node

_NO_FILES = {
    "count": 0,
    "size": 0,
    "left_out": [],
    "unnamed": 0,
    "shortfall": None,
    "files": {"count": 0, "size": 0, "has_packages": False},
}


class _Found(Exception):
    """The search for changes need go no further."""


def main(seconds: float, image: str, must_be_whole: bool) -> None:
    kernel = int(sys.argv[-1])
    with socket.socket(fileno=os.dup(JOB_CONNECTION)) as gateway, suppress(Disconnected):
        gateway.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEP_ALIVE.items():
            gateway.setsockopt(socket.IPPROTO_TCP, option, value)
        gateway.settimeout(2 * seconds + COMMIT_WAIT)
        try:
            _await_other_job(kernel)
            _flush(kernel)
            _pause(kernel)
            channel = Channel(gateway)
            if _has_changes(kernel):
                from eg_proxies.in_kernel.files.saving import save_only_files

                save_only_files(channel, kernel, seconds, image, must_be_whole)
            else:
                channel.send(frames.encode(frames.REPORT, _NO_FILES))
            if channel.read_json()[0] == frames.KEEP_WAITING:
                time.sleep(KILL_WAIT)
        finally:
            gateway.setblocking(True)  # for the frame that ends a job


def _has_changes(kernel: int) -> bool:
    """Most restarts find none, and this takes less time than loading the code that would save them."""
    changes = Changes(disk_of(kernel))

    def stop_at_first() -> None:
        if changes.records:
            raise _Found

    with suppress(_Found):
        changes.find(stop_at_first)
    return not changes.are_none


def _await_other_job(kernel: int) -> None:
    """Its end would let the kernel go on while the files are read."""
    ends = time.monotonic() + OTHER_JOB_WAIT
    while _status(kernel)[0] == "T" and time.monotonic() < ends:
        time.sleep(0.01)


def _flush(kernel: int) -> None:
    """Ask the kernel's `Minder`, which reads the keeper's output. A keeper with a port of its own has none."""
    if stat.S_ISFIFO(os.fstat(1).st_mode) and open_for_writing(kernel):
        signal.pthread_sigmask(signal.SIG_BLOCK, {FLUSH_BEGUN, FLUSH_ENDED})
        os.write(1, b"\n%b%d\n" % (FLUSH, os.getpid()))
        if signal.sigtimedwait({FLUSH_BEGUN}, FLUSH_BEGINS_IN):
            signal.sigtimedwait({FLUSH_ENDED}, FLUSH_ENDS_IN)


def _pause(kernel: int) -> None:
    """Stop each generation before looking for the next, so that none is born unseen."""
    keeper, family, generation = os.getppid(), {kernel}, [kernel]
    while generation:
        for process in generation:
            if _status(process)[0] != "T":  # what its user has stopped stays so
                os.write(0, b"%d " % process)
            with suppress(OSError):
                os.kill(process, signal.SIGSTOP)
        others = set(proc.numbers_in()) - family - {keeper}
        generation = [process for process in others if _status(process)[1] in family]
        family.update(generation)


def _status(process: int) -> tuple[str, int]:
    """Its state and its parent."""
    with suppress(OSError):
        return (found := proc.Stat(process)).state, found.parent
    return "", 0
