"""Asks for a kernel's namespace, home and pod, through the API server or through its launch script."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.homes import HomeClaim, ensure_home
from eg_proxies.kube.namespaces import (
    confine,
    copy_pull_secret,
    ensure_namespace,
    ensure_policy,
    grant_role,
    is_ours,
    use_lasting_namespace,
    with_policy,
    withdraw_old_bindings,
)
from eg_proxies.kube.objects import belongs_to, create_once
from eg_proxies.kube.paths import plural
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import persistently
from eg_proxies.launch.failures import rejected
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.launch.script import Script
from eg_proxies.launch.warm_pods import CONTROLLER_LAG, QuotaRoom
from eg_proxies.manifests.homes import beside_other_kernels
from eg_proxies.manifests.isolation import confined, kernel_namespace, network_policy
from eg_proxies.manifests.names import LAUNCH_ANNOTATION
from eg_proxies.manifests.ownership import read_owner
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.manifests.spark import OPTION_VARIABLES, submit_options, with_driver_protected
from eg_proxies.manifests.templates import LASTING_KINDS, NAME, PER_POD_KINDS
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks, unless
from eg_proxies.model.types import Clock, Json

T = TypeVar("T")

NO_REPLY = "The Kubernetes API server cannot be reached, or is slow to answer"


class Creation:
    """Makes one launch's objects, and waits out the API server and a quota that is about to have room.

    A refill of the warm pool has no `room`. It does not wait for a quota, whose next room may be a user's.
    """

    def __init__(
        self, clock: Clock, tasks: Tasks, pods: PodCache, plan: Plan, footprint: Footprint, room: QuotaRoom | None
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self._pods = pods
        self._plan = plan
        self._footprint = footprint
        self._room = room
        self._namespace_is_ours = plan.placement.owns_namespace
        self.home: HomeClaim | None = None
        self.waiting_for = ""  # words for a timeout's message
        self.api_trouble = ""  # why a call is being tried again

    async def call(self, make: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call until the API server answers it. Raises a Refusal."""

        async def attempt() -> T:
            return await make()

        def trouble(error: ApiError) -> None:
            unreachable = "The Kubernetes API server cannot be reached" if not error.status else "Kubernetes says"
            self.waiting_for, self.api_trouble = f"{unreachable}: {error}", str(error)

        self.waiting_for = NO_REPLY
        try:
            return await persistently(trouble)(attempt)
        except ApiError as error:
            raise rejected(str(error), error.status) from None
        finally:
            self.api_trouble = ""

    async def create_all(self, manifests: list[Json], owner: OwnerMetadata, cluster_role: str) -> None:
        """Make the namespace, what the pod needs in it, and then the manifests in order.

        The role binding is made beside the rest, since each call in a row counts with a slow API server.
        """
        api, name, plan = self._pods.api, self._pods.namespace, self._plan
        await self._prepare_namespace(owner)
        is_new = plan.placement.owns_namespace and plan.is_first
        if self._namespace_is_ours and not is_new and (plan.has_token or plan.kind is not LaunchKind.POD):
            await self.call(lambda: withdraw_old_bindings(api, name))

        async def bind() -> None:
            if plan.has_token and self._namespace_is_ours:
                await self._make(lambda: grant_role(api, name, plan.env["KERNEL_SERVICE_ACCOUNT_NAME"], cluster_role))
            bound.set()

        async def create() -> None:
            await self._prepare_contents()
            if manifests and manifests[-1]["kind"] == "Pod" and self.home and self.home.attaches_to_one_node:
                manifests[-1] = beside_other_kernels(manifests[-1])
            self._footprint.expect_pods()
            for manifest in manifests:
                await self._create_object(manifest)
            await bound.wait()

        bound = asyncio.Event()
        await unless(create(), bind())

    async def _prepare_namespace(self, owner: OwnerMetadata) -> None:
        """Make or check the namespace, with its network policy, and with Pod Security if the pod is Spark's."""
        api, name, plan = self._pods.api, self._pods.namespace, self._plan
        policy = network_policy(read_owner(owner.on({})).pod, plan.rules.gateway_namespace, plan.rules.addresses)
        must_confine = plan.has_token and not plan.settings.kernel.service_account_token
        find: Callable[[], Awaitable[Json | None]]
        if plan.placement.owns_namespace:
            own = kernel_namespace(owner.on({"name": name}), has_token=plan.has_token)
            find = partial(ensure_namespace, api, own, is_expected=not plan.is_first)
        elif name == plan.rules.shared_namespace and not (plan.settings.kernel.namespace or plan.home):
            await self._make(lambda: ensure_policy(api, name, policy))
            return
        elif plan.settings.kernel.namespace or plan.home:
            lasting = plan.namespace_to_keep
            lasting = confined(lasting) if lasting and must_confine else lasting
            find = partial(use_lasting_namespace, api, name, plan.user, lasting)
        else:
            return
        namespace = await self._make(lambda: with_policy(api, name, policy, find()))
        self._namespace_is_ours = plan.placement.owns_namespace or (is_ours(namespace) and bool(plan.namespace_to_keep))
        if must_confine:
            await self._make(lambda: confine(api, name, namespace))

    async def _prepare_contents(self) -> None:
        """Make the pull secrets and the home. No Secret is copied to a namespace that a client or a site provides."""
        api, name, plan = self._pods.api, self._pods.namespace, self._plan
        for secret in plan.settings.kernel.image_pull_secrets or () if self._namespace_is_ours else ():
            await self._make(partial(copy_pull_secret, api, secret, plan.rules.gateway_namespace, name))
        if plan.home:
            self.home = await self._make(partial(ensure_home, api, name, plan.home))

    async def _create_object(self, manifest: Json) -> None:
        namespace, kind = self._pods.namespace, manifest["kind"]
        made = await self._make(lambda: self._create(manifest))
        name, ours = made["metadata"]["name"], belongs_to(made, self._pods.kernel_id)
        if kind in PER_POD_KINDS and not ours and "kernel_id" in made["metadata"].get("labels", {}):
            message = f"{kind} {name} is another kernel's in namespace {namespace}. Name it after kernel_id in {NAME}."
            raise Refusal(message, 409, Failure.REFUSED)
        made_now = made["metadata"].get("annotations", {}).get(LAUNCH_ANNOTATION) == self._plan.name
        if kind in LASTING_KINDS and self._plan.is_first and made_now:
            self._footprint.claims.append((plural(kind), name, made["metadata"]["uid"]))
        if kind == "SparkApplication":
            self.waiting_for = _no_driver(namespace)

    async def run_script(self, owner: OwnerMetadata) -> None:
        env, spec = dict(self._plan.env), self._plan.kernelspec
        for name in OPTION_VARIABLES:  # Scala's script reads the second if the first is empty
            if env.get(name):
                options = await asyncio.to_thread(with_driver_protected, env[name], spec.settings.kernel, spec.template)
                ours = submit_options(self._plan.name, owner, spec.settings.kernel.image_pull_secrets or ())
                env[name] = f"{options} {ours}"

        self.waiting_for = "The launch script has made no pod"
        await self._patiently(lambda: self._footprint.run_script(Script(spec.command, env)))
        if self._plan.kind.uses_operator:
            self.waiting_for = _no_driver(self._pods.namespace)

    async def _make(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Make a call that creates something, whose reply a cleanup will wait for."""

        def attempt() -> "asyncio.Future[T]":
            task = self._tasks.spawn(make())
            self._footprint.add_call(task)
            return asyncio.shield(task)

        return await self._patiently(lambda: self.call(attempt))

    async def _create(self, manifest: Json) -> Json:
        try:
            made = await create_once(self._pods.api, self._pods.namespace, manifest, strict=self._plan.is_strict)
        except ApiError as error:
            if self._plan.kind.uses_operator and error.status == 404 and not str(error).startswith("namespaces "):
                message = "The Spark operator is not installed: the cluster has no SparkApplication resource."
                raise Refusal(message, 400, Failure.MISSING_OBJECT) from None
            raise
        if manifest["kind"] == "Pod":
            self._pods.observe(made)
        return made

    async def _patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        began = self._clock()
        awaits_default = self._namespace_is_ours and self._plan.env["KERNEL_SERVICE_ACCOUNT_NAME"] == "default"

        def lagging(error: BaseException) -> bool:
            if not isinstance(error, Refusal) or error.reason not in (Failure.QUOTA, Failure.SERVICE_ACCOUNT):
                return False
            is_early = self._clock() - began < CONTROLLER_LAG
            if error.reason is Failure.QUOTA:
                return self._room is not None and (is_early or self._room.is_coming)
            return is_early or awaits_default

        def note(state: RetryCallState) -> None:
            self.waiting_for = str(state.outcome.exception()).rstrip(".") if state.outcome else ""

        async def attempt() -> T:
            try:
                return await step()
            except Refusal as refusal:
                if self._room:
                    await self._room.ask_after(refusal)
                raise

        wait = wait_exponential(multiplier=0.02, max=0.5)
        return await AsyncRetrying(retry=retry_if_exception(lagging), wait=wait, before_sleep=note)(attempt)


def _no_driver(namespace: str) -> str:
    return (
        f"The Spark operator has made no driver pod. Check that it runs and watches namespace {namespace}, "
        "or set KERNEL_NAMESPACE to one that it watches, and service_account_token to true"
    )
