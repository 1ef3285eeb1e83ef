"""Stands before every start on the gateway, whatever its process proxy.

It applies `user_signing_key` and `managed_only`, and keeps a start from running with another request's variables.
EG passes a request's `env` by binding it onto the shared kernel manager for as long as the start lasts, and for good
if starts overlap. A request with no `env` then inherits it, and runs as that other user.

With `class_name` alone we are loaded inside a start. It, and any that began before it, meet `check_if_missed`.
"""

import asyncio
import gc
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from logging import Logger
from typing import Any
from weakref import WeakSet

from enterprise_gateway.services.kernels.handlers import MainKernelHandler
from enterprise_gateway.services.kernels.remotemanager import RemoteKernelManager, import_item
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, NoSuchKernel

from eg_proxies.config.precedence import KUBERNETES, resolve_access, traitlets_values
from eg_proxies.config.signatures import CREDENTIALS, check_signature
from eg_proxies.gateway.errors import Refused
from eg_proxies.gateway.kernelspecs import is_allowed
from eg_proxies.model.errors import Failure, Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import OUR_CLASSES, is_stock, proxy_stanza
from eg_proxies.telemetry.metrics import Metrics

_CHECKED = ContextVar("eg_proxies_start_checked", default=False)


class _RequestsOwn:
    """The shared kernel manager as one request sees it. What EG binds on this stays with that request."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)


def _kernel_manager(handler: Any) -> Any:
    return vars(handler).setdefault("_eg_proxies_manager", _RequestsOwn(handler.settings["kernel_manager"]))


class _MissingKernelspec(Refused, NoSuchKernel):
    """The route for kernels sends it as it is, and the route for sessions still knows it as Jupyter's own error."""


class AccessGuard:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._settings = resolve_access(traitlets_values(app.config), os.environ)
        self._missed: WeakSet[Any] = WeakSet()  # the kernel managers of the starts that began before we were loaded

    def install(self, log: Logger, metrics: Metrics, on_refused: Callable[[str, object, Refusal], None]) -> None:
        """`on_refused` gets the kernelspec's name and the start's variables."""
        shared, cache = self._app.kernel_manager, self._app.kernel_spec_cache
        MainKernelHandler.kernel_manager = property(_kernel_manager)
        if isinstance(shared.start_kernel, partial):
            shared.start_kernel = shared.start_kernel.func
            # EG keeps no list of the managers that are starting.
            self._missed.update(each for each in gc.get_objects() if issubclass(type(each), RemoteKernelManager))
        stock_start, stock_get, stock_list = shared.start_kernel, cache.get_kernel_spec, cache.get_all_specs

        async def start_kernel(*arguments: Any, **options: Any) -> Any:
            name = options.get("kernel_name")
            name = shared.default_kernel_name if name is None else str(name)
            try:
                self._check_user(options.get("env"))
                if self._settings.access.managed_only and not await self._may_start(name):
                    raise _not_offered(name)
            except Refusal as refusal:
                metrics.launch_failures.labels(refusal.reason.value).inc()
                log.warning("eg-proxies refused a start: %r", str(refusal))
                on_refused(name, options.get("env"), refusal)
                raise Refused(refusal) from None
            _CHECKED.set(True)
            try:
                return await stock_start(*arguments, **options)
            except NoSuchKernel:
                raise _MissingKernelspec(_not_installed(name, name == shared.default_kernel_name)) from None
            finally:
                _CHECKED.set(False)

        async def get_kernel_spec(name: str) -> Any:
            spec = await stock_get(name)
            if not await self._is_offered(name, spec.to_dict()):
                raise NoSuchKernel(name)
            return spec

        async def get_all_specs() -> dict[str, Json]:
            listed = await stock_list()
            return {name: item for name, item in listed.items() if await self._is_offered(name, item["spec"])}

        shared.start_kernel = start_kernel
        if self._settings.access.managed_only:
            cache.get_kernel_spec, cache.get_all_specs = get_kernel_spec, get_all_specs

    def check_if_missed(self, manager: Any, env: object) -> None:
        """Check a start that was past `start_kernel` when we were loaded. Raises a Refusal."""
        if _CHECKED.get():
            return
        # Variables that were lent are the very object that the lender was launched with.
        if env and any((each._launch_args or {}).get("env") is env for each in self._missed if each is not manager):
            raise Refusal(
                "The start has no env, and overlapped another user's start, whose variables it would have got. "
                'Send it again, with "env" in its body.'
            )
        self._check_user(env)
        if self._settings.access.managed_only and not is_allowed(self._app, manager.kernel_name):
            raise _not_offered(manager.kernel_name)

    def _check_user(self, env: object) -> None:
        """The credentials are taken out of `env` itself, which Enterprise Gateway goes on to log, store and pass on."""
        env = env if isinstance(env, dict) else {}
        try:
            if key := self._settings.checked().access.user_signing_key:
                check_signature(env, key)
        finally:
            for name in CREDENTIALS:
                env.pop(name, None)

    async def _may_start(self, name: str) -> bool:
        name = NATIVE_KERNEL_NAME if name == "python" else name  # as jupyter_client reads it
        try:
            document = self._app.kernel_spec_manager.get_kernel_spec(name).to_dict()
        except Exception:  # it is not installed, or reading its kernel.json has raised, which may be anything
            return False
        return await self._is_offered(name, document)

    async def _is_offered(self, name: str, document: Json) -> bool:
        try:
            class_name = proxy_stanza(document).get("class_name", "")
        except Refusal:
            return False
        if not is_allowed(self._app, name) or is_stock(class_name):
            return False
        return class_name in OUR_CLASSES or await asyncio.to_thread(_extends_ours, class_name)


def _extends_ours(class_name: str) -> bool:
    try:
        bases = import_item(class_name).__mro__
    except Refused:  # it names a path of ours that does not exist, as its start will say
        return True
    except Exception:  # a site's module may raise anything as it loads
        return False
    return any(base.__name__ == KUBERNETES and base.__module__.startswith("eg_proxies.") for base in bases)


def _not_installed(name: str, is_default: bool) -> Refusal:
    message = f"Kernelspec {quoted(name)} is not installed. Pick one from the list of kernels."
    if is_default:
        message += " It is the default for a start that names none, which an operator sets in EG_DEFAULT_KERNEL_NAME."
    return Refusal(message, 404, Failure.REFUSED)


def _not_offered(name: str) -> Refusal:
    message = f"Kernelspec {quoted(name)} is not offered here (managed_only). Pick one from the list of kernels."
    return Refusal(message, 403, Failure.REFUSED)
