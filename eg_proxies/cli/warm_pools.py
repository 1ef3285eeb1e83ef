"""What `check` and `doctor` say of a kernelspec's warm pool."""

from collections.abc import AsyncIterator

from eg_proxies.cli.terminal import Finding
from eg_proxies.config.parsing.quantities import cpu_quantity, memory_text
from eg_proxies.kube.access import Access, Right
from eg_proxies.kube.shortage import held_by
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.pod import GPU
from eg_proxies.model.errors import Refusal
from eg_proxies.pool.pool_plan import NO_RIGHT, PoolPlan, plan_pool
from eg_proxies.specs.gateway_config import GatewayConfig

_SUBJECT = "warm pool"


def pool_of(plan: Plan) -> tuple[PoolPlan | None, list[str]]:
    """Its pool if it can have one, and the warnings about that."""
    settings = plan.settings.kernel
    if not settings.warm_pool:
        return None, ["warm_imports does nothing while warm_pool is 0."] if settings.warm_imports else []
    try:
        pool = plan_pool(plan)
    except Refusal as refusal:
        return None, [f"warm_pool is {settings.warm_pool}, but every start will be cold. {refusal}"]
    if priority := pool.sample["spec"].get("priorityClassName"):
        remedy = "If other kernels have a lower one, give that class preemptionPolicy: Never."
        return pool, [f"Waiting pods have the priority class {priority} too, so a refill may preempt others. {remedy}"]
    return pool, []


def reservation(pool: PoolPlan) -> str:
    held = held_by(pool.sample)
    scales = {"memory": 1, "cpu": 1000, GPU: 1}
    memory, cpu, gpus = (int(pool.size * scale * held[f"requests.{name}"]) for name, scale in scales.items())
    amounts = [
        f"{memory_text(memory)} of memory" * bool(memory),
        f"{cpu_quantity(cpu)} CPU" * bool(cpu),
        f"{gpus} GPU" * bool(gpus),
    ]
    limit = pool.plan.policy.memory.limit
    limits = f", with memory limits of {memory_text(pool.size * limit)} in all" if limit else ""
    return (
        f"Each replica keeps {pool.size} pod{'s' * (pool.size > 1)} waiting in namespace {pool.namespace}. "
        f"That reserves {' and '.join(filter(None, amounts)) or 'no memory or CPU'}{limits}."
    )


async def examine_pools(access: Access, gateway: GatewayConfig, plans: list[Plan]) -> AsyncIterator[Finding]:
    """A kernelspec that can have no pool has its warning from `check`."""
    for plan in plans:
        if pool := pool_of(plan)[0]:
            name = plan.kernelspec.name
            if await access.denied(Right("pods", ("patch",), pool.namespace)):
                missing = NO_RIGHT.format(pool.namespace)
                yield Finding("warning", _SUBJECT, f"{name} has none. {missing} Then: {reservation(pool)}")
            else:
                late = (
                    "" if gateway.names_our_manager else " Without our kernel manager, it fills after the first start."
                )
                yield Finding("ok", _SUBJECT, f"{name}: {reservation(pool)}{late}")
