"""Stands before every start on the gateway, whatever its process proxy.

A start runs under its caller's name, and gets only the variables that its client may choose and those that the gateway
passes on. A kernelspec is neither listed nor started if it is off the allowed list, or if its kernel would run under
the gateway's own account, beside its secrets and everyone's saves. `gate.py` has said who the caller is.

With `class_name` alone we are loaded inside a start. It, and any that began before it, meet `check_if_missed`.
"""

import asyncio
import gc
import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from logging import Logger
from pathlib import Path
from typing import Any
from weakref import WeakSet

from enterprise_gateway.services.kernels.remotemanager import RemoteKernelManager, import_item
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, NoSuchKernel

from eg_proxies.config.access import Action, Caller, Role, believes_names, decide
from eg_proxies.config.choices import allowed_part
from eg_proxies.config.precedence import KUBERNETES, resolve, traitlets_values
from eg_proxies.config.tokens import CREDENTIALS
from eg_proxies.config.variables import checked, without_case_variants
from eg_proxies.gateway.errors import Refused
from eg_proxies.gateway.gate import Gate
from eg_proxies.gateway.kernelspecs import is_allowed
from eg_proxies.gateway.owners import CALLER
from eg_proxies.gateway.planning import inherited_variables
from eg_proxies.launch.plan import check_evaluated
from eg_proxies.launch.usernames import check_proven
from eg_proxies.manifests.templates import find_template
from eg_proxies.model.errors import Failure, Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import LOCAL_CLASSES, OUR_CLASSES, proxy_stanza
from eg_proxies.telemetry.metrics import Metrics

_CHECKED = ContextVar("eg_proxies_start_checked", default=False)
_ID = re.compile(r"[0-9a-f-]{36}")  # EG refuses any other, which must not become a session's path meanwhile
_AS_DEFAULT = " It is the default for a start that names none, which an operator sets in EG_DEFAULT_KERNEL_NAME."
_PICK = "Pick one from the list of kernels."


class _Proxy(Enum):
    OURS = auto()
    REMOTE = auto()  # another, whose kernels run away from the gateway
    LOCAL = auto()
    BROKEN = auto()  # it cannot be imported, so its start will fail and say why


class _MissingKernelspec(Refused, NoSuchKernel):
    """The route for kernels sends it as it is, and the route for sessions still knows it as Jupyter's own error."""


class AccessGuard:
    def __init__(self, app: Any, gate: Gate) -> None:
        self._app = app
        self._gate = gate
        self._settings = gate.access.settings
        self._proxies = dict.fromkeys(OUR_CLASSES, _Proxy.OURS) | dict.fromkeys(LOCAL_CLASSES, _Proxy.LOCAL)
        self._missed: WeakSet[Any] = WeakSet()  # the kernel managers of the starts that began before we were loaded
        self._missed_caller: Caller | None = None
        self.believes_names = believes_names(self._settings)

    def install(self, log: Logger, metrics: Metrics, on_refused: Callable[[str, object, Refusal], None]) -> None:
        """`on_refused` gets the kernelspec's name and the start's variables."""
        shared, cache = self._app.kernel_manager, self._app.kernel_spec_cache
        if isinstance(shared.start_kernel, partial):
            shared.start_kernel = shared.start_kernel.func
            # EG keeps no list of the managers that are starting.
            self._missed.update(each for each in gc.get_objects() if issubclass(type(each), RemoteKernelManager))
        if shared.pending_requests.get_counts("")[0]:
            self._missed_caller = self._gate.caller_of_starts_under_way()
        stock_start, stock_get, stock_list = shared.start_kernel, cache.get_kernel_spec, cache.get_all_specs

        async def start_kernel(*arguments: Any, **options: Any) -> Any:
            name = options.get("kernel_name")
            name = shared.default_kernel_name if name is None else str(name)
            # With no `env`, jupyter_client would hand on the gateway's whole environment.
            env = dict(options["env"]) if "env" in options else inherited_variables(self._app)
            try:
                self._name_user(env, CALLER.get(None))
                env = await self._checked(name, env)
            except Refusal as refusal:
                metrics.launch_failures.labels(refusal.reason.value).inc()
                log.warning("eg-proxies refused a start: %r", str(refusal))
                on_refused(name, env, refusal)
                raise Refused(refusal) from None
            _CHECKED.set(True)
            try:
                return await stock_start(*arguments, **options | {"env": env})
            finally:
                _CHECKED.set(False)

        async def get_kernel_spec(name: str) -> Any:
            spec = await stock_get(name)
            if await self._why_not_offered(name, spec.to_dict()):
                raise NoSuchKernel(name)
            return spec

        async def get_all_specs() -> dict[str, Json]:
            listed = await stock_list()
            return {name: item for name, item in listed.items() if not await self._why_not_offered(name, item["spec"])}

        shared.start_kernel = start_kernel
        cache.get_kernel_spec, cache.get_all_specs = get_kernel_spec, get_all_specs

    def check_if_missed(self, manager: Any, env: dict[str, str] | None) -> None:
        """Check a start that was past `start_kernel` when we were loaded. Raises a Refusal."""
        if _CHECKED.get():
            return
        # Variables that were lent are the very object that the lender was launched with.
        if env and any((each._launch_args or {}).get("env") is env for each in self._missed if each is not manager):
            raise Refusal(
                "The start has no env, and overlapped another user's start, whose variables it would have got. "
                'Send it again, with "env" in its body.'
            )
        self._name_user(env if env is not None else {}, self._missed_caller if env is not None else None)
        if not is_allowed(self._app, manager.kernel_name):
            raise Refusal(_not_allowed(manager.kernel_name), 403, Failure.REFUSED)

    def _name_user(self, env: dict[str, str], caller: Caller | None) -> None:
        """Change `env` itself, which Enterprise Gateway goes on to log, store and pass on."""
        for name in CREDENTIALS:
            env.pop(name, None)
        self._settings.checked()
        if caller is None and self._settings.access.user_signing_key:
            raise Refusal("eg-proxies was loaded during this start, too late to tell whose it is. Send it again.", 503)
        if caller and (refusal := decide(caller, Action.ENTER)):
            raise refusal
        if caller and caller.role is Role.USER:
            env["KERNEL_USERNAME"] = caller.name

    async def _checked(self, name: str, env: dict[str, str]) -> dict[str, str]:
        """The variables that the start goes on with. Raises a Refusal."""
        as_default = _AS_DEFAULT if name == self._app.kernel_manager.default_kernel_name else ""
        try:
            spec = self._app.kernel_spec_manager.get_kernel_spec(NATIVE_KERNEL_NAME if name == "python" else name)
        except NoSuchKernel:
            why = f"Kernelspec {quoted(name)} is not installed. {_PICK}{as_default}"
            raise _MissingKernelspec(Refusal(why, 404, Failure.REFUSED)) from None
        document = spec.to_dict()
        if why := await self._why_not_offered(name, document):
            raise Refusal(why + as_default, 403, Failure.REFUSED)
        if (wanted := env.get("KERNEL_ID", "")) and _ID.fullmatch(wanted) and await self._is_taken(wanted):
            raise Refusal(f"KERNEL_ID={wanted} is in use. Start without it.", 409, Failure.REFUSED)
        if await self._proxy_of(document) is _Proxy.OURS:  # whose planner makes the checks below, at each launch
            return env

        config = proxy_stanza(document).get("config", {})
        settings = resolve(config, traitlets_values(self._app.config), os.environ).kernel
        env = checked(allowed_part(env, settings.client_may_choose, inherited_variables(self._app)))
        check_evaluated(env, spec.env, spec.language)
        if not self.believes_names:
            check_proven(None, spec.env, find_template(Path(spec.resource_dir)))
        return without_case_variants(env)

    async def _is_taken(self, kernel_id: str) -> bool:
        """EG knows only the kernels that it has loaded, and would write over another's stored session."""
        return await self._gate.owners.find(kernel_id) is not None

    async def _why_not_offered(self, name: str, document: Json) -> str:
        proxy = await self._proxy_of(document)
        if proxy is _Proxy.LOCAL:
            why = "would run under the gateway's own account, beside its secrets and other users' data"
            return f"Kernelspec {quoted(name)} is not offered here, because it {why}. {_PICK}"
        if not is_allowed(self._app, name):
            return _not_allowed(name)
        if self._settings.access.managed_only and proxy is not _Proxy.OURS:
            return f"Kernelspec {quoted(name)} is not offered here (managed_only). {_PICK}"
        return ""

    async def _proxy_of(self, document: Json) -> _Proxy:
        """A stanza that names no class as text counts as local, since EG would run that kernel itself."""
        stanza = document.get("metadata", {}).get("process_proxy")
        named = stanza.get("class_name") if isinstance(stanza, dict) else None
        class_name = named if isinstance(named, str) else ""
        if class_name not in self._proxies:
            proxy = await asyncio.to_thread(_imported, class_name)
            if proxy is _Proxy.BROKEN:
                return proxy
            self._proxies[class_name] = proxy
        return self._proxies[class_name]


def _imported(class_name: str) -> _Proxy:
    try:
        bases = {f"{base.__module__}.{base.__name__}" for base in import_item(class_name).__mro__}
    except Refused:  # it names a path of ours that does not exist, as its start will say
        return _Proxy.OURS
    except Exception:  # a site's module may raise anything as it loads
        return _Proxy.BROKEN
    if any(base.startswith("eg_proxies.") and base.endswith(f".{KUBERNETES}") for base in bases):
        return _Proxy.OURS
    return _Proxy.LOCAL if bases & set(LOCAL_CLASSES) else _Proxy.REMOTE


def _not_allowed(name: str) -> str:
    return f"Kernelspec {quoted(name)} is not offered here, since it is not on the gateway's allowed list. {_PICK}"
