"""The ways to another user's work that a site has left open, each with what shuts it. docs/security.md has why."""

from collections.abc import Callable, Iterator, Mapping

from eg_proxies.cli.terminal import Finding
from eg_proxies.config.access import PROVE_NAMES
from eg_proxies.config.choices import CHOICES, HARMLESS
from eg_proxies.config.precedence import Origin, needing_our_manager, variable
from eg_proxies.config.tokens import ADMIN_TOKEN, SIGNING_KEY
from eg_proxies.launch.plan import Plan
from eg_proxies.specs.gateway_config import GatewayConfig

SHORTEST_KEY = 32  # characters, as RFC 7518 asks of a key for HS256
SHORTEST_TOKEN = 16


def open_doors(gateway: GatewayConfig, plans: Mapping[str, Plan], unmanaged: list[str]) -> list[Finding]:
    """`plans` and `unmanaged` are of the kernelspecs that can be started."""
    doors = [*_of_callers(gateway), *_of_gateway(gateway, unmanaged), *_of_kernelspecs(plans)]
    findings = [Finding("warning", f"security: {setting}", detail) for setting, detail in doors]
    return [*(findings or [Finding("ok", "security", "each user reaches their own kernels only")]), _shares(plans)]


def _of_callers(gateway: GatewayConfig) -> Iterator[tuple[str, str]]:
    operator = gateway.access
    key, is_trusting = operator.access.user_signing_key, operator.access.trust_clients
    if not key and is_trusting:
        why = "Every client is believed, and so can use any user's kernels and home."
        yield "trust_clients", f"{why} Unless one person or a front end is the only client, set {SIGNING_KEY}."
    elif not key:
        yield "user_signing_key", f"Usernames are unproven, so no kernels are listed. {PROVE_NAMES}"
    elif is_trusting:
        yield "trust_clients", f"It does nothing beside user_signing_key. Remove {variable('trust_clients')}."
    if key and len(key) < SHORTEST_KEY:
        yield "user_signing_key", "A user can guess so short a key from their own token. Use 32 random characters."
    elif key and operator.origin("user_signing_key") is Origin.CONFIG:
        yield "user_signing_key", f"Jupyter logs its traitlets config at debug level. Move the key to {SIGNING_KEY}."
    if token := operator.access.admin_token:
        if len(token) < SHORTEST_TOKEN or token == gateway.environ.get("EG_AUTH_TOKEN"):
            yield "admin_token", "It is short, or is the token that every client holds. Use 32 random characters."
        elif operator.origin("admin_token") is Origin.CONFIG:
            yield "admin_token", f"Jupyter logs its traitlets config at debug level. Move it to {ADMIN_TOKEN}."
    else:
        yield "admin_token", f"There is none, so nobody can suspend or stop kernels. Set {ADMIN_TOKEN}."
    if not (key or gateway.has_token):
        yield "auth_token", f"Whatever reaches the gateway's port is a client, kernels included. Set {SIGNING_KEY}."


def _of_gateway(gateway: GatewayConfig, unmanaged: list[str]) -> Iterator[tuple[str, str]]:
    if gateway.client_may_send("PYTHONPATH"):
        yield "client_envs", "Clients may send variables such as PYTHONPATH. Name only harmless ones in EG_CLIENT_ENVS."
    if unmanaged:
        what = f"Clients can start {', '.join(unmanaged)}, with no limits and ports that only a network policy shuts."
        yield "managed_only", f"{what} Run eg-proxies adopt on them, or set {variable('managed_only')}=true."
    if not gateway.names_our_manager:
        remedy = "Unless its command line does, run eg-proxies install or adopt here, and restart the gateway."
        yield (
            "kernel manager",
            f"The gateway's config does not name ours. {needing_our_manager(gateway.environ)} {remedy}",
        )


def _of_kernelspecs(plans: Mapping[str, Plan]) -> Iterator[tuple[str, str]]:
    if names := _where(plans, _free_choices):
        free = {choice for plan in plans.values() for choice in _free_choices(plan)}
        choices = ", ".join(choice for choice in CHOICES if choice in free)
        yield "client_may_choose", f"On {names}, a client may choose {choices}. Leave those out of client_may_choose."
    if names := _where(plans, lambda plan: plan.settings.kernel.service_account_token):
        why = "a cell holds its service account's token, and can use that account's rights on others' pods or the node."
        yield "service_account_token", f"On {names}, {why} Unset it, unless you have bounded those rights."


def _shares(plans: Mapping[str, Plan]) -> Finding:
    """How much one user may take is the site's own choice, and puts nobody's work at risk."""
    unset = {
        "max_memory_limit": lambda plan: _may_choose(plan, "memory") and not plan.policy.memory.ceiling,
        "max_cpu_limit": lambda plan: _may_choose(plan, "cpu") and not plan.policy.cpu.ceiling,
        "max_gpus": lambda plan: _may_choose(plan, "gpu") and plan.policy.max_gpus is None,
        "max_memory_per_user": lambda plan: not plan.settings.kernel.max_memory_per_user,
    }
    names = ", ".join(name for name, is_unset in unset.items() if _where(plans, is_unset))
    detail = f"to bound what one user takes on every kernelspec, set {names}" if names else "every ceiling is set"
    return Finding("ok", "ceilings", detail)


def _where(plans: Mapping[str, Plan], holds: Callable[[Plan], object]) -> str:
    return ", ".join(name for name, plan in plans.items() if holds(plan))


def _may_choose(plan: Plan, choice: str) -> bool:
    return choice in plan.settings.kernel.client_may_choose


def _free_choices(plan: Plan) -> list[str]:
    harmless = (*HARMLESS, *(() if plan.kind.is_spark else ["spark_options"]))
    return [choice for choice in plan.settings.kernel.client_may_choose if choice not in harmless]
