"""The commands, each with the example that its --help ends with."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from eg_proxies.cli.actions import stop, suspend
from eg_proxies.cli.adopt import adopt
from eg_proxies.cli.check import check
from eg_proxies.cli.doctor import doctor
from eg_proxies.cli.history import history
from eg_proxies.cli.install import install
from eg_proxies.cli.kernels import kernels
from eg_proxies.cli.terminal import say
from eg_proxies.cli.token import token
from eg_proxies.cli.usage import usage
from eg_proxies.model.errors import Refusal

_EXAMPLES: dict[Callable[..., None], str] = {
    install: "--sys-prefix --name python_large --memory-limit 6Gi --cull-idle-timeout 30m",
    check: "/usr/local/share/jupyter/kernels/*_managed",
    adopt: "--dry-run /usr/local/share/jupyter/kernels/python_kubernetes",
    doctor: "--namespace kernels",
    token: "ada --expires 30d",
    history: "--since 2d --user ada --cause oom_killed",
    kernels: "--state running --idle-for 30m",
    usage: "--since 30d --by kernelspec",
    suspend: "--node worker-3 --message 'This node is being replaced.'",
    stop: "--user ada --idle-for 7d --dry-run",
}


def _example(arguments: str) -> str:
    return f"\b\nExample:\n  eg-proxies {arguments}"  # \b keeps the lines as they are


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Refusal as refusal:
            say(f"Error: {refusal}", err=True)
            raise typer.Exit(1) from None

    return run


app = typer.Typer(
    name="eg-proxies",
    help="Install, check and operate managed Kubernetes kernels for Jupyter Enterprise Gateway.",
    epilog=_example("install --help"),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can print local variables, and one is the token
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command, _arguments in _EXAMPLES.items():
    app.command(epilog=_example(f"{_command.__name__} {_arguments}"))(_reporting(_command))
