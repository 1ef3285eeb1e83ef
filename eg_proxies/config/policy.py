"""What one kernel may have and for how long: the settings, with its user's choices applied."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from eg_proxies.config.kinds import ON_STATE_LOSS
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
    is_fixed: bool = False  # client_may_choose leaves it out, or Spark's options decide it
    at_start: tuple[int | None, int | None] | None = None  # the request and the limit, if they have changed since


@dataclass(frozen=True)
class Policy:
    memory: ResourceLimits
    cpu: ResourceLimits
    idle_timeout: float | None  # None follows the gateway's culler, and 0 is never
    max_gpus: int | None = None
    fails_on_loss: bool = False


@dataclass(frozen=True)
class Adjustments:
    """What `%kernel` or `memory_growth` has changed since the start. It holds for every later pod."""

    memory_limit: int | None = None
    idle_timeout: float | None = None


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
    memory = _limits(_MEMORY, settings, env, ceiling_is_default=not spark)
    on_loss = read(env, "KERNEL_ON_STATE_LOSS", ON_STATE_LOSS.parse) or settings.kernel.on_state_loss
    return Policy(
        memory=replace(memory, is_fixed=memory.is_fixed or spark),
        cpu=_limits(_CPU, settings, env, ceiling_is_default=True),
        idle_timeout=_idle_timeout(settings.kernel, env, gateway_timeout),
        max_gpus=_gpu_ceiling(settings.kernel, env),
        fails_on_loss=on_loss == "fail",
    )


def adjusted(policy: Policy, adjustments: Adjustments, settings: Settings, gateway_timeout: float) -> Policy:
    """A ceiling that has been lowered since cuts an adjustment down, and does not refuse the kernel its pod."""
    if adjustments.memory_limit:
        policy = replace(policy, memory=with_limit(policy.memory, adjustments.memory_limit, settings))
    if (asked := adjustments.idle_timeout) is not None:
        most = idle_ceiling(settings.kernel, gateway_timeout)
        policy = replace(policy, idle_timeout=most if (asked or math.inf) > most else asked)
    return policy


def with_limit(memory: ResourceLimits, limit: int, settings: Settings) -> ResourceLimits:
    """Under today's ceiling. All that it adds to the limit of the kernel's start is added to the request too.

    A node weighs only requests, and would grant any limit. A request that reserved the whole of the limit still does.
    """
    ceiling = _ceiling(_MEMORY, settings)
    limit = min(limit, ceiling.amount if ceiling else limit)
    at_start = request, usual = memory.at_start or (memory.request, memory.limit)
    if request:
        request = limit if request == usual else min(request + max(0, limit - (usual or limit)), limit)
    per_user = ceiling is not None and ceiling.name == "max_memory_per_user"
    return ResourceLimits(request, limit, ceiling.amount if ceiling else None, per_user, memory.is_fixed, at_start)


def idle_ceiling(settings: KernelSettings, gateway_timeout: float) -> float:
    if settings.max_cull_idle_timeout is not None:
        return settings.max_cull_idle_timeout or math.inf
    return _usual_timeout(settings, gateway_timeout)


def check_idle_timeout(what: str, asked: float, settings: KernelSettings, gateway_timeout: float) -> None:
    """The refusal names the setting that the operator has written."""
    if (asked or math.inf) > (most := idle_ceiling(settings, gateway_timeout)):
        wanted = f"{duration_label(asked)} ({asked:.10g} s)" if asked else "never"
        name, remedy = "max_cull_idle_timeout", "Ask for that or less."
        if settings.max_cull_idle_timeout is None:
            name = "the gateway's cull_idle_timeout" if settings.cull_idle_timeout is None else "cull_idle_timeout"
            remedy = "Ask for that or less, or ask an operator to allow more with max_cull_idle_timeout."
        raise Refusal(
            f"{what} of {wanted} is above {name}, {duration_label(most)} ({most:.10g} s). {remedy}",
            to_operator=settings.max_cull_idle_timeout is None,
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

    setting = partial(_setting, resource, settings)

    def chosen(name: str) -> _Given | None:
        amount = read(env, name, resource.parse)
        return _Given(name, amount, Origin.REQUEST) if amount else None

    def conflict(high: _Given, low: _Given) -> Refusal:
        above, bound = resource.show(high.amount), resource.show(low.amount)
        return Refusal(f"{high.name}={above} is above {low.name}={bound}. Ask for {bound} or less.")

    request = chosen(resource.variable) or setting(f"{resource.name}_request")
    limit = chosen(f"{resource.variable}_LIMIT") or setting(f"{resource.name}_limit")
    ceiling = _ceiling(resource, settings)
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

    is_fixed = resource.name not in settings.kernel.client_may_choose
    if ceiling and not limit and ceiling_is_default:
        # Kubernetes takes a missing request to equal the limit, which would reserve the whole ceiling.
        return ResourceLimits(capped(request) or resource.least, ceiling.amount, ceiling.amount, per_user, is_fixed)
    return ResourceLimits(capped(request), capped(limit), capped(ceiling), per_user, is_fixed)


def _setting(resource: _Resource, settings: Settings, name: str) -> _Given | None:
    value = settings.value(name)
    return _Given(name, round(value * resource.scale), settings.origin(name)) if value else None


def _ceiling(resource: _Resource, settings: Settings) -> _Given | None:
    given = (_setting(resource, settings, name) for name in resource.ceilings)
    return min(filter(None, given), key=lambda each: each.amount, default=None)


def _gpu_ceiling(settings: KernelSettings, env: Mapping[str, str]) -> int | None:
    most = settings.max_gpus
    for name in ("KERNEL_GPUS", "KERNEL_GPUS_LIMIT"):
        if most is not None and (asked := read(env, name, parse_count) or 0) > most:
            raise Refusal(f"{name}={asked} is above max_gpus={most}. Ask for {f'{most} or fewer' if most else 'none'}.")
    return most


def _usual_timeout(settings: KernelSettings, gateway_timeout: float) -> float:
    return (gateway_timeout if settings.cull_idle_timeout is None else settings.cull_idle_timeout) or math.inf


def _idle_timeout(settings: KernelSettings, env: Mapping[str, str], gateway_timeout: float) -> float | None:
    asked = read(env, "KERNEL_CULL_IDLE_TIMEOUT", parse_duration)
    if asked is None:
        most = idle_ceiling(settings, gateway_timeout)
        return most if _usual_timeout(settings, gateway_timeout) > most else settings.cull_idle_timeout
    check_idle_timeout("KERNEL_CULL_IDLE_TIMEOUT", asked, settings, gateway_timeout)
    return asked
