"""What the API server's answer to the dry run of a kernelspec's pod means, and what to do about it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from eg_proxies.cli.findings import Finding, Status
from eg_proxies.config.precedence import Origin, variable
from eg_proxies.config.variables import redacted
from eg_proxies.kube.api import ApiError
from eg_proxies.launch.failures import rejected
from eg_proxies.launch.plan import LaunchKind, Plan
from eg_proxies.model.causes import Cause
from eg_proxies.model.errors import Failure
from eg_proxies.model.types import Json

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
