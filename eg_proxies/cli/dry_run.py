"""Takes a kernelspec through the gateway's own rules, as for a start that sets only KERNEL_USERNAME."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from string import Template

from eg_proxies.cli.gateway_config import KUBERNETES, SPARK_OPERATOR, Site
from eg_proxies.config.parsing.names import check_image, check_name
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.policy import Policy, decide, policy_variables
from eg_proxies.config.precedence import Resolution, resolve
from eg_proxies.config.settings import Settings
from eg_proxies.config.variables import VOLUME_LISTS, checked, launch_timeout, read
from eg_proxies.manifests import spark, templates
from eg_proxies.manifests.names import slug
from eg_proxies.manifests.pod import OwnerMetadata, kernel_objects
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

_OURS = {
    f"{module}.{proxy}": proxy
    for proxy, home in ((KUBERNETES, "kubernetes"), (SPARK_OPERATOR, "spark_operator"))
    for module in ("eg_proxies", f"eg_proxies.proxies.{home}")
}
BY_SCRIPT = "by its own script"
LANGUAGES = ("python", "r", "scala")  # those that Enterprise Gateway's images start
_REQUEST = {"KERNEL_USERNAME": "user"}
# What the gateway adds to every start.
_ADDED = {
    "KERNEL_ID": "00000000-0000-4000-8000-000000000000",
    "KERNEL_POD_NAME": "user-000000000000",
    "KERNEL_NAMESPACE": "user",
    "KERNEL_SERVICE_ACCOUNT_NAME": "default",
    "KERNEL_UID": "1000",
    "KERNEL_GID": "100",
    "RESPONSE_ADDRESS": "127.0.0.1:8877",
    "PORT_RANGE": "0..0",
    "PUBLIC_KEY": "key",
}


@dataclass(frozen=True)
class Rehearsal:
    proxy: str
    launch: str
    image: str
    env: dict[str, str]
    settings: Settings
    resolution: Resolution
    policy: Policy


def proxy_stanza(document: Json) -> Json:
    stanza = document.get("metadata", {}).get("process_proxy", {})
    if not isinstance(stanza, dict):
        raise Refusal("metadata.process_proxy must be an object, with class_name and config.")
    if not isinstance(stanza.get("class_name", ""), str):
        raise Refusal(f"class_name={quoted(stanza['class_name'])} must be one string.")
    if not isinstance(stanza.get("config", {}), dict):
        raise Refusal("metadata.process_proxy.config must be an object of settings.")
    return stanza


def rehearse(folder: Path, document: Json, site: Site) -> Rehearsal | None:
    """None for a kernelspec that names none of our classes. Raises the Refusal that a start would meet."""
    stanza, argv = proxy_stanza(document), document.get("argv", [])
    if not all(isinstance(word, str) for word in argv):
        raise Refusal("argv must hold strings only. Put each in quotes.")
    env = _environment(document, site.inherited | _REQUEST)
    proxy = _our_class(stanza.get("class_name", ""), argv)
    if not proxy:
        return None

    config, settings = stanza.get("config", {}), Settings()
    resolution = resolve(settings, config, site.settings_for(proxy), site.environ)
    _check_ports(config.get("port_range"), site)
    env = checked(env)
    launch_timeout(env, 1)
    for name in VOLUME_LISTS:
        read(env, name, parse_objects)
    submits = bool(argv) and spark.is_spark(env)
    policy = decide(settings, resolution, env, site.gateway_timeout, spark=submits or proxy == SPARK_OPERATOR)
    image = env.get("KERNEL_IMAGE") or config.get("image_name") or site.environ.get("EG_KERNEL_IMAGE")
    if not image:
        raise Refusal("No image is named. Set image_name in metadata.process_proxy.config.")
    image = check_image("The image", image)

    full = _ADDED | {"KERNEL_LANGUAGE": document.get("language", "").lower(), "KERNEL_EXECUTOR_IMAGE": image} | env
    full |= {"KERNEL_IMAGE": image} | policy_variables(policy)
    _check_identity(full, site)
    _check_language(full["KERNEL_LANGUAGE"])
    if submits:
        spark.script_variables(full, policy)
        spark.check_ceiling(full, policy)
    launch = BY_SCRIPT if argv else _build(folder, proxy, full, settings, policy)
    return Rehearsal(proxy, launch, image, env, settings, resolution, policy)


def _environment(document: Json, given: dict[str, str]) -> dict[str, str]:
    env = document.get("env", {})
    for name, value in env.items():
        if not isinstance(value, str):
            raise Refusal(f"{quoted(name)} in env must be a string, or Jupyter fails on it. Put its value in quotes.")
    return given | {name: Template(value).safe_substitute(given) for name, value in env.items()} | _REQUEST


def _our_class(name: str, argv: list[str]) -> str | None:
    if name in _OURS:
        return _OURS[name]
    stock = name.startswith("enterprise_gateway.")
    close = [] if stock else difflib.get_close_matches(name[:200], _OURS, n=1, cutoff=0.8)
    if re.match(r"\s*(eg.?prox\w*\.|Managed\w+\s*$)", name, re.IGNORECASE):
        raise Refusal(f"No class {quoted(name)} exists. Did you mean {close[0] if close else next(iter(_OURS))}?")
    if not argv and (stock or not name):
        raise Refusal(f"argv is empty, which needs metadata.process_proxy.class_name to be {next(iter(_OURS))}.")
    return None


def _check_ports(port_range: str | None, site: Site) -> None:
    """Enterprise Gateway's own rule, whose code cannot be imported here."""
    size = site.environ.get("EG_MIN_PORT_RANGE_SIZE", "1000")
    if not size.strip().isdecimal():
        raise Refusal(f"EG_MIN_PORT_RANGE_SIZE={quoted(size)} is not a whole number, so the gateway cannot start.")
    least = int(size)
    try:
        low, high = map(int, (port_range or "0..0").split("..")[:2])
        valid = low == high or (low >= 1024 and low + least <= high <= 65535)
    except ValueError:
        valid = False
    if not valid:
        raise Refusal(
            f"port_range={quoted(port_range)} must span at least {least} ports between 1024 and 65535. "
            "Write it like 40000..42000."
        )


def _check_identity(env: dict[str, str], site: Site) -> None:
    check_name("KERNEL_NAMESPACE", env["KERNEL_NAMESPACE"])
    check_name("KERNEL_SERVICE_ACCOUNT_NAME", env["KERNEL_SERVICE_ACCOUNT_NAME"], dots=True)
    for kind in ("UID", "GID"):
        value, prohibited = env[f"KERNEL_{kind}"], site.environ.get(f"EG_PROHIBITED_{kind}S", "0")
        if not re.fullmatch(r"\+?[0-9]{1,10}", value) or int(value) >= 2**32:
            raise Refusal(f"KERNEL_{kind}={quoted(value)} is not a numeric id. Write it like 1000.")
        if str(int(value)) in prohibited.replace(" ", "").split(","):
            raise Refusal(f"KERNEL_{kind}={value} is one that EG_PROHIBITED_{kind}S prohibits.")


def _check_language(language: str) -> None:
    """Another language may suit a site's own image, but stray punctuation around one of these is a slip."""
    if language.lower() not in LANGUAGES and slug(language) in LANGUAGES:
        raise Refusal(f"The language {quoted(language)} makes the kernel's image exit. Write {slug(language)}.")


def _build(folder: Path, proxy: str, env: dict[str, str], settings: Settings, policy: Policy) -> str:
    stamp = OwnerMetadata({}, {})
    if proxy == SPARK_OPERATOR:
        spark.check_ceiling(env, policy)
        spark.application(env, settings, policy, stamp)
        return "in-process, as a SparkApplication"
    template = templates.find_template(folder)
    kernel_objects(template, env, env["KERNEL_POD_NAME"], settings, stamp)
    return f"in-process, from {template.relative_to(folder)}" if template else "in-process"
