"""Puts the flavours among the gateway's kernelspecs, and gives ours display names that are true.

It works on the gateway's own kernelspec manager and cache, so a site's classes for those stay in use.
"""

import copy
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
        self._flavoured_document = lru_cache(maxsize=1024)(self._apply_flavour)
        self._true_document = lru_cache(maxsize=1024)(self._correct_name)

    def install(self) -> None:
        self._app.kernel_spec_manager.get_kernel_spec = self.get
        self._app.kernel_spec_cache.get_kernel_spec = self._get_for_route
        self._app.kernel_spec_cache.get_all_specs = self._get_all
        for problem in filter(None, [self._flavours.unreadable, *self._flavours.problems.values()]):
            self._warn(problem)
        for name, flavour in self._flavours.entries.items():
            if self._flavoured(flavour) and not is_allowed(self._app, name):
                self._warn(f"the flavour {name} is not listed. Add it to kernel.allowedKernels in helm.")

    def get(self, name: str) -> Any:
        flavour = self._flavours.entries.get(name.lower())
        if flavour and (spec := self._flavoured(flavour)):
            return spec
        spec = self._installed(name)
        return _with_document(spec, self._true_document(json.dumps(spec.to_dict()), spec.resource_dir))

    async def _get_for_route(self, name: str) -> Any:
        """The cache would replace a flavour with its base, once that folder changed."""
        return self.get(name)

    async def _get_all(self) -> dict[str, Json]:
        listed = {}
        for name, item in (await self._listed()).items():
            listed[name] = item | {"spec": self._true_document(json.dumps(item["spec"]), item["resource_dir"])}
        for name, flavour in self._flavours.entries.items():
            if is_allowed(self._app, name) and (spec := self._flavoured(flavour)):
                listed[name] = {"resource_dir": spec.resource_dir, "spec": spec.to_dict()}
        return listed

    def _flavoured(self, flavour: Flavour) -> Any:
        """None if the entry is bad."""
        try:
            base = self._installed(flavour.base)
            outcome = self._flavoured_document(json.dumps(base.to_dict()), base.resource_dir, flavour.name)
        except KeyError:
            outcome = no_base(flavour, self._flavours)
        except Exception as error:  # reading a kernel.json may raise anything
            outcome = Refusal(f"Kernelspec {flavour.base} cannot be loaded ({type(error).__name__}: {error}).")
        if not isinstance(outcome, Refusal):
            return _with_document(base, outcome)
        self._warn(left_out(flavour.name, outcome))
        return None

    def _apply_flavour(self, document: str, folder: str, name: str) -> Json | Refusal:
        """A refusal is returned, since the cache would not keep one that is raised."""
        base = Spec(Path(folder), json.loads(document))
        try:
            return with_flavour(base, self._flavours.entries[name], self._gateway).document
        except Refusal as refusal:
            return refusal

    def _correct_name(self, document: str, folder: str) -> Json:
        return with_true_name(Spec(Path(folder), json.loads(document)), self._gateway).document


def _with_document(spec: Any, document: Json) -> Any:
    """A copy, since the document is the cache's, and whoever gets a kernelspec may change it."""
    if document == spec.to_dict():
        return spec
    return type(spec)(resource_dir=spec.resource_dir, **copy.deepcopy(document))
