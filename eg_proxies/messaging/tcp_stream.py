"""A plain connection to a pod, which reads straight into the caller's memory."""

import asyncio
import socket
from contextlib import suppress

CLOSE_AFTER = 1.0  # by when no reader is left to take the descriptor for that of a later socket


class TcpStream:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def open(cls, ip: str, port: int) -> "TcpStream":
        connection = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
            self._connection.shutdown(socket.SHUT_RDWR)
        self._loop.call_later(CLOSE_AFTER, self._connection.close)
