"""`eg-proxies adopt`: switch a kernelspec to our class, and change nothing else in it."""

import difflib
import json
import re
from pathlib import Path
from typing import Annotated

import typer

from eg_proxies.cli import kernel_json
from eg_proxies.cli.start_up import load_at_start_up
from eg_proxies.cli.terminal import ConfigFile, say
from eg_proxies.config.precedence import KUBERNETES, SPARK_OPERATOR
from eg_proxies.config.variables import LAUNCH_SCRIPTS
from eg_proxies.manifests import templates
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import dry_run_of, proxy_stanza
from eg_proxies.specs.gateway_config import read_gateway_config

_STOCK = "enterprise_gateway.services.processproxies"
_SUCCESSORS = {
    f"{_STOCK}.k8s.KubernetesProcessProxy": f"eg_proxies.{KUBERNETES}",
    f"{_STOCK}.spark_operator.SparkOperatorProcessProxy": f"eg_proxies.{SPARK_OPERATOR}",
}
_SUPPLIED = ("kernel-id", "port-range", "response-address", "public-key")
_AS_VARIABLES = {
    "kernel-class-name": "KERNEL_CLASS_NAME",
    "spark-context-initialization-mode": "KERNEL_SPARK_CONTEXT_INIT_MODE",
}


def adopt(
    folder: Annotated[Path, typer.Argument(metavar="KERNELSPEC_DIR", help="A folder with a kernel.json.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the difference, and write nothing.")] = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Also drop Enterprise Gateway's launch script, for faster starts.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Switch a Kubernetes kernelspec to the managed class.

    It prints the difference, and writes nothing that the gateway would refuse.
    It also has the gateway load eg-proxies at start-up, so that every request is guarded.
    """
    folder = kernel_json.folder_of(folder)
    file, document = folder / kernel_json.NAME, kernel_json.read(folder)
    stanza = proxy_stanza(document)
    old_class = stanza.get("class_name", "")
    stanza["class_name"] = _SUCCESSORS.get(old_class, old_class)
    gateway = read_gateway_config(config)
    found = dry_run_of(folder, document, gateway)
    if found and in_process and document.get("argv"):
        _drop_script(folder, document)
        found = dry_run_of(folder, document, gateway)
    if not found:
        raise Refusal(
            f"{file} names {old_class or 'no process proxy'}. Only Enterprise Gateway's KubernetesProcessProxy "
            "and SparkOperatorProcessProxy can be switched."
        )

    before = file.read_bytes().decode()
    if json.loads(before) == document:
        say(f"{file} is already managed.")
    else:
        _switch(folder, before, _edited(before, old_class, document), found.launch, dry_run)
    if not gateway.names_our_manager:
        load_at_start_up(folder.absolute().parent, config, dry_run=dry_run)


def _switch(folder: Path, before: str, after: str, launch: str, dry_run: bool) -> None:
    file = folder / kernel_json.NAME
    for line in difflib.unified_diff(before.splitlines(), after.splitlines(), str(file), str(file), lineterm=""):
        say(line.expandtabs(4))
    if not dry_run:
        kernel_json.write(folder, after)
    say(f"{'Dry run: it would be' if dry_run else 'Done: it is'} launched {launch}.")


def _drop_script(folder: Path, document: Json) -> None:
    argv = document["argv"]
    script = next((word for word in argv[:2] if Path(word).name in LAUNCH_SCRIPTS), None)
    if not script:
        raise Refusal(
            f"--in-process replaces only {' or '.join(LAUNCH_SCRIPTS)}, and argv runs {quoted(' '.join(argv[:2]))}. "
            "Adopt it without --in-process."
        )
    used = Path(script.replace("{resource_dir}", str(folder))).with_name(templates.NAME)
    kept = templates.find_template(folder)
    if used.is_file() and not (kept and kept.read_bytes() == used.read_bytes()):
        raise Refusal(f"The launch script uses {used}, which would be lost. Copy it into {folder} first.")

    arguments = iter(argv[argv.index(script) + 1 :])
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        name = flag.removeprefix("--").removeprefix("RemoteProcessProxy.")
        value = value if equals else next(arguments, "")
        if name in _AS_VARIABLES:
            document.setdefault("env", {})[_AS_VARIABLES[name]] = value
        elif name not in _SUPPLIED or not re.fullmatch(r"\{\w+\}", value):
            raise Refusal(f"argv has {quoted(f'{flag} {value}')}, which would be lost. Adopt it without --in-process.")
    document["argv"] = []


def _edited(text: str, old_class: str, document: Json) -> str:
    """Keeps the file's own layout wherever replacing the text says the same as the document."""
    text = text.replace(f'"{old_class}"', f'"{proxy_stanza(document)["class_name"]}"')
    if not document.get("argv"):
        text = re.sub(r'("argv"\s*:\s*)\[(?:\s*"(?:[^"\\]|\\.)*"\s*,?)*\s*\]', r"\1[]", text)
    return text if json.loads(text) == document else kernel_json.as_text(document)
