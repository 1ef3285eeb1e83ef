"""The keeper between the gateway's transport and real ZMQ sockets. 127.0.0.2 stands for the pod's address."""

import asyncio
import json
import logging
import os
import socket
import threading
import uuid
from contextlib import ExitStack, closing, suppress

import pytest
import zmq
import zmq.asyncio
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session

from eg_proxies.gateway.direct_clients import admit_clients_of
from eg_proxies.in_kernel import keeper, lobby
from eg_proxies.in_kernel.listen import Server
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.zmq_transport import ZmqTransport

IP, KEY = "127.0.0.2", b"key"
PASSWORD = keeper.password_for(KEY)


class Pod:
    def __init__(self, stack, context, monkeypatch):
        self.signals, inner = [], f"test-{uuid.uuid4().hex}"
        self._stack, self.context = stack, context
        servers = {name: stack.enter_context(socket.create_server((IP, 0))) for name in ("iopub", "shell", "hb")}
        servers["local"] = stack.enter_context(socket.create_server((keeper.LOOPBACK, 0)))
        self.ports = {name: server.getsockname()[1] for name, server in servers.items()}
        self.inside = {name: context.socket(zmq.XPUB if name == "iopub" else zmq.ROUTER) for name in servers}
        for name, each in self.inside.items():
            each.bind(f"ipc://@{inner}-{self.ports[name]}")
        self.address = {f"{name}_port": port for name, port in self.ports.items()} | {"ip": IP, "key": KEY}
        monkeypatch.setattr(os, "kill", lambda _, number: self.signals.append(number))
        made = keeper.Keeper(0, keeper.job_secret_for(KEY), inner, self.ports["iopub"], cancels_jobs=True)
        waiting = lobby.Lobby(servers.values(), PASSWORD, keeper.LONGEST_OPENING, made.on_admitted, made.on_arrived)
        ending, end = map(stack.enter_context, socket.socketpair())
        (thread := threading.Thread(target=waiting.serve, args=[ending.fileno()])).start()
        stack.callback(thread.join)
        stack.callback(end.close)

    def transport(self, on_message=print, **changes):
        address = self.address | {"signature_scheme": "hmac-sha256"} | changes
        return self._stack.enter_context(closing(ZmqTransport(logging.getLogger(), 0, address, on_message)))

    def call(self, name):
        return self._stack.enter_context(socket.create_connection((IP, self.ports[name]), 30))


@pytest.fixture
async def pod(monkeypatch):
    context = zmq.asyncio.Context()
    with ExitStack() as stack:
        stack.callback(context.destroy, linger=0)
        yield Pod(stack, context, monkeypatch)


def is_hung_up(caller):
    with suppress(ConnectionResetError):
        while caller.recv(1024):
            pass
    return True


async def test_the_gateway_passes_in_both_directions_while_more_strangers_wait_than_there_is_room_for(pod, monkeypatch):
    monkeypatch.setattr(lobby, "MOST_WAITING", 20)
    first, *_ = (pod.call("shell") for _ in range(21))
    assert is_hung_up(first)
    got = asyncio.Queue()
    transport = pod.transport(got.put_nowait)
    transport.send(Message.make("shell", "complete_request", {"code": "x" * 2**23}))
    assert len(json.loads((await pod.inside["shell"].recv_multipart())[-1])["code"]) == 2**23
    assert await pod.inside["iopub"].recv() == b"\1"
    session = Session(key=KEY)
    await pod.inside["iopub"].send_multipart(session.serialize(session.msg("stream", {"text": "y" * 2**23})))
    assert (await got.get()).size > 2**23


async def test_nothing_of_a_caller_with_another_kernels_key_reaches_the_kernel(pod):
    other = pod.transport(key=b"another")
    other.send(Message.make("shell", "kernel_info_request", {}))
    for name in ("iopub", "shell", "hb"):
        (caller := pod.call(name)).sendall(keeper.signal_request(9, PASSWORD[:-1]).ljust(keeper.LONGEST_OPENING))
        assert is_hung_up(caller)
    await pod.transport().signal(2)
    assert pod.signals == [2, 12]  # the second cancels Spark's jobs
    assert not await pod.inside["shell"].poll(200)


async def test_a_password_may_come_in_pieces_and_a_bad_request_ends_nothing(pod):
    (caller := pod.call("hb")).sendall(b"signal nine " + PASSWORD)
    assert is_hung_up(caller)
    (caller := pod.call("hb")).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in keeper.signal_request(9, PASSWORD):
        caller.send(bytes([byte]))
        await asyncio.sleep(0.001)
    assert (is_hung_up(caller), pod.signals) == (True, [9])


async def test_a_caller_in_the_pod_needs_no_password(pod):
    hook = pod.context.socket(zmq.DEALER)
    hook.connect(f"tcp://{keeper.LOOPBACK}:{pod.ports['local']}")
    await hook.send(b"stopping")
    assert (await pod.inside["local"].recv_multipart())[-1] == b"stopping"


async def test_a_program_that_talks_to_the_pod_itself_passes_with_its_managers_client(pod):
    manager = KernelManager()
    manager.load_connection_info(pod.address)
    admit_clients_of(manager)
    client = manager.client()
    client.start_channels(stdin=False, control=False)
    try:
        client.kernel_info()
        assert b"kernel_info_request" in (await pod.inside["shell"].recv_multipart())[3]
        assert (await pod.inside["hb"].recv_multipart())[-1] == b"ping"
        assert (await pod.inside["iopub"].recv())[:1] == b"\1"
    finally:
        client.shell_channel.close()
        client.iopub_channel.close()
        client.hb_channel.stop()


async def test_a_kernel_with_no_keeper_gets_its_signal_through_the_launcher_and_is_never_shown_a_readable_password(pod):
    said = asyncio.Queue()

    async def listener(reader, writer):
        said.put_nowait(await reader.read())
        writer.close()

    iopub = pod.context.socket(zmq.XPUB)
    async with await asyncio.start_server(listener, IP) as server:
        ports = {
            "iopub_port": iopub.bind_to_random_port(f"tcp://{IP}"),
            "comm_port": server.sockets[0].getsockname()[1],
        }
        transport = pod.transport(**ports)
        assert (await transport.has_keeper(), await pod.transport().has_keeper()) == (False, True)
        await transport.signal(2)
        assert json.loads(await said.get()) == {"signum": 2}
    with pytest.raises(UnicodeDecodeError):  # or ipykernel 7.2 would tell its other subscribers
        max([await iopub.recv(), await iopub.recv()], key=len)[1:].decode()


def test_strangers_who_come_first_do_not_keep_the_gateway_from_a_saves_port(monkeypatch):
    monkeypatch.setattr(lobby, "MOST_WAITING", 20)
    server = Server("token")
    with ExitStack() as stack:
        *strangers, gateway = (stack.enter_context(socket.create_connection((IP, server.port), 30)) for _ in range(200))
        strangers[-1].sendall(b"guess")
        gateway.sendall(b"token and more")
        with server.close(after=30) as connection:
            assert connection.recv(100) == b" and more"
        assert all(map(is_hung_up, strangers))
    assert Server("token").close(after=0) is None
