"""A client that costs little itself, and another user who runs trivial cells with one.

It speaks JSON, as jupyter_server does to a gateway. It parses no output while the clock runs.
"""

import multiprocessing
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

from eglab.kernel_socket import Frame, KernelSocket
from eglab.kube import Json

from .sites import Site

T = TypeVar("T")

PATIENCE = 60  # seconds of silence, after which the rest of a cell's messages count as lost
MARK = "output-"


def start(where: Site, spec: str, user: int) -> str:
    """Start a kernel, and return the address of its websocket."""
    kernel, notebook = where.first_result(spec, user)
    notebook.close()
    return where.gateway.channels_url(kernel)


@dataclass(frozen=True)
class Answer:
    seconds: float  # until the last message that arrived
    outputs: list[Frame]


class Client:
    def __init__(self, url: str) -> None:
        self.socket = KernelSocket(url, uuid.uuid4().hex, patience=PATIENCE)
        # Stock can lose the idle status of a new connection's first cell, so this waits only for the reply.
        self.run("pass", awaited=("execute_reply",))

    def run(
        self,
        code: str,
        header: Json | None = None,
        awaited: tuple[str, ...] = ("execute_reply", "idle"),
        padding: object = None,
    ) -> Answer:
        """The kernel ignores `padding`, which only makes the request larger."""
        header = header or self.socket.header("execute_request")
        missing, outputs, mark = set(awaited), [], f'"{MARK}x'.encode()
        began = last = time.monotonic()
        self.socket.send(header, {"code": code, "silent": False, "store_history": False, "padding": padding})
        with suppress(TimeoutError, ConnectionError):
            while missing and (frame := self.socket.receive()):
                last = time.monotonic()
                if frame.data.find(mark, 0, 4096) >= 0:
                    outputs.append(frame)
                    continue
                message = self.socket.decode(frame)
                if message["parent_header"].get("msg_id") == header["msg_id"]:
                    assert message["content"].get("status", "ok") == "ok", message["content"]
                    missing.discard(message["content"].get("execution_state", message["header"]["msg_type"]))
        assert outputs or not missing, f"The cell {code!r} got no {' or '.join(missing)}"
        return Answer(last - began, outputs)

    def close(self) -> None:
        self.socket.close()


@dataclass(frozen=True)
class OtherUser:
    orders: Connection

    def during(self, work: Callable[[], T]) -> tuple[T, float]:
        """Its result, and the longest that one of this user's cells took meanwhile."""
        self.orders.send("begin")
        self.orders.recv()
        result = work()
        self.orders.send("end")
        return result, self.orders.recv()


@contextmanager
def other_user(url: str) -> Iterator[OtherUser]:
    """In a process of its own, so that the measuring client cannot hold it up."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_trivial_cells, args=(url, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield OtherUser(ours)
    finally:
        ours.close()
        process.join(PATIENCE)


def _run_trivial_cells(url: str, orders: Connection) -> None:
    """From each "begin" to its "end", run a cell every 50 ms. Then report the longest that one took."""
    with closing(Client(url)) as client, suppress(EOFError):
        orders.send("connected")
        while orders.recv():
            orders.send("begun")
            waits = [client.run("pass").seconds]
            while not orders.poll(0.05):
                waits.append(client.run("pass").seconds)
            orders.recv()
            orders.send(max(waits))
