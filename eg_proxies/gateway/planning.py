"""Turns what EG hands a proxy into a plan, with EG's own checks and the variables that EG's launchers expect."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from enterprise_gateway.services.kernels import remotemanager
from enterprise_gateway.services.processproxies import container, processproxy

from eg_proxies.config.parsing.names import check_name
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.policy import Policy, decide, policy_variables
from eg_proxies.config.precedence import Resolution
from eg_proxies.config.variables import (
    LAUNCH_SCRIPTS,
    VOLUME_LISTS,
    checked,
    launch_timeout,
    literal,
    read,
    without_gateway,
)
from eg_proxies.gateway.config import Site
from eg_proxies.gateway.errors import as_refusal
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.shell import check_evaluated
from eg_proxies.manifests import spark
from eg_proxies.manifests.names import fresh_name
from eg_proxies.manifests.templates import find_template
from eg_proxies.sessions.record import KernelRecord


def plan_launch(
    proxy: Any,
    resolution: Resolution,
    site: Site,
    command: list[str],
    given: dict[str, str],
    stored: KernelRecord | None,
) -> Plan:
    """`stored` is None at a kernel's first start."""
    afresh = partial(plan_launch, proxy, resolution, site, command, given)
    manager = proxy.kernel_manager
    spec, request = manager.kernel_spec, checked(manager._launch_args.get("env", {}))
    if "env" not in manager._launch_args:
        given = without_gateway(given, os.environ, [*manager.inherited_envs, *spec.env])
    blank = manager._launch_args.get("env", {}).keys() - request.keys()
    env = checked(given | {name: spec.env[name] for name in blank if name in spec.env})
    _apply_gateway_rules(proxy, env)
    check_evaluated(request, spec.env, spec.language)
    for name in VOLUME_LISTS:
        read(env, name, parse_objects)

    named = env.get("KERNEL_NAMESPACE") or (site.namespace if site.shares_namespace else "")
    env["KERNEL_POD_NAME"] = fresh_name(env)
    env["KERNEL_NAMESPACE"] = (
        stored.namespace if stored else check_name("KERNEL_NAMESPACE", named or env["KERNEL_POD_NAME"])
    )
    account = env.setdefault("KERNEL_SERVICE_ACCOUNT_NAME", site.service_account)
    check_name("KERNEL_SERVICE_ACCOUNT_NAME", account, dots=True)

    submits, operator = bool(command) and spark.is_spark(spec.env), hasattr(proxy, "plural")
    policy = decide(proxy, resolution, env, manager.cull_idle_timeout, spark=submits or operator)
    env |= policy_variables(policy)
    if submits or (operator and not command):
        spark.check_ceiling(env, policy)
    if operator:
        env |= _operator_variables(proxy, env["KERNEL_POD_NAME"])
    return Plan(
        settings=proxy,
        policy=policy,
        timeout=launch_timeout(env, remotemanager.default_kernel_launch_timeout),
        request=request,
        env=_for_script(command, env, request, policy, submits) if command else _launcher_variables(manager) | env,
        user=env["KERNEL_USERNAME"],
        owns_namespace=stored.owns_namespace if stored else not named,
        command=command,
        template=find_template(Path(spec.resource_dir)),
        operator=operator,
        afresh=afresh,
    )


def _apply_gateway_rules(proxy: Any, env: dict[str, str]) -> None:
    """What the stock `launch_process` does, but for its debug line that shows every variable."""
    with as_refusal():
        proxy._enforce_authorization(env=env)
        proxy._enforce_prohibited_ids(env=env)
        proxy._determine_kernel_images(env=env)
    for name in (*processproxy.env_pop_list, *(() if container.mirror_working_dirs else ["KERNEL_WORKING_DIR"])):
        env.pop(name, None)
    env.setdefault("KERNEL_LANGUAGE", proxy.kernel_manager.kernel_spec.language.lower() or "unknown-kernel-language")
    env |= {
        "KERNEL_ID": proxy.kernel_id,
        "KERNEL_IMAGE": proxy.kernel_image.strip(),
        "KERNEL_EXECUTOR_IMAGE": proxy.kernel_executor_image.strip(),
        "EG_MIN_PORT_RANGE_SIZE": str(processproxy.min_port_range_size),
        "EG_MAX_PORT_RANGE_RETRIES": str(processproxy.max_port_range_retries),
    }


def _launcher_variables(manager: Any) -> dict[str, str]:
    """What EG's launch script would add."""
    return {
        "KERNEL_NAME": manager.kernel_name,
        "KERNEL_SPARK_CONTEXT_INIT_MODE": "none",
        "PORT_RANGE": manager.port_range,
        "PUBLIC_KEY": manager.public_key,
        "RESPONSE_ADDRESS": manager.response_address,
    }


def _operator_variables(proxy: Any, name: str) -> dict[str, str]:
    return {
        "KERNEL_RESOURCE_NAME": name,
        "KERNEL_CRD_GROUP": proxy.group,
        "KERNEL_CRD_VERSION": proxy.version,
        "KERNEL_CRD_PLURAL": proxy.plural,
    }


def _for_script(
    command: list[str], env: dict[str, str], request: dict[str, str], policy: Policy, submits: bool
) -> dict[str, str]:
    if submits or any(word.endswith(LAUNCH_SCRIPTS) for word in command):
        texts = request.keys() & env.keys() - {*VOLUME_LISTS, "KERNEL_WORKING_DIR"}
        env = env | {name: literal(env[name]) for name in texts if env[name] == request[name]}
    if submits:
        env = spark.script_variables(env, policy)
    return env | {
        name: value for name, value in os.environ.items() if name.startswith(("KUBERNETES_SERVICE", "KUBECONFIG"))
    }
