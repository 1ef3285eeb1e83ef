"""`eg-proxies check`: whether the gateway would accept a kernelspec, and the policy that it would apply."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from jupyter_client.kernelspec import KernelSpecManager

from eg_proxies.cli import kernel_json, surprises
from eg_proxies.cli.terminal import AsJson, ConfigFile, print_json, print_table, say
from eg_proxies.cli.warm_pools import pool_of, reservation
from eg_proxies.config.access import believes_names
from eg_proxies.config.kinds import KEY
from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.precedence import FLAVOURS, Origin, variable
from eg_proxies.config.settings import KERNELSPEC_SETTINGS, SETTINGS
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.usernames import check_proven
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import DryRun, dry_run_of, proxy_stanza
from eg_proxies.specs.flavours import left_out
from eg_proxies.specs.gateway_config import GatewayConfig, read_gateway_config
from eg_proxies.specs.offered import Spec, no_base, with_flavour, with_true_name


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
    display_name: str | None = None
    settings: dict[str, Effective] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    warm_pool: str | None = None  # what it reserves


def check(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="KERNELSPEC_DIR...", help="Folders with a kernel.json, or names of flavours."),
    ],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Validate kernelspecs and print their effective policy.

    It needs no cluster. EG_PROXIES_* variables and the gateway's config files count, so run it where they are set.
    The exit status is 1 if the gateway would refuse any.
    """
    gateway = read_gateway_config(config)
    for warning in filter(None, [*gateway.warnings(), gateway.flavours.unreadable]):
        say(f"Warning: {warning}", err=True)
    sources = [_source(folder, gateway) for folder in folders]
    verdicts = [judge(*source, gateway, beside=sources)[0] for source in sources]
    if as_json:
        print_json([asdict(verdict) for verdict in verdicts])
    else:
        for verdict in verdicts:
            _print(verdict)
    if any(verdict.error for verdict in verdicts):
        raise typer.Exit(1)


def _source(argument: Path, gateway: GatewayConfig) -> tuple[str, Path | None]:
    folder = kernel_json.folder_of(argument)
    name = folder.absolute().name.lower()
    if str(argument).lower() in gateway.flavours.names and not folder.exists():
        return name, installed().get(name)
    return name, folder


def judge(
    name: str, folder: Path | None, gateway: GatewayConfig, beside: Iterable[tuple[str, Path | None]] = ()
) -> tuple[Verdict, DryRun | None]:
    """`folder` is None for a name that only a flavour has. `beside` are kernelspecs that may not be installed yet."""
    verdict, found, flavour = Verdict(str(folder or name)), None, gateway.flavours.entries.get(name)
    flavoured = flavour.config if flavour else {}
    try:
        if gateway.flavours.unreadable and folder and not folder.exists():
            raise Refusal(f"It is no folder, and no flavour can be read: {gateway.flavours.unreadable}")
        spec = _offered(name, folder, gateway)
        verdict.display_name = spec.document.get("display_name")
        verdict.warnings += surprises.in_file(spec.folder, spec.document)
        if found := dry_run_of(spec.folder, spec.document, gateway, name):
            if not believes_names(gateway.access):
                check_proven(found.plan.settings.kernel, found.plan.kernelspec.env, found.plan.kernelspec.template)
            verdict.proxy, verdict.launch, verdict.image = found.proxy, found.launch, found.plan.image
            verdict.settings = _effective(found, flavoured)
            verdict.warnings += surprises.in_policy(spec.document, found, flavoured)
            verdict.warnings += surprises.in_shared_home(found.plan, _other_plans(name, beside, gateway))
            pool, missing = pool_of(found.plan)
            verdict.warm_pool = reservation(pool) if pool else None
            verdict.warnings += missing
        elif idle := [key for key in proxy_stanza(spec.document).get("config", {}) if key in KERNELSPEC_SETTINGS]:
            verdict.warnings.append(f"Only a managed class applies {', '.join(idle)}. See eg-proxies adopt.")
    except Refusal as refusal:
        verdict.error = str(refusal)
    return verdict, found


def _other_plans(own: str, beside: Iterable[tuple[str, Path | None]], gateway: GatewayConfig) -> Iterator[Plan]:
    folders = dict.fromkeys(gateway.flavours.names) | installed() | dict(beside)
    for name in sorted(filter(gateway.allows, folders.keys() - {own})):
        with suppress(Refusal):  # which that kernelspec's own verdict gives
            spec = _offered(name, folders[name], gateway)
            if found := dry_run_of(spec.folder, spec.document, gateway, name):
                yield found.plan


def _print(verdict: Verdict) -> None:
    if verdict.error:
        say(f"{verdict.path}: refused. {verdict.error}", err=True)
    elif verdict.proxy:
        say(f"{verdict.path}: ok. {verdict.image} is launched {verdict.launch}.")
        rows = [(name, setting.text, setting.source) for name, setting in verdict.settings.items()]
        print_table(("SETTING", "VALUE", "FROM"), rows, indent="  ")
        if verdict.warm_pool:
            say(f"  Warm pool: {verdict.warm_pool} It needs the right to patch pods, which doctor checks.")
    else:
        say(f"{verdict.path}: not managed. Its class_name is not one of ours, so no policy applies.")
    for warning in verdict.warnings:
        say(f"  Warning: {warning}", err=True)


def _effective(found: DryRun, flavoured: Json) -> dict[str, Effective]:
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
        source = FLAVOURS if origin is Origin.KERNELSPEC and name in flavoured else source
        value, chooser = decided.get(name, (given, ""))
        if not is_blank(found.env.get(chooser)):
            source = f"{chooser} in the kernelspec's env"
        elif value != given:
            bound = name.replace("request", "limit")
            if bound == name:
                capped = value == found.plan.settings.value(f"max_{name}")
                bound = f"max_{name}" if capped else name.replace("limit", "request")
                bound = "max_memory_per_user" if name == "memory_limit" and memory.ceiling_is_per_user else bound
            source = f"{bound} ({source}: {setting.describe(given)})"
        settings[name] = Effective(bool(value) if setting.kind is KEY else value, setting.describe(value), source)
    return settings


def installed() -> dict[str, Path]:
    return {
        name: Path(folder) for name, folder in KernelSpecManager(ensure_native_kernel=False).find_kernel_specs().items()
    }


def _offered(name: str, folder: Path | None, gateway: GatewayConfig) -> Spec:
    """Find the kernelspec that a gateway would use, with its flavour applied. Raises a Refusal, for a bad entry too."""
    flavours = gateway.flavours
    if problem := flavours.problems.get(name):
        raise Refusal(problem)
    if (flavour := flavours.entries.get(name)) is None:
        assert folder
        spec = Spec(folder, kernel_json.read(folder))
        return with_true_name(spec, gateway) if gateway.names_our_manager else spec
    try:
        if (base := folder if flavour.base == name else installed().get(flavour.base)) is None:
            raise no_base(flavour, flavours)
        return with_flavour(Spec(base, kernel_json.read(base)), flavour, gateway)
    except Refusal as refusal:
        raise Refusal(left_out(name, refusal)) from None
