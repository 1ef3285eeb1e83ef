"""The sockets to one pod: ZMQ for its kernel's channels, and TCP for signals.

Each socket gets a short turn on the event loop, so a kernel that floods its output cannot stall the others. On every
channel, a message above `max_output_size` is replaced by a line. ZMQ would first receive it whole, and bounds its
queues by count alone. So it is told to hang up at a frame far above that size, and a socket that has carried one large
message queues few from then on. `losses.py` makes up for what a hang-up or the kernel's own queue loses.
"""

import asyncio
import codecs
import hmac
import json
import resource
import socket as tcp
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import cache
from logging import Logger

import zmq
from jupyter_client.session import DELIM
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from eg_proxies.in_kernel import keeper
from eg_proxies.messaging import output_notices
from eg_proxies.messaging.connection import KEEPER_PORT, PodUnreachable
from eg_proxies.messaging.losses import LossWatch
from eg_proxies.messaging.message import Frame, Message
from eg_proxies.messaging.shell_nudge import ShellNudge
from eg_proxies.messaging.wire import MAX_PARTS
from eg_proxies.model.tasks import log_unexpected, within
from eg_proxies.model.types import Json

MAX_SOCKETS = 60_000
SIGNAL_TIMEOUT = 3.0
PROBE_TIMEOUT = 5.0
CONNECT_TIMEOUT = 3.5  # which allows for two lost packets
JOB_TIMEOUT = 10.0  # for a keeper whose pod is short of CPU
KEEPER_PAUSE = 0.1
STDIN_WAIT = 3.0
TURN = 0.002  # seconds that one socket may keep the event loop
LARGE = 2**20  # a frame of this size is not copied, and its signature is checked in a thread
SEND_QUEUE, RECEIVE_QUEUE = 8, 32
# The short queue more than doubles the cost of a flood of small messages, so a socket gets it only when it has to.
SHORT_QUEUE, SHORT_QUEUE_FROM = 2, 2**23
LEAST_HANG_UP = 2**28  # a hang-up loses the messages behind it too, so it is kept for sizes that are a danger
CLOSE_AFTER = 1.0  # by when no reader is left to take a stream's descriptor for that of a later socket
LAST_MESSAGES = 1000
PARTS_AT_ONCE = 16
PARTS_KEPT = 2 * MAX_PARTS  # enough to see that a message has too many

_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


@cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """EG's own context stops at 1,023 sockets, and a container's soft limit on files is often as low."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
    return context


class TcpStream:
    """A plain connection to a pod, which reads straight into the caller's memory."""

    def __init__(self, connection: tcp.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def open(cls, ip: str, port: int) -> "TcpStream":
        connection = tcp.socket(tcp.AF_INET6 if ":" in ip else tcp.AF_INET)
        try:
            connection.setblocking(False)
            connection.setsockopt(tcp.IPPROTO_TCP, tcp.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_connect(connection, (ip, port))
        except BaseException:
            connection.close()
            raise
        return cls(connection)

    async def send(self, data: bytes | bytearray | memoryview) -> None:
        await self._loop.sock_sendall(self._connection, data)

    async def fill(self, target: memoryview) -> None:
        while target:
            if not (count := await self._loop.sock_recv_into(self._connection, target)):
                raise ConnectionResetError("the kernel has closed the connection")
            target = target[count:]

    def close(self) -> None:
        """An object store's library may still be reading for an upload that was cancelled, and has to be woken."""
        with suppress(OSError):
            self._connection.shutdown(tcp.SHUT_RDWR)
        self._loop.call_later(CLOSE_AFTER, self._connection.close)


class _Channel:
    def __init__(self, name: str, socket: "zmq.Socket[bytes]") -> None:
        self.name = name
        self.socket = socket
        self.unsent: deque[Message] = deque()
        self.parts: list[Frame] = []  # of the message that is being read
        self.scheduled = False
        self.checking: asyncio.Future[None] | None = None  # of a large message, which later ones must not overtake
        self.monitor: zmq.Socket[bytes] | None = None  # which gets a message when the connection breaks
        self.is_broken = self.carries_large = False


class ZmqTransport:
    """`address` is a Jupyter connection file's content, with the launcher's `comm_port`."""

    def __init__(self, log: Logger, max_size: int, address: Json, on_message: Callable[[Message], None]) -> None:
        self._log = log
        self._max_size = max_size  # 0 is no bound
        self._max_frame = max(2 * max_size, LEAST_HANG_UP) if max_size else 0
        self._address = address
        self._on_message = on_message
        self._loop = asyncio.get_event_loop()
        self._mac = hmac.new(address["key"], digestmod=address["signature_scheme"].removeprefix("hmac-"))
        self._password = keeper.password_for(address["key"])
        self._identity = self._new_identity()  # a kernel sends its input requests to the shell socket's twin
        self._channels: dict[str, _Channel] = {}  # each costs two files, so it is opened when first needed
        self._stdin_wait: asyncio.TimerHandle | None = None
        self._takes_cells = False
        self._warned = False
        # A kernel would send our replies to the newer of two sockets with one identity.
        self._nudge = ShellNudge(lambda: self._connect("shell", self._new_identity()), self.send)
        self._losses = LossWatch(self, self._pass_on, self._max_frame)
        self._is_watched = False
        self.unsent_count = self.unsent_size = 0
        self._channel("iopub")

    def send(self, message: Message) -> None:
        if message.is_cell and self._stdin_wait is None:
            # The first cell waits for this socket, because a kernel drops an input request that has nowhere to go.
            self._schedule(self._channel("stdin"))
            self._stdin_wait = self._loop.call_later(STDIN_WAIT, self._take_cells)
        channel = self._channel(message.channel)
        channel.unsent.append(message)
        self.unsent_count += 1
        self.unsent_size += message.size
        self._losses.sent(message)
        self._schedule(channel)

    async def signal(self, number: int) -> None:
        async def through_keeper() -> bool:
            with suppress(ConnectionError):
                async with self._greeted(self._keepers_port) as (is_keeper, reader, writer):
                    if is_keeper:
                        writer.write(keeper.signal_request(number, self._password))
                        await reader.read(keeper.LONGEST_OPENING)  # the rest of its greeting
                        await reader.read(1)  # it hangs up once it has acted
                    return is_keeper
            return False

        async def through_launcher() -> None:
            _, writer = await asyncio.open_connection(self._address["ip"], self._address["comm_port"])
            writer.write(json.dumps({"signum": number}).encode())
            writer.close()
            await writer.wait_closed()

        # R's launcher reports its port before it listens there.
        refused = retry_if_exception_type(ConnectionRefusedError)
        retrying = AsyncRetrying(retry=refused, wait=wait_fixed(0.1), stop=stop_after_delay(1), reraise=True)
        if not await within(SIGNAL_TIMEOUT, through_keeper()):
            await within(SIGNAL_TIMEOUT, retrying(through_launcher))

    async def has_keeper(self) -> bool:
        with suppress(OSError, asyncio.TimeoutError):
            return await within(PROBE_TIMEOUT, self._is_keeper())
        return False

    async def await_keeper(self) -> None:
        """The closing cuts this connection with all the others, so there is no need to poll."""
        pause = 0.0
        while True:
            with suppress(OSError):
                async with self._greeted() as (is_keeper, reader, _):
                    if is_keeper:
                        return
                    await reader.read(1)
            await asyncio.sleep(pause)
            pause = KEEPER_PAUSE

    async def probe(self) -> None:
        """ZMQ greets a new connection from a thread of its own, so this works even while a cell holds the kernel.

        IRkernel answers no heartbeat then. The connection alone proves nothing, as a service mesh accepts any.
        """
        await within(PROBE_TIMEOUT, self._is_keeper())

    async def open_stream(self, port: int) -> TcpStream:
        return await TcpStream.open(self._address["ip"], port)

    async def open_job(self, program: bytes) -> TcpStream | None:
        async def receive(size: int) -> bytes:
            await stream.fill(memoryview(data := bytearray(size)))
            return bytes(data)

        async def hand_over() -> bool:
            if await receive(len(keeper.SIGNATURE)) != keeper.SIGNATURE:
                return False
            await stream.send(b"job " + self._password)
            said = await receive(keeper.IOPUB_GREETING_SIZE - len(keeper.SIGNATURE) + keeper.NONCE_SIZE)
            secret = keeper.job_secret_for(self._address["key"])
            await stream.send(keeper.signed_job(program, said[-keeper.NONCE_SIZE :], secret))
            return True

        try:
            stream = await within(CONNECT_TIMEOUT, self.open_stream(self._keepers_port))
        except (OSError, asyncio.TimeoutError) as error:
            raise PodUnreachable(repr(error)) from None
        with ExitStack() as undo:
            undo.callback(stream.close)
            if not await within(JOB_TIMEOUT, hand_over()):
                return None
            undo.pop_all()
        return stream

    def drain(self) -> None:
        for channel in list(self._channels.values()):
            for _ in range(LAST_MESSAGES):
                if channel.checking or not int(channel.socket.events) & _READABLE:
                    break
                self._receive(channel)

    def close(self) -> None:
        if self._stdin_wait:
            self._stdin_wait.cancel()
        self._nudge.close()
        self._losses.close()
        while self._channels:
            self._close(self._channels.popitem()[1])

    # What the watch for losses calls

    def reopen(self, channel: str) -> None:
        """ZMQ never connects again once it has hung up."""
        old = self._channels.pop(channel)
        self._close(old)
        self._channel(channel).unsent = old.unsent
        self._losses.broke(channel)

    def watch(self, *, on: bool) -> None:
        self._is_watched = on
        for channel in self._channels.values():
            if on:
                self._monitor(channel)
            else:
                self._unmonitor(channel)

    @property
    def _keepers_port(self) -> int:
        return int(self._address.get(KEEPER_PORT) or self._address["iopub_port"])

    @asynccontextmanager
    async def _greeted(self, port: int = 0) -> AsyncIterator[tuple[bool, asyncio.StreamReader, asyncio.StreamWriter]]:
        """A plain connection to that port or iopub's, once that has greeted it, and whether it was the keeper."""
        reader, writer = await asyncio.open_connection(self._address["ip"], port or self._address["iopub_port"])
        with closing(writer):
            try:
                yield await reader.readexactly(len(keeper.SIGNATURE)) == keeper.SIGNATURE, reader, writer
            except asyncio.IncompleteReadError:
                raise ConnectionResetError from None

    async def _is_keeper(self) -> bool:
        async with self._greeted() as (is_keeper, _, _):
            return is_keeper

    def _new_identity(self) -> bytes:
        return self._password + uuid.uuid4().hex.encode()

    def _channel(self, name: str) -> _Channel:
        if name not in self._channels:
            channel = self._channels[name] = _Channel(name, self._connect(name, self._identity))
            self._loop.add_reader(channel.socket.fileno(), self._signalled, channel)
            self._schedule(channel)
            if self._is_watched:
                self._monitor(channel)
        return self._channels[name]

    def _close(self, channel: _Channel) -> None:
        if channel.checking:
            channel.checking.cancel()
        self._unmonitor(channel)
        self._loop.remove_reader(channel.socket.fileno())
        channel.socket.close(linger=0)

    def _monitor(self, channel: _Channel) -> None:
        """The reader comes first, because ZMQ's one thread would block on an event that has nowhere to go."""
        with suppress(zmq.ZMQError):  # with no file left for it, messages must still pass
            address = f"inproc://{uuid.uuid4().hex}"
            channel.monitor = _context().socket(zmq.PAIR)
            channel.monitor.connect(address)
            channel.socket.monitor(address, zmq.EVENT_DISCONNECTED)
            self._loop.add_reader(channel.monitor.fileno(), self._check_monitor, channel)
            self._check_monitor(channel)  # ZMQ signals only what comes after a look

    def _check_monitor(self, channel: _Channel) -> None:
        if channel.monitor and int(channel.monitor.events) & _READABLE:
            channel.is_broken = True
            self._schedule(channel)

    def _unmonitor(self, channel: _Channel) -> None:
        if channel.monitor:
            self._check_monitor(channel)
            channel.socket.monitor(None, 0)
            self._loop.remove_reader(channel.monitor.fileno())
            channel.monitor.close(linger=0)
            channel.monitor = None

    def _connect(self, name: str, identity: bytes) -> "zmq.Socket[bytes]":
        socket = _context().socket(zmq.SUB if name == "iopub" else zmq.DEALER)
        socket.identity = identity
        socket.immediate = name == "stdin"  # so that it is writable only once it is connected
        socket.reconnect_ivl = 20  # a launcher reports its ports before the kernel binds them
        socket.sndhwm, socket.rcvhwm = SEND_QUEUE, RECEIVE_QUEUE
        socket.maxmsgsize = self._max_frame or -1
        host = self._address["ip"]
        if ":" in host:
            socket.ipv6, host = True, f"[{host}]"
        if name == "iopub":
            socket.subscribe(b"")
            socket.subscribe(keeper.subscription_with(self._password))
        socket.connect(f"tcp://{host}:{self._address[f'{name}_port']}")
        return socket

    def _take_cells(self) -> None:
        self._takes_cells = True
        for channel in self._channels.values():
            self._schedule(channel)

    def _schedule(self, channel: _Channel) -> None:
        if not channel.scheduled:
            channel.scheduled = True
            self._loop.call_soon(self._serve, channel)

    def _signalled(self, channel: _Channel) -> None:
        if not channel.scheduled:
            self._serve(channel)

    def _serve(self, channel: _Channel) -> None:
        """ZMQ signals only changes, so this must go on until there is nothing to do, or else be scheduled again."""
        channel.scheduled = False
        ends = time.monotonic() + TURN
        while not channel.socket.closed:
            events = int(channel.socket.getsockopt(zmq.EVENTS))
            if events & _WRITABLE and channel.name == "stdin" and not self._takes_cells:
                self._take_cells()
            can_write = events & _WRITABLE and channel.unsent and not channel.is_broken
            if can_write and (self._takes_cells or not channel.unsent[0].is_cell):
                self._write(channel)
            elif events & _READABLE and not channel.checking:
                self._receive(channel)
            elif channel.is_broken and not channel.checking:  # and all that came before the break has been read
                self.reopen(channel.name)
            else:
                return
            if time.monotonic() > ends:
                self._schedule(channel)
                return

    def _write(self, channel: _Channel) -> None:
        message = channel.unsent.popleft()
        self.unsent_count -= 1
        self.unsent_size -= message.size
        channel.socket.send_multipart([DELIM, self._signature(message.frames), *message.frames], zmq.NOBLOCK)

    def _receive(self, channel: _Channel) -> None:
        if channel.carries_large and channel.socket.rcvhwm != SHORT_QUEUE:
            # ZMQ stalls if this is lowered with no message left to read, or if it is ever raised again.
            channel.socket.rcvhwm = SHORT_QUEUE
        parts = channel.parts
        for _ in range(PARTS_AT_ONCE):
            frame = channel.socket.recv(zmq.NOBLOCK, copy=False)
            if len(parts) < PARTS_KEPT:
                parts.append(view if len(view := frame.buffer) >= LARGE else bytes(view))
            if not frame.more:
                break
        else:
            return  # the socket stays readable until the message's last part
        channel.parts = []
        size = sum(map(len, parts))
        channel.carries_large |= size >= SHORT_QUEUE_FROM
        if size < LARGE:
            self._deliver(channel, self._verified(parts))
        else:
            channel.checking = asyncio.ensure_future(self._receive_large(channel, parts))

    async def _receive_large(self, channel: _Channel, parts: list[Frame]) -> None:
        frames = await asyncio.to_thread(self._verified, parts)
        channel.checking = None
        self._deliver(channel, frames)
        self._schedule(channel)

    def _signature(self, frames: Sequence[Frame]) -> bytes:
        """jupyter_client's Session would do this too, for 5 KB more of each kernel's memory."""
        mac = self._mac.copy()
        for frame in frames[:4]:
            mac.update(frame)
        return mac.hexdigest().encode() if self._address["key"] else b""

    def _verified(self, parts: list[Frame]) -> list[Frame] | None:
        """None for another kernel's message, as when that kernel has inherited the address."""
        start = parts.index(DELIM) + 1 if DELIM in parts else len(parts)
        frames = parts[start + 1 :]
        if len(frames) < 4 or not hmac.compare_digest(parts[start], self._signature(frames)):
            return None
        frames[3] = _as_utf8(frames[3])
        return frames

    def _deliver(self, channel: _Channel, frames: list[Frame] | None) -> None:
        if frames is None:
            return
        try:
            message = Message.read(channel.name, frames)
        except ValueError as error:
            if not self._warned:
                self._log.warning("eg-proxies ignores a message from the kernel at %s: %s.", self._address["ip"], error)
            self._warned = True
            return
        if len(frames) > MAX_PARTS:
            messages = output_notices.stand_in(message, output_notices.too_many_parts(MAX_PARTS))
        elif 0 < self._max_size < message.size:
            messages = output_notices.stand_in(message, output_notices.too_large(message.size, self._max_size))
        else:
            messages = [message]
        for each in messages:
            self._pass_on(each, is_news=True)

    def _pass_on(self, message: Message, *, is_news: bool = False) -> None:
        """`is_news` is false for what the watch for losses has made up."""
        try:
            if is_news:
                self._nudge.from_kernel(message)
                self._losses.received(message)
            self._on_message(message)
        except Exception as error:  # it would stall the socket, for every notebook
            log_unexpected(self._log, "routing a kernel's message", error)


def _as_utf8(frame: Frame) -> Frame:
    """ipykernel lets a file name's raw bytes through, at which a browser closes its websocket."""
    if isinstance(frame, bytes) and frame.isascii():
        return frame
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(frame), LARGE):  # in pieces, between which other threads can run
            decoder.decode(frame[start : start + LARGE], final=start + LARGE >= len(frame))
    except UnicodeDecodeError:
        return str(frame, errors="replace").encode()
    return frame
