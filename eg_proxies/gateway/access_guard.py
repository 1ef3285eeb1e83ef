"""Applies `user_signing_key` and `managed_only` to every start on the gateway, whatever its process proxy."""

import asyncio
import os
from collections.abc import Callable
from contextvars import ContextVar
from logging import Logger
from typing import Any

from enterprise_gateway.services.kernels.remotemanager import import_item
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


class AccessGuard:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._settings = resolve_access(traitlets_values(app.config), os.environ)

    def install(self, log: Logger, metrics: Metrics, on_refused: Callable[[str, object, Refusal], None]) -> None:
        """`on_refused` gets the kernelspec's name and the start's variables."""
        shared, cache = self._app.kernel_manager, self._app.kernel_spec_cache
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
        """With `class_name` alone we are loaded inside a start, which is then past the point where we check."""
        if not _CHECKED.get():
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
    except Exception:  # a site's module may raise anything as it loads
        return False
    return any(base.__name__ == KUBERNETES and base.__module__.startswith("eg_proxies.") for base in bases)


def _not_offered(name: str) -> Refusal:
    message = f"Kernelspec {quoted(name)} is not offered here (managed_only). Pick one from the list of kernels."
    return Refusal(message, 403, Failure.REFUSED)
