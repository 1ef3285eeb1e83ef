"""Hands a running ipykernel's ports to the keeper, and ends the launcher's listener, which obeys anyone.

The kernel's sockets move to names that only this pod can reach. Every connection from before is cut, the gateway's
too. All that can fail comes first, so an error leaves the kernel as it was. See `keeper.py` for what follows.
"""

from __future__ import annotations

import atexit
import marshal
import multiprocessing.util
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, Callable, Iterator

from eg_proxies.in_kernel import keeper, lobby
from eg_proxies.in_kernel.files.open_files import flush_open_files
from eg_proxies.in_kernel.home import use_own_packages

NAME = keeper.NAME  # of its process, of the thread that looks after it, and of the mark in the shell's `meta`
NOT_IPYKERNEL, FOREIGN_LISTENER = "not ipykernel", "foreign listener"
THREAD_WAIT = 10.0
LAST_OUTPUT_WAIT = 5.0
RESTART_PAUSE = 0.2
EXITING_ID = "eg-proxies-probe-kernel-is-exiting"  # the parent of a status, which every gateway reads
EXIT_WAIT, EXIT_STEP = 15.0, 0.1  # for a gateway to pause an exiting kernel, save its files and kill it

# It reads its modules from the kernel, already compiled, and calls `main` of the last.
_LOADER = """import marshal, sys
modules, arguments = marshal.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(**arguments)"""


class Minder(Thread):
    """Starts the keeper, and another whenever it ends: a cell may well kill all of the kernel's children.

    It also flushes the kernel's open files when a job of the keeper's asks, which it can do while a cell runs.
    """

    pydev_do_not_trace = is_pydev_daemon_thread = True  # no breakpoint stops it

    def __init__(self, program: bytes, servers: list[socket.socket]) -> None:
        super().__init__(name=NAME, daemon=True)
        self._program = program
        self._servers = servers
        self._env = dict(os.environ)
        self._is_wanted = True
        self._exit_wait = 0.0
        self._process = self._spawn()

    def run(self) -> None:
        while self._is_wanted:
            with suppress(OSError, ValueError), self._process as process:
                assert process.stdin and process.stdout
                os.write(process.stdin.fileno(), b"\n")  # the go-ahead
                while said := os.read(process.stdout.fileno(), 4096):
                    for job in re.findall(keeper.FLUSH + rb"(\d+)\n", said):
                        _flush_for(int(job))
            time.sleep(RESTART_PAUSE)
            with suppress(OSError, MemoryError):
                self._process = self._spawn() if self._is_wanted else self._process

    def announce_exit(self, app: Any) -> None:
        """Tell the gateways that the kernel was asked to exit. No reply says so after `kernel.do_shutdown()`."""
        if app.shell.exit_now:
            self._exit_wait = EXIT_WAIT
            app.session.send(app.iopub_socket, "status", {"execution_state": "busy"}, {"msg_id": EXITING_ID})

    def finish(self) -> None:
        """Let the keeper save the files and pass on the last output, since the container ends with the kernel."""
        for _ in range(round(self._exit_wait / EXIT_STEP)):  # in steps, so that the time while paused does not count
            time.sleep(EXIT_STEP)
        self._is_wanted = False
        assert self._process.stdin
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(LAST_OUTPUT_WAIT)

    def _spawn(self) -> subprocess.Popen[bytes]:
        """In a session of its own, which no signal for the kernel's group reaches, and away from the user's modules."""
        process = subprocess.Popen(
            [sys.executable, "-S", "-c", _LOADER, NAME],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[each.fileno() for each in self._servers],
            cwd="/",
            env=self._env,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(b"%d\n%b" % (len(self._program), self._program))
            process.stdin.flush()
        said = b""
        for said in process.stdout:  # Python may have a warning to give first
            if said == keeper.READY:
                return process
        process.communicate()
        raise OSError(f"the keeper did not start: {said.decode(errors='replace').strip() or process.returncode}")


def _flush_for(job: int) -> None:
    with suppress(OSError):
        os.kill(job, keeper.FLUSH_BEGUN)
        with suppress(Exception):
            flush_open_files()
        os.kill(job, keeper.FLUSH_ENDED)


def main(signal_port: int) -> str:
    """Return nothing, or why nothing was done."""
    module = sys.modules.get("ipykernel.kernelapp")
    if not (module and module.IPKernelApp.initialized()):
        return NOT_IPYKERNEL
    app = module.IPKernelApp.instance()
    use_own_packages(app.shell)
    app.shell.enable_tip = False  # or each kernel_info_request would draw from the notebook's `random`, in IPython 9
    if NAME in app.shell.meta:
        return ""
    on_interrupt, timeout = signal.signal(signal.SIGINT, signal.SIG_IGN), socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or a look at one of the notebook's sockets would make it non-blocking
    try:
        if (end_listener := _way_to_end_listener(signal_port)) is None:
            return FOREIGN_LISTENER
        app.shell.meta[NAME] = _close(app, end_listener)
    finally:
        socket.setdefaulttimeout(timeout)
        signal.signal(signal.SIGINT, on_interrupt)
    return ""


def _close(app: Any, end_listener: Callable[[], None]) -> Minder:
    ports = {app.shell_port, app.control_port, app.stdin_port, app.iopub_port, app.hb_port}
    inner = f"{NAME}-{os.urandom(8).hex()}"
    with ExitStack() as undo:
        # The keeper gets the very sockets, so no port is free for a moment, and a fork's copies of them do no harm.
        servers = {number: undo.enter_context(_copy_of(number)) for number in _listening_on(ports)}
        host = next(iter(servers.values())).getsockname()[0]
        arguments = {
            "servers": [each.fileno() for each in servers.values()],
            "password": keeper.password_for(app.session.key),
            "job_secret": keeper.job_secret_for(app.session.key),
            "inner": inner,
            "iopub_port": app.iopub_port,
            "cancels_jobs": getattr(signal.getsignal(signal.SIGUSR2), "__name__", "") == "cancel_spark_jobs",
        }
        modules = [(each.__name__, vars(each)["__code__"]) for each in (lobby, keeper)]
        minder = Minder(marshal.dumps((modules, arguments)), list(servers.values()))
        undo.callback(minder.finish)
        _on_each_socket(app, lambda each, port: each.bind(f"ipc://@{inner}-{port}"))
        undo.pop_all()

    try:
        end_listener()
        app.heartbeat.context.term()  # its thread takes no calls, but ends at this
        app.heartbeat = type(app.heartbeat)(type(app.context)(), ("ipc", f"@{inner}", app.hb_port))
        app.heartbeat.start()
        _on_each_socket(app, lambda each, port: each.unbind(f"tcp://{host}:{port}"))
        ends = time.monotonic() + THREAD_WAIT
        while servers.keys() & _listening_on(ports) and time.monotonic() < ends:
            time.sleep(0.001)  # ZMQ stops listening on a thread of its own
        for _, each in _own_sockets(ports):  # and would keep a connection until its socket is next used
            with suppress(OSError):
                if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    each.shutdown(socket.SHUT_RDWR)
    finally:
        minder.start()
    atexit.register(minder.announce_exit, app)  # which runs before ipykernel's own handlers close its sockets
    multiprocessing.util.Finalize(None, minder.finish, exitpriority=0)  # unlike `atexit`, after ZMQ has sent its last
    return minder


def _on_each_socket(app: Any, action: Callable[[Any, int], None]) -> None:
    """A ZMQ socket may be used only by the thread that serves it. Which that is depends on ipykernel's version."""

    def act(done: Future[None], each: Any, port: int) -> None:
        try:
            action(each, port)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    pending: list[Future[None]] = []
    for thread, each, port in (
        (getattr(app, "shell_channel_thread", None), app.shell_socket, app.shell_port),
        (getattr(app, "control_thread", None), app.control_socket, app.control_port),
        (app.iopub_thread, app.iopub_thread.socket, app.iopub_port),
        (None, app.stdin_socket, app.stdin_port),
    ):
        done: Future[None] = Future()
        pending.append(done)
        if thread:
            thread.io_loop.add_callback(act, done, each, port)
        else:
            act(done, each, port)
    for done in pending:
        done.result(THREAD_WAIT)


def _way_to_end_listener(port: int) -> Callable[[], None] | None:
    """Enterprise Gateway's launcher listens in a child, and a site's may do so in a thread. None if neither does."""
    if own := _listening_on({port}):
        return partial(_copy_of(own.pop()).shutdown, socket.SHUT_RDWR)
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    links = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}
    if not links:  # a stray connection has ended it
        return lambda: None
    for child in multiprocessing.active_children():
        if links & {link for _, link in _open_files(child.pid)}:
            return partial(_kill, child)
    return None


def _kill(child: multiprocessing.process.BaseProcess) -> None:
    child.kill()
    child.join(THREAD_WAIT)


def _open_files(pid: int | None) -> Iterator[tuple[int, str]]:
    with suppress(OSError):
        for file in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                yield int(file.name), os.readlink(file)


def _listening_on(ports: set[int]) -> set[int]:
    return {number for number, each in _own_sockets(ports) if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)}


def _copy_of(number: int) -> socket.socket:
    return socket.socket(fileno=os.dup(number))


def _own_sockets(ports: set[int]) -> Iterator[tuple[int, socket.socket]]:
    """This process's TCP sockets on those ports, by number. Each is a copy, which lasts until the next is asked for."""
    for number, link in _open_files(os.getpid()):
        if link.startswith("socket:"):
            with suppress(OSError), _copy_of(number) as each:
                if (each.family, each.type) == (socket.AF_INET, socket.SOCK_STREAM) and each.getsockname()[1] in ports:
                    yield number, each
