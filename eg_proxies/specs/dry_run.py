"""Plans a launch of a kernelspec as the gateway would, for a start that sets only KERNEL_USERNAME."""

import difflib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template

from eg_proxies.config.parsing.names import check_image
from eg_proxies.config.parsing.structures import parse_structure
from eg_proxies.config.precedence import KUBERNETES, SPARK_OPERATOR
from eg_proxies.config.variables import LAUNCH_VARIABLES, VOLUME_LISTS
from eg_proxies.launch.plan import GatewayRules, Kernelspec, LaunchKind, Plan, StartRequest, plan_launch
from eg_proxies.manifests.names import slug
from eg_proxies.manifests.templates import find_template
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.gateway_config import GatewayConfig

OUR_CLASSES = {f"eg_proxies.{proxy}": proxy for proxy in (KUBERNETES, SPARK_OPERATOR)}
# These run a kernel under the gateway's own account: on its host, as a kernelspec with no class does, or over ssh.
LOCAL_CLASSES = (
    "",
    "enterprise_gateway.services.processproxies.processproxy.LocalProcessProxy",
    "enterprise_gateway.services.processproxies.distributed.DistributedProcessProxy",
)
LANGUAGES = ("python", "r", "scala")  # those that Enterprise Gateway's images start
_REQUEST = {"KERNEL_USERNAME": "user"}
_KERNEL_ID = "00000000-0000-4000-8000-000000000000"
_CALLBACK = {"RESPONSE_ADDRESS": "127.0.0.1:8877", "PORT_RANGE": "0..0", "PUBLIC_KEY": "key"}
# The settings that Enterprise Gateway passes on to every kernel, with their defaults.
_PASSED_ON = {"EG_MIN_PORT_RANGE_SIZE": "1000", "EG_MAX_PORT_RANGE_RETRIES": "5", "EG_IMPERSONATION_ENABLED": "False"}
_SAMPLE = "sample"
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$(\w+)")


@dataclass(frozen=True)
class DryRun:
    proxy: str
    launch: str  # in words
    env: dict[str, str]  # the kernelspec's, filled in
    unchecked: list[str]  # those of its variables that only a client's can complete
    plan: Plan

    def varies(self, name: str) -> bool:
        """Whether the kernelspec makes this variable from what a client sends, its username included."""
        named = _placeholders(self.plan.kernelspec.env.get(name, ""))
        return name in self.unchecked or bool(named & _REQUEST.keys())


def proxy_stanza(document: Json) -> Json:
    stanza = document.get("metadata", {}).get("process_proxy", {})
    if not isinstance(stanza, dict):
        raise Refusal("metadata.process_proxy must be an object, with class_name and config.")
    if not isinstance(stanza.get("class_name", ""), str):
        raise Refusal(f"class_name={quoted(stanza['class_name'])} must be one string.")
    if not isinstance(stanza.get("config", {}), dict):
        raise Refusal("metadata.process_proxy.config must be an object of settings.")
    return stanza


def is_stock(class_name: str) -> bool:
    """With no class named, Enterprise Gateway runs the kernel on its own host."""
    return not class_name or class_name.startswith("enterprise_gateway.")


def dry_run_of(folder: Path, document: Json, gateway: GatewayConfig, name: str = "") -> DryRun | None:
    """None for a kernelspec that names none of our classes. Raises the Refusal that a start would meet.

    A flavour has a `name` that is not its folder's.
    """
    stanza, argv = proxy_stanza(document), document.get("argv", [])
    if not all(isinstance(word, str) for word in argv):
        raise Refusal("argv must hold strings only. Put each in quotes.")
    env, unchecked = _environment(document, gateway)
    proxy = _our_class(stanza.get("class_name", ""), argv)
    if not proxy:
        return None

    config, template = stanza.get("config", {}), find_template(folder)
    settings = gateway.settings_for(proxy, config).checked()
    _check_ports(config.get("port_range"), gateway)
    language, uses_operator = document.get("language", ""), proxy == SPARK_OPERATOR
    spec = Kernelspec(name or folder.name, language, document.get("env", {}), argv, template, uses_operator, settings)
    rules = GatewayRules(
        apply=partial(_apply_stock_rules, config, gateway),
        shared_namespace=gateway.shared_namespace,
        service_account=gateway.environ.get("EG_DEFAULT_KERNEL_SERVICE_ACCOUNT_NAME", "default"),
        cull_idle_timeout=gateway.gateway_timeout,
        launch_timeout=60,
        callback_env=_CALLBACK,
        script_env={},
        gateway_namespace=gateway.namespace,
    )
    plan = plan_launch(spec, StartRequest(_KERNEL_ID, _REQUEST, env), rules, None).checked()
    _check_language(plan.env["KERNEL_LANGUAGE"])
    launch = "by its own script"
    if spec.kind is LaunchKind.SPARK_APPLICATION:
        launch = "in-process, as a SparkApplication"
    elif spec.kind is LaunchKind.POD:
        launch = f"in-process, from {template.relative_to(folder)}" if template else "in-process"
    return DryRun(proxy, launch, env, unchecked, plan)


def _environment(document: Json, gateway: GatewayConfig) -> tuple[dict[str, str], list[str]]:
    """Jupyter fills a kernelspec's `env` in from the request's. A word stands in for what only a client can send."""
    given, env, unchecked = gateway.inherited | _REQUEST, {}, []
    for name, value in document.get("env", {}).items():
        if not isinstance(value, str):
            raise Refusal(f"{quoted(name)} in env must be a string, or Jupyter fails on it. Put its value in quotes.")
        named = _placeholders(value) - given.keys()
        samples = dict.fromkeys(filter(gateway.client_may_send, named if name in LAUNCH_VARIABLES else ()), _SAMPLE)
        if samples:
            unchecked.append(name)
        is_text = name.endswith("IMAGE") or (name in VOLUME_LISTS and not _PLACEHOLDER.fullmatch(value.strip()))
        if is_text or not samples:
            text = Template(value).safe_substitute(given | samples)
            env[name] = _checkable_part(name, text) if samples else text
    return given | env | _REQUEST, unchecked


def _placeholders(value: str) -> set[str]:
    return {braced or bare for braced, bare in _PLACEHOLDER.findall(value)}


def _checkable_part(name: str, text: str) -> str:
    """Leave out what no word can stand in for: an image's digest or registry port, or a whole item of a list."""
    if name not in VOLUME_LISTS:
        return re.sub(rf"@[\w:]*{_SAMPLE}[\w:]*|:{_SAMPLE}(?=/)", "", text)
    with suppress(ValueError):  # the planner words the refusal
        if isinstance(items := parse_structure(text), list) and _SAMPLE in items:
            return json.dumps([item for item in items if item != _SAMPLE])
    return text


def _our_class(name: str, argv: list[str]) -> str | None:
    if name in OUR_CLASSES:
        return OUR_CLASSES[name]
    if re.match(r"\s*(eg.?prox\w*\.|Managed\w+\s*$)", name, re.IGNORECASE):
        close = difflib.get_close_matches(name.rpartition(".")[2][:200], OUR_CLASSES.values(), n=1) or [KUBERNETES]
        raise Refusal(f"No class {quoted(name)} exists. Did you mean eg_proxies.{close[0]}?")
    if not argv and is_stock(name):
        raise Refusal(f"argv is empty, which needs metadata.process_proxy.class_name to be {next(iter(OUR_CLASSES))}.")
    return None


def _check_ports(port_range: str | None, gateway: GatewayConfig) -> None:
    """Enterprise Gateway's own rule, whose code cannot be imported here."""
    size = gateway.environ.get("EG_MIN_PORT_RANGE_SIZE", _PASSED_ON["EG_MIN_PORT_RANGE_SIZE"])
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


def _apply_stock_rules(config: Json, gateway: GatewayConfig, env: dict[str, str]) -> dict[str, str]:
    """Enterprise Gateway's own rules for ids, images and variables, whose code cannot be imported here."""
    env = {"KERNEL_UID": "1000", "KERNEL_GID": "100"} | env
    for kind in ("UID", "GID"):
        value, prohibited = env[f"KERNEL_{kind}"], gateway.environ.get(f"EG_PROHIBITED_{kind}S", "0")
        if not re.fullmatch(r"\+?[0-9]{1,10}", value) or int(value) >= 2**32:
            raise Refusal(f"KERNEL_{kind}={quoted(value)} is not a numeric id. Write it like 1000.")
        if str(int(value)) in prohibited.replace(" ", "").split(","):
            raise Refusal(f"KERNEL_{kind}={value} is one that EG_PROHIBITED_{kind}S prohibits.")
    image = env.get("KERNEL_IMAGE") or config.get("image_name") or gateway.environ.get("EG_KERNEL_IMAGE")
    if not image:
        raise Refusal("No image is named. Set image_name in metadata.process_proxy.config.")
    image = check_image("The image", image)
    executor = config.get("executor_image_name") or gateway.environ.get("EG_KERNEL_EXECUTOR_IMAGE") or image
    if gateway.environ.get("EG_MIRROR_WORKING_DIRS", "").lower() != "true":
        env.pop("KERNEL_WORKING_DIR", None)
    added = {name: gateway.environ.get(name, default) for name, default in _PASSED_ON.items()}
    return {"KERNEL_EXECUTOR_IMAGE": executor.strip()} | env | added | {"KERNEL_IMAGE": image, "KERNEL_GATEWAY": "1"}


def _check_language(language: str) -> None:
    """Another language may suit a site's own image, but stray punctuation around one of these is a slip."""
    if language.lower() not in LANGUAGES and slug(language) in LANGUAGES:
        raise Refusal(f"The language {quoted(language)} makes the kernel's image exit. Write {slug(language)}.")
