"""The ways round the operator's limits that are open, each with the setting that shuts it. docs/security.md has why."""

from collections.abc import Callable, Iterator, Mapping

from eg_proxies.cli.terminal import Finding
from eg_proxies.config.choices import CHOICES, may_choose
from eg_proxies.config.precedence import KUBERNETES, Origin, needing_our_manager, variable
from eg_proxies.config.signatures import ADMIN_TOKEN
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.specs.gateway_config import GatewayConfig

SHORTEST_KEY = 16
_CEILINGS = {"memory": "max_memory_limit", "cpu": "max_cpu_limit", "gpu": "max_gpus"}


def open_doors(gateway: GatewayConfig, plans: Mapping[str, Plan], unmanaged: list[str]) -> list[Finding]:
    """`plans` and `unmanaged` are of the kernelspecs that can be started."""
    doors = [*_of_gateway(gateway, plans, unmanaged), *_of_kernelspecs(plans)]
    findings = [Finding("warning", f"security: {setting}", detail) for setting, detail in doors]
    return findings or [Finding("ok", "security", "all the guardrails are on")]


def _of_gateway(gateway: GatewayConfig, plans: Mapping[str, Plan], unmanaged: list[str]) -> Iterator[tuple[str, str]]:
    operator = gateway.settings_for(KUBERNETES, {})
    key, key_variable = operator.access.user_signing_key, variable("user_signing_key")
    if not key:
        has_homes = any(plan.home for plan in plans.values())
        gain = "read and change any user's home" if has_homes else "start kernels under any name"
        yield "user_signing_key", f"Usernames are not signed, so every client can {gain}. Set {key_variable}."
    elif len(key) < SHORTEST_KEY:
        yield "user_signing_key", "A user can guess so short a key from their own signature. Use 32 random characters."
    elif operator.origin("user_signing_key") is Origin.CONFIG:
        yield "user_signing_key", f"Jupyter logs its traitlets config at debug level. Move the key to {key_variable}."
    if token := operator.access.admin_token:
        if len(token) < SHORTEST_KEY or token == gateway.environ.get("EG_AUTH_TOKEN"):
            yield "admin_token", "It is short, or is the token that every client holds. Use 32 random characters."
        elif operator.origin("admin_token") is Origin.CONFIG:
            yield "admin_token", f"Jupyter logs its traitlets config at debug level. Move it to {ADMIN_TOKEN}."
    if gateway.lists_kernels is not False:
        who = "Every client" if gateway.lists_kernels else "On the stock image, every client"
        yield "list_kernels", f"{who} can list all kernels, and use any of them by its id. Set EG_LIST_KERNELS=False."
    if not gateway.has_token:
        yield "auth_token", "Whatever reaches the gateway's port is a client, kernels included. Set authToken in helm."
    if gateway.client_may_send("PYTHONPATH"):
        yield "client_envs", "Clients may send variables such as PYTHONPATH. Name only harmless ones in EG_CLIENT_ENVS."
    hidden = [name for name in plans if not gateway.allows(name)]
    if not operator.access.managed_only and (unmanaged or hidden):
        what = f"Clients can start {', '.join(unmanaged + hidden)}, though unlisted or outside our limits."
        yield "managed_only", f"{what} Set {variable('managed_only')}=true."
    if not gateway.names_our_manager and (losses := needing_our_manager(operator, gateway.environ)):
        remedy = "Unless its command line does, set kernel_manager_class to eg_proxies.ManagedMappingKernelManager."
        yield "kernel manager", f"The gateway's config does not name ours. {losses} {remedy}"


def _of_kernelspecs(plans: Mapping[str, Plan]) -> Iterator[tuple[str, str]]:
    def where(is_open: Callable[[Plan], object]) -> str:
        return ", ".join(name for name, plan in plans.items() if is_open(plan))

    if names := where(_free_choices):
        free = {choice for plan in plans.values() for choice in _free_choices(plan)}
        choices = ", ".join(choice for choice in CHOICES if choice in free)
        yield "client_may_choose", f"On {names}, a client may choose {choices}. Leave those out of client_may_choose."
    for choice, ceiling in _CEILINGS.items():
        if names := ", ".join(name for name, plan in plans.items() if _is_unbounded(plan, choice)):
            remedy = f"Set {ceiling}, or leave {choice} out of client_may_choose."
            yield ceiling, f"On {names}, a client may choose any {choice}. {remedy}"
    if names := where(lambda plan: not plan.settings.kernel.max_memory_per_user):
        yield "max_memory_per_user", f"On {names}, a user can get any memory by starting more kernels. Set this limit."
    token = "a cell holds its service account's token, and with the chart's role can create pods of any size."
    if names := where(lambda plan: plan.kind is LaunchKind.POD and plan.settings.kernel.service_account_token):
        yield "service_account_token", f"On {names}, {token} Set {variable('service_account_token')}=false."
    if names := where(lambda plan: plan.kind is not LaunchKind.POD):
        yield "launch script or Spark", f"On {names}, {token} Put a ResourceQuota on its namespace."


def _choices(plan: Plan) -> list[str]:
    return [choice for choice in CHOICES if may_choose(plan.settings.kernel.client_may_choose, choice)]


def _free_choices(plan: Plan) -> list[str]:
    """Those that no ceiling can bound. The idle timeout is its own ceiling, and a pod's name gives nothing away."""
    harmless = (*_CEILINGS, "idle_timeout", "pod_name", *(() if plan.kind.is_spark else ["spark_options"]))
    return [choice for choice in _choices(plan) if choice not in harmless]


def _is_unbounded(plan: Plan, choice: str) -> bool:
    policy = plan.policy
    bounded = {
        "memory": policy.memory.ceiling,
        "cpu": policy.cpu.ceiling,
        "gpu": policy.max_gpus is not None,
    }
    return choice in _choices(plan) and not bounded[choice]
