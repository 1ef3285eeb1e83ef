"""`eg-proxies doctor`: whether a gateway that started here could run managed kernels."""

import asyncio
import os
import platform
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path
from typing import Annotated

import typer
from packaging.requirements import Requirement

import eg_proxies
from eg_proxies.cli import kernel_json
from eg_proxies.cli.check import Verdict, installed, judge
from eg_proxies.cli.open_doors import open_doors
from eg_proxies.cli.permissions import examine_cluster
from eg_proxies.cli.sessions import examine_rollouts
from eg_proxies.cli.stored_objects import examine_saves, examine_stored
from eg_proxies.cli.terminal import AsJson, ConfigFile, Finding, print_json, print_table
from eg_proxies.cli.trials import Trials
from eg_proxies.config.parsing.names import check_name
from eg_proxies.config.precedence import KUBERNETES
from eg_proxies.kube.access import Access
from eg_proxies.sessions.mounts import goes_with_pod, keeps_locks_local
from eg_proxies.specs.access_secret import secret_variables
from eg_proxies.specs.dry_run import LOCAL_CLASSES, DryRun, proxy_stanza
from eg_proxies.specs.gateway_config import GatewayConfig, read_gateway_config
from eg_proxies.telemetry.history import history_file

_GATEWAY = "jupyter-enterprise-gateway"


def doctor(
    namespaces: Annotated[
        list[str] | None,
        typer.Option("--namespace", metavar="NAME", help="Check only where KERNEL_NAMESPACE points. Repeatable."),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check versions, settings, kernelspecs, permissions, admission and guardrails.

    Run it where the gateway runs. It changes nothing and says what to fix. The exit status is 1 for any problem.
    """
    named = [check_name("--namespace", name) for name in namespaces or []]
    gateway = read_gateway_config(config)
    folders = installed()
    names = sorted({*folders, *gateway.flavours.names})
    judged = {name: judge(name, folders.get(name), gateway) for name in names}
    verdicts = {name: verdict for name, (verdict, _) in judged.items()}
    planned = {name: found for name, (_, found) in judged.items() if found and gateway.allows(name)}
    unmanaged = [name for name, verdict in verdicts.items() if _is_open_stock(name, verdict, gateway)]
    plans = {name: found.plan for name, found in planned.items()}
    cluster = asyncio.run(examine_cluster(gateway, named, list(plans.values())))
    findings = [*_versions(), *_settings(gateway), *_kernelspecs(verdicts, gateway), *cluster]
    if cluster[0].status == "ok":  # Enterprise Gateway's classes load inside a cluster only
        findings += asyncio.run(_try_pods(planned, gateway, named, cluster))
        findings.append(_classes())
    findings += examine_saves(gateway, list(plans.values()))
    findings += open_doors(gateway, plans, unmanaged)
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        print_table(("STATUS", "CHECK", "DETAIL"), [(item.status, item.subject, item.detail) for item in findings])
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)


def _versions() -> Iterator[Finding]:
    """Ours and the gateway's requirements both, since the gateway pins what we leave open."""
    yield Finding("ok", "eg-proxies", f"{metadata.version('eg-proxies')} on Python {platform.python_version()}")
    wanted = {need.name: need.specifier for need in _requirements("eg-proxies")}
    for need in _requirements(_GATEWAY):
        if need.name in (*wanted, "jupyter-server"):
            wanted[need.name] = need.specifier & wanted.get(need.name, "")
    for name, specifier in wanted.items():
        version = next((found.version for found in metadata.distributions(name=name)), None)
        if version and specifier.contains(version, prereleases=True):
            yield Finding("ok", name, version)
        else:
            state = f"{version} is not supported" if version else "It is not installed"
            yield Finding("problem", name, f"{state}. Run: pip install '{name}{specifier}'")


def _requirements(distribution: str) -> list[Requirement]:
    lines = next((found.requires for found in metadata.distributions(name=distribution)), None) or []
    return [need for need in map(Requirement, lines) if not need.marker]


def _settings(gateway: GatewayConfig) -> Iterator[Finding]:
    for warning in gateway.warnings():
        yield Finding("warning", "settings", warning)
    settings = gateway.settings_for(KUBERNETES, {})
    if settings.problem:
        yield Finding("problem", "settings", settings.problem)
        return
    yield Finding("ok", "settings", f"the operator sets {', '.join(settings.origins) or 'none'}")
    for name, held in secret_variables(gateway.config, gateway.environ).items():
        if held not in (settings.access.user_signing_key, settings.access.admin_token):
            detail = f"{name}, or its traitlets setting, is used in place of the Secret's value. Remove it."
            yield Finding("warning", "access_secret", detail)
    yield examine_rollouts(gateway)
    if settings.gateway.history_limit:
        yield _history(history_file(settings.gateway.history_path).absolute())


def _history(file: Path) -> Finding:
    # SQLite writes its journal beside the file.
    folder = next(parent for parent in file.parents if os.access(parent, os.F_OK))
    may_create = folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
    if not may_create or (file.exists() and not (file.is_file() and os.access(file, os.W_OK))):
        return Finding("warning", "history", f"{file} cannot be written, so no history is kept. Set history_path.")
    if goes_with_pod(file):
        remedy = "Set history_path to a file on a volume claim."
        return Finding("problem", "history", f"{file} goes with the gateway's pod, and the usage with it. {remedy}")
    if cause := keeps_locks_local(file, of_ranges=True):
        risk = f"{file} is on a volume with {cause}, which keeps locks on one host, so two gateways can damage it."
        return Finding("warning", "history", f"{risk} Mount it without that, or set history_path to another volume.")
    return Finding("ok", "history", str(file))


def _is_open_stock(name: str, verdict: Verdict, gateway: GatewayConfig) -> bool:
    """Whether clients can start it, though it names another proxy."""
    if verdict.proxy or verdict.error or not gateway.allows(name) or gateway.access.access.managed_only:
        return False
    return proxy_stanza(kernel_json.read(Path(verdict.path))).get("class_name", "") not in LOCAL_CLASSES


def _kernelspecs(verdicts: dict[str, Verdict], gateway: GatewayConfig) -> Iterator[Finding]:
    if problem := gateway.flavours.unreadable:
        yield Finding("problem", "kernelspecs", problem)
    shown: dict[str | None, str] = {}
    for name, verdict in verdicts.items():
        has_entry = name in gateway.flavours.names
        if gateway.access.access.managed_only and not (has_entry or gateway.allows(name)):
            continue  # a site that has narrowed its offer has left it off the list on purpose
        if verdict.error and (has_entry or gateway.allows(name)):
            yield Finding("problem", name, f"{verdict.path}: {verdict.error}")
        elif verdict.proxy and not gateway.allows(name):
            yield Finding("warning", name, "The gateway does not list it. Add it to kernel.allowedKernels in helm.")
        elif verdict.proxy:
            yield Finding("ok", name, f"{verdict.image} is launched {verdict.launch}")
            other = shown.setdefault(verdict.display_name, name)
            if other != name and (has_entry or other in gateway.flavours.entries):
                yield Finding(
                    "warning", name, f"Users see the same name for it as for {other}. Give it a display_name."
                )
        yield from (Finding("warning", name, warning) for warning in verdict.warnings)
    if not any(verdict.proxy or verdict.error for verdict in verdicts.values()):
        yield Finding("problem", "kernelspecs", "None is managed. Run eg-proxies install or eg-proxies adopt.")


async def _try_pods(
    planned: dict[str, DryRun], gateway: GatewayConfig, namespaces: list[str], cluster: list[Finding]
) -> list[Finding]:
    lacking = {finding.subject for finding in cluster if finding.status == "problem"}
    with closing(Access()) as access:
        tried = await Trials(access, gateway.namespace, lacking).findings(planned, namespaces)
        return tried + await examine_stored(
            access, planned, namespaces or list(filter(None, [gateway.shared_namespace]))
        )


def _classes() -> Finding:
    if why := import_module("eg_proxies.gateway.compatibility").mismatch():
        return Finding("problem", "classes", why)
    try:
        for name in eg_proxies.__all__:
            getattr(eg_proxies, name)
    except Exception as error:  # whatever an unexpected Enterprise Gateway raises as it loads
        remedy = "Fix that, or the versions above."
        return Finding("problem", "classes", f"{name} does not load: {type(error).__name__}: {error}. {remedy}")
    return Finding("ok", "classes", "they load")
