"""Names what a notebook has left waiting, which ends with its pod: threads, processes, tasks, timers and widgets.

The kernel's own are not named, nor are the pools that a library starts again when it next needs them.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Iterator

from eg_proxies.in_kernel.work import Process, lineage, processes

MAX_NAMED, MAX_NAME = 200, 80

# The packages whose own threads, tasks and timers are nobody's loss.
_MACHINERY = {
    *("eg_proxies", "ipykernel", "IPython", "zmq", "tornado", "anyio", "asyncio", "debugpy"),
    *("concurrent", "multiprocessing", "joblib", "loky", "tqdm", "dask", "fsspec", "torch", "py4j", "pyspark"),
}
# The same for processes, by a part of the command line.
_HELPERS = (
    *("multiprocessing.resource_tracker", "multiprocessing.forkserver", "loky.backend", "debugpy/adapter"),
    *("org.apache.spark.deploy.SparkSubmit", "torch_shm_manager", "_inductor/compile_worker"),
    "setup_server_listener",  # of Enterprise Gateway's launcher for R
)
_SHELLS = ("sh", "bash", "dash")


def ending_with_pod() -> list[str]:
    """All of them, in a Python kernel. It never raises, since a name is not worth a save."""
    names: list[str] = []
    for find in (_threads, partial(child_processes, os.getpid()), _tasks, _widgets):
        with suppress(Exception):
            names.extend(find())
    counted = Counter(name[:MAX_NAME] for name in names).items()
    return [name if count == 1 else f"{name} ({count} of them)" for name, count in counted][:MAX_NAMED]


def child_processes(kernel: int) -> Iterator[str]:
    """What that process has started itself, and the orphans that the container's first has adopted.

    Their own children come and go, and the user may not know them.
    """
    by_pid = {each.pid: each for each in processes()}
    own = by_pid[kernel]
    is_in_pod = "KERNEL_ID" in os.environ  # anywhere else, an orphan may be anybody's
    earlier = {each.pid for each in by_pid.values() if each.started < own.started}
    earlier |= {each.pid for each in lineage(own, by_pid) if each is not own}  # which may be of the same tick
    for each in by_pid.values():
        is_orphan = is_in_pod and each.parent == 1 and each.pid not in earlier
        is_helper = any(part in word for word in each.words for part in _HELPERS)
        if each is not own and each.words[0] and (each.parent == kernel or is_orphan) and not is_helper:
            yield "forked process" if each.words == own.words else _job_name(each)


def _job_name(process: Process) -> str:
    """A shell that runs one command goes by that command. Of a longer script, only a harmless first word is shown."""
    shell = Path(process.words[0]).name
    if shell not in _SHELLS or process.words[1:2] != ["-c"] or len(process.words) < 3:
        return process.name
    script = process.words[2].strip()
    first = re.match(r"[\w./+-]+(?=[\s;]|$)", script)
    if first and not re.search(r"[;|\n]|&&", script):
        return process._replace(words=script.split()).name
    return f"process {shell} -c {Path(first[0]).name + ' ' if first else ''}..."


def _threads() -> Iterator[str]:
    stacks = sys._current_frames()
    for thread in threading.enumerate():
        is_ours = thread is threading.main_thread() or getattr(thread, "is_pydev_daemon_thread", False)
        if is_ours or isinstance(thread, threading._DummyThread) or thread is threading.current_thread():
            continue
        is_timer = isinstance(thread, threading.Timer)
        target = getattr(thread, "function" if is_timer else "_target", None) or type(thread)
        if not _is_machinery(target):
            has_own_name = not thread.name.startswith("Thread-")
            yield f"{'timer' if is_timer else 'thread'} {thread.name if has_own_name else _name(target)}"
        elif job := _job_in_pool(stacks.get(thread.ident or 0)):
            yield f"thread {job}"


def _job_in_pool(frame: FrameType | None) -> str:
    """What a pool's thread is in the middle of, if anything."""
    while frame:
        where = frame.f_globals.get("__name__"), frame.f_code.co_name
        if where == ("concurrent.futures.thread", "run") and "self" in frame.f_locals:
            item = frame.f_locals["self"]
            if job := getattr(item, "fn", None) or getattr(item, "task", [None])[0]:  # the second from Python 3.14
                return _name(job)
        elif where == ("multiprocessing.pool", "worker") and (job := frame.f_locals.get("func")):
            return _name(job)
        frame = frame.f_back
    return ""


def _tasks() -> Iterator[str]:
    """Those on the kernel's event loop, where a cell's `create_task` and `call_later` put them."""
    asyncio = sys.modules["asyncio"]
    loop = asyncio.get_running_loop()
    for task in asyncio.all_tasks(loop):
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and _package(frame.f_globals.get("__name__")) not in _MACHINERY:
            yield f"task {frame.f_code.co_name}"
    for timer in getattr(loop, "_scheduled", ()):
        if not (timer.cancelled() or _is_machinery(timer._callback)):
            yield f"timer {_name(timer._callback)}"


def _widgets() -> Iterator[str]:
    """Those that a person can use, whether or not a variable holds them. A label or a progress bar only shows."""
    module = sys.modules["ipywidgets.widgets.widget"]
    widgets = module._instances if hasattr(module, "_instances") else module.Widget.widgets  # until 8.0
    for widget in list(widgets.values()):
        kind = type(widget)
        is_standard = str(widget._model_module).startswith("@jupyter-widgets/")
        if widget.has_trait("disabled") if is_standard else widget.has_trait("layout"):
            yield f"widget {kind.__name__} {getattr(widget, 'description', '')}".strip()


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _name(function: Any) -> str:
    function = _unwrapped(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _is_machinery(function: Any) -> bool:
    return _package(getattr(_unwrapped(function), "__module__", "")) in _MACHINERY


def _package(module: object) -> str:
    return str(module).partition(".")[0]
