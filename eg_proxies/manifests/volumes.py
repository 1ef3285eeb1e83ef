"""The volumes that the settings give a kernel, beside those that its variables name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import normpath

from eg_proxies.config.parsing.quantities import memory_quantity
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.parsing.user_patterns import USER, with_user
from eg_proxies.config.settings import KernelSettings
from eg_proxies.config.variables import VOLUME_LISTS, read
from eg_proxies.manifests import homes
from eg_proxies.manifests.homes import Home
from eg_proxies.manifests.names import user_slug
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json

_SHM, _SHM_PATH = "eg-proxies-shm", "/dev/shm"
_UNFILLED = re.compile(r"\{\{\s*kernel_\w+[^{}]*\}\}|(?<!\$)\{user(?:name)?\}", re.IGNORECASE)


@dataclass(frozen=True)
class Volumes:
    volumes: list[Json]
    mounts: list[Json]
    home: Home | None  # which is among them

    @classmethod
    def of(cls, env: Mapping[str, str], settings: KernelSettings, home: Home | None) -> "Volumes":
        """Gather the settings' volumes.

        Raises a Refusal if one of them has the name or the path of one in the variables.
        """
        user = user_slug(env["KERNEL_USERNAME"])
        volumes, mounts = with_user(settings.volumes or [], user), with_user(settings.volume_mounts or [], user)
        if home:
            volumes.append({"name": homes.VOLUME, "persistentVolumeClaim": {"claimName": home.claim_name}})
            mounts.append({"name": homes.VOLUME, "mountPath": home.path})
        if settings.shm_size:
            memory = {"medium": "Memory", "sizeLimit": memory_quantity(settings.shm_size)}
            volumes.append({"name": _SHM, "emptyDir": memory})
            mounts.append({"name": _SHM, "mountPath": _SHM_PATH})
        for variable, key, ours in zip(VOLUME_LISTS, ("name", "mountPath"), (volumes, mounts), strict=True):
            _check_distinct(variable, key, ours, read(env, variable, parse_objects) or [])
        return cls(volumes, mounts, home)

    def as_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Add them to the volume variables, for a pod that a launch script or the Spark operator makes."""
        return {
            variable: json.dumps([*(read(env, variable, parse_objects) or []), *ours], ensure_ascii=False)
            for variable, ours in zip(VOLUME_LISTS, (self.volumes, self.mounts), strict=True)
            if ours
        }

    def add_to(self, spec: Json) -> None:
        """Add them to a pod. They take the place of a template's own, where those have the same name or path."""
        for owner, field, key, ours in (
            (spec, "volumes", "name", self.volumes),
            (spec["containers"][0], "volumeMounts", "mountPath", self.mounts),
        ):
            if taken := [item[key] for item in ours]:
                owner[field] = [item for item in owner.get(field) or [] if item.get(key) not in taken] + ours


def scratch_mounts(spec: Json) -> list[str]:
    """Where the kernel's container has storage that ends with its pod.

    A volume that another container mounts is left out, since what changes there may not be the kernel's work.
    """
    own, *others = spec["containers"]
    others += [each for each in spec.get("initContainers") or [] if each.get("restartPolicy") == "Always"]
    shared = [mount.get("name") for each in others for mount in each.get("volumeMounts") or []]
    volumes = [each for each in spec.get("volumes") or [] if each.get("name") not in shared]
    names = [each.get("name") for each in volumes if each.keys() == {"name"} or each.keys() & {"emptyDir", "ephemeral"}]
    mounts = {normpath(f"/{each.get('mountPath')}".replace("//", "/")): each for each in own.get("volumeMounts") or []}
    runtimes = [] if _SHM_PATH in mounts or spec.get("hostIPC") else [_SHM_PATH]
    return runtimes + [path for path, mount in mounts.items() if mount.get("name") in names]


def check_filled(kernelspec_env: Mapping[str, str]) -> None:
    """Refuse a placeholder in a kernelspec's volume variables.

    Nothing renders a kernelspec's `env` as a template, so all users would share a folder of that very name.
    """
    for variable in VOLUME_LISTS:
        if found := _UNFILLED.search(kernelspec_env.get(variable, "")):
            setting = variable.removeprefix("KERNEL_").lower()
            raise Refusal(
                f"{variable} has {quoted(found[0])}, which nothing fills in, so all users would share it. "
                f"Move the list from the kernelspec's env to the setting {setting}, and write {USER} there."
            )


def _check_distinct(variable: str, key: str, ours: list[Json], theirs: list[Json]) -> None:
    given, seen = [str(item.get(key)).rstrip("/") for item in theirs], set()
    for value in (item[key].rstrip("/") for item in ours):
        if value in given:
            raise Refusal(f"{variable} has the {key} {quoted(value)}, which a setting gives already. Choose another.")
        if value in seen:
            raise Refusal(f"The settings give the {key} {quoted(value)} twice. home_size and shm_size each add one.")
        seen.add(value)
