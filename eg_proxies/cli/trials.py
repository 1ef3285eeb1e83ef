"""Puts what each kernelspec's launch would create to the API server as a dry run, for `eg-proxies doctor`."""

import asyncio
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from eg_proxies.cli.terminal import Finding, Status
from eg_proxies.config.precedence import Origin, variable
from eg_proxies.config.variables import redacted
from eg_proxies.kube.access import Access
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path, plural
from eg_proxies.launch.failures import rejected
from eg_proxies.launch.plan import LaunchKind, Plan, plan_launch
from eg_proxies.manifests.isolation import kernel_namespace
from eg_proxies.manifests.names import installation_label
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.model.causes import Cause
from eg_proxies.model.errors import Failure, Refusal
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
# The stock chart offers it on every cluster, so its presence does not mean that the site uses Spark.
_STOCK_OPERATOR = "spark_python_operator"
_QUOTA = re.compile(r"is forbidden: (exceeded quota|failed quota|status unknown for quota)")
_SOME_QUOTA_IN_USE = re.compile(r"used: \S*=[0.]*[1-9]")
_LIMIT_RANGE = re.compile(r"imum \S+ usage per |limit to request ratio per ")


@dataclass(frozen=True)
class Trial:
    kernelspec: str
    plan: Plan
    stands_in_for: str  # in words, and empty if kernels really run in the plan's namespace
    guessed: list[str]  # the variables for which a word stands in, since only a client can complete them

    @property
    def where(self) -> str:
        where = f"in namespace {self.plan.placement.namespace}"
        return f"{where}, which stands in for {self.stands_in_for}" if self.stands_in_for else where


@dataclass(frozen=True)
class Rejection:
    kind: str  # of the object
    error: ApiError

    def __str__(self) -> str:
        return str(rejected(str(self.error), self.error.status)).removeprefix("Refused: ").rstrip(". ") + "."

    @property
    def reason(self) -> Failure | Cause:
        return rejected(str(self.error), self.error.status).reason

    @property
    def lacks_right(self) -> bool:
        return self.error.status == 403 and "cannot create resource" in str(self.error)

    @property
    def is_quota(self) -> bool:
        """Quotas are checked last, so the object has passed every policy."""
        return bool(_QUOTA.search(str(self.error)))

    @property
    def may_be_policy(self) -> bool:
        answered = self.error.status in (400, 403, 422) and self.reason is Failure.REFUSED
        return self.kind == "Pod" and answered and not (self.lacks_right or self.is_quota)


def admitted(trial: Trial, made: Json) -> Finding:
    if trial.plan.kind is LaunchKind.SPARK_APPLICATION:
        detail = f"Its SparkApplication is admitted {trial.where}. The operator's pods cannot be dry-run"
        return Finding("ok", trial.kernelspec, detail)
    contexts = [part.get("securityContext") or {} for part in (made["spec"], made["spec"]["containers"][0])]
    if trial.plan.settings.kernel.cluster_assigns_ids and not any("runAsUser" in context for context in contexts):
        detail = (
            f"Its pod is admitted {trial.where}, but the cluster assigned it no UID, so the image's own user applies. "
            "Turn cluster_assigns_ids off, unless that user is a number other than 0."
        )
        return Finding("warning", trial.kernelspec, detail)
    return Finding("ok", trial.kernelspec, f"Its pod is admitted {trial.where}")


def refused(trial: Trial, rejection: Rejection, cure: Mapping[str, bool]) -> Finding:
    """`cure` is a change of settings with which the pod was admitted, and may be empty."""
    what = "pod" if rejection.kind == "Pod" else rejection.kind
    status, remedy = _remedy(trial, rejection, cure)
    outcome = "could not be tried" if rejection.error.retryable else "is refused"
    cause = redacted(str(rejection), trial.plan.env)
    if rejection.kind == "SparkApplication" and rejection.error.status == 404 and rejection.reason is Failure.REFUSED:
        if trial.kernelspec == _STOCK_OPERATOR:
            return Finding(
                "ok", trial.kernelspec, "It is the chart's, and starts once the cluster has the Spark operator"
            )
        cause, remedy = "The cluster has no SparkApplication resource.", "Install the Spark operator."
    return Finding(status, trial.kernelspec, f"Its {what} {outcome} {trial.where}: {cause} {remedy}")


def _remedy(trial: Trial, rejection: Rejection, cure: Mapping[str, bool]) -> tuple[Status, str]:
    words = str(rejection.error)
    if cure:
        return "problem", _cure_in_words(trial.plan, cure)
    if rejection.error.retryable:
        return "problem", "Check the API server and its admission webhooks, and run this again."
    if rejection.lacks_right:
        return "problem", "Grant that right in the gateway's role."
    if rejection.reason in (Failure.MISSING_OBJECT, Failure.SERVICE_ACCOUNT) and trial.stands_in_for:
        return "problem", "Set EG_NAMESPACE to the gateway's own namespace."
    if rejection.reason is Failure.MISSING_OBJECT:
        return "problem", "Create it, or name another."
    if rejection.reason is Failure.SERVICE_ACCOUNT:
        return "problem", "Create it, or name another in KERNEL_SERVICE_ACCOUNT_NAME."
    if trial.stands_in_for and (rejection.is_quota or _LIMIT_RANGE.search(words)):
        return "warning", "That limit holds for this namespace only. To try another, give it with --namespace."
    if rejection.is_quota and _SOME_QUOTA_IN_USE.search(words):
        return "warning", "Starts there fail until the quota has room. Stop some kernels, or raise the quota."
    if rejection.is_quota:
        return "problem", "Change the quota, or the kernelspec's requests and limits."
    if trial.guessed:
        return "warning", f"A real start may pass, since its client completes {', '.join(trial.guessed)}."
    remedy = "Change the kernelspec, or the cluster's rule."
    if trial.stands_in_for:
        remedy += " If the rule holds for this namespace only, give one like your kernels' with --namespace."
    return "problem", remedy


def _cure_in_words(plan: Plan, cure: Mapping[str, bool]) -> str:
    """The gateway's variable has no effect where a stronger place gives the setting."""
    stronger = {Origin.KERNELSPEC: "the kernelspec", Origin.CONFIG: "the gateway's traitlets config"}

    def change(name: str, value: str) -> str:
        place = stronger.get(plan.settings.origin(name))
        return f"{name}={value} in {place}" if place else f"{variable(name)}={value} on the gateway"

    changes = " and ".join(change(name, json.dumps(value)) for name, value in cure.items())
    return f"It passes the policies once you set {changes}."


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
        manifest = plan.namespace_to_keep or kernel_namespace(metadata, has_token=plan.has_token)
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
    # Spark would be refused in the namespace that stands in for its own.
    token = {"service_account_token": True} if plan.has_token else {}
    settings = plan.settings.overridden({**values, **token}, "the trial")
    start = replace(plan.start, env={**plan.start.env, **variables})
    return plan_launch(replace(plan.kernelspec, settings=settings), start, plan.rules, None)
