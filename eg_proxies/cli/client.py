"""Calls our routes on a running gateway."""

import json
import os
import re
from collections.abc import Mapping
from http.client import HTTPException
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode
from urllib.request import ProxyHandler, Request, build_opener

import typer

from eg_proxies.cli.terminal import say
from eg_proxies.config.tokens import ADMIN_HEADER, ADMIN_TOKEN
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.selection import INCOMPLETE_HEADER
from eg_proxies.specs.gateway_config import read_gateway_config

TIMEOUT = 30
ACTION_TIMEOUT = 3600  # the gateway itself bounds a save and a deletion

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The gateway. By default it is on this host, at EG_PORT or 8888."),
]
Token = Annotated[str, typer.Option("--token", metavar="TOKEN", envvar="EG_AUTH_TOKEN", help="A client's token.")]

AdminToken = Annotated[
    str, typer.Option("--admin-token", metavar="TOKEN", envvar=ADMIN_TOKEN, help="The gateway's admin_token.")
]

_REMEDIES = {
    401: "refused the token. Give its admin_token with --admin-token, or a client's token with --token.",
    404: "lacks this eg-proxies route. The routes appear at the first launch of a managed kernel, or at start-up with "
    "ManagedMappingKernelManager. If it has a base URL, add that to --url.",
}


class GatewayError(Refusal):
    """`status` is the gateway's, and `complaint` is its own message."""

    def __init__(self, base: str, status: int, complaint: str) -> None:
        super().__init__(f"The gateway at {base} {_REMEDIES.get(status) or f'answered {status}: {complaint}'}", status)
        self.complaint = complaint


class Client:
    def __init__(self, url: str | None, token: str, admin_token: str) -> None:
        self._base, self._is_local = _address(url)
        if not (url or admin_token):  # the gateway is the one beside this command
            admin_token = read_gateway_config(None).access.access.admin_token or ""
        token, admin_token = _sendable(token, "token"), _sendable(admin_token, "admin token")
        self._headers = {"Authorization": token and f"token {token}", ADMIN_HEADER: admin_token}
        self.is_incomplete = False  # a listing has lacked other replicas' kernels

    def rows(self, route: str, query: Mapping[str, str]) -> list[Json]:
        rows = self._call("GET", route, query, TIMEOUT)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise self._not_ours()
        return rows

    def object(self, route: str, query: Mapping[str, str], key: str, method: str = "GET") -> Json:
        """The reply must have that `key`."""
        reply = self._call(method, route, query, TIMEOUT if method == "GET" else ACTION_TIMEOUT)
        if not isinstance(reply, dict) or key not in reply:
            raise self._not_ours()
        return reply

    def _call(self, method: str, route: str, query: Mapping[str, str], timeout: float) -> Any:
        url = f"{self._base}/api/eg-proxies/{route}?{urlencode(query, errors='replace')}"
        request = Request(url, b"" if method == "POST" else None, method=method)
        for name, value in self._headers.items():
            if value:
                request.add_unredirected_header(name, value)
        try:
            with build_opener(ProxyHandler({} if self._is_local else None)).open(request, timeout=timeout) as response:
                if why := response.headers[INCOMPLETE_HEADER]:
                    self.is_incomplete = True
                    say(f"Warning: other replicas' kernels are missing, because {unquote(why)}.", err=True)
                return _parsed(response.read())
        except HTTPError as error:
            with error:
                raise GatewayError(self._base, error.code, _complaint(error)) from None
        except (OSError, HTTPException, UnicodeError) as error:
            raise Refusal(f"No answer from {self._base}: {getattr(error, 'reason', error)}. Check --url.") from None

    def _not_ours(self) -> Refusal:
        return Refusal(f"What answers at {self._base} is not a gateway with eg-proxies. Check --url.")


def _sendable(token: str, what: str) -> str:
    if not ((token := token.strip()).isascii() and token.isprintable()):
        raise Refusal(f"The {what} holds a character that no HTTP header can carry.")
    return token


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
    return str((isinstance(body, dict) and body.get("message")) or error.reason)
