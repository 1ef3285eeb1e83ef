"""`eg-proxies token`."""

import re
import time
from contextlib import suppress
from typing import Annotated

import typer

from eg_proxies.cli.terminal import ConfigFile, say
from eg_proxies.config.parsing.durations import moment_label, parse_duration
from eg_proxies.config.tokens import SIGNING_KEY, issue
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.specs.gateway_config import read_gateway_config


def token(
    user: Annotated[str, typer.Argument(metavar="USER", help="The username, exactly as the kernels are to have it.")],
    expires: Annotated[str, typer.Option(metavar="DURATION", help="How long the token is good for.")] = "90d",
    config: ConfigFile = None,
) -> None:
    """Print a user's token, which their client sends as its gateway token.

    Run it where the gateway runs, or give it the gateway's user_signing_key in EG_PROXIES_USER_SIGNING_KEY.
    """
    lifetime = _lifetime(expires)
    if not (key := read_gateway_config(config).access.checked().access.user_signing_key):
        raise Refusal(f"No user_signing_key is set here. Run this in the gateway's pod, or set {SIGNING_KEY}.")
    try:
        say(issue(user.strip(), key, lifetime))
    except ValueError as error:
        raise Refusal(f"The username {error}.") from None
    say(f"It expires at {moment_label(time.time() + lifetime)} UTC.", err=True)


def _lifetime(typed: str) -> float:
    """A bare number may well mean days, and a capital M months."""
    with suppress(ValueError):
        if re.search("[a-zA-Z]", typed) and not re.search(r"[0-9 ]M\b", typed) and (seconds := parse_duration(typed)):
            return seconds
    raise Refusal(
        f"--expires {quoted(typed)} is no clear length of time. Every token expires: write it like 90d or 12h."
    )
