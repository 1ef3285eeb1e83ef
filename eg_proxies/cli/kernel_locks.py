"""Which lock a gateway that started here would take on its kernels, or why it would start none."""

import os
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir
from traitlets.utils.importstring import import_item

from eg_proxies.cli.terminal import Finding
from eg_proxies.kube.api import Api
from eg_proxies.sessions.file_locks import has_shared_locks
from eg_proxies.sessions.lock import LockKind, NoLock, choose_lock
from eg_proxies.sessions.record import StoreError
from eg_proxies.specs.gateway_config import GatewayConfig

SUBJECT = "locks"
_FILES = "FileKernelSessionManager"


async def examine_locks(api: Api, gateway: GatewayConfig) -> list[Finding]:
    """Without session persistence, no other gateway can know a kernel, and there is no finding."""
    mode = gateway.config["EnterpriseGatewayApp"].get("availability_mode", gateway.environ.get("EG_AVAILABILITY_MODE"))
    sections = (_FILES, "WebhookKernelSessionManager", "KernelSessionManager")
    switches = [gateway.config[name].get("enable_persistence") for name in sections]
    if not (mode or any(switches) or gateway.environ.get("EG_KERNEL_SESSION_PERSISTENCE", "").lower() == "true"):
        return []
    try:
        is_atomic = _keeps_files(gateway) and has_shared_locks(_nearest_folder(gateway))
        has_replicas = str(mode).lower() != "standalone"
        kind = await choose_lock(api, gateway.namespace, is_atomic=is_atomic, has_replicas=has_replicas)
    except NoLock as refusal:
        return [Finding("problem", SUBJECT, str(refusal))]
    except (StoreError, OSError, ImportError) as error:
        return [Finding("problem", SUBJECT, f"The session store cannot be used: {error}.")]
    if kind is LockKind.UNSAFE_SESSION:
        remedy = f"Grant the gateway ConfigMaps in namespace {gateway.namespace}, or roll it with strategy Recreate."
        return [Finding("warning", SUBJECT, f"Kernels are locked {kind.value}. {remedy}")]
    return [Finding("ok", SUBJECT, f"kernels are locked {kind.value}")]


def _keeps_files(gateway: GatewayConfig) -> bool:
    """A class that is named on the gateway's command line cannot be seen from here, but a webhook's URL can."""
    if named := gateway.config["EnterpriseGatewayApp"].get("kernel_session_manager_class"):
        return any(
            base.__name__ == _FILES for base in (import_item(named) if isinstance(named, str) else named).__mro__
        )
    return not gateway.config["WebhookKernelSessionManager"].get("webhook_url", gateway.environ.get("EG_WEBHOOK_URL"))


def _nearest_folder(gateway: GatewayConfig) -> Path:
    folder = Path(gateway.persistence_root or jupyter_data_dir(), "kernel_sessions").absolute()
    return next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
