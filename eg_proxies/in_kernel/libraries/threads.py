"""Locks, threads, pools and futures. One that is at rest comes back, and one that is at work is left out."""

from __future__ import annotations

import gc
import os
import queue
import re
import sys
import threading
from collections import deque
from typing import Any

from eg_proxies.in_kernel import rebuild
from eg_proxies.in_kernel.files.disk import SHARED_MEMORY, is_saved_memory
from eg_proxies.in_kernel.instances import Call, Saving, reduce_bare
from eg_proxies.in_kernel.reasons import LeftOut

MOMENT = 0.05  # for which another thread may hold a lock in passing


def reduce_lock(lock: Any, saving: Saving) -> Any:
    def is_held() -> bool:
        if threading.active_count() > 1 and lock.acquire(timeout=MOMENT):
            lock.release()
            return False
        return True

    return held_lock, (threading.Lock, int(lock.locked() and saving.once(lock, is_held)))


def reduce_reentrant_lock(lock: Any, saving: Saving) -> Any:
    """One that another thread holds comes back free, since that thread does not come back."""
    return held_lock, (threading.RLock, int(re.findall(r"count=(\d+)", repr(lock))[0]) if lock._is_owned() else 0)


def held_lock(make: Any, times: int) -> Any:
    lock = make()
    for _ in range(times):
        lock.acquire()
    return lock


def reduce_condition(condition: Any, saving: Saving) -> Any:
    """A thread that was waiting would take the next notification from one that is."""
    return reduce_bare(condition, {**vars(condition), "_waiters": deque()})


def reduce_local(local: Any, saving: Saving) -> Any:
    """Its data for the notebook's own thread, and the arguments with which it is set up for each other thread."""
    held = gc.get_referents(local)
    at = next(at for at, each in enumerate(held) if type(each) is tuple)
    keywords = held[at + 1] if type(held[at + 1]) is dict and all(type(x) is str for x in held[at + 1]) else {}
    return new_local, (type(local), held[at], keywords), dict(local.__dict__), None, None, rebuild.update_dict


def new_local(kind: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return threading.local.__new__(kind, *arguments, **keywords)


def reduce_thread(thread: Any, saving: Saving) -> Any:
    if thread is threading.main_thread():
        return threading.main_thread, ()
    if thread.is_alive():
        raise LeftOut("a running thread")
    internal = {*vars(threading.Thread()), "_native_id"} - {"_target", "_args", "_kwargs", "_name", "_daemonic"}
    attributes = {name: value for name, value in vars(thread).items() if name not in internal}
    return new_thread, (type(thread), thread.ident is not None), attributes, None, None, rebuild.update_dict


def new_thread(kind: Any, has_run: bool) -> Any:
    thread = threading.Thread()
    if has_run:
        thread.start()
        thread.join()
    thread.__class__ = kind
    return thread


def reduce_simple_queue(waiting: Any, saving: Saving) -> Any:
    """Before Python 3.13 its items are the end of a list."""
    held = [each for each in gc.get_referents(waiting) if each is not type(waiting)]
    items = held if sys.version_info >= (3, 13) else next(each for each in held if type(each) is list)
    return type(waiting), (), items[len(items) - waiting.qsize() :], None, None, fill_queue


def fill_queue(waiting: Any, items: list[Any]) -> None:
    for item in items:
        queue.SimpleQueue.put(waiting, item)


def reduce_future(future: Any, saving: Saving) -> Any:
    if not future.done():
        raise LeftOut("an unfinished future")
    return reduce_bare(future, {**vars(future), "_waiters": [], "_done_callbacks": []})


def reduce_thread_pool(pool: Any, saving: Saving) -> Any:
    """It starts threads as they are needed."""
    if pool._work_queue.qsize() and not pool._shutdown:
        saving.lacks("the work that it had not begun")
    fresh = {"_threads": set(), "_work_queue": queue.SimpleQueue(), "_idle_semaphore": threading.Semaphore(0)}
    return reduce_bare(pool, {**vars(pool), **fresh})


def reduce_process_pool(pool: Any, saving: Saving) -> Any:
    """It starts processes at its first task."""
    if pool._pending_work_items:
        saving.lacks("its unfinished work")
    most = getattr(pool, "_max_tasks_per_child", None)
    options = {
        "initializer": pool._initializer,
        "initargs": pool._initargs,
        **({"max_tasks_per_child": most} if most else {}),
    }
    return process_pool, (
        type(pool),
        pool._max_workers,
        pool._mp_context,
        options,
        pool._shutdown_thread,
    )


def process_pool(kind: Any, workers: int, context: Any, options: dict[str, Any], has_ended: bool) -> Any:
    pool = kind(workers, context, **options)
    if has_ended:
        pool.shutdown()
    return pool


def reduce_process_context(context: Any, saving: Saving) -> Any:
    return process_context, (getattr(context, "_name", None),)


def process_context(method: str | None) -> Any:
    import multiprocessing

    return multiprocessing.get_context(method)


def reduce_closed_pool(pool: Any, saving: Saving) -> Any:
    """The workers of an open one have variables of their own, so it is left out."""
    handlers = {name: value for name, value in vars(pool).items() if isinstance(value, threading.Thread)}
    if any(each.is_alive() for each in handlers.values()):
        return NotImplemented
    ended = {name: Call(new_thread, threading.Thread, True) for name in handlers}
    return reduce_bare(
        pool, {**ended, "_state": pool._state, "_processes": pool._processes, "_pool": [], "_terminate": int}
    )


def reduce_ended_process(process: Any, saving: Saving) -> Any:
    if process._closed or process.exitcode is None:
        return NotImplemented
    internal = ("_popen", "_config", "_parent_pid", "_sentinel")
    attributes = {name: value for name, value in vars(process).items() if name not in internal}
    made = type(process), process.pid, process.exitcode, process.daemon
    return ended_process, made, attributes, None, None, rebuild.update_dict


def ended_process(kind: Any, pid: int, code: int, is_daemon: bool) -> Any:
    from multiprocessing.popen_fork import Popen
    from multiprocessing.process import BaseProcess

    process: Any = object.__new__(kind)
    BaseProcess.__init__(process, daemon=is_daemon)
    process._popen = object.__new__(Popen)
    vars(process._popen).update(pid=pid, returncode=code, finalizer=None)
    return process


def reduce_shared_memory(memory: Any, saving: Saving) -> Any:
    """A `SharedMemory` or a `ShareableList` attaches again to its segment, which is among the saved files."""
    segment = getattr(memory, "shm", memory)
    if segment.buf is None:
        return reduce_bare(memory)
    return memory.__reduce__() if is_saved_memory(b"%b/%b" % (SHARED_MEMORY, segment.name.encode())) else NotImplemented


def reduce_child(child: Any, saving: Saving) -> Any:
    if child.poll() is None:
        raise LeftOut("a running process")
    return reduce_bare(child)


def reduce_watched_process(process: Any, saving: Saving) -> Any:
    """psutil knows a process by its number, which is another's in the next pod."""
    if process.pid != os.getpid():
        raise LeftOut("a link to another process")
    return type(process), ()


def reduce_event_loop(loop: Any, saving: Saving) -> Any:
    asyncio = sys.modules["asyncio"]
    if loop is asyncio._get_running_loop():
        return asyncio.get_event_loop, ()
    if loop.is_running() or asyncio.all_tasks(loop):
        raise LeftOut("an event loop that is at work")
    return event_loop, (loop.is_closed(),)


def event_loop(is_closed: bool) -> Any:
    import asyncio

    loop = asyncio.new_event_loop()
    if is_closed:
        loop.close()
    return loop


def reduce_task(task: Any, saving: Saving) -> Any:
    """One that is done comes back as a future with its outcome."""
    if not task.done():
        raise LeftOut("an unfinished task")
    outcome = ("cancel",) if task.cancelled() else ("set_exception", task._exception)
    outcome = outcome if task.cancelled() or task._exception else ("set_result", task.result())
    return sys.modules["asyncio"].BaseEventLoop.create_future, (task.get_loop(),), outcome, None, None, finish_task


def finish_task(future: Any, outcome: tuple[Any, ...]) -> None:
    getattr(future, outcome[0])(*outcome[1:])
    future._log_traceback = False
