"""Whether the gateway could use the places where its kernelspecs keep saved variables. Nothing is written."""

import asyncio
import os
from pathlib import Path

from eg_proxies.cli.findings import Finding
from eg_proxies.config.parsing.locations import is_url
from eg_proxies.launch.plan import Plan
from eg_proxies.model.tasks import within
from eg_proxies.saves.bucket import BucketStore
from eg_proxies.saves.store import SaveError
from eg_proxies.saves.stores import default_location
from eg_proxies.specs.gateway_config import GatewayConfig

SUBJECT = "saved variables"
PATIENCE = 30.0


def examine_saves(gateway: GatewayConfig, plans: list[Plan]) -> list[Finding]:
    default = default_location(gateway.persistence_root)
    saving = [plan.settings for plan in plans if plan.settings.kernel.save_variables]
    locations = sorted({settings.gateway.save_location or default for settings in saving})
    return [asyncio.run(_bucket(each)) if is_url(each) else _folder(Path(each)) for each in locations]


def _folder(folder: Path) -> Finding:
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Finding("ok", SUBJECT, str(folder))
    return Finding("warning", SUBJECT, f"{folder} cannot be written, so a sleep loses them. Set save_location.")


async def _bucket(location: str) -> Finding:
    try:
        await within(PATIENCE, BucketStore(location).sizes("doctor"))
    except (SaveError, asyncio.TimeoutError) as error:
        why = error.detail.rstrip(".") if isinstance(error, SaveError) else "it does not answer"
        return Finding("problem", SUBJECT, f"{location} cannot be listed, so a sleep loses them: {why}.")
    return Finding("ok", SUBJECT, f"{location} can be listed")
