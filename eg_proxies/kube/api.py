"""Plain JSON to and from the API server, in threads, so that the event loop never waits.

Every call has a timeout, and fails only with an ApiError. Status 0 means that no reply came, so the request may still
take effect, as may one whose caller was cancelled. Nothing here tries a call again: `retries.py` does, for callers
whose calls can be repeated. A deletion always names its object's UID, so it never meets a namesake.

The Kubernetes client supplies the address, the TLS setup and the rotating token. Its models and its
call signatures change between versions, and reject valid manifests, so they are not used.
"""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import urllib3
from kubernetes import client, config

from eg_proxies.kube.threads import DaemonThreads
from eg_proxies.model.errors import ExpectedError
from eg_proxies.model.types import Json

THREADS = 32
CALLS_IN_A_STEP = 3  # one after another, as in confirming a deletion or taking a lock
MAX_LATENCY = 12.0  # a reply that took longer was most likely held up by an outage, which is over
PAGE = 100

METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json"
# The API server passes on as a 500 what etcd, or its gRPC client, says of an object that is too large to store.
_TOO_LARGE = ("request is too large", "larger than max")

FIRST_TIMEOUT = 4.0
FIRST_CREATE_TIMEOUT = 12.0  # an admission webhook may take 10 s
TIMEOUT_GROWTH = 3
MAX_TIMEOUT = 60.0  # the API server's own limit for a request
LATENCY_KEPT = 300.0

_Kind = tuple[str, str, bool]  # the method, the resource, and whether the path names one object


class Timeouts:
    """How long a call waits for the API server.

    A short timeout soon finds a dead connection. But a busy control plane or an admission webhook may take many
    seconds, and hanging up cancels the request. So timeouts begin short, lengthen on each retry, and follow the
    slowest replies.
    """

    def __init__(self, clock: Callable[[], float], first: float = FIRST_TIMEOUT) -> None:
        self._clock = clock
        self._first = first
        self._lengthened: dict[_Kind, float] = {}
        self._latency = self._measured_at = 0.0

    @property
    def latency(self) -> float:
        """About how long the slowest of the recent replies took."""
        return self._latency if self._clock() - self._measured_at < LATENCY_KEPT else 0

    def of(self, method: str, path: str) -> float:
        first = max(self._first, FIRST_CREATE_TIMEOUT if method == "POST" else 0)
        return min(MAX_TIMEOUT, max(first, 2 * self.latency, self._lengthened.get(_kind(method, path), 0)))

    def answered(self, method: str, path: str, seconds: float) -> None:
        self._lengthened.pop(_kind(method, path), None)
        if seconds > self.latency / 2:
            self._latency, self._measured_at = seconds, self._clock()

    def expired(self, method: str, path: str, timeout: float) -> None:
        kind = _kind(method, path)
        self._lengthened[kind] = max(self._lengthened.get(kind, 0), TIMEOUT_GROWTH * timeout)


def _kind(method: str, path: str) -> _Kind:
    """The kind of a call, each of which has a timeout of its own.

    A webhook slows only one kind of call, so the quick replies to the others must not shorten its timeout.
    """
    parts = path.split("/")[4 if path.startswith("/apis/") else 3 :] or [""]  # resources and names, in turn
    is_named = len(parts) % 2 == 0
    return method, parts[-2 if is_named else -1], is_named


class ApiError(ExpectedError):
    """A call that the API server refused, or did not answer.

    `status` is 0 when no reply came, in which case the request may or may not have taken effect.
    """

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def retryable(self) -> bool:
        if self.status == 500 and any(words in str(self) for words in _TOO_LARGE):
            return False
        # 401 too: the token may have been replaced a moment ago.
        return self.status in (0, 401, 408, 429) or self.status >= 500


class Api:
    def __init__(self) -> None:
        """Connect with the pod's service account. Raises ApiError outside a cluster."""
        self._config = client.Configuration()
        self._load_credentials()
        self._config.connection_pool_maxsize = THREADS * 2
        self._http = client.ApiClient(self._config).rest_client.pool_manager
        self._threads = DaemonThreads(THREADS, "eg-proxies-api")

    @cached_property
    def timeouts(self) -> Timeouts:
        return Timeouts(asyncio.get_running_loop().time)

    def slack(self) -> float:
        """What a slow API server adds to a step. A deadline that is meant for a kubelet or a replica allows for it."""
        return CALLS_IN_A_STEP * min(self.timeouts.latency, MAX_LATENCY)

    async def get(self, path: str, accept: str = "application/json") -> Json | None:
        try:
            return await self._call("GET", path, accept=accept)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def create(self, path: str, body: Json, query: dict[str, str] | None = None) -> Json:
        return await self._call("POST", path, query, body)

    async def patch(self, path: str, changes: Json) -> Json:
        """A strategic merge patch."""
        return await self._call("PATCH", path, body=changes)

    async def delete(self, path: str, uid: str, grace: int | None = None, *, version: str = "") -> Json | None:
        """Delete that very object, and with `version` only as it was then. None means that it is gone, or changed."""
        preconditions = {"uid": uid} | ({"resourceVersion": version} if version else {})
        options = {"preconditions": preconditions, "gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        try:
            return await self._call("DELETE", path, body=options)
        except ApiError as error:
            if error.status not in (404, 409):  # 409: another object has the name now
                raise
        return None

    async def pages(self, path: str, selector: str = "") -> AsyncIterator[Json]:
        query = {"labelSelector": selector, "limit": str(PAGE)}
        while True:
            page = await self._call("GET", path, query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def items(self, path: str, selector: str = "") -> list[Json]:
        return [item async for page in self.pages(path, selector) for item in page["items"]]

    async def events(self, path: str, query: Mapping[str, str], silence: float) -> AsyncGenerator[Json, None]:
        """The lines of `stream`, read in a thread. Closing the generator ends that thread at its next line."""
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Json | Exception] = asyncio.Queue()
        abandoned = threading.Event()

        def hand_over(item: Json | Exception) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(arrived.put_nowait, item)

        def read() -> None:
            try:
                for event in self.stream(path, query, silence):
                    if abandoned.is_set():
                        return
                    hand_over(event)
            except Exception as error:  # The generator raises it in its caller.
                hand_over(error)
            else:
                hand_over(StopAsyncIteration())

        # The thread is a daemon, because a blocked read cannot be interrupted and must not delay the gateway's exit.
        threading.Thread(target=read, name="eg-proxies-watch", daemon=True).start()
        try:
            while not isinstance(item := await arrived.get(), StopAsyncIteration):
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            abandoned.set()

    def stream(self, path: str, query: Mapping[str, str], silence: float) -> Iterator[Json]:
        """Blocks: yields one JSON line after another, and raises if nothing comes for `silence` seconds."""
        with self._response("GET", path, query, None, "application/json", silence) as response:
            rest = b""
            for chunk in response.stream(2**16):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from map(json.loads, filter(None, lines))

    def close(self) -> None:
        self._threads.close()
        self._http.clear()

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        accept: str = "application/json",
    ) -> Json:
        clock = asyncio.get_running_loop().time
        began, timeout = clock(), self.timeouts.of(method, path)
        try:
            reply = await self._send(method, path, query or {}, body, accept, timeout)
        except ApiError as error:
            if error.status:
                self.timeouts.answered(method, path, clock() - began)
            elif clock() - began >= timeout:
                self.timeouts.expired(method, path, timeout)
            raise
        self.timeouts.answered(method, path, clock() - began)
        return reply

    async def _send(
        self, method: str, path: str, query: Mapping[str, str], body: Json | None, accept: str, timeout: float
    ) -> Json:
        def call() -> Json:
            with self._response(method, path, query, body, accept, timeout) as response:
                reply: Json = json.loads(response.data)
            return reply

        return await asyncio.wrap_future(self._threads.submit(call))

    @contextmanager
    def _response(
        self, method: str, path: str, query: Mapping[str, str], body: Json | None, accept: str, timeout: float
    ) -> Iterator[Any]:
        try:
            headers = {item["key"]: item["value"] for item in self._config.auth_settings().values()}
            sent = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
            response = self._http.request(
                method,
                f"{self._config.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers=headers | {"Accept": accept, "Content-Type": sent, "User-Agent": "eg-proxies"},
                timeout=timeout,
                retries=False,
                preload_content=False,
            )
            try:
                if response.status == 401:  # the client itself rereads the token only once a minute
                    self._load_credentials()
                if response.status >= 300:
                    raise _error(response)
                yield response
            finally:
                if not response.isclosed():  # unread, so the connection cannot be used again
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError, config.ConfigException) as error:
            if isinstance(error, urllib3.exceptions.ReadTimeoutError):
                self._http.clear()  # the other pooled connections may be dead too, and each would cost a timeout
            raise ApiError(0, f"no reply from {self._config.host} ({type(error).__name__})") from None

    def _load_credentials(self) -> None:
        try:
            config.load_incluster_config(client_configuration=self._config)
        except config.ConfigException as error:
            raise ApiError(0, f"no in-cluster credentials: {error}") from None


def _error(response: Any) -> ApiError:
    try:
        message = json.loads(response.data)["message"]
    except (ValueError, KeyError, TypeError):  # from a proxy in front of the API server
        message = f"HTTP {response.status}"
    wait = response.headers.get("Retry-After", "")
    return ApiError(response.status, message, int(wait) if wait.isdecimal() else 0)
