"""The gateway's one connection to a kernel's pod, which all of that kernel's notebooks share."""

import asyncio
import signal
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from eg_proxies.messaging.message import PROBE_PREFIX, Message
from eg_proxies.model.types import Json

KERNEL_PORTS = ("shell_port", "iopub_port", "stdin_port", "hb_port", "control_port")
KEEPER_PORT = "keeper_port"  # in the address of a pod whose keeper has a port of its own
PROBE_EVERY = 0.02
SAVING_PREFIX = f"{PROBE_PREFIX}saving-"  # by which other replicas know to hold their cells

_UNASKED_ECHOES = ("status", "execute_input")  # on iopub. IRkernel sends the second even for a silent request.


class PodUnreachable(OSError):
    """No connection could be made, so the pod has ended or its node is cut off."""


class Stream(Protocol):
    """A connection of its own to a pod, for more bytes than messages should carry. It raises OSError."""

    async def send(self, data: bytes | bytearray | memoryview) -> None: ...
    async def fill(self, target: memoryview) -> None: ...
    def close(self) -> None: ...


class Transport(Protocol):
    """Carries messages to and from one pod. The simulation has one of its own in place of `ZmqTransport`."""

    unsent_count: int
    unsent_size: int

    def send(self, message: Message) -> None: ...
    async def signal(self, number: int) -> None:
        """Through the keeper, or else the launcher's listener. Raises OSError or asyncio.TimeoutError."""

    async def has_keeper(self) -> bool:
        """Whether the kernel's ports are closed to strangers. It is False for a kernel that cannot be reached."""

    async def await_keeper(self) -> None:
        """Return once they are, by when every earlier connection has been cut."""

    async def probe(self) -> None:
        """Returns if the kernel's process can be reached, busy or not. Raises OSError or asyncio.TimeoutError."""

    async def open_stream(self, port: int) -> Stream:
        """Raises OSError."""

    async def open_job(self, program: bytes) -> Stream | None:
        """Have the keeper run that program, and return its connection, or None if the pod has no keeper.

        Raises PodUnreachable, or else OSError or asyncio.TimeoutError if the pod is there and does not take the job.
        """

    def drain(self) -> None:
        """Pass on at once what has arrived, such as a kernel's last output."""

    def close(self) -> None: ...


Connect = Callable[[Json, Callable[[Message], None]], Transport]


class KernelConnection:
    """It adds the gateway's own requests to the transport, and keeps their replies from the notebooks."""

    def __init__(self, connect: Connect, address: Json) -> None:
        self.address = address
        self.on_message: Callable[[Message], None] = lambda _: None
        self.on_probe: Callable[[str], None] = lambda _: None  # takes its id, as the kernel begins it
        self.saving_prefix = f"{SAVING_PREFIX}{uuid.uuid4().hex[:8]}-"  # of this connection's own saves
        self.session = ""  # the kernel's own, as its last message gave it
        self.heard = asyncio.Event()  # set once iopub delivers, which proves that this is the kernel
        self.heard_at = 0.0  # on the event loop's clock
        self.closed = False
        self._time = asyncio.get_event_loop().time
        self._asked: dict[str, asyncio.Future[Message | None]] = {}  # None is for one that has to be asked again
        self._is_subscribed = asyncio.Event()  # whether iopub has delivered through the present transport
        self._connect = connect
        self.transport = connect(address, self._received)

    async def ask(self, channel: str, kind: str, content: Json | None = None, prefix: str = PROBE_PREFIX) -> Message:
        """No notebook sees the reply, or the statuses that the request causes."""
        while True:
            request = Message.make(channel, kind, content or {}, prefix=prefix)
            self._asked[request.id] = asyncio.get_running_loop().create_future()
            try:
                self.transport.send(request)
                if reply := await self._asked[request.id]:
                    return reply
            finally:
                del self._asked[request.id]

    def renew(self) -> None:
        """Connect afresh, once the kernel has cut its connections. `listen` must follow before any cell."""
        if self.closed:
            return
        self.transport.close()
        self.transport = self._connect(self.address, self._received)
        self._is_subscribed.clear()
        for reply in self._asked.values():
            if not reply.done():
                reply.set_result(None)

    def tell(self, channel: str, kind: str, prefix: str = PROBE_PREFIX) -> None:
        self.transport.send(Message.make(channel, kind, {}, prefix=prefix))

    async def listen(self, *channels: str) -> None:
        """Return once no output can be missed. A subscription takes effect some time after it is made."""

        async def probe(channel: str) -> None:
            while True:
                await self.ask(channel, "kernel_info_request")
                await asyncio.sleep(PROBE_EVERY)

        probes = [asyncio.ensure_future(probe(channel)) for channel in channels]
        try:
            await self._is_subscribed.wait()
        finally:
            for task in probes:
                task.cancel()

    async def kill(self) -> None:
        """Quicker than SIGTERM, which an image with no init ignores. A pod's deletion does not depend on it."""
        if self.heard.is_set() and self.address["comm_port"]:
            with suppress(OSError, asyncio.TimeoutError):
                await self.transport.signal(signal.SIGKILL)

    def close(self) -> None:
        self.closed = True
        self.transport.close()
        for reply in self._asked.values():
            reply.cancel()

    def _received(self, message: Message) -> None:
        self.session, self.heard_at = message.page, self._time()
        if message.channel == "iopub":
            self.heard.set()
            self._is_subscribed.set()
        if not (
            message.parent_id.startswith(PROBE_PREFIX)
            and (message.channel != "iopub" or message.kind in _UNASKED_ECHOES)
        ):
            self.on_message(message)
        elif message.channel != "iopub" and (reply := self._asked.get(message.parent_id)) and not reply.done():
            reply.set_result(message)
        elif message.execution_state == "busy":
            self.on_probe(message.parent_id)
