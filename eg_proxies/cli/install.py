"""`eg-proxies install`: a packaged kernelspec, with an option for every setting."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from jupyter_core.paths import SYSTEM_JUPYTER_PATH, jupyter_data_dir

from eg_proxies.cli import kernel_json
from eg_proxies.cli.start_up import load_at_start_up
from eg_proxies.cli.terminal import say
from eg_proxies.config.parsing.names import check_image
from eg_proxies.config.policy import decide
from eg_proxies.config.precedence import check_kernelspec_key, resolve
from eg_proxies.config.settings import KERNELSPEC_SETTINGS, SETTINGS
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.flavours import edited, parse_kernelspec_name, stored_form
from eg_proxies.specs.offered import with_rule

DEFAULT = "python_managed"


def _option(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from the signature, so `**options` is replaced there by one parameter a setting."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, setting in SETTINGS.items():
        metavar = kind.replace(" or ", "|") if " or " in (kind := setting.kind.name) else kind.upper()
        option = typer.Option(
            _option(name), metavar=metavar, help=setting.meaning, hidden=name not in KERNELSPEC_SETTINGS
        )
        command.__annotations__[name] = annotation = Annotated[str | None, option]
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


@_with_settings
def install(
    kernelspec: Annotated[
        str | None, typer.Argument(help=f"{DEFAULT} (the default), python_gpu_managed, r_managed or scala_managed.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Write all of those.")] = False,
    prefix: Annotated[Path | None, typer.Option(metavar="DIR", help="Write under DIR/share/jupyter/kernels.")] = None,
    user: Annotated[bool, typer.Option("--user", help="Write to this user's Jupyter data directory.")] = False,
    sys_prefix: Annotated[bool, typer.Option("--sys-prefix", help="Write to this Python environment.")] = False,
    name: Annotated[str | None, typer.Option(help="The kernelspec's name, which is its folder's.")] = None,
    display_name: Annotated[str | None, typer.Option(help="What users see. The default states the policy.")] = None,
    image: Annotated[str | None, typer.Option(help="The kernel's container image.")] = None,
    **options: str | None,
) -> None:
    """Write a packaged kernelspec, with your image and policy.

    An empty value removes a packaged setting. With no location, it goes to the system's Jupyter directory.
    It also has the gateway load eg-proxies at start-up, so that every request is guarded.
    """
    kernels = _location(prefix, user, sys_prefix) / "kernels"
    packaged = _packaged()
    if every and any(value is not None for value in (kernelspec, name, display_name, image)):
        raise Refusal("--all takes no kernelspec, --name, --display-name or --image, since each has its own.")
    name = None if name is None else _folder_name(name)
    base = kernelspec or (name if name and name in packaged else DEFAULT)
    if base not in packaged:
        raise Refusal(f"No kernelspec {quoted(base)} is packaged. Choose from {', '.join(packaged)}.")
    given = {setting: _stored(setting, typed) for setting, typed in options.items() if typed is not None}
    if image is not None:
        given["image_name"] = check_image("--image", image)

    documents = {name or each: _filled(packaged[each], given, display_name) for each in (packaged if every else [base])}
    for folder, document in documents.items():
        verb = "Replaced" if (kernels / folder / kernel_json.NAME).exists() else "Wrote"
        kernel_json.write(kernels / folder, kernel_json.as_text(document))
        say(f"{verb} {kernels / folder}: {document['display_name']}")
    load_at_start_up(kernels)


def _location(prefix: Path | None, user: bool, sys_prefix: bool) -> Path:
    if (prefix is not None) + user + sys_prefix > 1:
        raise Refusal("--prefix, --user and --sys-prefix are different places. Give one of them.")
    if prefix or sys_prefix:
        return (prefix or Path(sys.prefix)).expanduser() / "share/jupyter"
    return Path(jupyter_data_dir() if user else SYSTEM_JUPYTER_PATH[0])


def _packaged() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries them inside the package, and a checkout beside it.
    root = package if (package / "kernelspecs").is_dir() else package.parent
    return {file.parent.name: file.parent for file in sorted(root.glob(f"kernelspecs/*/{kernel_json.NAME}"))}


def _folder_name(name: str) -> str:
    try:
        return parse_kernelspec_name(name)
    except ValueError as error:
        raise Refusal(f"--name {quoted(name)} {error}.") from None


def _stored(setting: str, typed: str) -> object:
    check_kernelspec_key(setting)
    try:
        return stored_form(setting, typed)
    except ValueError as error:
        raise Refusal(f"{_option(setting)} {quoted(typed)} {error}.") from None


def _filled(source: Path, given: Json, display_name: str | None) -> Json:
    document = kernel_json.read(source)
    proxy = document["metadata"]["process_proxy"]
    proxy["config"] = edited(proxy["config"], given)
    settings = resolve(proxy["config"], {}, {}).checked()
    policy = decide(settings, document["env"])
    document["display_name"] = (display_name or "").strip() or with_rule(
        document["display_name"], settings.kernel, policy, document["language"]
    )
    return document
