"""A kernel's process, and the gateways' connections to it.

A cell's code is `exit()`, or how many seconds it runs. With `raise` after the seconds, it then fails.
With `write`, it leaves a small file that is named after it.
"""

import asyncio
from collections import deque
from contextlib import contextmanager, suppress

from eg_proxies.messaging.connection import PodUnreachable
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.zmq_transport import CONNECT_TIMEOUT

from .fake_saves import StreamEnd, run_in_kernel, run_job
from .virtual_time import later, now

LATENCY = 0.001


class FakeKernel:
    declines_closing = None  # or the reason that it gives, or the error that it raises

    def __init__(self, name, on_cell):
        self.name = name
        self._alive = True
        self.variables = []  # the ids of the cells that it has run, here or in the pods before
        self.claims = []  # the ids that it has been given while it waited in a pool
        self.memory = 2**20
        self.transfer_time = 0.05  # for a save or a restore
        self.save_size, self.values, self.modules = 0, {}, set()  # which fake_saves.py explains
        self.files, self.has_packages = {}, False  # the size of each, by name
        self.pauses = 0  # how many jobs hold it
        self.hangs = False  # so that no interrupt ends its cell
        self.listening = None  # for the gateway's stream
        self.streams, self.jobs = [], []
        self.bursts, self.looks, self.looks_stall_until = [], [], 0  # of background work, and the looks for it
        self._own_request = None  # the task that runs one of the gateway's
        self.cut_until = 0  # nothing reaches it, or leaves it, before that
        self.transports = []
        self.has_keeper = False
        self.ran_open = []  # the ids of the cells that it began while its ports were open
        self._on_cell = on_cell
        self._shell = deque()
        self._cell = None  # its transport, its request and its timer
        self._exiting = self.has_exited = False
        self._aborted = set()  # the cells that were behind an error
        self.outcomes = {}  # of each cell that has ended, by its id

    @property
    def alive(self):
        return self._alive

    @alive.setter
    def alive(self, alive):
        self._alive = alive
        if self._own_request:
            self._own_request.cancel()
        for job in self.jobs:
            job.cancel()
        for stream in self.streams:
            stream.close()

    @property
    def can_run_code(self):
        return self.alive and not (self._own_request or self.pauses)

    def on_restore(self, variables):
        pass

    def close_ports(self):
        """Every connection is cut, and what was on its way is lost. ZMQ then connects again."""
        if not self.has_keeper:
            self.has_keeper = True
            for transport in self.transports:
                transport.cut()

    def receive(self, transport, request):
        if not self.alive or self._exiting:
            return
        if request.channel == "shell":
            self._shell.append((transport, request))
            self._work()
        elif request.channel == "control":
            self._publish("status", request, execution_state="busy")
            self._finish(transport, request, kernel_memory=self.memory)
            if request.kind == "interrupt_request":
                self.interrupt()

    def interrupt(self):
        if self._cell and not self.hangs:
            self._cell[2].cancel()
            self._end_cell("error")

    @contextmanager
    def paused(self):
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1
            self._work()

    def _work(self):
        while self._shell and self.alive and not (self._cell or self._own_request or self._exiting or self.pauses):
            transport, request = self._shell.popleft()
            self._publish("status", request, execution_state="busy")
            if request.field("user_expressions"):
                self._own_request = asyncio.ensure_future(self._run_own(transport, request))
            elif request.kind == "execute_request" and request.id in self._aborted:
                self._finish(transport, request, status="aborted")
            elif request.kind == "execute_request":
                if request.is_visible_cell:
                    self._publish("execute_input", request)
                self.ran_open += [request.id] * (not self.has_keeper)
                self._on_cell(self, request)
                self.variables = [*self.variables, request.id[:8]]
                seconds, *words = request.field("code").replace("exit()", "0").split()
                raises = "raise" in words
                self.files |= {request.id[:8]: 1000} if "write" in words else {}
                self._cell = transport, request, later(float(seconds), self._end_cell, "error" if raises else "ok")
            else:
                self._finish(transport, request)

    async def _run_own(self, transport, request):
        result = None
        with suppress(asyncio.TimeoutError):  # as for a stream that never comes
            result = await asyncio.wait_for(run_in_kernel(self, request.field("user_expressions")), 600)
        self._own_request = None
        if isinstance(result, Exception):
            failed = {"ename": type(result).__name__, "evalue": str(result)}
            self._finish(transport, request, user_expressions=dict.fromkeys(request.field("user_expressions"), failed))
        else:
            self._finish(transport, request, status="ok", payload=[{"source": "eg-proxies", "result": result}])
        self._work()

    def _end_cell(self, status):
        if self.pauses:
            self._cell[2].cancel()
            self._cell = *self._cell[:2], later(0.1, self._end_cell, status)
            return
        (transport, request, _), self._cell = self._cell, None
        self.outcomes[request.id] = status
        if status == "error":
            self._publish("error", request, ename="Error", evalue="", traceback=[])
            self._aborted |= {each.id for _, each in self._shell if request.stops_on_error}
        self._exiting = self.has_exited = request.field("code") == "exit()" and status == "ok"
        self._finish(transport, request, status=status, payload=[{"source": "ask_exit"}] * self._exiting)
        if self._exiting:
            self.on_exit()
        self._work()

    def on_exit(self):
        """As in EG's images, the process lingers, and answers nothing more."""

    def _finish(self, transport, request, **content):
        if self.alive:
            kind = request.kind.replace("_request", "_reply")
            transport.deliver(Message.make(request.channel, kind, content, request.header, self.name))
        self._publish("status", request, execution_state="idle")

    def _publish(self, kind, request, **content):
        if self.alive:
            message = Message.make("iopub", kind, content, request.header, self.name)
            for transport in self.transports:
                transport.deliver(message)


class FakeTransport:
    """Messages keep their order in both directions."""

    unsent_count = unsent_size = 0

    def __init__(self, kernel, on_signal, on_message):
        self._kernel = kernel
        self._on_signal = on_signal
        self._on_message = on_message
        self._inbound, self._outbound = deque(), deque()
        self._was_cut = asyncio.Event()
        self.closed = False
        self.streams = []
        kernel.transports.append(self)

    def send(self, message):
        self._outbound.append(message)
        if len(self._outbound) == 1:
            later(LATENCY, self._flush)

    def deliver(self, message):
        self._inbound.append(message)
        if len(self._inbound) == 1:
            later(LATENCY, self.drain)

    async def signal(self, number):
        await self.probe()
        self._on_signal(number)

    def cut(self):
        self._inbound.clear()
        self._outbound.clear()
        self._was_cut.set()

    async def has_keeper(self):
        with suppress(OSError, asyncio.TimeoutError):
            await self.probe()
            return self._kernel.has_keeper
        return False

    async def await_keeper(self):
        if not self._kernel.has_keeper:
            await self._was_cut.wait()

    async def probe(self):
        if now() < self._kernel.cut_until:
            await asyncio.sleep(5)
            raise asyncio.TimeoutError
        if self.closed_for_good or not self._kernel.alive:
            raise ConnectionRefusedError

    async def open_stream(self, port):
        await self.probe()
        self.streams.append(stream := StreamEnd(self._kernel))
        self._kernel.streams.append(stream)
        if not self._kernel.listening.done():
            self._kernel.listening.set_result(stream.other)
        return stream

    async def open_job(self, program):
        try:
            await asyncio.wait_for(self.probe(), CONNECT_TIMEOUT)
        except (OSError, asyncio.TimeoutError):
            raise PodUnreachable from None
        if not self._kernel.has_keeper:
            return None
        self.streams.append(stream := StreamEnd(self._kernel))
        self._kernel.streams.append(stream)
        self._kernel.jobs.append(asyncio.ensure_future(run_job(self._kernel, program, stream.other)))
        return stream

    closed_for_good = False  # its gateway has been killed

    def drain(self):
        while self._inbound and self._is_open(self.drain):
            self._on_message(self._inbound.popleft())

    def close(self):
        if not self.closed:
            self.closed = True
            for stream in self.streams:
                stream.close()
            self._kernel.transports.remove(self)

    def _flush(self):
        while self._outbound and self._is_open(self._flush):
            self._kernel.receive(self, self._outbound.popleft())

    def _is_open(self, resume):
        if not self.closed and now() < self._kernel.cut_until:
            later(min(5, self._kernel.cut_until - now()), resume)
            return False
        return not self.closed
