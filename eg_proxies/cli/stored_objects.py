"""What `eg-proxies doctor` finds in the homes and the pull secrets that exist in the cluster."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from eg_proxies.cli.findings import Finding
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.homes import HomeState, list_homes
from eg_proxies.kube.paths import path
from eg_proxies.kube.pull_secrets import check_original
from eg_proxies.launch.placement import first_placement
from eg_proxies.model.errors import Refusal
from eg_proxies.specs.dry_run import DryRun


async def examine_stored(api: Api, kernelspecs: Mapping[str, DryRun], namespaces: list[str]) -> list[Finding]:
    findings = []
    with suppress(ApiError):  # a missing right is reported with the others
        findings += [finding async for finding in _pull_secrets(api, kernelspecs)]
    if with_homes := [found for found in kernelspecs.values() if found.plan.home]:
        try:
            homes = [home for namespace in namespaces or [""] for home in await list_homes(api, namespace)]
        except ApiError as error:
            remedy = "Name their namespace with --namespace."
            return [*findings, Finding("warning", "homes", f"They cannot be listed: {error}. {remedy}")]
        findings += _homes(homes, with_homes, namespaces)
    return findings


async def _pull_secrets(api: Api, kernelspecs: Mapping[str, DryRun]) -> AsyncIterator[Finding]:
    """Those that would be copied. A namespace that the site provides has its own."""
    plans = (found.plan for found in kernelspecs.values())
    copied = {
        (secret, plan.rules.gateway_namespace)
        for plan in plans
        for secret in plan.settings.kernel.image_pull_secrets or ()
        if plan.placement.owns_namespace or plan.namespace_to_keep
    }
    for name, namespace in sorted(copied):
        try:
            check_original(await api.get(path("secrets", namespace, name)), name, namespace)
            yield Finding("ok", "pull secret", f"{name} is in namespace {namespace}")
        except Refusal as refusal:
            yield Finding(
                "warning", "pull secret", f"{refusal} Until then, only a namespace that has its own can pull."
            )


def _homes(homes: list[HomeState], kernelspecs: list[DryRun], namespaces: list[str]) -> list[Finding]:
    other_sizes: Counter[tuple[int, int]] = Counter()  # by the home's size, and the setting's
    in_use = []
    for home in homes:
        users = [found for found in kernelspecs if namespaces or _keeps_home_in(found, home)]
        if wanted := [found.plan.settings.kernel.home_size or 0 for found in users]:
            in_use.append(home)
            if home.size not in wanted:
                other_sizes[home.size, wanted[0]] += 1
    findings = [Finding("ok", "homes", f"there {'is' if len(in_use) == 1 else 'are'} {len(in_use)}")]
    for (size, setting), number in other_sizes.items():
        detail = (
            f"{number} of them {'has' if number == 1 else 'have'} {memory_text(size)}, and home_size is "
            f"{memory_text(setting)}. Existing homes stay as they are. To grow one, edit its volume claim."
        )
        findings.append(Finding("warning", "homes", detail))
    if waiting := [home for home in in_use if home.lacks_provisioner]:
        detail = (
            f"{len(waiting)} of them, such as {waiting[0].namespace}/{waiting[0].name}, got no volume yet. "
            "If starts fail, set home_storage_class to a class that provisions volumes."
        )
        findings.append(Finding("warning", "homes", detail))
    return findings


def _keeps_home_in(found: DryRun, home: HomeState) -> bool:
    plan = found.plan
    env = found.env | {"KERNEL_USERNAME": home.user, "KERNEL_POD_NAME": plan.name}
    placement = first_placement(env, plan.settings.kernel, plan.rules.shared_namespace)
    return found.varies("KERNEL_NAMESPACE") or placement.namespace == home.namespace
