"""What `eg-proxies doctor` finds in what is stored: the homes, the pull secrets and the place for saved variables."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path

from eg_proxies.cli.terminal import Finding
from eg_proxies.config.parsing.locations import is_url
from eg_proxies.config.parsing.quantities import memory_text
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.homes import HomeState, list_homes
from eg_proxies.kube.namespaces import check_original
from eg_proxies.kube.paths import path
from eg_proxies.launch.placement import first_placement
from eg_proxies.launch.plan import Plan
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import within
from eg_proxies.saves.bucket import BucketStore
from eg_proxies.saves.store import SaveError
from eg_proxies.saves.stores import default_location
from eg_proxies.sessions.mounts import goes_with_pod
from eg_proxies.specs.dry_run import DryRun
from eg_proxies.specs.gateway_config import GatewayConfig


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


_SAVES = "saved variables"
BUCKET_TIMEOUT = 30.0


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


def examine_saves(gateway: GatewayConfig, plans: list[Plan]) -> list[Finding]:
    """Whether the gateway could use the place for saved variables, if a kernelspec needs it. Nothing is written."""
    if not any(plan.settings.kernel.save_variables for plan in plans):
        return []
    location = plans[0].settings.gateway.save_location or default_location(gateway.persistence_root)
    return [asyncio.run(_bucket(location)) if is_url(location) else _folder(Path(location), gateway)]


def _folder(folder: Path, gateway: GatewayConfig) -> Finding:
    sessions = gateway.sessions_folder.resolve()
    if (gateway.persistence_root or os.access(sessions, os.F_OK)) and sessions.is_relative_to(folder.resolve()):
        remedy = f"Set save_location to a folder of its own, such as {folder / 'saves'}."
        return Finding("problem", _SAVES, f"{folder} also holds the sessions, which have the keys to saves. {remedy}")
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    if goes_with_pod(folder):
        remedy = "Set save_location to a folder on a volume claim, or to a bucket."
        return Finding("problem", _SAVES, f"{folder} goes with the gateway's pod, and the saves with it. {remedy}")
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Finding("ok", _SAVES, str(folder))
    return Finding("warning", _SAVES, f"{folder} cannot be written, so idle kernels stay awake. Set save_location.")


async def _bucket(location: str) -> Finding:
    try:
        await within(BUCKET_TIMEOUT, BucketStore(location).sizes("doctor"))
    except (SaveError, asyncio.TimeoutError) as error:
        why = error.detail.rstrip(".") if isinstance(error, SaveError) else "it does not answer"
        return Finding("problem", _SAVES, f"{location} cannot be listed, so idle kernels stay awake: {why}.")
    return Finding("ok", _SAVES, f"{location} can be listed")
