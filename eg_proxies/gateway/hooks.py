"""Hooks on the gateway's shared kernel manager and on its exit. Other kernelspecs' kernels keep EG's methods."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from typing import Any

from eg_proxies.gateway.errors import Refused
from eg_proxies.gateway.managed import Managed, View, managed
from eg_proxies.gateway.session_store import Sessions, StoreError
from eg_proxies.model.errors import Refusal


def hook_kernel_manager(shared: Any, sessions: Sessions) -> None:
    stock_restart, stock_interrupt, stock_model = shared.restart_kernel, shared.interrupt_kernel, shared.kernel_model
    stock_watch, stock_cull = shared.start_watching_activity, shared.cull_kernel_if_idle

    def ours(kernel_id: str) -> Managed | None:
        return managed(shared._kernels.get(kernel_id))

    def publish(kernel_id: str) -> View | None:
        kernel = ours(kernel_id)
        if kernel is None:
            return None
        view, manager = kernel.view(), shared._kernels[kernel_id]
        manager.execution_state, manager.reason = view.execution_state, view.reason
        manager.last_activity = datetime.fromtimestamp(view.last_active, timezone.utc)
        return view

    async def load(kernel_id: str) -> None:
        """A replica may not have met this kernel yet. EG loads it for other requests, but not for these."""
        if kernel_id not in shared and shared.parent.availability_mode == "replication":
            try:
                await sessions.load(kernel_id)
            except StoreError as error:
                raise Refused(Refusal(f"Kernel {kernel_id} cannot be loaded: {error}.", 503)) from None

    async def restart_kernel(kernel_id: str, now: bool = False) -> None:
        await load(kernel_id)
        kernel = ours(kernel_id)
        await (kernel.restart() if kernel else stock_restart(kernel_id, now))

    async def interrupt_kernel(kernel_id: str) -> None:
        await load(kernel_id)
        await stock_interrupt(kernel_id)

    def kernel_model(kernel_id: str) -> Any:
        publish(kernel_id)
        return stock_model(kernel_id)

    def start_watching_activity(kernel_id: str) -> None:
        if not publish(kernel_id):
            stock_watch(kernel_id)

    async def cull_kernel_if_idle(kernel_id: str) -> None:
        if kernel_id not in shared:  # it ended while the culler waited for another
            return
        view = publish(kernel_id)
        if view is None:
            await stock_cull(kernel_id)
        elif view.follows_gateway_culler:
            seat = shared._kernels[kernel_id].eg_proxies_seat
            seat.culling = True
            try:
                await stock_cull(kernel_id)
            finally:
                seat.culling = False

    shared.restart_kernel = restart_kernel
    shared.interrupt_kernel = interrupt_kernel
    shared.kernel_model = kernel_model
    shared.start_watching_activity = start_watching_activity
    shared.cull_kernel_if_idle = cull_kernel_if_idle
    # At debug level this line would show every variable of a start, secrets included.
    shared.log.addFilter(lambda record: record.msg != "Kernel args: %r")


def before_exit(app: Any, close: Callable[[], Awaitable[None]]) -> None:
    """EG shuts kernels down one at a time once its loop has stopped, and skips launches in flight."""
    stock = app.shutdown

    def shutdown() -> None:
        app.http_server.stop()
        try:
            asyncio.get_event_loop().run_until_complete(close())
        finally:
            stock()

    app.shutdown = shutdown
