"""What all of a gateway's kernels share."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Coroutine
from typing import Any, TypeVar

from eg_proxies.config.settings import Settings
from eg_proxies.gateway.config import Site
from eg_proxies.gateway.response_server import responses
from eg_proxies.gateway.session_store import Sessions
from eg_proxies.kube.api import METADATA_ONLY, Api, ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.reflector import PodReflector
from eg_proxies.launch.admission import Admission
from eg_proxies.launch.breaker import Breaker
from eg_proxies.manifests.names import slug
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.errors import Refusal
from eg_proxies.telemetry.history import History
from eg_proxies.telemetry.metrics import Metrics

T = TypeVar("T")


class Services:
    def __init__(self, site: Site, sessions: Sessions, log: logging.Logger, operator: Settings) -> None:
        self.site = site
        self.sessions = sessions
        self.log = log
        self.operator = operator  # the settings that hold with no kernelspec
        self._epoch = time.time() - time.monotonic()
        self.instance = uuid.uuid4().hex
        self.responses = responses()
        self.api = Api()
        self.feed = PodReflector(self.api, log)
        self.admission = Admission()
        self.metrics = Metrics()
        self.breaker = Breaker(self.now, self.metrics.breaker_trips.inc)
        self.history = History(log, self.metrics.history_failures.inc)
        self._maker: GatewayIdentity | None = None
        self._tasks: set[asyncio.Future[Any]] = set()
        self._said: set[str] = set()

    def now(self) -> float:
        """Seconds since the epoch, on a clock that does not jump."""
        return self._epoch + time.monotonic()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Future[T]":
        """The event loop itself holds a task only weakly."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Future[Any]") -> None:
        """asyncio says nothing about a failed task for as long as something refers to it."""
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, Refusal | ApiError):
            self.log.error("eg-proxies met an unexpected error.", exc_info=error)

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.log.warning("eg-proxies: %s", message)

    def installation(self, settings: Settings) -> str:
        return slug(settings.installation or self.site.namespace, 63) or "default"

    async def maker(self) -> GatewayIdentity:
        """This gateway, as it signs what it makes. Raises a retryable ApiError."""
        if self._maker is None:
            self._maker = GatewayIdentity(
                self.instance, self.site.address(), await self._own_pod(), self.sessions.persistent
            )
        return self._maker

    async def _own_pod(self) -> str:
        namespace, name = self.site.pod_namespace, os.environ.get("HOSTNAME", self.site.host)
        try:
            pod = await self.api.get(path("pods", namespace, name), METADATA_ONLY) if namespace else None
        except ApiError as error:
            if error.retryable:
                raise
            return ""
        return f"{namespace}/{name}/{pod['metadata']['uid']}" if pod else ""

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.feed.close()
        self.api.close()
