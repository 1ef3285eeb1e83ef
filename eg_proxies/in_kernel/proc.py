"""Reads Linux's /proc, in which any process may end between two reads."""

from __future__ import annotations

import os
from contextlib import suppress

SECOND = 10**9
TICK = SECOND // os.sysconf("SC_CLK_TCK")  # in nanoseconds


class Stat:
    """The line of a process, or of one thread as in "12/task/13". Raises OSError if that has ended."""

    def __init__(self, process: int | str) -> None:
        fields = read(f"{process}/stat").rpartition(b")")[2].split()  # its name may hold anything
        if not fields:
            raise ProcessLookupError(process)
        self.state = fields[0].decode()
        self.parent = int(fields[1])
        self.cpu = int(fields[11]) + int(fields[12])  # in ticks
        self.cpu_of_ended_children = int(fields[13]) + int(fields[14])
        self.started = int(fields[19])  # in ticks since the boot


def read(path: str, size: int = -1) -> bytes:
    """A file below /proc, or nothing if it cannot be read."""
    with suppress(OSError), open(f"/proc/{path}", "rb") as file:  # noqa: PTH123
        return file.read(size)
    return b""


def numbers_in(folder: str = "") -> list[int]:
    """The ids of the processes, or of one's threads as in "12/task"."""
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{folder}") if name.isdigit()]  # noqa: PTH208
    return []
