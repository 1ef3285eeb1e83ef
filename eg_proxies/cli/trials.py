"""Puts what each kernelspec's launch would create to the API server as a dry run, for `eg-proxies doctor`."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from eg_proxies.cli.findings import Finding
from eg_proxies.cli.trial_findings import Rejection, Trial, admitted, refused
from eg_proxies.kube.access import Access
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path, plural
from eg_proxies.launch.plan import LaunchKind, Plan, plan_launch
from eg_proxies.manifests.names import installation_label
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json
from eg_proxies.specs.dry_run import DryRun

_GATEWAY = GatewayIdentity("doctor", "doctor", "", persists=False)
_ACCOUNT = "KERNEL_SERVICE_ACCOUNT_NAME"
# The changes of settings that a refused pod is tried with, smallest first.
_CURES = (
    {"seccomp_profile": False},
    {"cluster_assigns_ids": True},
    {"seccomp_profile": False, "cluster_assigns_ids": True},
)


class Trials:
    """`own_namespace` is the gateway's. `lacking` are the resources whose missing rights are reported already."""

    def __init__(self, access: Access, own_namespace: str, lacking: Collection[str]) -> None:
        self._access = access
        self._gateway_namespace = own_namespace
        self._lacking = lacking

    async def findings(self, kernelspecs: Mapping[str, DryRun], namespaces: list[str]) -> list[Finding]:
        """With no `namespaces`, each is tried where a start that names none would run."""
        found = await asyncio.gather(*(self._examine(name, each, namespaces) for name, each in kernelspecs.items()))
        return [finding for findings in found for finding in findings]

    async def _examine(self, name: str, found: DryRun, namespaces: list[str]) -> list[Finding]:
        if found.plan.kind.runs_script:
            return [Finding("ok", name, "Its pod is not tried, because a launch script cannot be dry-run")]
        findings, is_missing = [], not namespaces and await self._is_yet_to_be_made(found)
        try:
            for trial in self._trials(name, found, namespaces, is_missing):
                findings += await self._try(trial)
        except Refusal as refusal:  # a template may fail for one namespace only
            findings.append(Finding("problem", name, str(refusal)))
        if is_missing:
            findings += await self._own_namespace(name, found)
        return findings

    async def _is_yet_to_be_made(self, found: DryRun) -> bool:
        """Whether a start would have to make its namespace, in which nothing can then be tried."""
        plan = found.plan
        if found.varies("KERNEL_NAMESPACE"):
            return False
        if not plan.namespace_to_keep:
            return plan.placement.owns_namespace
        try:
            return await self._access.get(path("namespaces", name=plan.placement.namespace)) is None
        except ApiError:  # the gateway's rights end at the namespace
            return False

    def _trials(self, name: str, found: DryRun, namespaces: list[str], is_missing: bool) -> Iterator[Trial]:
        stand_in = ""
        if not namespaces and found.varies("KERNEL_NAMESPACE"):
            stand_in = "the one that a client's variables choose"
        elif is_missing:
            stand_in = "the one that each kernel gets" if found.plan.placement.owns_namespace else "one yet to be made"
        # Every namespace has this account, and a pod whose account is missing never reaches the policies.
        account = {_ACCOUNT: "default"} if stand_in or found.varies(_ACCOUNT) else {}
        guessed = [variable for variable in found.unchecked if variable not in ("KERNEL_NAMESPACE", _ACCOUNT)]
        for namespace in namespaces or [self._gateway_namespace if stand_in else found.plan.placement.namespace]:
            yield Trial(name, _changed(found.plan, {"KERNEL_NAMESPACE": namespace} | account, {}), stand_in, guessed)

    async def _try(self, trial: Trial) -> list[Finding]:
        outcome = await self._send(trial.plan)
        if not isinstance(outcome, Rejection):
            return [admitted(trial, outcome)]
        if self._is_reported(outcome):
            return []
        return [refused(trial, outcome, await self._cure(trial.plan) if outcome.may_be_policy else {})]

    async def _send(self, plan: Plan) -> Json | Rejection:
        """The pod or the application as it was admitted, or else the first refusal."""
        for manifest in [*([plan.home.claim()] if plan.home else []), *plan.manifests(self._owner(plan))]:
            try:
                made = await create_once(self._access, plan.placement.namespace, manifest, strict=plan.is_strict)
            except ApiError as error:
                return Rejection(manifest["kind"], error)
        return made

    async def _cure(self, plan: Plan) -> Mapping[str, bool]:
        """The smallest change of settings with which the API server does admit the pod, if there is one."""
        for cure in _CURES if plan.kind is LaunchKind.POD else ():
            if all(plan.settings.value(name) != value for name, value in cure.items()):
                try:
                    outcome = await self._send(_changed(plan, {}, cure))
                except Refusal:  # a template that cannot do without `kernel_uid`
                    continue
                if not isinstance(outcome, Rejection) or outcome.is_quota:
                    return cure
        return {}

    async def _own_namespace(self, name: str, found: DryRun) -> list[Finding]:
        plan, findings = found.plan, []
        metadata = self._owner(plan).on({"name": plan.placement.namespace})
        manifest = plan.namespace_to_keep or {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        try:
            await create_once(self._access, "", manifest)
        except ApiError as error:
            if not self._is_reported(rejection := Rejection("Namespace", error)):
                remedy = "Set EG_SHARED_NAMESPACE, or KERNEL_NAMESPACE in the kernelspec's env."
                findings.append(Finding("problem", name, f"A kernel cannot get a namespace: {rejection} {remedy}"))
        if plan.env[_ACCOUNT] != "default" and not found.varies(_ACCOUNT):
            missing = f"A kernel's new namespace has no service account {plan.env[_ACCOUNT]}."
            remedy = "Unless a controller of yours makes it there, set KERNEL_NAMESPACE to a namespace that has it."
            findings.append(Finding("warning", name, f"{missing} {remedy}"))
        return findings

    def _is_reported(self, rejection: Rejection) -> bool:
        return rejection.lacks_right and plural(rejection.kind) in self._lacking

    def _owner(self, plan: Plan) -> OwnerMetadata:
        installation = installation_label(plan.settings.gateway.installation, self._gateway_namespace)
        return _GATEWAY.owner_metadata(installation, plan.start.kernel_id, plan.user, plan.kernelspec.name)


def _changed(plan: Plan, variables: Mapping[str, str], values: Mapping[str, bool]) -> Plan:
    settings = plan.settings.overridden(values, "the trial")
    start = replace(plan.start, env={**plan.start.env, **variables})
    return plan_launch(replace(plan.kernelspec, settings=settings), start, plan.rules, None)
