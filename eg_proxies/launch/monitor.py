"""Watches a launch for what can never come right, so that it fails at once and not at its timeout."""

import asyncio
from collections import Counter
from typing import NoReturn

from eg_proxies.config.variables import quotable
from eg_proxies.kube.api import METADATA_ONLY, ApiError
from eg_proxies.kube.homes import home_holders, lacks_provisioner
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.shortage import Shortage
from eg_proxies.launch.admission import Ticket
from eg_proxies.launch.attempts import ReplacePodError
from eg_proxies.launch.failures import fatal, home_is_held, no_storage, over_ceiling, setback, waiting_for
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.model.errors import Failure, Refusal

ASK_EVERY = 1.5
ROUNDS_PER_REREAD = 4  # rounds of asking, in case the watch has silently stalled
PROVISIONER_ROUNDS = 3  # for Kubernetes to hand a new claim to its provisioner, which usually takes milliseconds
_NOUNS = {"secrets": "Secret", "configmaps": "ConfigMap", "persistentvolumeclaims": "Volume claim"}


class StartupMonitor:
    def __init__(self, pods: PodCache, plan: Plan, footprint: Footprint, ticket: Ticket) -> None:
        self._pods = pods
        self._footprint = footprint
        self._ticket = ticket
        self._plan = plan
        self._earlier = {pod.uid for pod in self._pods.known()}
        self._misses: Counter[tuple[str, str]] = Counter()
        self._found: set[tuple[str, str]] = set()
        self._unprovisioned = 0  # rounds in a row
        self._held_home = ""
        self.api_trouble = ""

    @property
    def held_home(self) -> str:
        """Words for a pod that the user's other kernels keep from getting a node, or ""."""
        return self._held_home if (pod := self.pod) and pod.unschedulable else ""

    @property
    def pod(self) -> Pod | None:
        pods = [pod for pod in self._new() if pod.is_kernel]
        if self._plan.kind is LaunchKind.POD:
            pods = [pod for pod in pods if pod.name == self._footprint.pod_name]
        return pods[-1] if pods else None

    async def created(self) -> Pod:
        return await self._pods.first(lambda: self.pod)

    async def running(self) -> Pod:
        return await self._pods.first(lambda: pod if (pod := self.pod) and pod.running else None)

    async def shortage(self) -> Shortage:
        """Return what is lacking, once no node has room for one of the launch's pods."""
        return await self._pods.first(
            lambda: next((pod.shortage for pod in self._new() if pod.shortage and not pod.deleting), None)
        )

    async def watch(self) -> NoReturn:
        raise await self._pods.first(self._verdict)

    async def ask(self) -> NoReturn:
        """Poll the API server for what a pod's status does not tell, and raise a Refusal for it.

        Some obstacles show only in events, which the stock chart may not read.
        """
        rounds = 0
        while True:
            await asyncio.sleep(ASK_EVERY)
            rounds += 1
            try:
                if rounds % ROUNDS_PER_REREAD == 0:
                    await self._pods.refresh()
                    self.api_trouble = ""
                await (self._check_application() if self._plan.kind.uses_operator else self._check_needs())
                await self._check_storage()
                await self._check_holders()
            except ApiError as error:
                self.api_trouble = str(error) if error.status == 0 else ""

    def _new(self) -> list[Pod]:
        return [pod for pod in self._pods.known() if pod.uid not in self._earlier]

    def _verdict(self) -> Refusal | ReplacePodError | None:
        if excess := over_ceiling([pod for pod in self._new() if not pod.deleting], self._plan.policy):
            return Refusal(excess, 403, Failure.OVER_CEILING)
        if (pod := self.pod) is None:
            return None
        self._ticket.reason = waiting_for(pod)[0]
        if termination := setback(pod):
            return ReplacePodError(termination)
        if (home := self._plan.home) and (home.claim_name, home.path) not in pod.mounted_claims:
            remedy = "Its launch script must use KERNEL_VOLUMES and KERNEL_VOLUME_MOUNTS, or home_size must be off."
            if not self._plan.kind.runs_script:
                remedy = "An operator must see that pod_overrides or an admission webhook keeps that mount."
            return Refusal(f"Pod {pod.name} does not mount the user's home. {remedy}", 500, Failure.REFUSED)
        return fatal(pod, self._plan.env)

    async def _check_needs(self) -> None:
        pod, script = self.pod, self._footprint.script
        if not pod or pod.running or (script and script.running):  # Spark makes a pod's ConfigMap after the pod
            return
        for need in set(pod.needs) - self._found:
            resource, name = need
            if await self._pods.api.get(path(resource, pod.namespace, name), METADATA_ONLY):
                self._found.add(need)
                continue
            self._misses[need] += 1
            if self._misses[need] > 1:  # a controller may be about to make it
                message = f"{_NOUNS[resource]} {name} does not exist in namespace {pod.namespace}."
                raise Refusal(message, 400, Failure.MISSING_OBJECT)

    async def _check_storage(self) -> None:
        """Refuse a home that no provisioner has taken on.

        A claim that only waits for its first pod is no obstacle to the scheduler, so it does not get this far.
        """
        pod, home = self.pod, self._plan.home
        if not (home and pod and pod.unschedulable and "unbound immediate" in pod.unschedulable.message):
            return
        claim = await self._pods.api.get(path("persistentvolumeclaims", pod.namespace, home.claim_name))
        self._unprovisioned = self._unprovisioned + 1 if claim and lacks_provisioner(claim) else 0
        if claim and self._unprovisioned >= PROVISIONER_ROUNDS:
            raise no_storage(home.claim_name, claim["spec"].get("storageClassName"))

    async def _check_holders(self) -> None:
        """The scheduler blames an affinity or a selector, and does not say whose pod is in the way."""
        pod, home = self.pod, self._plan.home
        if home and pod and pod.unschedulable and self._plan.kind is LaunchKind.POD:
            holders = await home_holders(self._pods.api, pod.namespace, home)
            self._held_home = home_is_held(holders) if holders else ""

    async def _check_application(self) -> None:
        application = await self._pods.api.get(path("sparkapplications", self._pods.namespace, self._plan.name))
        state = (application or {}).get("status", {}).get("applicationState", {})
        if state.get("state") in ("SUBMISSION_FAILED", "FAILED"):
            lines = state.get("errorMessage", "").strip().splitlines() or [""]
            line = next((line for line in lines if "Exception" in line), lines[-1])
            why = quotable(line, self._plan.env) or "see its status"
            raise Refusal(f"The Spark operator failed: {why} (SparkApplication {self._plan.name})", 500, Failure.SCRIPT)
