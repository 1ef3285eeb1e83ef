"""Closes a Python kernel's ports to all but the gateways. `in_kernel/keeper.py` says how a caller is checked."""

from eg_proxies.in_kernel.close_ports import FOREIGN_LISTENER
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.kernel_code import CANNOT, KernelCodeError, run_in_kernel
from eg_proxies.model.tasks import unless

_REMEDY = "Only a network policy keeps other pods away."
ALL_OPEN = f"the ports stay open, since only ipykernel's can be closed. {_REMEDY}"
SIGNAL_PORT_OPEN = f"the launcher's signal port stays open, since no child of the kernel serves it. {_REMEDY}"


class _Declined(KernelCodeError):
    """The kernel has changed nothing."""


async def close_ports(connection: KernelConnection) -> str:
    """Return what has to stay open in this kind of kernel, if anything. Raises a KernelCodeError if the closing fails.

    No cell may be in the kernel meanwhile. Afterwards no output can be missed, as after `listen`, even with an error.
    """
    try:
        left_open = await _close(connection, connection.address["comm_port"])
    except KernelCodeError:
        await connection.listen("shell")
        raise
    connection.renew()  # even if nothing was cut: the request has opened a socket that an unused kernel does not need
    await connection.listen("shell")
    return left_open


async def _close(connection: KernelConnection, signal_port: int) -> str:
    async def ask() -> None:
        """A success cuts the connection that its reply would take."""
        if why := await run_in_kernel(connection, "close_ports", {"signal_port": signal_port}):
            raise _Declined(why)

    try:
        await unless(connection.transport.await_keeper(), ask())
    except KernelCodeError as error:
        if not await connection.transport.has_keeper():  # or else the error only stands for that lost reply
            if str(error) == FOREIGN_LISTENER and signal_port:
                return await _close(connection, 0) or SIGNAL_PORT_OPEN
            if isinstance(error, _Declined) or str(error) == CANNOT:
                return ALL_OPEN
            raise
    return ""
