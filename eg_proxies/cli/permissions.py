"""Which rights the gateway needs for where its kernels run, and which of them it lacks."""

from collections.abc import AsyncIterator, Iterator
from contextlib import closing

from eg_proxies.cli.sessions import examine_locks
from eg_proxies.cli.terminal import Finding, Status
from eg_proxies.cli.warm_pools import examine_pools
from eg_proxies.kube import spot_notices
from eg_proxies.kube.access import Access, Right
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.lock import LOCK_VERBS
from eg_proxies.launch.plan import Plan
from eg_proxies.specs.gateway_config import GatewayConfig

_MANAGE = ("get", "list", "create", "delete")
_TEMPLATES = "A kernel-pod.yaml.j2 cannot declare them"


async def examine_cluster(gateway: GatewayConfig, namespaces: list[str], plans: list[Plan]) -> list[Finding]:
    """With no `namespaces`, kernels run where the gateway puts those whose user names none."""
    if not namespaces and gateway.shared_namespace:
        namespaces = [gateway.shared_namespace]
    try:
        with closing(Access()) as access:
            findings = [Finding("ok", "API server", f"Kubernetes {await access.server_version()}")]
            findings += [finding async for finding in _rights(access, _needs(gateway, namespaces, plans))]
            findings += [await _resizing(access, namespace, plans) for namespace in namespaces or [""]]
            if namespaces in ([], [gateway.shared_namespace]):  # a site's own namespaces get no policy
                findings.append(await _policies(access, "".join(namespaces), plans))
            findings.append(await _spot_notices(access))
            findings += [finding async for finding in examine_pools(access, gateway, plans)]
            findings += await examine_locks(access, gateway)
            if not namespaces and any(plan.has_token for plan in plans):
                role = gateway.environ.get("EG_KERNEL_CLUSTER_ROLE", "cluster-admin")
                findings.append(await _kernel_role(access, role, gateway.namespace))
    except ApiError as error:
        remedy = "Run this in the gateway's pod, which needs its service account's token and a route to the API server."
        return [Finding("problem", "API server", f"{str(error).rstrip('.')}. {remedy}")]
    return findings


def _needs(gateway: GatewayConfig, namespaces: list[str], plans: list[Plan]) -> Iterator[tuple[Right, Status, str]]:
    has_homes, secrets = any(plan.home for plan in plans), _TEMPLATES
    if any(plan.settings.kernel.max_memory_per_user for plan in plans):
        loss = "Simultaneous starts on two replicas can pass max_memory_per_user"
        yield Right("configmaps", LOCK_VERBS, gateway.namespace), "warning", loss
    if any(plan.settings.kernel.image_pull_secrets for plan in plans):
        secrets += ", and pull secrets cannot be copied"
    if not namespaces:
        alone = "Kernels cannot have namespaces of their own (see --namespace and EG_SHARED_NAMESPACE)"
        yield Right("namespaces", _MANAGE), "problem", alone
        if any(plan.has_token for plan in plans):
            yield Right("rolebindings", ("get", "create")), "problem", "Spark and other pods with a token get no rights"
        if any(plan.kind.is_spark and plan.namespace_to_keep for plan in plans):
            loss = "Spark is refused in a user's namespace that another kernel has made, until you label that by hand"
            yield Right("namespaces", ("patch",)), "warning", loss
        yield Right("persistentvolumeclaims", ("list",)), "problem", "Namespaces cannot be removed safely"
    for namespace in namespaces or [""]:
        yield Right("pods", (*_MANAGE, "watch"), namespace), "problem", "Kernels cannot be managed"
        if any(plan.kind.uses_operator for plan in plans):
            yield Right("sparkapplications", ("get", "create", "delete"), namespace), "problem", "Spark cannot start"
        yield Right("configmaps", _MANAGE, namespace), "warning", _TEMPLATES
        yield Right("secrets", _MANAGE, namespace), "warning", secrets
        yield Right("services", _MANAGE, namespace), "warning", _TEMPLATES
        claims = Right("persistentvolumeclaims", ("get", "create"), namespace)
        yield (claims, "problem", "Homes cannot be made") if has_homes else (claims, "warning", _TEMPLATES)


async def _rights(access: Access, needs: Iterator[tuple[Right, Status, str]]) -> AsyncIterator[Finding]:
    for right, status, loss in needs:
        where = _where(right.namespace)
        if denied := await access.denied(right):
            role = "Role" if right.namespace else "ClusterRole"
            rule = f'{{apiGroups: ["{right.group}"], resources: [{right.resource}], verbs: [{", ".join(denied)}]}}'
            yield Finding(status, right.resource, f"{loss}. Grant {rule} {where}, in the gateway's {role}.")
        else:
            yield Finding("ok", right.resource, f"{', '.join(right.verbs)} {where}")


def _where(namespace: str) -> str:
    return f"in namespace {namespace}" if namespace else "across the cluster"


async def _resizing(access: Access, namespace: str, plans: list[Plan]) -> Finding:
    """The right is optional, so its lack is a warning only where a setting depends on it."""
    where = _where(namespace)
    if not await access.denied(right := Right("pods/resize", ("patch",), namespace)):
        return Finding("ok", right.resource, f"patch {where}, so memory limits change in place")
    remedy = "To change limits in place, add the optional role (docs/install.md#add-the-optional-role)."
    if any(plan.settings.kernel.memory_growth for plan in plans):
        return Finding("warning", right.resource, f"memory_growth does nothing without the right to patch it. {remedy}")
    return Finding("ok", right.resource, f"It is not granted {where}, so %kernel memory needs a new pod. {remedy}")


async def _policies(access: Access, namespace: str, plans: list[Plan]) -> Finding:
    """The right is optional, so its lack is a warning only for kernels that cannot close their own ports."""
    right, where = Right("networkpolicies", ("get", "create"), namespace), _where(namespace)
    if not await access.denied(right):
        return Finding("ok", right.resource, f"get, create {where}, so the gateway's namespaces get a network policy")
    rule = f'{{apiGroups: ["{right.group}"], resources: [{right.resource}], verbs: [get, create]}}'
    remedy = f"Grant {rule} {where}, as the chart in etc/helm/eg-proxies does."
    if names := ", ".join(plan.kernelspec.name for plan in plans if plan.kind.is_spark or not plan.is_python):
        return Finding("warning", right.resource, f"Any pod can connect to the kernels of {names}. {remedy}")
    return Finding("ok", right.resource, f"It is not granted, so kernels get no network policy. {remedy}")


async def _spot_notices(access: Access) -> Finding:
    """The right is optional, and matters only under Karpenter."""
    if await access.denied(right := spot_notices.RIGHT):
        loss = "so Karpenter, if you use it, may interrupt Python kernels to pack the nodes. See docs/clusters.md."
        return Finding("ok", right.resource, f"They cannot be watched for spot notices, {loss}")
    return Finding("ok", right.resource, f"{', '.join(right.verbs)}, so Karpenter moves kernels only at a spot notice")


async def _kernel_role(access: Access, role: str, namespace: str) -> Finding:
    if refusal := await access.binding_refusal(role, namespace):
        remedy = "Set EG_KERNEL_CLUSTER_ROLE to one that the gateway may bind, such as the chart's kernel-controller."
        return Finding("problem", "kernel role", f"{role} cannot be bound: {refusal}. {remedy}")
    return Finding("ok", "kernel role", f"{role} can be bound")
