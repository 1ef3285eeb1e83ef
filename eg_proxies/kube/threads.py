"""Threads for calls that may block for a minute. Those of a ThreadPoolExecutor would delay the gateway's exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads:
    """It starts a thread only when none is idle, up to `most`."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._count = 0
        self._idle = threading.Semaphore(0)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        """A call whose future is cancelled while it waits for a thread is never made."""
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
