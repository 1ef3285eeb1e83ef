"""The thread pool for calls that may block: to the API server, the session store and the folder of saves.

Its threads are daemons, so that a call that hangs never delays the gateway's exit, as one in a ThreadPoolExecutor does.
Each of those users has a bound of its own, so that a volume that hangs cannot take the threads that delete pods.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads:
    """Runs calls in up to `most` threads. It starts one only when none is idle."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._count = 0
        self._idle = threading.Semaphore(0)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    async def run(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(call))

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        """Queue the call. If its future is cancelled while it waits for a thread, it is never made."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        if not self._idle.acquire(blocking=False) and self._count < self._most:
            threading.Thread(target=self._work, name=f"{self._name}_{self._count}", daemon=True).start()
            self._count += 1
        return future

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        while item := self._calls.get():
            _run(*item)
            del item  # or an idle thread would keep its last caller in memory
            self._idle.release()


def _run(call: Callable[[], T], future: "Future[T]") -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:  # The future raises it in its caller.
            future.set_exception(error)
