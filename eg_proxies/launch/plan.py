"""Everything that one launch needs, checked before anything is created."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from eg_proxies.config.policy import Policy
from eg_proxies.config.settings import Settings
from eg_proxies.manifests import spark
from eg_proxies.manifests.pod import OwnerMetadata, kernel_objects
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KernelRecord


@dataclass(frozen=True)
class Plan:
    settings: Settings
    policy: Policy
    timeout: float
    request: dict[str, str]  # the variables that the user sent
    env: dict[str, str]  # those that the pod, or the launch script, gets
    user: str
    owns_namespace: bool
    command: list[str]  # empty unless the kernelspec has a launch script
    template: Path | None
    operator: bool  # whether the Spark operator makes the pods
    afresh: Callable[[KernelRecord], "Plan"]  # the same launch under a new pod name

    @property
    def name(self) -> str:
        return self.env["KERNEL_POD_NAME"]

    @property
    def namespace(self) -> str:
        return self.env["KERNEL_NAMESPACE"]

    @property
    def image(self) -> str:
        return self.env["KERNEL_IMAGE"]

    def manifests(self, stamp: OwnerMetadata, first_name: str) -> list[Json]:
        """What to create, in order: the pod or the application is last."""
        if self.command:
            return []
        if self.operator:
            return [spark.application(self.env, self.settings, self.policy, stamp)]
        return kernel_objects(self.template, self.env, first_name, self.settings, stamp)
