"""Gives the planner what EG has handed a proxy, with EG's own checks and the variables that its launchers expect.

It also repairs how EG begins a start, and what EG leaves after one that fails.
"""

import getpass
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from enterprise_gateway.services.kernels import remotemanager
from enterprise_gateway.services.processproxies import container, k8s, processproxy
from enterprise_gateway.services.processproxies.crd import CustomResourceProcessProxy
from jupyter_client.localinterfaces import public_ips

from eg_proxies.config.precedence import Origin
from eg_proxies.config.variables import without_gateway
from eg_proxies.gateway.errors import as_refusal
from eg_proxies.launch.placement import Placement
from eg_proxies.launch.plan import GatewayRules, Kernelspec, Plan, StartRequest, plan_launch
from eg_proxies.manifests.templates import find_template

_TIMEOUT = "KERNEL_LAUNCH_TIMEOUT"


def plan_for(proxy: Any, command: list[str], env: dict[str, str], placement: Placement | None) -> Plan:
    if proxy.start_refusal:
        raise proxy.start_refusal
    manager = proxy.kernel_manager
    spec, sent = manager.kernel_spec, manager._launch_args.get("env")
    if sent is None:
        env = without_gateway(env, os.environ, [*manager.inherited_envs, *spec.env])
    settings, guard = proxy.apply_overrides(env), proxy.guard
    if not guard and settings.origin("client_may_choose") is Origin.DEFAULT:  # a program with the cluster's own rights
        settings = settings.overridden({"client_may_choose": "all"}, "the library")
    kernelspec = Kernelspec(
        name=manager.kernel_name,
        language=spec.language,
        env=spec.env,
        command=command,
        template=find_template(Path(spec.resource_dir)),
        uses_operator=isinstance(proxy, CustomResourceProcessProxy),
        settings=settings,
    )
    rules = GatewayRules(
        apply=partial(_apply_stock_rules, proxy),
        shared_namespace=k8s.enterprise_gateway_namespace if k8s.share_gateway_namespace else "",
        service_account=k8s.default_kernel_service_account_name,
        cull_idle_timeout=manager.cull_idle_timeout,
        launch_timeout=remotemanager.default_kernel_launch_timeout,
        callback_env={
            "PORT_RANGE": manager.port_range,
            "PUBLIC_KEY": manager.public_key,
            "RESPONSE_ADDRESS": manager.response_address,
        },
        script_env={
            key: value for key, value in os.environ.items() if key.startswith(("KUBERNETES_SERVICE", "KUBECONFIG"))
        },
        gateway_namespace=k8s.enterprise_gateway_namespace,
        gateway_user=_own_name() if manager.kernel_session_manager else "",
        believes_names=not guard or guard.believes_names,
        inherited=inherited_variables(manager),
        addresses=public_ips(),
    )
    return plan_launch(kernelspec, StartRequest(proxy.kernel_id, sent or {}, env), rules, placement)


def inherited_variables(manager: Any) -> dict[str, str]:
    """The gateway's own, which EG adds to every start's."""
    return {name: os.environ[name] for name in manager.inherited_envs or () if name in os.environ}


def relaunch_arguments(manager: Any) -> tuple[list[str], dict[str, Any]]:
    """What `launch_process` gets at a restart: as at the first start, the request's variables over the kernelspec's."""
    manager._capture_user_overrides(**manager._launch_args)
    return launch_arguments(manager, manager._launch_args)


def launch_arguments(manager: Any, arguments: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    command, options = manager.pre_start_kernel(**arguments)
    env = options["env"] | manager.user_overrides | {"KERNEL_GATEWAY": "1"}
    return command, options | {"env": {key: env[key] for key in env if key not in ("EG_AUTH_TOKEN", "KG_AUTH_TOKEN")}}


@cache
def _own_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # OpenShift assigns a UID that has no name
        return ""


def _apply_stock_rules(proxy: Any, env: dict[str, str]) -> dict[str, str]:
    """What the stock `launch_process` does, but for its debug line that shows every variable."""
    env = dict(env)
    with as_refusal():
        proxy._enforce_authorization(env=env)
        proxy._enforce_prohibited_ids(env=env)
        proxy._determine_kernel_images(env=env)
    for name in (*processproxy.env_pop_list, *(() if container.mirror_working_dirs else ["KERNEL_WORKING_DIR"])):
        env.pop(name, None)
    if isinstance(proxy, CustomResourceProcessProxy):
        env |= {"KERNEL_CRD_GROUP": proxy.group, "KERNEL_CRD_VERSION": proxy.version, "KERNEL_CRD_PLURAL": proxy.plural}
    return env | {
        "KERNEL_IMAGE": proxy.kernel_image.strip(),
        "KERNEL_EXECUTOR_IMAGE": proxy.kernel_executor_image.strip(),
        "EG_MIN_PORT_RANGE_SIZE": str(processproxy.min_port_range_size),
        "EG_MAX_PORT_RANGE_RETRIES": str(processproxy.max_port_range_retries),
    }


def before_capturing_overrides(manager: Any, check: Callable[[Any], None]) -> None:
    """`check` gets the request's `env` itself. EG would read the timeout with a bare float(), and fail unexplained."""

    def capture(**arguments: Any) -> None:
        check(arguments.get("env"))
        env = dict(arguments.get("env", {}))
        timeout = env.pop(_TIMEOUT, None)
        type(manager)._capture_user_overrides(manager, env=env)
        if timeout is not None:
            manager.user_overrides[_TIMEOUT] = timeout

    manager._capture_user_overrides = capture


def forget_start(manager: Any, has_namesake: bool) -> None:
    """EG keeps a failed start for ever. Another start with the same KERNEL_ID shares its entry."""
    if hasattr(manager.parent, "_starting_kernels") and not has_namesake:
        manager.parent._starting_kernels.pop(manager.kernel_id, None)
    unlink(manager)


def unlink(manager: Any) -> None:
    """The application's settings are linked to every kernel manager, which keeps each one in memory."""
    while getattr(manager, "_links", None):
        manager._links.pop().unlink()
