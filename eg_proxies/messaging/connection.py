"""The gateway's one connection to a kernel's pod, which all of that kernel's notebooks share."""

import asyncio
import hmac
import json
import resource
import uuid
from collections.abc import Callable
from functools import cache, partial

import zmq
from jupyter_client.session import DELIM, Session
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed
from traitlets.log import get_logger
from zmq.eventloop.zmqstream import ZMQStream

from eg_proxies.messaging.message import PROBE_PREFIX, Message
from eg_proxies.messaging.waiting import until
from eg_proxies.model.types import Json

MAX_SOCKETS = 60_000
SIGNAL_TIMEOUT = 3.0
STDIN_WAIT = 3.0


@cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """EG's own context stops at 1,023 sockets, and a container's soft limit on files is often as low."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
    return context


class KernelConnection:
    """`address` is a Jupyter connection file's content, with the launcher's `comm_port`."""

    def __init__(self, address: Json) -> None:
        self.address = address
        self.on_message: Callable[[Message], None] = lambda _: None
        self.session = ""  # the kernel's own, as its last message gave it
        self.heard = asyncio.Event()  # set once iopub delivers, which proves that this is the kernel
        self._signer = Session(key=address["key"], signature_scheme=address["signature_scheme"])
        self._asked: dict[str, asyncio.Future[Message]] = {}
        self._identity = uuid.uuid4().hex.encode()  # a kernel sends its input requests to the shell socket's twin
        self._streams: dict[str, ZMQStream] = {}  # each costs two files, so it is opened when first needed
        self._behind_stdin: list[Message] = []
        self._opening_stdin: asyncio.Future[None] | None = None
        self._stream("iopub")

    def send(self, message: Message) -> None:
        if message.is_cell and self._opening_stdin is None:
            self._opening_stdin = asyncio.ensure_future(self._open_stdin())
        if message.channel == "shell" and self._opening_stdin and not self._opening_stdin.done():
            self._behind_stdin.append(message)
        else:
            self._write(message)

    async def ask(self, channel: str, kind: str) -> Message:
        """A request of the gateway's own. No notebook sees its reply, or the statuses that it causes."""
        request = Message.make(channel, kind, {}, prefix=PROBE_PREFIX)
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._asked[request.id] = reply
        try:
            self.send(request)
            return await reply
        finally:
            del self._asked[request.id]

    def tell(self, channel: str, kind: str) -> None:
        self.send(Message.make(channel, kind, {}, prefix=PROBE_PREFIX))

    async def listen(self, *channels: str) -> None:
        """Return once no output can be missed. A subscription takes effect some time after it is made."""

        async def prod(channel: str) -> None:
            while True:
                await self.ask(channel, "kernel_info_request")
                await asyncio.sleep(0.02)

        prods = [asyncio.ensure_future(prod(channel)) for channel in channels]
        try:
            await self.heard.wait()
        finally:
            for task in prods:
                task.cancel()

    async def signal(self, number: int) -> None:
        """Through the launcher's listener. Raises OSError or asyncio.TimeoutError."""

        async def send() -> None:
            _, writer = await asyncio.open_connection(self.address["ip"], self.address["comm_port"])
            writer.write(json.dumps({"signum": number}).encode())
            writer.close()
            await writer.wait_closed()

        # R's launcher reports its port before it listens there.
        refused = retry_if_exception_type(ConnectionRefusedError)
        retrying = AsyncRetrying(retry=refused, wait=wait_fixed(0.1), stop=stop_after_delay(1), reraise=True)
        await asyncio.wait_for(retrying(send), SIGNAL_TIMEOUT)

    def drain(self) -> None:
        """Pass on what has arrived, such as a kernel's last output."""
        for stream in list(self._streams.values()):
            stream.flush(zmq.POLLIN, limit=1000)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close(linger=0)
        for pending in filter(None, [*self._asked.values(), self._opening_stdin]):
            pending.cancel()

    def _write(self, message: Message) -> None:
        signature = self._signer.sign(message.frames[:4])
        self._stream(message.channel).send_multipart([DELIM, signature, *message.frames])

    async def _open_stdin(self) -> None:
        """The first cell waits for it, because a kernel drops an input request that has nowhere to go."""
        await until(lambda: int(self._stream("stdin").socket.events) & zmq.POLLOUT, STDIN_WAIT)
        while self._behind_stdin:
            self._write(self._behind_stdin.pop(0))

    def _stream(self, channel: str) -> ZMQStream:
        if channel not in self._streams:
            self._streams[channel] = self._connect(channel)
        return self._streams[channel]

    def _connect(self, channel: str) -> ZMQStream:
        socket = _context().socket(zmq.SUB if channel == "iopub" else zmq.DEALER)
        socket.identity = self._identity
        socket.immediate = channel == "stdin"  # so that it is writable only once it is connected
        socket.reconnect_ivl = 20  # a launcher reports its ports before the kernel binds them
        host = self.address["ip"]
        if ":" in host:
            socket.ipv6, host = True, f"[{host}]"
        if channel == "iopub":
            socket.subscribe(b"")
        socket.connect(f"tcp://{host}:{self.address[f'{channel}_port']}")
        stream = ZMQStream(socket)
        stream.on_recv(partial(self._guarded, channel))
        return stream

    def _guarded(self, channel: str, parts: list[bytes]) -> None:
        try:
            self._received(channel, parts)
        except Exception as error:  # it would stall the stream, for every notebook
            get_logger().warning("eg-proxies dropped a kernel's message (%s).", type(error).__name__)

    def _received(self, channel: str, parts: list[bytes]) -> None:
        signature, *frames = parts[parts.index(DELIM) + 1 :]
        if not hmac.compare_digest(signature, self._signer.sign(frames[:4])):
            return  # from another kernel, which has inherited the address
        frames[3] = frames[3].decode(errors="replace").encode()  # ipykernel lets a file name's raw bytes through
        message = Message.read(channel, frames)
        self.session = str(message.header.get("session", ""))
        if channel == "iopub":
            self.heard.set()
        if not (message.parent_id.startswith(PROBE_PREFIX) and (channel != "iopub" or message.kind == "status")):
            self.on_message(message)
        elif channel != "iopub" and (reply := self._asked.get(message.parent_id)) and not reply.done():
            reply.set_result(message)
