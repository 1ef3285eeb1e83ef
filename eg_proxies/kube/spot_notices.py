"""Hears when Karpenter gives up a spot node that the cloud is taking back.

A kernel's pod asks Karpenter not to disrupt it, or consolidation would interrupt its cells. But Karpenter also leaves
such a pod out of the drain that follows a spot notice, so the pod would die with its node and have no warning. The
gateway therefore watches the spot nodes that Karpenter is terminating. Those alone match the watch's selector, so the
API server sends nothing about the others, however large the cluster is.

Karpenter also terminates a node that has expired or drifted. It then waits for such a pod, and evicts it in time if
the node has a deadline. That is no notice, and the node's NodeClaim tells the two apart.

The rights for this are optional. Without them, a kernel that can save must let Karpenter evict it.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from logging import Logger

from eg_proxies.config.parsing.durations import parse_duration
from eg_proxies.kube.access import Right, is_allowed
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod import SPOT_NOTICE, read_time
from eg_proxies.kube.retries import persistently
from eg_proxies.kube.watch import Watch
from eg_proxies.manifests.autoscalers import CAPACITY_TYPE
from eg_proxies.model.tasks import Tasks, warning_once, within
from eg_proxies.model.types import Clock, Json

RIGHT = Right("nodes", ("list", "watch"))
# Karpenter adds the second label as it begins to drain, together with its taint, which no selector can ask for.
TERMINATING = f"{CAPACITY_TYPE}=spot,node.kubernetes.io/exclude-from-external-load-balancers=karpenter"
ASK_AGAIN_AFTER = 60.0  # so that a role which is added later takes effect
CLAIM_WAIT = 5.0  # a node whose NodeClaim cannot be read by then is taken to have had a notice
_VOLUNTARY = {"Drifted", "Empty", "Underutilized"}


class SpotNotices:
    def __init__(self, api: Api, log: Logger, clock: Clock, tasks: Tasks) -> None:
        self._api = api
        self._log = log
        self._clock = clock
        self._tasks = tasks
        self.on_notice: Callable[[], None] = lambda: None  # called when `began` knows of another node
        self._warn_once = warning_once(log)
        self._watch: Watch | None = None
        self._asked_at = -math.inf
        self._answered = asyncio.Event()
        self._terminating: dict[str, str] = {}  # the nodes' names, by UID
        self._began: dict[str, float] = {}  # by a node's name

    def listen(self) -> None:
        """Watch the nodes if the gateway may. Its rights are asked for in the background, and only now and then."""
        if self._clock() - self._asked_at >= ASK_AGAIN_AFTER:
            self._asked_at = math.inf
            self._tasks.spawn(self._follow_rights())

    async def are_heard(self) -> bool:
        """Whether the gateway would hear of a notice. Only a launch in a gateway's first moment waits for that."""
        self.listen()
        await self._answered.wait()
        return self._watch is not None

    def began(self, node: str) -> float:
        """When that node had its notice, or 0. A node that outlives the notice was deleted for some other reason."""
        began = self._began.get(node, 0)
        return began if self._clock() < began + SPOT_NOTICE else 0

    def close(self) -> None:
        if self._watch:
            self._watch.stop()
            self._watch = None

    async def _follow_rights(self) -> None:
        try:
            may_watch: bool = await persistently()(is_allowed, self._api, "watch", RIGHT)
        except ApiError:
            may_watch = False
        if not may_watch:
            self.close()
        elif not self._watch:
            self._watch = Watch(
                self._api,
                self._log,
                path("nodes"),
                TERMINATING,
                on_object=self._observe,
                before_list=lambda: None,
                on_list=lambda uids: self._forget(self._terminating.keys() - uids),
                on_error=self._failed,
            )
        self._asked_at = self._clock()
        self._answered.set()

    def _observe(self, node: Json, deleted: bool) -> None:
        metadata = node["metadata"]
        if deleted:
            self._forget(self._terminating.keys() & {metadata["uid"]})
        elif "deletionTimestamp" in metadata and metadata["uid"] not in self._terminating:
            self._terminating[metadata["uid"]] = metadata["name"]
            self._tasks.spawn(self._judge(metadata))

    def _forget(self, uids: set[str]) -> None:
        """Forget nodes that are gone, since a new node may get the same name."""
        for uid in uids:
            self._began.pop(self._terminating.pop(uid), None)

    async def _judge(self, node: Json) -> None:
        began = read_time(node["deletionTimestamp"])
        claim: Json | None = None
        if name := next((each["name"] for each in node.get("ownerReferences", ()) if each["kind"] == "NodeClaim"), ""):
            with suppress(ApiError, asyncio.TimeoutError):
                claim = await within(CLAIM_WAIT, persistently()(self._api.get, path("nodeclaims", name=name)))
        if node["uid"] in self._terminating and not (claim and _is_planned(claim, began)):
            self._began[node["name"]] = began
            self.on_notice()

    def _failed(self, error: ApiError) -> None:
        if error.status == 403:  # any other failure is also that of the watch on pods, which logs it
            self._warn_once(f"Spot notices are missed while the nodes cannot be watched: {error}")
            self.listen()


def _is_planned(claim: Json, deleted_at: float) -> bool:
    """Whether Karpenter itself has chosen to replace a NodeClaim's node."""
    for condition in claim.get("status", {}).get("conditions", ()):
        # Some versions give the reason in the message alone.
        if condition["type"] == "DisruptionReason" and {condition.get("reason"), condition.get("message")} & _VOLUNTARY:
            return True
    lifetime = parse_duration(claim["spec"].get("expireAfter", "Never"))
    return bool(lifetime) and read_time(claim["metadata"]["creationTimestamp"]) + lifetime <= deleted_at
