"""What a running gateway holds: its tasks, threads and sockets, and the kernels still in its memory."""

import json
import os
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

from .gateway import Gateway
from .waiting import until

_CONFIG = """
import asyncio, gc, json, pathlib, signal, threading

def report(*_):
    gc.collect()
    names = [f"task {task.get_coro().__qualname__}" for task in asyncio.all_tasks()]
    names += [f"thread {thread.name}" for thread in threading.enumerate()]
    kinds = (type(each).__name__ for each in gc.get_objects())
    names += [f"object {kind}" for kind in kinds if kind in ("Kernel", "KernelConnection")]
    pathlib.Path("census.tmp").write_text(json.dumps(names))
    pathlib.Path("census.tmp").replace("census.json")

signal.signal(signal.SIGUSR1, report)
"""


def enrol(gateway: Gateway) -> Gateway:
    """Before its start."""
    (gateway.home / "census.py").write_text(_CONFIG)
    gateway.options.append(f"--config={gateway.home / 'census.py'}")
    return gateway


def take(gateway: Gateway) -> Counter[str]:
    """Sockets to the API server are left out, as they are pooled."""
    file = gateway.home / "census.json"
    file.unlink(missing_ok=True)
    os.kill(gateway.pid, signal.SIGUSR1)
    until(file.exists, what="the gateway's census")
    found: Counter[str] = Counter(json.loads(file.read_text()))
    process, api_port = Path(f"/proc/{gateway.pid}"), f":{int(gateway.env['KUBERNETES_SERVICE_PORT']):04X}"
    rows = map(str.split, (process / "net/tcp").read_text().splitlines())
    pooled = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(api_port)}
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            target = str(descriptor.readlink())
            # Each ZMQ socket holds an eventfd, connected or not.
            if target == "anon_inode:[eventfd]" or (target.startswith("socket:") and target not in pooled):
                found[target.partition(":")[0]] += 1
    return found
