"""`eg-proxies token`."""

from typing import Annotated

import typer

from eg_proxies.cli.terminal import ConfigFile, say
from eg_proxies.config.parsing.durations import parse_duration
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
    try:
        lifetime = parse_duration(expires)
    except ValueError as error:
        raise Refusal(f"--expires {quoted(expires)} {error}.") from None
    if not lifetime:
        raise Refusal("Every token expires. Write --expires like 90d or 12h.")
    if not (key := read_gateway_config(config).access.checked().access.user_signing_key):
        raise Refusal(f"No user_signing_key is set here. Run this in the gateway's pod, or set {SIGNING_KEY}.")
    try:
        say(issue(user.strip(), key, lifetime))
    except ValueError as error:
        raise Refusal(f"The username {error}.") from None
