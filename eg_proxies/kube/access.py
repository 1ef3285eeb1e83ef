"""Asks the API server what this service account may do. Nothing is created or changed."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

from eg_proxies.kube.api import MAX_TIMEOUT, Api, ApiError, Timeouts
from eg_proxies.kube.paths import group_of, path
from eg_proxies.model.types import Json


@dataclass(frozen=True)
class Right:
    resource: str
    verbs: tuple[str, ...]
    namespace: str = ""  # empty for the whole cluster

    @property
    def group(self) -> str:
        return group_of(self.resource)


async def is_allowed(api: Api, verb: str, right: Right) -> bool:
    resource, _, part = right.resource.partition("/")
    asked = {"verb": verb, "group": right.group, "resource": resource, "namespace": right.namespace}
    asked |= {"subresource": part} if part else {}
    review = await api.create(path("selfsubjectaccessreviews"), {"spec": {"resourceAttributes": asked}})
    return bool(review["status"]["allowed"])


class Access(Api):
    @cached_property
    def timeouts(self) -> Timeouts:
        """Long timeouts from the first, since none of these calls is tried again."""
        return Timeouts(asyncio.get_running_loop().time, first=MAX_TIMEOUT / 2)

    async def create(self, path: str, body: Json, query: dict[str, str] | None = None) -> Json:
        """Make a dry run of a create, and return the object as admission would leave it."""
        return await self._call("POST", path, {"dryRun": "All", **(query or {})}, body)

    async def server_version(self) -> str:
        return str((await self._call("GET", "/version")).get("gitVersion", "of an unknown version"))

    async def denied(self, right: Right) -> list[str]:
        """The verbs of `right` that this account lacks."""
        answers = await asyncio.gather(*(is_allowed(self, verb, right) for verb in right.verbs))
        return [verb for verb, answer in zip(right.verbs, answers, strict=True) if not answer]

    async def binding_refusal(self, cluster_role: str, namespace: str) -> str | None:
        """Why the role cannot be bound. That takes `bind` or all of the role's own rights, so only a dry run tells."""
        binding = {
            "metadata": {"generateName": "eg-proxies-doctor-"},
            "roleRef": {"apiGroup": group_of("rolebindings"), "kind": "ClusterRole", "name": cluster_role},
        }
        try:
            await self.create(path("rolebindings", namespace), binding)
        except ApiError as error:
            if error.retryable:
                raise
            return "it holds rights that the gateway lacks" if "not currently held" in str(error) else str(error)
        return None
