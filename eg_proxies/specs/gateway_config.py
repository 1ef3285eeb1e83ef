"""What the operator has set, as a gateway that started in this environment would find it."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jupyter_core.application import JupyterApp
from jupyter_core.paths import jupyter_data_dir
from traitlets.config import Config

from eg_proxies.config.precedence import (
    FLAVOURS,
    KUBERNETES,
    SPARK_OPERATOR,
    Settings,
    resolve,
    resolve_access,
    traitlets_values,
    unknown_variables,
)
from eg_proxies.config.settings import SETTINGS
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.specs.access_secret import with_secret
from eg_proxies.specs.flavours import Flavours, read_flavours


class _Gateway(JupyterApp):
    name = "jupyter-enterprise-gateway"  # from which Jupyter derives the config file's name


@dataclass(frozen=True)
class GatewayConfig:
    config: Config
    environ: Mapping[str, str]

    def settings_for(self, proxy: str, kernelspec: Json) -> Settings:
        return resolve(kernelspec, traitlets_values(self.config, [proxy]), self.environ)

    @cached_property
    def access(self) -> Settings:
        return resolve_access(traitlets_values(self.config), self.environ)

    @cached_property
    def flavours(self) -> Flavours:
        return read_flavours(self.environ.get(FLAVOURS, ""))

    @property
    def manager(self) -> object:
        """The class that the config names, or None. The gateway's command line cannot be seen from another process."""
        return self.config["EnterpriseGatewayApp"].get("kernel_manager_class")

    @property
    def names_our_manager(self) -> bool:
        named = self.manager
        return any("ManagedMappingKernelManager" in str(each) for each in getattr(named, "__mro__", [named]))

    @property
    def has_token(self) -> bool:
        given = self.environ.get("EG_AUTH_TOKEN"), self.environ.get("KG_AUTH_TOKEN")
        return any((*given, self.config["EnterpriseGatewayApp"].get("auth_token")))

    @property
    def persistence_root(self) -> str | None:
        """Where sessions would be kept as files, if that is not Jupyter's data directory."""
        sections = (self.config[name] for name in ("FileKernelSessionManager", "KernelSessionManager"))
        given = [*(each.get("persistence_root") for each in sections), self.environ.get("EG_PERSISTENCE_ROOT")]
        return next((each for each in given if each and isinstance(each, str)), None)

    @property
    def sessions_folder(self) -> Path:
        return Path(self.persistence_root or jupyter_data_dir(), "kernel_sessions").absolute()

    def allows(self, kernelspec: str) -> bool:
        """Whether it is on the allowed list. The image's start script turns the variable into the option."""
        listed = self.environ.get("EG_ALLOWED_KERNELS") or str(self.config["KernelSpecManager"].get("whitelist") or "")
        allowed = set(re.findall(r"[\w.-]+", listed)) - {"null"}
        return not allowed or kernelspec in allowed

    @property
    def namespace(self) -> str:
        return self.environ.get("EG_NAMESPACE", "default")

    @property
    def shared_namespace(self) -> str:
        """Where kernels run whose start names no namespace. It is empty if each gets one of its own."""
        return self.namespace if self.environ.get("EG_SHARED_NAMESPACE", "").lower() == "true" else ""

    @property
    def inherited(self) -> dict[str, str]:
        """The gateway's own variables that every start gets."""
        names = self._names("inherited_envs", "EG_INHERITED_ENVS", "EG_ENV_PROCESS_WHITELIST")
        return {name: value for name, value in self.environ.items() if name in names}

    def client_may_send(self, name: str) -> bool:
        names = self._names("client_envs", "EG_CLIENT_ENVS", "EG_ENV_WHITELIST")
        return name.startswith("KERNEL_") or name in names or names == ["*"]

    def _names(self, option: str, variable: str, older_variable: str) -> list[str]:
        names = self.config["EnterpriseGatewayApp"].get(option)
        if isinstance(names, list):
            return names
        return self.environ.get(variable, self.environ.get(older_variable, "")).split(",")

    def warnings(self) -> Iterator[str]:
        """What looks like a setting of ours, and sets nothing."""
        yield from unknown_variables(self.environ)
        for section, values in self.config.items():
            close = difflib.get_close_matches(section, (KUBERNETES, SPARK_OPERATOR), n=1)
            if close and close != [section] and isinstance(values, dict) and values.keys() & SETTINGS:
                yield f"The gateway's config sets nothing under {quoted(section)}. Did you mean {close[0]}?"

    @property
    def gateway_timeout(self) -> float:
        """The image's start script turns the variable into an option, which beats the config file."""
        with suppress(KeyError, ValueError):
            return float(self.environ["EG_CULL_IDLE_TIMEOUT"])
        culler = {**self.config["MappingKernelManager"], **self.config["RemoteMappingKernelManager"]}
        timeout = culler.get("cull_idle_timeout")
        return timeout if isinstance(timeout, int) else 0


def read_gateway_config(config_file: Path | None) -> GatewayConfig:
    if config_file and config_file.suffix not in (".py", ".json"):
        raise Refusal(f"The gateway would pass over {config_file}. Its config file must end in .py or .json.")
    gateway = _Gateway(config_file=str(config_file.absolute()) if config_file else "", raise_config_file_errors=True)
    try:
        gateway.load_config_file()
    except Exception as error:  # a .py file can raise anything
        where = config_file or " or ".join(gateway.config_file_paths)
        raise Refusal(f"The gateway's config in {where} cannot be loaded: {type(error).__name__}: {error}") from None
    return GatewayConfig(gateway.config, with_secret(gateway.config, os.environ))
