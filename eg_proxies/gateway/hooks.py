"""Hooks on the gateway's shared kernel manager and on its exit. Other kernelspecs' kernels keep EG's methods."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from jupyter_server.auth import authorized
from jupyter_server.services.kernels.handlers import KernelActionHandler
from tornado import web

from eg_proxies.gateway.errors import Refused
from eg_proxies.gateway.manager_adapter import KernelManagerAdapter, adapter_of
from eg_proxies.gateway.session_store import GatewaySessionStore
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.sessions.record import KEY, StoreError


def _ours(shared: Any, kernel_id: str) -> KernelManagerAdapter | None:
    return adapter_of(shared._kernels.get(kernel_id))


def hook_kernel_manager(shared: Any, store: GatewaySessionStore | None) -> None:
    stock_restart, stock_interrupt, stock_model = shared.restart_kernel, shared.interrupt_kernel, shared.kernel_model
    stock_watch, stock_cull, stock_remove = (
        shared.start_watching_activity,
        shared.cull_kernel_if_idle,
        shared.remove_kernel,
    )

    async def load(kernel_id: str) -> None:
        """A replica may not have met this kernel yet. EG loads it for other requests, but not for these."""
        if store and kernel_id not in shared and shared.parent.availability_mode == "replication":
            try:
                await store.revive(kernel_id)
            except StoreError as error:
                raise _not_loaded(kernel_id, str(error)) from None

    async def restart_kernel(kernel_id: str, now: bool = False) -> None:
        await load(kernel_id)
        adapter = _ours(shared, kernel_id)
        await (adapter.restart() if adapter else stock_restart(kernel_id, now))

    async def interrupt_kernel(kernel_id: str) -> None:
        await load(kernel_id)
        await stock_interrupt(kernel_id)

    def kernel_model(kernel_id: str) -> Any:
        if adapter := _ours(shared, kernel_id):
            adapter.publish()
        return stock_model(kernel_id)

    def start_watching_activity(kernel_id: str) -> None:
        if adapter := _ours(shared, kernel_id):
            adapter.publish()
        else:
            stock_watch(kernel_id)

    def remove_kernel(kernel_id: str) -> None:
        if kernel_id in shared:  # one of ours has left by the time that EG's shutdown gets here
            stock_remove(kernel_id)

    async def cull_kernel_if_idle(kernel_id: str) -> None:
        """Our kernels follow the gateway's idle timeout by themselves, and so with their `idle_action`."""
        if kernel_id in shared and not _ours(shared, kernel_id):  # it may have ended while the culler was at another
            await stock_cull(kernel_id)

    shared.restart_kernel = restart_kernel
    shared.interrupt_kernel = interrupt_kernel
    shared.kernel_model = kernel_model
    shared.start_watching_activity = start_watching_activity
    shared.remove_kernel = remove_kernel
    shared.cull_kernel_if_idle = cull_kernel_if_idle
    # At debug level this line would show every variable of a start, secrets included.
    shared.log.addFilter(lambda record: record.msg != "Kernel args: %r")


def hook_revival(shared: Any, store: GatewaySessionStore) -> None:
    """One session that cannot be revived would stop a standalone gateway from starting."""
    stock_check = shared.check_kernel_id

    def start_kernel_from_session(**session: Any) -> Any:
        try:
            return type(shared).start_kernel_from_session(shared, **session)
        except Exception as error:  # reading a kernelspec and importing its class may raise anything
            if KEY not in session["process_info"]:
                raise
            why = f"its kernelspec {session['kernel_name']} cannot be loaded ({type(error).__name__}: {error})"
            store.leave_out(session["kernel_id"], why)
            return False

    def check_kernel_id(kernel_id: str) -> None:
        try:
            stock_check(kernel_id)
        except web.HTTPError:
            if why := store.left_out.get(kernel_id):  # a 404 would tell its notebook that it is dead
                raise _not_loaded(kernel_id, why) from None
            raise

    shared.start_kernel_from_session = start_kernel_from_session
    shared.check_kernel_id = check_kernel_id


@cache
def hook_restart_route() -> None:
    """The stock route answers every failure with a 500, a traceback, and no word of the cause."""
    stock = KernelActionHandler.post

    async def restart(handler: Any, kernel_id: str) -> None:
        try:
            await handler.kernel_manager.restart_kernel(kernel_id)
        except Refusal as refusal:
            status = 409 if refusal.reason is Failure.CANCELLED else 500
            raise Refused(Refusal(str(refusal), status, refusal.reason)) from None
        handler.finish(json.dumps(handler.kernel_manager.kernel_model(kernel_id)))

    guarded = web.authenticated(authorized(restart))

    async def post(handler: Any, kernel_id: str, action: str) -> None:
        shared = handler.kernel_manager
        if action == "restart" and (kernel_id not in shared or _ours(shared, kernel_id)):
            await guarded(handler, kernel_id)  # type: ignore[misc]
        else:
            await stock(handler, kernel_id, action)

    KernelActionHandler.post = post


def before_exit(app: Any, close: Callable[[], Awaitable[None]]) -> None:
    """EG shuts kernels down one at a time once its loop has stopped, and skips launches in flight."""
    stock, shared = app.shutdown, app.kernel_manager

    def shutdown() -> None:
        app.http_server.stop()
        try:
            asyncio.get_event_loop().run_until_complete(close())
        finally:
            for kernel_id in [each for each in shared._kernels if _ours(shared, each)]:
                del shared._kernels[kernel_id]  # kept for the next gateway, or still being deleted
            stock()

    app.shutdown = shutdown


def _not_loaded(kernel_id: str, why: str) -> Refused:
    return Refused(Refusal(f"Kernel {kernel_id} cannot be loaded: {why}.", 503))
