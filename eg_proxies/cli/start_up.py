"""Names our kernel manager in the gateway's config, so that the guards stand before its first request."""

import json
import os
from pathlib import Path

from jupyter_core.paths import jupyter_config_dir, jupyter_config_path, jupyter_data_dir, jupyter_path

from eg_proxies.cli import kernel_json
from eg_proxies.cli.terminal import say
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.specs.gateway_config import read_gateway_config

MANAGER = "eg_proxies.ManagedMappingKernelManager"
_FILE = "jupyter_enterprise_gateway_config.json"
_SECTION, _OPTION = "EnterpriseGatewayApp", "kernel_manager_class"


def load_at_start_up(kernels: Path, given: Path | None = None, *, dry_run: bool = False) -> None:
    """Write the config for a gateway that serves the kernelspecs in `kernels`, or warn of why it cannot be written.

    `given` is the gateway's own config file, if it has one. It then reads no other.
    """
    file = given.absolute().with_suffix(".json") if given else _config_folder(kernels.absolute().parent) / _FILE
    try:
        if given or str(file.parent) in jupyter_config_path():
            gateway = read_gateway_config(given)
            if gateway.names_our_manager:
                return
            if gateway.manager:
                raise Refusal(f"Its config names another kernel manager, {quoted(gateway.manager)}.")
        if _add_manager(file, dry_run):
            done = "Dry run: it would write" if dry_run else "Wrote"
            say(f"{done} {file}, which loads eg-proxies when the gateway next starts.")
    except Refusal as refusal:
        remedy = f"Set {_OPTION} to {MANAGER}, or to a subclass of it."
        say(f"Warning: the gateway will guard nothing until its first managed start. {refusal} {remedy}", err=True)


def _config_folder(data: Path) -> Path:
    """The prefix's own, unless a gateway that runs here would find the kernelspecs and miss that folder."""
    if data.parts[-2:] == ("share", "jupyter") and data != Path(jupyter_data_dir()):
        prefix = data.parents[1]
        folder = (Path("/") if prefix == Path("/usr") else prefix) / "etc/jupyter"
        if str(folder) in jupyter_config_path() or str(data) not in map(os.path.abspath, jupyter_path()):
            return folder
    return Path(jupyter_config_dir())


def _add_manager(file: Path, dry_run: bool) -> bool:
    """Whether the file lacked it. Everything else in the file stays."""
    try:
        config = json.loads(file.read_bytes()) if file.exists() else {}
        named = config.setdefault(_SECTION, {}).get(_OPTION)
    except (OSError, ValueError, AttributeError) as error:
        raise Refusal(f"{file} cannot be read as a JSON object ({error}).") from None
    if named and named != MANAGER:
        raise Refusal(f"{file} names another kernel manager, {quoted(named)}.")
    if not (named or dry_run):
        config[_SECTION][_OPTION] = MANAGER
        kernel_json.write(file.parent, kernel_json.as_text(config), file.name)
    return not named
