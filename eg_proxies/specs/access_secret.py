"""The signing key and the admin token from a Secret, since the stock chart can give a gateway only plain variables."""

import asyncio
import base64
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any

from eg_proxies.config.parsing.scalars import is_blank
from eg_proxies.config.precedence import resolve_access, traitlets_values, variable
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.retries import persistently
from eg_proxies.model.errors import Refusal
from eg_proxies.model.tasks import within
from eg_proxies.model.types import Json

KEYS = {"user-signing-key": variable("user_signing_key"), "admin-token": variable("admin_token")}
PATIENCE = 20.0  # after which the gateway exits, and the kubelet starts it again


def secret_variables(config: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """What `access_secret` holds, as the variables that it stands for. It blocks, and raises a Refusal."""
    # A mistake in these settings has the gateway refuse every request.
    name = resolve_access(traitlets_values(config), environ).access.access_secret
    return _read(environ.get("EG_NAMESPACE", "default"), name) if name else {}


def with_secret(config: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment, with the Secret's value for each of the two variables that the operator has not set."""
    held = secret_variables(config, environ)
    return {**environ, **{name: value for name, value in held.items() if is_blank(environ.get(name))}}


@cache
def _read(namespace: str, name: str) -> dict[str, str]:
    what = f"access_secret names the Secret {name} in namespace {namespace}"
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop of its own
            secret = thread.submit(asyncio.run, _get(namespace, name)).result()
    except ApiError as error:
        raise Refusal(f"{what}, which cannot be read: {str(error).rstrip('.')}.") from None
    except asyncio.TimeoutError:
        raise Refusal(f"{what}, but the API server does not answer.") from None
    if secret is None:
        raise Refusal(f"{what}, which does not exist. The chart etc/helm/eg-proxies makes it.")
    values = {}
    for key, stands_for in KEYS.items():
        text = base64.b64decode((secret.get("data") or {}).get(key, "")).decode(errors="replace").strip()
        if not (text and text.isascii() and text.isprintable()):
            raise Refusal(f"{what}, whose key {key} is missing, or is not one line of ASCII text.")
        values[stands_for] = text
    return values


async def _get(namespace: str, name: str) -> Json | None:
    with closing(Api()) as api:
        return await within(PATIENCE, persistently()(api.get, path("secrets", namespace, name)))
