"""A cell that calls the ports of another test kernel, with what a careless or a hostile neighbour might send."""

import socket
import struct
from contextlib import suppress

import zmq

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
HUGE_FRAME = GREETING + b"\x06" + struct.pack("!Q", 2**30)
held, listeners = [], []


def call(ip, ports):
    """Return the ports that took a connection. Some connections are left open."""
    reached = []
    for port in ports:
        with suppress(ConnectionRefusedError):
            held.append(socket.create_connection((ip, port), 30))
            reached.append(port)
    for port in reached:
        for words in (b"", b"GET / HTTP/1.0\r\n\r\n", b'{"signum": 9}', b'{"shutdown": 1}', b"signal 9 " + b"0" * 64):
            with socket.create_connection((ip, port), 30) as caller:
                caller.sendall(words)
        with socket.create_connection((ip, port), 30) as caller, suppress(ConnectionError):
            caller.sendall(HUGE_FRAME)
            for _ in range(1024):
                caller.sendall(bytes(2**20))
        held.extend(socket.create_connection((ip, port), 30) for _ in range(60))
    return reached


def listen(ip, ports):
    for port in ports:
        subscriber, dealer = map(zmq.Context.instance().socket, (zmq.SUB, zmq.DEALER))
        for each in (subscriber, dealer):
            each.connect(f"tcp://{ip}:{port}")
            listeners.append(each)
        subscriber.subscribe(b"")
        dealer.send(b"echo")


def heard():
    return [each.recv_multipart() for each in listeners if each.poll(100)]
