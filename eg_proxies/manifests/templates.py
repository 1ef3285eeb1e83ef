"""A site's own kernel-pod.yaml.j2, rendered with the variables and the filter that EG's launcher gives it."""

import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml
from jinja2.utils import htmlsafe_json_dumps

from eg_proxies.config.parsing.structures import PlainLoader, parse_objects
from eg_proxies.config.variables import VOLUME_LISTS, read, redacted
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

NAME = "kernel-pod.yaml.j2"
MAX_MANIFEST = 262_144
LASTING_KINDS = ("PersistentVolume", "PersistentVolumeClaim")
PER_POD_KINDS = ("Secret", "ConfigMap", "Service")

_PLAIN = re.compile(r"(?:[\w/]|[.+-]\w)[\w./@+-]*|", re.ASCII)


def find_template(folder: Path) -> Path | None:
    return next((path for path in (folder / NAME, folder / "scripts" / NAME) if path.is_file()), None)


def mentions(template: Path, key: str) -> bool:
    """Whether a template that only a launch script renders has `key` outside its comments."""
    try:
        lines = template.read_text("utf-8-sig", "replace").splitlines()
    except OSError:  # the script fails on it too, and is then quoted
        return False
    return any(key in line.partition("#")[0] for line in lines)


def render(template: Path, env: Mapping[str, str], first_name: str) -> list[Json]:
    """The objects that the template declares. A claim named after the pod keeps the name of the kernel's first."""
    keywords: dict[str, Any] = {name.lower(): value for name, value in env.items() if name.startswith("KERNEL_")}
    keywords |= {name.lower(): read(env, name, parse_objects) for name in VOLUME_LISTS if name in env}
    try:
        objects = _objects(template, keywords)
    except Refusal:
        raise
    except Exception as error:  # a template is a program, which can raise anything
        raise Refusal(f"{NAME} cannot be rendered: {redacted(str(error), env)}") from None
    pod = _checked_pod(objects)

    def lasting(part: Json) -> Any:
        return json.loads(json.dumps(part).replace(env["KERNEL_POD_NAME"], first_name))

    for volume in pod["spec"].get("volumes") or []:
        if "persistentVolumeClaim" in volume:
            volume["persistentVolumeClaim"] = lasting(volume["persistentVolumeClaim"])
    return [lasting(item) if item["kind"] in LASTING_KINDS else item for item in objects]


def _checked_pod(objects: list[Json]) -> Json:
    for kind, count in Counter(item["kind"] for item in objects).items():
        if kind not in ("Pod", *LASTING_KINDS, *PER_POD_KINDS) or count > 1:
            allowed = ", ".join((*PER_POD_KINDS, *LASTING_KINDS))
            raise Refusal(
                f"{NAME} declares {count} of kind {quoted(kind)}. It may have a Pod and one each of {allowed}."
            )
    pod = next((item for item in objects if item["kind"] == "Pod"), {})
    check_pod(pod, NAME)
    for item in (item for item in objects if item is not pod):
        check_metadata(item, NAME)
        if not (item.get("metadata") or {}).get("name"):
            raise Refusal(f"{NAME}: its {item['kind']} has no metadata.name.")
    return pod


class _Quoted(str):
    """YAML, as against text: from a quoting filter, a macro or a block."""


class _Verbatim:
    """Carries text past the YAML parser as a placeholder, so that a template that forgets the filter is still safe.

    Any expression may derive from a user's text, so only single words and the template's own literals go through.
    """

    def __init__(self, literals: Collection[object]) -> None:
        self._literals = literals
        self._mark = f"verbatim{secrets.token_hex(8)}x"
        self._held: list[str] = []

    def hold(self, value: object) -> object:
        if isinstance(value, list | dict):
            return _yaml_safe(value)
        if not isinstance(value, str) or isinstance(value, _Quoted):
            return value
        if _PLAIN.fullmatch(value) or value in self._literals:
            return value
        self._held.append(value)
        return f"{self._mark}{len(self._held) - 1}x"

    def restore(self, dumped: str) -> str:
        def escaped(match: re.Match[str]) -> str:
            return self.restore(json.dumps(self._held[int(match[1])])[1:-1])

        return re.sub(rf"{self._mark}(\d+)x", escaped, dumped)


def _keeping_quoted(layout: Callable[..., str]) -> Callable[..., str]:
    def apply(text: object, *arguments: object, **keywords: object) -> str:
        result = layout(text, *arguments, **keywords)
        return _Quoted(result) if isinstance(text, _Quoted) else result

    return apply


def _yaml_safe(value: object) -> _Quoted:
    if isinstance(value, jinja2.Undefined):
        value = None
    if isinstance(value, str):
        value = str(value)  # PyYAML refuses a subclass
    style = '"' if isinstance(value, str) else None
    dumped = yaml.safe_dump(value, default_style=style, default_flow_style=True, width=MAX_MANIFEST)
    return _Quoted(dumped.removesuffix("...\n").strip())


def _objects(template: Path, keywords: Mapping[str, Any]) -> list[Json]:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent, encoding="utf-8-sig"), trim_blocks=True, lstrip_blocks=True
    )
    jinja.concat = lambda parts: _Quoted("".join(parts))  # type: ignore[method-assign]
    jinja.filters |= {
        "yaml_safe": _yaml_safe,
        "tojson": lambda value, indent=None: _Quoted(htmlsafe_json_dumps(value, indent=indent, sort_keys=True)),
        "safe": _Quoted,
        "indent": _keeping_quoted(jinja2.filters.do_indent),
        "trim": _keeping_quoted(jinja2.filters.do_trim),
    }
    try:
        tree = jinja.parse(template.read_text("utf-8-sig"))
        verbatim = _Verbatim({node.value for node in tree.find_all(jinja2.nodes.Const)})
        jinja.finalize = verbatim.hold
        text = jinja.from_string(tree).render(keywords)
        if len(text) > MAX_MANIFEST:
            raise Refusal(f"{NAME} renders to more than {MAX_MANIFEST} characters.")
        documents = [item for item in yaml.load_all(text, PlainLoader) if item]
    except jinja2.TemplateSyntaxError as error:
        raise Refusal(f"{NAME}, line {error.lineno}: {error.message}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the rendered line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise Refusal(f"{NAME} renders to invalid YAML at line {line}: {error.problem}") from None
    if not all(isinstance(item, dict) and isinstance(item.get("kind"), str) for item in documents):
        raise Refusal(f"{NAME} renders a document that has no kind.")
    objects: list[Json] = json.loads(verbatim.restore(json.dumps(documents)))
    return objects


def check_pod(pod: Json, source: str) -> None:
    """Check the parts of a site's pod that we go on to read. The API server judges the rest.

    `source` names where the manifest came from, for the refusal.
    """
    spec = pod.get("spec")
    if not isinstance(spec, dict) or not spec.get("containers"):
        raise Refusal(f"{source} declares no Pod with a container.")
    for field in ("containers", "initContainers", "volumes", "tolerations", "imagePullSecrets"):
        _check_list(source, spec.get(field), f"spec.{field}")
    for field in ("nodeSelector", "securityContext"):
        _check_mapping(source, spec.get(field), f"Pod's spec.{field}")
    _check_mapping(source, spec.get("affinity"), "Pod's spec.affinity", "podAffinity")
    container = spec["containers"][0]
    _check_list(source, container.get("env"), "spec.containers[0].env", named=True)
    _check_list(source, container.get("envFrom"), "spec.containers[0].envFrom")
    for field in ("containers", "initContainers"):
        for number, each in enumerate(spec.get(field) or []):
            _check_list(source, each.get("volumeMounts"), f"spec.{field}[{number}].volumeMounts")
    _check_mapping(source, container.get("resources"), "Pod's spec.containers[0].resources", "requests", "limits")
    _check_mapping(source, container.get("securityContext"), "Pod's spec.containers[0].securityContext")
    _check_mapping(source, container.get("lifecycle"), "Pod's spec.containers[0].lifecycle")
    check_metadata(pod, source)


def check_metadata(item: Json, source: str) -> None:
    _check_mapping(source, item.get("metadata"), f"{item['kind']}'s metadata", "labels", "annotations")


def _check_list(source: str, items: object, where: str, *, named: bool = False) -> None:
    items = items or []
    if not isinstance(items, list) or not all(isinstance(one, dict) for one in items):
        raise Refusal(f"{source}: the Pod's {where} must be a list of mappings.")
    if named and not all(isinstance(one.get("name"), str) for one in items):
        raise Refusal(f"{source}: each entry of the Pod's {where} must have a name.")


def _check_mapping(source: str, found: object, where: str, *inner: str) -> None:
    found = found or {}
    if not isinstance(found, dict):
        raise Refusal(f"{source}: the {where} must be a mapping.")
    for key in inner:
        _check_mapping(source, found.get(key), f"{where}.{key}")
