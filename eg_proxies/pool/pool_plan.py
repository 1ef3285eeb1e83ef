"""What a kernelspec's waiting pods are like, or why it can have none. The gateway, `check` and `doctor` share this."""

from dataclasses import dataclass, field, replace
from string import Template

from eg_proxies.launch.plan import LaunchKind, Plan, plan_launch
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.pool.matching import MismatchError, pod_named, variables_to_set

POOL_USER = "warm-pool"  # the KERNEL_USERNAME of a waiting kernel, with which its pod's name begins
SAMPLE_NAME = "warm-pool-sample"
NO_RIGHT = "It needs the right to patch pods in namespace {}. Apply etc/helm/optional-role.yaml."


@dataclass(frozen=True)
class PoolPlan:
    """Two are equal if their pods could stand in for each other."""

    sample: Json  # such a pod, under a fixed name and id
    imports: list[str]
    installation: str | None
    plan: Plan = field(compare=False)

    @property
    def size(self) -> int:
        return self.plan.settings.kernel.warm_pool

    @property
    def namespace(self) -> str:
        return self.plan.placement.namespace

    def for_pod(self, kernel_id: str) -> Plan:
        return _replanned(self.plan, POOL_USER, kernel_id)


def plan_pool(plan: Plan) -> PoolPlan:
    """`plan` is that of a start which sends only a username. The Refusal says what is missing, and the remedy."""
    off = "Set warm_pool to 0 for this kernelspec"
    if not plan.is_python or plan.kind.is_spark:
        raise Refusal(f"Only plain Python kernels can wait in a pool. {off}.")
    if plan.kind is not LaunchKind.POD:
        raise Refusal("A launch script makes its pods. Convert it with eg-proxies adopt --in-process.")
    if plan.home:
        raise Refusal(f"Each user has a home, which a running pod cannot mount. {off}, or home_size to off.")
    if plan.placement.owns_namespace:
        raise Refusal("It needs a fixed namespace, and each kernel gets its own. Set namespace to a name like kernels.")
    if others := plan.manifests(OwnerMetadata({}, {}))[:-1]:
        raise Refusal(f"Its pod template declares a {others[0]['kind']}, which a claim cannot pass on. {off}.")
    waiting, imports = _replanned(plan, POOL_USER, "warm-sample"), plan.settings.kernel.warm_imports or []
    try:
        sample = pod_named(waiting, SAMPLE_NAME)
        other = pod_named(_replanned(plan, "another-user", "another-kernel"), SAMPLE_NAME)
        variables_to_set(sample, other, has_imports=bool(imports))
    except MismatchError as error:
        why = f"Its pods differ by user or by kernel in {error}, which a claim cannot change."
        raise Refusal(f"{why} {off}, or make that the same for all.") from None
    if "activeDeadlineSeconds" in sample["spec"]:
        raise Refusal("Its pods have activeDeadlineSeconds, which would count their wait. Use max_age in its place.")
    return PoolPlan(sample, imports, plan.settings.gateway.installation, waiting)


def _replanned(plan: Plan, user: str, kernel_id: str) -> Plan:
    """As Jupyter does, it fills in the kernelspec's `env` from what was sent."""
    spec, sent = plan.kernelspec, {**plan.rules.inherited, **plan.start.sent, "KERNEL_USERNAME": user}
    personal = {name: text for name, text in spec.env.items() if "KERNEL_USERNAME" in text and name not in sent}
    filled = {name: Template(text).safe_substitute(sent) for name, text in personal.items()}
    env = {**plan.start.env, **filled, "KERNEL_USERNAME": user}
    return plan_launch(spec, replace(plan.start, kernel_id=kernel_id, sent=sent, env=env), plan.rules, None)
