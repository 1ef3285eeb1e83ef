"""One kernelspec's warm pool: keeping it full and current, and handing its pods to launches.

A pod is in one place at a time: starting or waiting, held for a launch, or leaving. `hold` moves it with no `await`,
so two launches never get the same one. A pod that a claim has touched never waits again, since its kernel may have a
user's variables. The pool plans afresh every few seconds, and replaces the pods that no longer match the kernelspec.

The pool must never cost a user a pod. Its launches have the lowest priority, wait for no quota, and back off after any
loss, so that the room which was freed for a user's pod is not taken again. They do wait for a node, and all at once,
since an autoscaler adds nodes for just the pods that it sees waiting.

`pool_plan.py` says whether a pod can serve a launch, and `waiting_pod.py` starts, claims and deletes one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from eg_proxies.kube.access import Right, is_allowed
from eg_proxies.kube.pod import Pod
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.attempts import NOT_CLAIMED, ReplacePodError
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.plan import Plan
from eg_proxies.manifests.pod import OwnerMetadata
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.errors import ExpectedError, Refusal
from eg_proxies.model.tasks import is_set_within, log_unexpected, warning_once
from eg_proxies.model.types import Clock, Json
from eg_proxies.pool.pool_plan import (
    NO_RIGHT,
    SAMPLE_NAME,
    MismatchError,
    Miss,
    PoolPlan,
    plan_pool,
    pod_named,
    variables_to_set,
)
from eg_proxies.pool.waiting_pod import Cluster, WaitingPod

# By a kernelspec's name, the plan of a start that sends only a username. None if it asks for no pool. Raises a Refusal.
Planner = Callable[[str], Awaitable[Plan | None]]

REPLAN_EVERY = 15.0
MAX_STARTING = 4
MIN_SLEEP = 0.01  # a timer may fire a moment before the clock agrees
MAX_WAIT = 3600.0  # an image's tag or a Secret may have changed by then

AFTER_CLAIM = 0.5  # so that a starting pod does not slow the first cell of the kernel that it replaces
MAX_AFTER_CLAIMS = 2.0  # however many follow each other
FIRST_BACKOFF, MAX_BACKOFF = 5.0, 60.0  # in which a user's pod can take the room that was freed for it


class RefillTimer:
    """When a pool may start its next pod."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest = self._backs_off_until = 0.0
        self.due_at = 0.0
        self.backoff = 0.0  # the last one, and 0 while all is well

    def claimed(self) -> None:
        now, self.backoff = self._clock(), 0
        if now >= self.due_at:
            self._latest = now + MAX_AFTER_CLAIMS
        self.put_off(min(now + AFTER_CLAIM, self._latest))

    def failed(self) -> bool:
        """Back off, and return whether this failure counts.

        False for a failure within the last one's back-off, so that pods which are lost together count once.
        """
        if (now := self._clock()) < self._backs_off_until:
            return False
        self.backoff = min(MAX_BACKOFF, max(FIRST_BACKOFF, 2 * self.backoff))
        self._backs_off_until = now + self.backoff
        self.put_off(self._backs_off_until)
        return True

    def put_off(self, until: float) -> None:
        self.due_at = max(self.due_at, until)


class WarmPool:
    def __init__(self, cluster: Cluster, kernelspec: str, planner: Planner) -> None:
        self._cluster = cluster
        self._kernelspec = kernelspec
        self._planner = planner
        self._clock, self._tasks = cluster.launcher.clock, cluster.launcher.tasks
        self._metrics = cluster.launcher.metrics
        self._pods: dict[WaitingPod, asyncio.Task[None]] = {}  # each with the task that starts and watches it
        self._held: set[WaitingPod] = set()
        self._leaving: set[WaitingPod] = set()
        self._changed = asyncio.Event()
        self._timer = RefillTimer(self._clock)
        self._replan_at = 0.0
        self._may_patch = True
        self._is_planned = False
        self._warn_once = warning_once(cluster.log)
        self.plan: PoolPlan | None = None
        self._metrics.pool_hits.labels(kernelspec)
        for reason in Miss:
            self._metrics.pool_misses.labels(kernelspec, reason.value)
        self._upkeep = self._tasks.spawn(self._keep_full())

    @property
    def ready(self) -> list[WaitingPod]:
        return [pod for pod in self._pods if pod.ready_since is not None]

    @property
    def starting(self) -> int:
        return len(self._pods) - len(self.ready)

    def hold(self, plan: Plan, owner: OwnerMetadata) -> "Hold | None":
        """Set aside the pod that has waited longest. A start that no pod could serve does not count as `empty`."""
        pod = next(iter(self.ready), None)
        if not (self.plan and self._may_patch):
            self.count_miss(Miss.UNAVAILABLE if self._is_planned else Miss.EMPTY)
            return None
        name, waiting = (pod.name, pod.manifest) if pod else (SAMPLE_NAME, self.plan.sample)
        try:
            wanted = pod_named(plan, name)
            variables = variables_to_set(waiting, wanted, has_imports=bool(self.plan.imports))
        except MismatchError as error:
            self._cluster.log.info("eg-proxies: kernel %s starts cold, since %s differs.", plan.start.kernel_id, error)
            self.count_miss(error.reason)
            return None
        if pod is None:
            self.count_miss(Miss.EMPTY)
            return None
        self._pods.pop(pod).cancel()
        self._held.add(pod)
        return Hold(self, pod, variables, wanted | {"metadata": owner.on(wanted["metadata"])})

    def count_miss(self, reason: Miss) -> None:
        self._metrics.pool_misses.labels(self._kernelspec, reason.value).inc()

    def claimed(self, pod: WaitingPod) -> None:
        self._metrics.pool_hits.labels(self._kernelspec).inc()
        self._held.remove(pod)
        self._timer.claimed()
        self._changed.set()

    def put_back(self, pod: WaitingPod) -> None:
        """Let a pod wait on that was held for a launch which never touched it."""
        self._held.remove(pod)
        self._add(pod)
        self._retire()

    def discard(self, pod: WaitingPod, error: BaseException | None = None) -> None:
        """Delete a pod in the background. After an `error` the refill pauses, for twice as long as the last time."""
        if (task := self._pods.pop(pod, None)) is None and pod not in self._held:
            return
        self._held.discard(pod)

        async def delete() -> None:
            if task:
                await asyncio.wait([task])
            await pod.delete()
            self._leaving.remove(pod)
            self._changed.set()

        if task:
            task.cancel()
        self._leaving.add(pod)
        self._tasks.spawn(delete())
        self._changed.set()
        if error:
            self._failed(str(error) or "A waiting kernel did not answer.")

    async def close(self) -> None:
        self._upkeep.cancel()
        self.plan = None
        self._retire()
        while self._held or self._leaving:
            self._changed.clear()
            await self._changed.wait()

    async def _keep_full(self) -> None:
        while True:
            self._changed.clear()
            began = self._clock()
            try:
                if began >= self._replan_at:
                    self._replan_at = began + REPLAN_EVERY
                    await self._replan()
                await self._refill()
            except ExpectedError as error:
                self._failed(str(error))
            except Exception as error:  # a site's kernelspec manager or proxy class may raise anything
                log_unexpected(self._cluster.log, f"filling the warm pool of {self._kernelspec}", error)
                self._timer.failed()
            wakes = min(moment for moment in (self._timer.due_at, self._replan_at) if moment > began)
            await is_set_within(self._changed, max(MIN_SLEEP, wakes - self._clock()))

    async def _replan(self) -> None:
        try:
            plan = await self._planner(self._kernelspec)
            self.plan = plan_pool(plan) if plan else None
        except Refusal as refusal:
            self.plan = None
            self._warn(f"has no warm pool. {refusal}")
        self._is_planned = True
        self._retire()
        if self.plan and len(ready := self.ready) == self.plan.size:
            self._timer.backoff = 0
            if self._clock() - (ready[0].ready_since or 0) > MAX_WAIT:
                self.discard(ready[0])

    def _retire(self) -> None:
        """Delete the pods that are outdated, and those that are too many."""
        current = [pod for pod in self._pods if pod.made_for == self.plan]
        kept = set(current[: self.plan.size] if self.plan and self._may_patch else ())
        for pod in [pod for pod in self._pods if pod not in kept]:
            self.discard(pod)

    def _lacking(self) -> int:
        """How many pods to start now. After a failure, one has to come up before the others are tried."""
        if not self.plan or self._clock() < self._timer.due_at:
            return 0
        under_way = self.starting - sum(pod.lacks_node for pod in self._pods)
        room = (1 if self._timer.backoff and not self.ready else MAX_STARTING) - under_way
        return max(0, min(room, self.plan.size - len(self._pods) - len(self._held)))

    async def _refill(self) -> None:
        if (plan := self.plan) is None or not self._lacking():
            return
        self._may_patch = await is_allowed(self._cluster.api, "patch", Right("pods", ("patch",), plan.namespace))
        if not self._may_patch:
            self._warn(f"has no warm pool. {NO_RIGHT.format(plan.namespace)}")
            self._retire()
            self._timer.put_off(self._replan_at)
        for _ in range(self._lacking()):
            self._add(WaitingPod(self._cluster, plan, self.discard, self._changed.set))

    def _add(self, pod: WaitingPod) -> None:
        async def attend() -> None:
            try:
                if pod.ready_since is None:
                    if failures := await pod.start():
                        self._warn(f"could not import {'; '.join(failures)}. Take that out of warm_imports.")
                    self._changed.set()
                await pod.watch()
            except (ExpectedError, asyncio.TimeoutError) as error:
                self.discard(pod, error)
            except Exception as error:
                log_unexpected(self._cluster.log, f"keeping pod {pod.name} waiting", error)
                self.discard(pod, error)

        self._pods[pod] = self._tasks.spawn(attend())

    def _failed(self, why: str) -> None:
        if self._timer.failed():
            words = "eg-proxies: the warm pool of %s is refilled in %.0f s. %r"
            self._cluster.log.warning(words, self._kernelspec, self._timer.backoff, why)

    def _warn(self, words: str) -> None:
        self._warn_once(f"kernelspec {self._kernelspec} {words}")


@dataclass
class Hold:
    """The `HeldPod` of a launch."""

    pool: WarmPool
    pod: WaitingPod
    variables: dict[str, str]
    wanted: Json
    is_touched: bool = False

    @property
    def name(self) -> str:
        return self.pod.name

    async def claim(self, pods: PodCache, footprint: Footprint) -> tuple[Pod, KernelConnection, Json]:
        launched, self.is_touched = self.pod.launched, True
        assert launched
        try:
            claimed = await self.pod.claim(self.variables, self.wanted, footprint)
        except (ExpectedError, asyncio.TimeoutError) as error:
            self.pool.count_miss(Miss.CLAIM_FAILED)
            self.pool.discard(self.pod, error)
            raise ReplacePodError(NOT_CLAIMED) from None
        self.pool.claimed(self.pod)
        return pods.observe(claimed), launched.connection, launched.kernel_info

    def release(self) -> None:
        if self.is_touched:
            self.pool.discard(self.pod)  # unless it was claimed
        else:
            self.pool.put_back(self.pod)
