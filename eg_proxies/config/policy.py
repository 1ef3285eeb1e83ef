"""What one kernel may have and for how long: the settings, with its user's choices applied."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from eg_proxies.config.choices import may_choose
from eg_proxies.config.parsing.durations import duration_label, parse_duration
from eg_proxies.config.parsing.quantities import (
    LEAST_MEMORY,
    cpu_quantity,
    memory_quantity,
    memory_text,
    parse_cpu,
    parse_memory,
)
from eg_proxies.config.parsing.scalars import parse_count
from eg_proxies.config.precedence import Origin, Settings
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import read
from eg_proxies.model.errors import Refusal


@dataclass(frozen=True)
class ResourceLimits:
    """In bytes or millicores."""

    request: int | None = None
    limit: int | None = None
    ceiling: int | None = None
    ceiling_is_per_user: bool = False  # max_memory_per_user is lower than any ceiling for one kernel
    is_fixed: bool = False  # client_may_choose leaves it out


@dataclass(frozen=True)
class Policy:
    memory: ResourceLimits
    cpu: ResourceLimits
    idle_timeout: float | None  # None follows the gateway's culler, and 0 is never
    max_gpus: int | None = None


@dataclass(frozen=True)
class _Resource:
    name: str
    variable: str
    parse: Callable[[object], int]
    quantity: Callable[[int], str]  # for Kubernetes
    show: Callable[[int], str]  # for a person
    scale: int  # from the setting's unit to bytes or millicores
    least: int
    ceilings: tuple[str, ...]


@dataclass(frozen=True)
class _Given:
    name: str
    amount: int
    origin: Origin


_MEMORY = _Resource(
    "memory",
    "KERNEL_MEMORY",
    parse_memory,
    memory_quantity,
    memory_text,
    1,
    LEAST_MEMORY,
    ("max_memory_limit", "max_memory_per_user"),
)
_CPU = _Resource("cpu", "KERNEL_CPUS", parse_cpu, cpu_quantity, cpu_quantity, 1000, 1, ("max_cpu_limit",))


def decide(settings: Settings, env: Mapping[str, str], gateway_timeout: float = 0, *, spark: bool = False) -> Policy:
    """Spark spreads the ceiling over several pods, so there it is no default limit."""
    return Policy(
        memory=_limits(_MEMORY, settings, env, ceiling_is_default=not spark),
        cpu=_limits(_CPU, settings, env, ceiling_is_default=True),
        idle_timeout=_idle_timeout(settings.kernel, env, gateway_timeout),
        max_gpus=_gpu_ceiling(settings.kernel, env),
    )


def memory_ceiling_name(memory: ResourceLimits) -> str:
    """The setting that an operator would have to raise."""
    return "max_memory_per_user" if memory.ceiling_is_per_user else "max_memory_limit"


def policy_variables(policy: Policy) -> dict[str, str]:
    """The policy in canonical quantities, under EG's names and JupyterHub's."""
    env = {}
    for resource, limits in ((_MEMORY, policy.memory), (_CPU, policy.cpu)):
        if limits.request:
            env[resource.variable] = resource.quantity(limits.request)
        if limits.limit:
            env[f"{resource.variable}_LIMIT"] = resource.quantity(limits.limit)
    if policy.memory.limit:
        env["MEM_LIMIT"] = str(policy.memory.limit)
    if policy.cpu.limit:
        env["CPU_LIMIT"] = str(policy.cpu.limit / 1000)
    return env


def _limits(
    resource: _Resource, settings: Settings, env: Mapping[str, str], ceiling_is_default: bool
) -> ResourceLimits:
    """Two values from one source that disagree are refused. Otherwise the weaker source gives way."""

    def setting(name: str) -> _Given | None:
        value = settings.value(name)
        return _Given(name, round(value * resource.scale), settings.origin(name)) if value else None

    def chosen(name: str) -> _Given | None:
        amount = read(env, name, resource.parse)
        return _Given(name, amount, Origin.REQUEST) if amount else None

    def conflict(high: _Given, low: _Given) -> Refusal:
        above, bound = resource.show(high.amount), resource.show(low.amount)
        return Refusal(f"{high.name}={above} is above {low.name}={bound}. Ask for {bound} or less.")

    request = chosen(resource.variable) or setting(f"{resource.name}_request")
    limit = chosen(f"{resource.variable}_LIMIT") or setting(f"{resource.name}_limit")
    ceiling = min(filter(None, map(setting, resource.ceilings)), key=lambda given: given.amount, default=None)
    per_user = ceiling is not None and ceiling.name == "max_memory_per_user"

    for given in (limit, request):
        if given and ceiling and given.amount > ceiling.amount and given.origin in (Origin.REQUEST, ceiling.origin):
            raise conflict(given, ceiling)
    if request and limit and request.amount > limit.amount:
        if request.origin == limit.origin:
            raise conflict(request, limit)
        request = limit = min(request, limit, key=lambda given: given.origin)

    def capped(given: _Given | None) -> int | None:
        return min(given.amount, (ceiling or given).amount) if given else None

    is_fixed = not may_choose(settings.kernel.client_may_choose, resource.name)
    if ceiling and not limit and ceiling_is_default:
        # Kubernetes takes a missing request to equal the limit, which would reserve the whole ceiling.
        return ResourceLimits(capped(request) or resource.least, ceiling.amount, ceiling.amount, per_user, is_fixed)
    return ResourceLimits(capped(request), capped(limit), capped(ceiling), per_user, is_fixed)


def _gpu_ceiling(settings: KernelSettings, env: Mapping[str, str]) -> int | None:
    most = settings.max_gpus
    for name in ("KERNEL_GPUS", "KERNEL_GPUS_LIMIT"):
        if most is not None and (asked := read(env, name, parse_count) or 0) > most:
            raise Refusal(f"{name}={asked} is above max_gpus={most}. Ask for {f'{most} or fewer' if most else 'none'}.")
    return most


def _idle_timeout(settings: KernelSettings, env: Mapping[str, str], gateway_timeout: float) -> float | None:
    default, ceiling = settings.cull_idle_timeout, settings.max_cull_idle_timeout
    applies = (gateway_timeout if default is None else default) or math.inf
    most = applies if ceiling is None else ceiling or math.inf
    asked = read(env, "KERNEL_CULL_IDLE_TIMEOUT", parse_duration)
    if asked is None:
        return most if applies > most else default
    if (asked or math.inf) > most:
        wanted = f"{duration_label(asked)} ({asked:.10g} s)" if asked else "never"
        raise Refusal(
            f"KERNEL_CULL_IDLE_TIMEOUT of {wanted} is above max_cull_idle_timeout, "
            f"{duration_label(most)} ({most:.10g} s). Ask for that or less."
        )
    return asked
