"""The keeper: the one process of ours in a Python kernel's pod. It holds the kernel's ports, and takes its signals.

It is a process of its own, so it works while a cell holds the kernel. `close_ports.py` starts it, and hands it the
sockets that the kernel was listening on. It imports little, since every kernel pays for its start and its memory.

A caller has to show the kernel's password before anything that it sends reaches the kernel. ZMQ's own PLAIN and CURVE
cannot promise that: they read a stranger's first frame whole, whatever its size. The password travels where a kernel
with no keeper ignores it, so the gateway connects to every kernel alike:

| The caller | Has the password in |
|---|---|
| A socket for shell, control, stdin or the heartbeat | Its identity |
| A socket for iopub | One of its subscriptions |
| A request to the keeper, on any of the ports | Its third word, as in `signal 2 PASSWORD` |

A caller of the loopback address is in the pod, as the preStop hook and the debugger are, and needs none.
"""

from __future__ import annotations

import hmac
import os
import signal
import socket
import sys
from contextlib import suppress
from threading import Thread

from eg_proxies.in_kernel.lobby import Lobby

# The start of ZMQ's greeting, version 3.0 (rfc.zeromq.org/spec/23). Its eight bytes of padding tell that we answer.
SIGNATURE = b"\xffkeeper..\x7f"
READY = b"ready\n"  # to the kernel, which then gives up its ports
LOOPBACK = "127.0.0.1"
LONGEST_OPENING = 512
BUFFER = 2**16

_GREETING = (SIGNATURE + b"\x03\x00NULL").ljust(64, b"\0")
_PUBLISHER_IS_READY = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"  # before which nobody subscribes


def password_for(key: bytes) -> bytes:
    """It follows from the key that signs the kernel's messages, which every gateway finds in the session."""
    return hmac.new(key, b"eg-proxies keeper", "sha256").hexdigest().encode()


def subscription_with(password: bytes) -> bytes:
    """From 7.2, ipykernel tells all its subscribers of each subscription, unless that is not UTF-8."""
    return b"\xff" + password


def signal_request(number: int, password: bytes) -> bytes:
    return b"signal %d %b" % (number, password)


class Keeper:
    """`inner` is the start of the names of the kernel's own sockets, each of which ends with its port."""

    def __init__(self, kernel: int, inner: str, iopub_port: int, cancels_jobs: bool) -> None:
        self._kernel = kernel
        self._inner = inner
        self._iopub_port = iopub_port
        self._cancels_jobs = cancels_jobs

    def on_arrived(self, caller: socket.socket) -> bool:
        host, port = caller.getsockname()
        if host == LOOPBACK:
            self._start_relay(caller, b"")
            return False
        caller.sendall(_GREETING + (_PUBLISHER_IS_READY if port == self._iopub_port else b""))
        return True

    def on_admitted(self, caller: socket.socket, said: bytes) -> None:
        if said.startswith(b"signal "):
            with caller, suppress(ValueError, OverflowError):
                self._signal(int(said.split()[1]))
        else:
            self._start_relay(caller, said)

    def _start_relay(self, caller: socket.socket, said: bytes) -> None:
        with suppress(RuntimeError):  # a cell may have used up the pod's threads, and has to be interrupted then
            Thread(target=self._relay, args=(caller, said)).start()

    def _signal(self, number: int) -> None:
        os.kill(self._kernel, number)
        if number == signal.SIGINT and self._cancels_jobs:  # the launcher's handler cancels Spark's jobs
            os.kill(self._kernel, signal.SIGUSR2)

    def _relay(self, caller: socket.socket, said: bytes) -> None:
        """Join the caller to the kernel. What we have said in the kernel's name is not passed on a second time."""
        with caller, socket.socket(socket.AF_UNIX) as kernel, suppress(OSError, IndexError, RuntimeError):
            port = caller.getsockname()[1]
            kernel.connect(f"\0{self._inner}-{port}")
            if said:
                kernel.sendall(said[: len(_GREETING)])
                kernel.recv(len(_GREETING), socket.MSG_WAITALL)
                if port == self._iopub_port:
                    kernel.recv(kernel.recv(2, socket.MSG_WAITALL)[1], socket.MSG_WAITALL)
                kernel.sendall(said[len(_GREETING) :])
            back = Thread(target=_copy, args=(kernel, caller))
            back.start()
            _copy(caller, kernel)
            back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    """Until either ends. ZMQ answers the end of its input by closing, which ends the other direction too."""
    buffer = memoryview(bytearray(BUFFER))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            target.sendall(buffer[:size])
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main(servers: list[int], password: bytes, inner: str, iopub_port: int, cancels_jobs: bool) -> None:
    """Serve from the kernel's go-ahead until it ends, which closes our standard input. Relays then run dry."""
    keeper = Keeper(os.getppid(), inner, iopub_port, cancels_jobs)
    os.write(sys.stdout.fileno(), READY)
    if os.read(sys.stdin.fileno(), 1):
        listening = [socket.socket(fileno=number) for number in servers]
        Lobby(listening, password, LONGEST_OPENING, keeper.on_admitted, keeper.on_arrived).serve(sys.stdin.fileno())
