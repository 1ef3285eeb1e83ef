"""Asks a running gateway for one of our listings."""

import json
import os
import re
from http.client import HTTPException
from typing import Annotated
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import typer

from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json

TIMEOUT = 15

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The gateway. By default it is on this host, at EG_PORT or 8888."),
]
Token = Annotated[str, typer.Option("--token", metavar="TOKEN", envvar="EG_AUTH_TOKEN", help="The gateway's token.")]

_REMEDIES = {
    401: "refused the token. Give its EG_AUTH_TOKEN with --token.",
    403: "does not list kernels. Start it with EG_LIST_KERNELS=True.",
    404: "has no eg-proxies routes. They appear at the first launch of a managed kernel, or at start-up with "
    "ManagedMappingKernelManager. If it has a base URL, add that to --url.",
}


def fetch(listing: str, url: str | None, token: str, query: dict[str, str]) -> list[Json]:
    base, local = _address(url)
    request = Request(f"{base}/api/eg-proxies/{listing}?{urlencode(query, errors='replace')}")
    if token := token.strip():
        if not (token.isascii() and token.isprintable()):
            raise Refusal("The token holds a character that no HTTP header can carry.")
        request.add_unredirected_header("Authorization", f"token {token}")
    try:
        with build_opener(ProxyHandler({} if local else None)).open(request, timeout=TIMEOUT) as response:
            rows = _parsed(response.read())
    except HTTPError as error:
        with error:
            raise Refusal(f"The gateway at {base} {_REMEDIES.get(error.code) or _complaint(error)}") from None
    except (OSError, HTTPException, UnicodeError) as error:
        raise Refusal(f"No answer from {base}: {getattr(error, 'reason', error)}. Check --url.") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise Refusal(f"What answers at {base} is not a gateway with eg-proxies. Check --url.")
    return rows


def _address(url: str | None) -> tuple[str, bool]:
    """The base URL, and whether it is on this host, where a site's HTTP proxy must not see the token."""
    if not url:
        url = f"127.0.0.1:{os.environ.get('EG_PORT', '8888')}/{os.environ.get('EG_BASE_URL', '').strip('/')}"
    base = (url.strip() if "://" in url else f"http://{url.strip()}").rstrip("/")
    # It is not quoted back, since it may hold a token or a password.
    match = re.fullmatch(r"https?://(\[[0-9a-f:]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w./~%+-]*)?", base, re.ASCII | re.I)
    if not match or int((match[2] or ":0")[1:]) > 65535:
        raise Refusal("--url is not an address like http://gateway:8888. A token goes in --token.")
    return base, match[1] in ("127.0.0.1", "localhost", "[::1]")


def _parsed(body: bytes) -> object:
    try:
        return json.loads(body)
    except ValueError:
        return None


def _complaint(error: HTTPError) -> str:
    body = _parsed(error.read())
    return f"answered {error.code}: {(isinstance(body, dict) and body.get('message')) or error.reason}"
