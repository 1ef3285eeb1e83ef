"""What a gateway costs and how it responds, measured from outside its process."""

import http.client
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from eglab.gateway import Gateway

T = TypeVar("T")

_random = random.Random(0)


def rest() -> None:
    """Let the node finish the step before. The kubelet reports once a second, so a fixed rest would bias a figure."""
    time.sleep(1 + _random.random())


def seconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def cpu_seconds(pid: int) -> float:
    """Of all its threads and children. Stock's launch scripts count too, whether or not it has reaped them."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has gone
            fields = stat.read_text().rpartition(")")[2].split()
            if pid in (int(stat.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_bytes(pid: int) -> int:
    """The most that was resident since `reset_peak`. Linux keeps the figure, so no short peak is missed."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def open_files(pid: int) -> int:
    return sum(1 for _ in Path(f"/proc/{pid}/fd").iterdir())


@contextmanager
def sampling(read: Callable[[], T], pause: float) -> Iterator[list[T]]:
    """Read again and again in the background, with a last reading after the block."""
    readings: list[T] = []
    done = threading.Event()

    def loop() -> None:
        readings.append(read())
        while not done.wait(pause):
            readings.append(read())
        readings.append(read())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield readings
        finally:
            done.set()
        running.result()


@contextmanager
def trivial_waits(gateway: Gateway) -> Iterator[list[float]]:
    """How long `GET /api` takes meanwhile. It shares the event loop with every notebook's messages."""
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=600)) as connection:

        def ask() -> None:
            connection.request("GET", "/api")
            response = connection.getresponse()
            assert response.status == 200, response.status
            response.read()

        with sampling(lambda: seconds(ask), 0.05) as waits:
            yield waits


@dataclass(frozen=True)
class Idle:
    calls_a_minute: float
    cores: float


def idle_cost(gateway: Gateway, duration: float) -> Idle:
    """Leave the gateway alone. Calls come from the API server's audit log."""
    audit, before = gateway.audit(), cpu_seconds(gateway.pid)
    time.sleep(duration)
    cores = (cpu_seconds(gateway.pid) - before) / duration
    return Idle(len(audit.calls()) * 60 / duration, cores)
