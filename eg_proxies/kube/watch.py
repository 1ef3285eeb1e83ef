"""One list-and-watch that never gives up. It knows nothing about kernels."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.retries import any_error, persistently
from eg_proxies.model.tasks import log_unexpected
from eg_proxies.model.types import Json

# The server ends each stream after this long, so a longer silence means a dead connection.
STREAM_SECONDS = 30
SHORTEST_STREAM = 1.0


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
