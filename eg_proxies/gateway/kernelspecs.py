"""Puts the flavours among the gateway's kernelspecs, and gives ours display names that are true.

It works on the gateway's own kernelspec manager and cache, so a site's classes for those stay in use.
"""

import json
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.specs.flavours import Flavour, left_out
from eg_proxies.specs.gateway_config import GatewayConfig
from eg_proxies.specs.offered import Spec, no_base, with_flavour, with_true_name


def is_allowed(app: Any, name: str) -> bool:
    """Enterprise Gateway applies its allowed list to the listing only."""
    allowed = getattr(app.kernel_spec_manager, "whitelist", None)
    return not allowed or name.lower() in allowed


class OfferedKernelspecs:
    def __init__(self, app: Any, warn: Callable[[str], None]) -> None:
        self._app = app
        self._warn = warn
        self._gateway = GatewayConfig(app.config, os.environ)
        self._flavours = self._gateway.flavours
        self._installed = app.kernel_spec_manager.get_kernel_spec
        self._listed = app.kernel_spec_cache.get_all_specs
        # A kernel.json may change while the gateway runs, so it is read each time, and judged once for each content.
        self._judged = lru_cache(maxsize=1024)(self._judge)

    def install(self) -> None:
        self._app.kernel_spec_manager.get_kernel_spec = self.get
        self._app.kernel_spec_cache.get_kernel_spec = self._get_for_route
        self._app.kernel_spec_cache.get_all_specs = self._get_all
        for problem in self._flavours.problems.values():
            self._warn(problem)
        for name, flavour in self._flavours.entries.items():
            if self._flavoured(flavour) and not is_allowed(self._app, name):
                self._warn(f"the flavour {name} is not listed. Add it to kernel.allowedKernels in helm.")

    def get(self, name: str) -> Any:
        flavour = self._flavours.entries.get(name.lower())
        return (flavour and self._flavoured(flavour)) or self._changed(self._installed(name), "")

    async def _get_for_route(self, name: str) -> Any:
        """The cache would replace a flavour with its base, once that folder changed."""
        return self.get(name)

    async def _get_all(self) -> dict[str, Json]:
        listed = {}
        for name, item in (await self._listed()).items():
            listed[name] = item | {"spec": self._judged(json.dumps(item["spec"]), item["resource_dir"], "")}
        for name, flavour in self._flavours.entries.items():
            if is_allowed(self._app, name) and (spec := self._flavoured(flavour)):
                listed[name] = {"resource_dir": spec.resource_dir, "spec": spec.to_dict()}
        return listed

    def _flavoured(self, flavour: Flavour) -> Any:
        """None if the entry is bad."""
        try:
            return self._changed(self._installed(flavour.base), flavour.name)
        except KeyError:
            refusal = no_base(flavour, self._flavours)
        except Refusal as error:
            refusal = error
        except Exception as error:  # reading a kernel.json may raise anything
            refusal = Refusal(f"Kernelspec {flavour.base} cannot be loaded ({type(error).__name__}: {error}).")
        self._warn(left_out(flavour.name, refusal))
        return None

    def _changed(self, spec: Any, flavour: str) -> Any:
        document = json.loads(json.dumps(self._judged(json.dumps(spec.to_dict()), spec.resource_dir, flavour)))
        if document == spec.to_dict():
            return spec
        return type(spec)(resource_dir=spec.resource_dir, **document)

    def _judge(self, document: str, folder: str, flavour: str) -> Json:
        spec = Spec(Path(folder), json.loads(document))
        if flavour:
            return with_flavour(spec, self._flavours.entries[flavour], self._gateway).document
        return with_true_name(spec, self._gateway).document
