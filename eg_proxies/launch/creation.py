"""Asks for a kernel's namespace and pod, through the API server or through its launch script."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.namespaces import ensure_namespace, is_intact
from eg_proxies.kube.objects import belongs_to, create_once
from eg_proxies.kube.paths import plural
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.failures import rejected
from eg_proxies.launch.plan import Plan
from eg_proxies.launch.script import Script
from eg_proxies.manifests.names import LAUNCH_ANNOTATION
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.manifests.spark import submit_options
from eg_proxies.manifests.templates import LASTING_KINDS, NAME, PER_POD_KINDS
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.runtime.services import Services

T = TypeVar("T")

CONTROLLER_LAG = 4.0  # a quota frees its room, and a new namespace gets its accounts, a moment later


class Creation:
    """`report` is given words for whatever is being waited for."""

    def __init__(self, services: Services, lodging: PodCleaner, plan: Plan, report: Callable[[str], None]) -> None:
        self._services = services
        self._lodging = lodging
        self._plan = plan
        self._report = report

    async def call(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A call that goes on until the API server answers it, and whose reply a teardown will wait for."""

        async def attempt() -> T:
            task = self._services.spawn(make())
            self._lodging.calls.add(task)
            task.add_done_callback(self._finished)
            return await asyncio.shield(task)

        def trouble(error: ApiError) -> None:
            unreachable = "The Kubernetes API server cannot be reached" if not error.status else "Kubernetes says"
            self._report(f"{unreachable}: {error}")

        self._report("The Kubernetes API server cannot be reached, or is slow to answer")
        try:
            return await persistently(trouble)(attempt)
        except ApiError as error:
            raise rejected(str(error), error.status) from None

    async def namespace(self, stamp: OwnerMetadata, *, first_start: bool) -> None:
        plan, api, role = self._plan, self._services.api, self._services.site.cluster_role
        account, kernel_id = plan.env["KERNEL_SERVICE_ACCOUNT_NAME"], self._lodging.group.kernel_id
        if not first_start and await self.call(lambda: is_intact(api, plan.namespace, kernel_id, role)):
            return
        await self._patiently(lambda: self.call(lambda: ensure_namespace(api, plan.namespace, stamp, account, role)))

    async def create(self, manifest: Json, *, first_start: bool) -> None:
        namespace, kind = self._plan.namespace, manifest["kind"]
        made = await self._patiently(lambda: self.call(lambda: self._create(manifest)))
        name, ours = made["metadata"]["name"], belongs_to(made, self._lodging.group.kernel_id)
        if kind in PER_POD_KINDS and not ours and "kernel_id" in made["metadata"].get("labels", {}):
            message = f"{kind} {name} is another kernel's in namespace {namespace}. Name it after kernel_id in {NAME}."
            raise Refusal(message, 409, "refused")
        made_now = made["metadata"].get("annotations", {}).get(LAUNCH_ANNOTATION) == self._plan.name
        if kind in LASTING_KINDS and first_start and made_now:
            self._lodging.claims.append((plural(kind), name, made["metadata"]["uid"]))

    async def run_script(self, stamp: OwnerMetadata) -> None:
        env = dict(self._plan.env)
        for name in ("SPARK_OPTS", "__TOREE_SPARK_OPTS__"):  # Scala's script reads the second if the first is empty
            if env.get(name):
                env[name] += " " + submit_options(self._plan.name, stamp)

        async def run() -> None:
            if self._lodging.script:
                await self._lodging.script.kill()
            self._lodging.script = Script(self._plan.command, env)
            await self._lodging.script.run()

        self._report("The launch script has made no pod")
        await self._patiently(run)

    async def _create(self, manifest: Json) -> Json:
        try:
            made = await create_once(self._services.api, self._plan.namespace, manifest)
        except ApiError as error:
            if self._plan.operator and error.status == 404 and not str(error).startswith("namespaces "):
                message = "The Spark operator is not installed: the cluster has no SparkApplication resource."
                raise Refusal(message, 400, "missing_object") from None
            raise
        if manifest["kind"] == "Pod":
            self._lodging.group.observe(made)
        return made

    def _finished(self, task: "asyncio.Future[Any]") -> None:
        self._lodging.calls.discard(task)
        error = None if task.cancelled() else task.exception()
        self._lodging.doubtful |= isinstance(error, ApiError) and error.status in (0, 500, 502, 504)

    async def _patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        began = self._services.now()
        awaits_default = self._plan.owns_namespace and self._plan.env["KERNEL_SERVICE_ACCOUNT_NAME"] == "default"

        def lagging(error: BaseException) -> bool:
            if not isinstance(error, Refusal) or error.reason not in ("quota", "service_account"):
                return False
            surely = error.reason == "service_account" and awaits_default
            return surely or self._services.now() - began < CONTROLLER_LAG

        def note(state: RetryCallState) -> None:
            self._report(str(state.outcome.exception()).rstrip(".") if state.outcome else "")

        async def attempt() -> T:
            return await step()

        wait = wait_exponential(multiplier=0.02, max=0.5)
        return await AsyncRetrying(retry=retry_if_exception(lagging), wait=wait, before_sleep=note)(attempt)
