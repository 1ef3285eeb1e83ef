"""What `doctor` says of the sessions: whether they keep kernels through a rollout, and how kernels are locked."""

import os
from contextlib import suppress
from pathlib import Path

from traitlets.utils.importstring import import_item

from eg_proxies.cli.terminal import Finding
from eg_proxies.config.precedence import KUBERNETES, variable
from eg_proxies.kube.api import Api
from eg_proxies.sessions.file_locks import has_shared_locks
from eg_proxies.sessions.lock import LockKind, NoLock, choose_lock
from eg_proxies.sessions.mounts import goes_with_pod
from eg_proxies.sessions.record import StoreError
from eg_proxies.specs.gateway_config import GatewayConfig

SUBJECT = "locks"
_FILES = "FileKernelSessionManager"


def examine_rollouts(gateway: GatewayConfig) -> Finding:
    keep = "keep_kernels_on_exit"
    if not _persists(gateway):
        why = "Sessions are not stored"
        remedy = "Set EG_KERNEL_SESSION_PERSISTENCE=True, and EG_PERSISTENCE_ROOT to a folder that lasts."
    elif not gateway.settings_for(KUBERNETES, {}).value(keep):
        why, remedy = f"{keep} is off", f"Set {variable(keep)}=true."
    elif _is_on_pods_disk(gateway):
        why = f"The sessions in {gateway.sessions_folder} go with the gateway's pod"
        remedy = "Set EG_PERSISTENCE_ROOT to a folder on a volume claim, as the helm install does."
    else:
        return Finding("ok", "rollouts", "a gateway that stops leaves its kernels for the next")
    return Finding("problem", "rollouts", f"{why}, so a gateway that stops ends every kernel, asleep or not. {remedy}")


def _is_on_pods_disk(gateway: GatewayConfig) -> bool:
    with suppress(ImportError):  # `examine_locks` reports it
        return _keeps_files(gateway) and goes_with_pod(gateway.sessions_folder)
    return False


def _mode(gateway: GatewayConfig) -> object:
    return gateway.config["EnterpriseGatewayApp"].get("availability_mode", gateway.environ.get("EG_AVAILABILITY_MODE"))


def _persists(gateway: GatewayConfig) -> bool:
    sections = (_FILES, "WebhookKernelSessionManager", "KernelSessionManager")
    switches = [gateway.config[name].get("enable_persistence") for name in sections]
    return any([*switches, _mode(gateway), gateway.environ.get("EG_KERNEL_SESSION_PERSISTENCE", "").lower() == "true"])


async def examine_locks(api: Api, gateway: GatewayConfig) -> list[Finding]:
    """Without session persistence, no other gateway can know a kernel, and there is no finding."""
    if not _persists(gateway):
        return []
    try:
        is_atomic = _keeps_files(gateway) and has_shared_locks(_nearest_folder(gateway))
        has_replicas = str(_mode(gateway)).lower() != "standalone"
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
    folder = gateway.sessions_folder
    return next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
