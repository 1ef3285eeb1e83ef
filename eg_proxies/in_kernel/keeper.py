"""The keeper: the one process of ours in a kernel's pod. It holds the kernel's ports, takes its signals, and runs jobs.

It is a process of its own, so it works while a cell holds the kernel. `close_ports.py` starts it, and hands it the
sockets that the kernel was listening on. Beside a kernel that is not Python's, `lone_keeper.py` starts it with only a
port of its own. It imports little, since every kernel pays for its start and its memory.

A caller has to show the kernel's password before anything that it sends reaches the kernel. ZMQ's own PLAIN and CURVE
cannot promise that: they read a stranger's first frame whole, whatever its size. The password travels where a kernel
with no keeper ignores it, so the gateway connects to every kernel alike:

| The caller | Has the password in |
|---|---|
| A socket for shell, control, stdin or the heartbeat | Its identity |
| A socket for iopub | One of its subscriptions |
| A request to the keeper, on any of the ports | Its third word, as in `signal 2 PASSWORD` |

A caller of the loopback address is in the pod, as the preStop hook and the debugger are, and needs none.

A *job* is a program that the gateway sends, and that runs in a child for as long as its connection lasts. The password
travels in clear, so it is not enough for that. After `job PASSWORD` the keeper sends a nonce, and the caller sends the
program's size, the program, and a signature of nonce and program. The child has the connection as JOB_CONNECTION,
and the kernel's process id as its last argument. It writes to file 0 the id of each process that it is about to pause.
"""

from __future__ import annotations

import gc
import hmac
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from eg_proxies.in_kernel.lobby import Lobby

# The start of ZMQ's greeting, version 3.0 (rfc.zeromq.org/spec/23). Its eight bytes of padding tell that we answer.
SIGNATURE = b"\xffkeeper..\x7f"
NAME = "eg-proxies-keeper"  # in its command line, and in those of its jobs
READY = b"ready\n"  # to the kernel, which then gives up its ports
LOOPBACK = "127.0.0.1"
LONGEST_OPENING = 512
BUFFER = 2**16
NONCE_SIZE = SIGNATURE_SIZE = 32
LARGEST_JOB = 2**21
JOB_WAIT = 30.0  # for each piece of its program
JOB_CONNECTION = 3  # the number of that file in the child
# A job that writes this and its own process id to its output has the kernel flush its open files. Two signals answer.
FLUSH, FLUSH_BEGUN, FLUSH_ENDED = b"flush for ", signal.SIGURG, signal.SIGWINCH

_GREETING = (SIGNATURE + b"\x03\x00NULL").ljust(64, b"\0")
_PUBLISHER_IS_READY = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"  # before which nobody subscribes
IOPUB_GREETING_SIZE = len(_GREETING + _PUBLISHER_IS_READY)


def password_for(key: bytes) -> bytes:
    """It follows from the key that signs the kernel's messages, which every gateway finds in the session."""
    return hmac.new(key, b"eg-proxies keeper", "sha256").hexdigest().encode()


def job_secret_for(key: bytes) -> bytes:
    """Unlike the password, it never travels between a gateway and the keeper."""
    return hmac.digest(key, b"eg-proxies keeper's jobs", "sha256")


def signed_job(program: bytes, nonce: bytes, secret: bytes) -> bytes:
    return len(program).to_bytes(4, "big") + program + hmac.digest(secret, nonce + program, "sha256")


def subscription_with(password: bytes) -> bytes:
    """From 7.2, ipykernel tells all its subscribers of each subscription, unless that is not UTF-8."""
    return b"\xff" + password


def signal_request(number: int, password: bytes) -> bytes:
    return b"signal %d %b" % (number, password)


class Keeper:
    """`inner` is the start of the names of the kernel's own sockets, each of which ends with its port.

    With none, nothing is relayed. The keeper then greets on its own port as it does on `iopub_port`.
    """

    def __init__(self, kernel: int, job_secret: bytes, inner: str, iopub_port: int, cancels_jobs: bool) -> None:
        self._kernel = kernel
        self._job_secret = job_secret
        self._inner = inner
        self._iopub_port = iopub_port
        self._cancels_jobs = cancels_jobs

    def on_arrived(self, caller: socket.socket) -> bool:
        host, port = caller.getsockname()
        if host == LOOPBACK and self._inner:
            _start(self._relay, caller, b"")
            return False
        caller.sendall(_GREETING + (_PUBLISHER_IS_READY if port == self._iopub_port else b""))
        return True

    def on_admitted(self, caller: socket.socket, said: bytes) -> None:
        if said.startswith(b"signal "):
            with caller, suppress(ValueError, OverflowError):
                self._signal(int(said.split()[1]))
        elif said.startswith(b"job "):
            _start(self._take_job, caller)
        else:
            _start(self._relay, caller, said)

    def _take_job(self, caller: socket.socket) -> None:
        with caller, caller.makefile("rb") as request, suppress(OSError):
            caller.settimeout(JOB_WAIT)
            caller.sendall(nonce := os.urandom(NONCE_SIZE))
            if (size := int.from_bytes(head := request.read(4), "big")) <= LARGEST_JOB:
                program, signature = request.read(size), request.read(SIGNATURE_SIZE)
                if hmac.compare_digest(head + program + signature, signed_job(program, nonce, self._job_secret)):
                    caller.settimeout(None)
                    self._run_job(caller, program)

    def _run_job(self, caller: socket.socket, program: bytes) -> None:
        """However the child ends, the processes that it has said it would pause go on."""
        ours, its = socket.socketpair()
        with ours, ours.makefile("rb") as paused:
            with its:
                if not (child := os.fork()):
                    self._be_job(program, its.fileno(), caller.fileno())
            for process in paused.read().split():
                with suppress(OSError):
                    os.kill(int(process), signal.SIGCONT)
            os.waitpid(child, 0)

    def _be_job(self, program: bytes, pauses: int, connection: int) -> None:
        """Run it in the fork. A new interpreter would add 20 ms to every restart."""
        try:
            gc.freeze()  # or a socket of the keeper's could close a number that the job has used again
            os.dup2(pauses, 0)
            os.dup2(connection, JOB_CONNECTION)
            os.dup2(2, 1)
            os.closerange(JOB_CONNECTION + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # noqa: PTH208
            sys.argv[1:] = [str(self._kernel)]
            exec(program, {"__name__": "__main__"})
        finally:
            os._exit(0)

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


def _start(work: Callable[..., None], *arguments: object) -> None:
    with suppress(RuntimeError):  # a cell may have used up the pod's threads, and has to be interrupted then
        Thread(target=work, args=arguments).start()


def _copy(source: socket.socket, target: socket.socket) -> None:
    """Until either ends. ZMQ answers the end of its input by closing, which ends the other direction too."""
    buffer = memoryview(bytearray(BUFFER))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            target.sendall(buffer[:size])
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main(
    servers: list[int], password: bytes, job_secret: bytes, inner: str, iopub_port: int, cancels_jobs: bool
) -> None:
    """Serve from the kernel's go-ahead until it ends, which closes our standard input. Relays then run dry."""
    keeper = Keeper(os.getppid(), job_secret, inner, iopub_port, cancels_jobs)
    os.write(sys.stdout.fileno(), READY)
    if os.read(sys.stdin.fileno(), 1):
        listening = [socket.socket(fileno=number) for number in servers]
        for each in listening:
            each.set_inheritable(False)
        Lobby(listening, password, LONGEST_OPENING, keeper.on_admitted, keeper.on_arrived).serve(sys.stdin.fileno())
