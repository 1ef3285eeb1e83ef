"""`eg-proxies check`: whether the gateway would accept a kernelspec, and the policy that it would apply."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from eg_proxies.cli import kernel_json
from eg_proxies.cli.display_names import states_rule, with_rule
from eg_proxies.cli.dry_run import LANGUAGES, DryRun, dry_run_of, proxy_stanza
from eg_proxies.cli.gateway_config import ConfigFile, GatewayConfig, read_gateway_config
from eg_proxies.cli.terminal import AsJson, print_json, print_table, say
from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.precedence import GATEWAY_KEYS, Origin, variable
from eg_proxies.config.settings import KERNELSPEC_SETTINGS, SETTINGS, GatewaySettings
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.manifests.pod import DO_NOT_DISRUPT
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

_TOP_KEYS = ("argv", "display_name", "language", "env", "interrupt_mode", "metadata")
_IN_PROCESS_ONLY = ("priority_class", "scheduler_name", "node_selector", "tolerations", "labels", "annotations")


@dataclass(frozen=True)
class Effective:
    value: Any  # in bytes, cores or seconds
    text: str
    source: str


@dataclass
class Verdict:
    path: str
    error: str | None = None
    proxy: str | None = None  # which of our classes it names
    launch: str | None = None
    image: str | None = None
    settings: dict[str, Effective] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def check(
    folders: Annotated[list[Path], typer.Argument(metavar="KERNELSPEC_DIR...", help="Folders with a kernel.json.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Validate kernelspecs and print their effective policy.

    It needs no cluster. EG_PROXIES_* variables and the gateway's config files count, so run it where they are set.
    The exit status is 1 if the gateway would refuse any.
    """
    gateway = read_gateway_config(config)
    for warning in gateway.warnings():
        say(f"Warning: {warning}", err=True)
    verdicts = [judge(kernel_json.folder_of(folder), gateway) for folder in folders]
    if as_json:
        print_json([asdict(verdict) for verdict in verdicts])
    else:
        for verdict in verdicts:
            _print(verdict)
    if any(verdict.error for verdict in verdicts):
        raise typer.Exit(1)


def judge(folder: Path, gateway: GatewayConfig) -> Verdict:
    verdict = Verdict(str(folder))
    try:
        document = kernel_json.read(folder)
        verdict.warnings += [*_repeated(folder), *_ignored(document)]
        if found := dry_run_of(folder, document, gateway):
            verdict.proxy, verdict.launch, verdict.image = found.proxy, found.launch, found.plan.image
            verdict.settings = _effective(found)
            verdict.warnings += _surprises(document, found)
        elif idle := [key for key in proxy_stanza(document).get("config", {}) if key in KERNELSPEC_SETTINGS]:
            verdict.warnings.append(f"Only a managed class applies {', '.join(idle)}. See eg-proxies adopt.")
    except Refusal as refusal:
        verdict.error = str(refusal)
    return verdict


def _print(verdict: Verdict) -> None:
    if verdict.error:
        say(f"{verdict.path}: refused. {verdict.error}", err=True)
    elif verdict.proxy:
        say(f"{verdict.path}: ok. {verdict.image} is launched {verdict.launch}.")
        rows = [(name, setting.text, setting.source) for name, setting in verdict.settings.items()]
        print_table(("SETTING", "VALUE", "FROM"), rows, indent="  ")
    else:
        say(f"{verdict.path}: not managed. Its class_name is not one of ours, so no policy applies.")
    for warning in verdict.warnings:
        say(f"  Warning: {warning}", err=True)


def _effective(found: DryRun) -> dict[str, Effective]:
    """The policy may differ from a setting, by a variable in the kernelspec's env or by a stronger setting."""
    memory, cpu = found.plan.policy.memory, found.plan.policy.cpu
    decided = {
        "memory_request": (memory.request, "KERNEL_MEMORY"),
        "memory_limit": (memory.limit, "KERNEL_MEMORY_LIMIT"),
        "cpu_request": (cpu.request and cpu.request / 1000, "KERNEL_CPUS"),
        "cpu_limit": (cpu.limit and cpu.limit / 1000, "KERNEL_CPUS_LIMIT"),
        "cull_idle_timeout": (found.plan.policy.idle_timeout, "KERNEL_CULL_IDLE_TIMEOUT"),
    }
    settings = {}
    for name, setting in SETTINGS.items():
        origin, given = found.plan.settings.origin(name), found.plan.settings.value(name)
        source = {Origin.CONFIG: "traitlets config", Origin.ENVIRONMENT: variable(name)}.get(
            origin, origin.name.lower()
        )
        value, chooser = decided.get(name, (given, ""))
        if not is_blank(found.env.get(chooser)):
            source = f"{chooser} in the kernelspec's env"
        elif value != given:
            bound = name.replace("request", "limit")
            if bound == name:
                capped = value == found.plan.settings.value(f"max_{name}")
                bound = f"max_{name}" if capped else name.replace("limit", "request")
            source = f"{bound} ({source}: {setting.describe(given)})"
        settings[name] = Effective(value, setting.describe(value), source)
    return settings


def _surprises(document: Json, found: DryRun) -> Iterator[str]:
    for name in found.plan.settings.shadowed:
        yield f"The kernelspec's {name} overrides the operator's."
    for name, origin in found.plan.settings.origins.items():
        if origin is Origin.KERNELSPEC and SETTINGS[name].group is GatewaySettings:
            yield f"{name} is a setting of the whole gateway. It works here too, but belongs in {variable(name)}."
    for name in found.unchecked:
        yield f"{name} depends on a variable that the client sends, so it is checked only at a start."
    if idle := _not_applied(found.plan):
        yield f"A launch script's pod does not get {', '.join(idle)}. See eg-proxies adopt --in-process."
    language = str(found.env.get("KERNEL_LANGUAGE", document.get("language", "")))
    if language.lower() not in LANGUAGES:
        yield f"The language is {quoted(language)}, and Enterprise Gateway's images start only python, R or scala."
    shown = document.get("display_name", "")
    if not shown.strip():
        yield "There is no display_name, so users see no name for this kernel."
    if states_rule(shown) and (true := with_rule(shown, found.plan.settings.kernel, found.plan.policy)) != shown:
        yield f"The display name is {quoted(shown)}, but the policy is {quoted(true)}."


def _not_applied(plan: Plan) -> list[str]:
    """The settings given that do not reach a launch script's pod. Spark's driver does get Karpenter's annotation."""
    values = {name: plan.settings.value(name) for name in _IN_PROCESS_ONLY if plan.kind.runs_script}
    if plan.kind is LaunchKind.SPARK_SUBMIT:
        values["annotations"] = (values["annotations"] or {}).keys() - {DO_NOT_DISRUPT}
    return [name for name, value in values.items() if value]


def _ignored(document: Json) -> Iterator[str]:
    """Keys that Jupyter passes over in silence, which leaves a kernel without the policy that was meant."""
    levels = (
        (document, _TOP_KEYS),
        (document.get("metadata", {}), ("process_proxy",)),
        (proxy_stanza(document), ("class_name", "config")),
    )
    if "process_proxy" in document:
        yield "process_proxy is ignored where it stands. Move it into metadata."
    for keys, known in levels:
        for key in (key for key in keys if key not in known):
            if key in KERNELSPEC_SETTINGS or key in GATEWAY_KEYS:
                yield f"{key} is ignored where it stands. Move it into metadata.process_proxy.config."
            elif close := difflib.get_close_matches(key[:100].lower(), known, n=1):
                yield f"{quoted(key)} is ignored. Did you mean {close[0]}?"


def _repeated(folder: Path) -> list[str]:
    repeated: list[str] = []

    def note(pairs: list[tuple[str, object]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads((folder / kernel_json.NAME).read_bytes(), object_pairs_hook=note)
    return [f"{quoted(key)} is given more than once, and only the last counts." for key in repeated]
