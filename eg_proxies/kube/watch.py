"""Feeds every kernel's pod cache from one watch, or from one per namespace where rights go no further.

A kernel's death is noticed only through this, so a watch never gives up: it outlives outages, refusals, unreadable
events and bugs. After any break it lists again, and the caches catch up with all that they missed.

It never guesses. While the API server cannot be reached, the caches keep what they last saw, and kernels carry on.
A pod counts as gone only after its DELETED event, or if a read that began once it was known did not find it.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.retries import MAX_REFUSALS, any_error, persistently
from eg_proxies.model.tasks import log_unexpected
from eg_proxies.model.types import Json

# The server ends each stream after this long, so a longer silence means a dead connection.
STREAM_SECONDS = 30
SHORTEST_STREAM = 1.0

CLUSTER = ""  # as a scope, in place of a namespace


class Watch:
    """Lists and watches one collection until it is stopped. `on_object` gets each object and whether it was deleted.

    A list cannot report deletions, so `on_list` gets the UIDs that it held, to be compared with those known.
    `before_list` is called before each list, whose versions may be lower than those seen so far.
    """

    def __init__(
        self,
        api: Api,
        log: logging.Logger,
        path: str,
        selector: str,
        on_object: Callable[[Json, bool], None],
        before_list: Callable[[], None],
        on_list: Callable[[set[str]], None],
        on_error: Callable[[ApiError], None],
    ) -> None:
        self._api = api
        self._log = log
        self._path = path
        self._selector = selector
        self._on_object = on_object
        self._before_list = before_list
        self._on_list = on_list
        self._on_error = on_error
        self._version = ""
        self.failing = False
        self._task = asyncio.ensure_future(self._run())

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while True:
            await persistently(self._failed, when=any_error)(self._follow)

    def _failed(self, error: ApiError) -> None:
        # After any break, list again: a restarted or restored server may not know our version.
        self._version = ""
        if error.status != 410:
            self._on_error(error)
            self.failing = True

    async def _follow(self) -> None:
        try:
            if not self._version:
                await self._list()
            await self._stream()
        except ApiError:
            raise
        except Exception as error:  # Without the watch no death is noticed, so it outlives even a bug.
            log_unexpected(self._log, f"watching {self._path}", error)
            raise ApiError(0, f"unexpected error: {error!r}") from None

    async def _stream(self) -> None:
        query = {
            "watch": "true",
            "labelSelector": self._selector,
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(STREAM_SECONDS),
        }
        loop = asyncio.get_running_loop()
        began = loop.time()
        # A list that works proves too little: a proxy or a role may still refuse the stream.
        proven = loop.call_later(SHORTEST_STREAM, setattr, self, "failing", False)
        try:
            async with aclosing(self._api.events(self._path, query, silence=STREAM_SECONDS + 5)) as events:
                async for event in events:
                    self._deliver(event)
        finally:
            proven.cancel()
        if loop.time() - began < SHORTEST_STREAM:
            raise ApiError(0, "the watch was closed at once")

    async def _list(self) -> None:
        self._before_list()
        uids = set()
        version = ""
        # As callbacks, so that an error over one object is logged by the loop and does not end the watch.
        call_soon = asyncio.get_running_loop().call_soon
        try:
            async for page in self._api.pages(self._path, self._selector):
                version = page["metadata"]["resourceVersion"]
                for item in page["items"]:
                    uids.add(item["metadata"]["uid"])
                    call_soon(self._on_object, item, False)
        except (KeyError, TypeError) as error:
            raise ApiError(0, f"unreadable list: {error!r}") from None
        await asyncio.sleep(0)
        self._version = version
        self._on_list(uids)

    def _deliver(self, event: Json) -> None:
        try:
            kind, item = event["type"], event["object"]
            if kind == "ERROR":
                raise ApiError(item.get("code", 500), item.get("message", ""))
            self._version = item["metadata"]["resourceVersion"]
        except (AttributeError, KeyError, TypeError) as error:
            raise ApiError(0, f"unreadable event: {error!r}") from None
        if kind != "BOOKMARK":
            # As in a list, an error over one object is logged by the loop and does not end the watch.
            asyncio.get_running_loop().call_soon(self._on_object, item, kind == "DELETED")


class PodReflector:
    """Keeps the watches, and passes each pod to the caches of its kernel.

    `spot_notice` says when a node had a spot notice, or gives 0.
    """

    def __init__(self, api: Api, log: logging.Logger, spot_notice: Callable[[str], float] = lambda _: 0) -> None:
        self._api = api
        self._log = log
        self._spot_notice = spot_notice
        self._caches: dict[str, list[PodCache]] = {}
        self._watches: dict[str, Watch] = {}
        self._checks: dict[PodCache, asyncio.Future[None]] = {}
        self._cluster_wide = True
        self._has_listed = False
        self._refusals = 0

    @property
    def healthy(self) -> bool:
        return not any(watch.failing for watch in self._watches.values())

    def add(self, cache: PodCache) -> None:
        cache.spot_notice = self._spot_notice
        self._caches.setdefault(cache.kernel_id, []).append(cache)
        self._watch(CLUSTER if self._cluster_wide else cache.namespace)

    def remove(self, cache: PodCache) -> None:
        self._caches[cache.kernel_id].remove(cache)
        if not self._caches[cache.kernel_id]:
            del self._caches[cache.kernel_id]
        if check := self._checks.pop(cache, None):
            check.cancel()
        if not self._cluster_wide and not self._within(cache.namespace) and cache.namespace in self._watches:
            self._watches.pop(cache.namespace).stop()

    def note_spot_notices(self) -> None:
        for cache in self._within(CLUSTER):
            cache.note_spot_notices()

    def close(self) -> None:
        for watch in self._watches.values():
            watch.stop()
        for check in self._checks.values():
            check.cancel()

    def _within(self, scope: str) -> list[PodCache]:
        return [cache for caches in self._caches.values() for cache in caches if scope in (CLUSTER, cache.namespace)]

    def _watch(self, scope: str) -> None:
        if scope not in self._watches:
            self._watches[scope] = Watch(
                self._api,
                self._log,
                path("pods", scope),
                "kernel_id",
                on_object=self._route,
                before_list=partial(self._forget_versions, scope),
                on_list=partial(self._listed, scope),
                on_error=partial(self._failed, scope),
            )

    def _forget_versions(self, scope: str) -> None:
        """Have the caches believe the coming list, whatever its versions.

        A list follows every break in the watch, during which etcd may have been restored to a lower revision.
        """
        for cache in self._within(scope):
            cache.forget_versions()

    def _route(self, pod: Json, deleted: bool) -> None:
        for cache in self._caches.get(pod["metadata"].get("labels", {}).get("kernel_id"), ()):
            if cache.namespace == pod["metadata"]["namespace"]:
                cache.observe(pod, deleted)

    def _listed(self, scope: str, uids: set[str]) -> None:
        """Check on the pods that a list lacked.

        A pod that a list lacks may be newer than the list, so only a second read can call it deleted.
        """
        self._has_listed = True
        for cache in self._within(scope):
            if cache not in self._checks and any(pod.uid not in uids for pod in cache.present()):
                self._checks[cache] = asyncio.ensure_future(self._check(cache))

    async def _check(self, cache: PodCache) -> None:
        try:
            await persistently(when=any_error)(cache.refresh)
        finally:
            self._checks.pop(cache, None)

    def _failed(self, scope: str, error: ApiError) -> None:
        refused = scope == CLUSTER and error.status == 403
        self._refusals = (0 if self.healthy else self._refusals) + refused
        if refused and (not self._has_listed or self._refusals >= MAX_REFUSALS):
            self._log.info("eg-proxies may not watch pods across the cluster, so it watches each kernel's namespace.")
            self._cluster_wide = False
            self._watches[CLUSTER].stop()
            for cache in self._within(CLUSTER):
                self._watch(cache.namespace)
            del self._watches[CLUSTER]
        elif scope in self._watches and not self._watches[scope].failing:
            self._log.warning("eg-proxies cannot watch pods, and keeps trying. Kernels carry on. %s", error)
