"""Calls the notebook's `on_wake`. No cell is running then, so what it shows is held for the next one."""

from __future__ import annotations

import inspect
import signal
import sys
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, Callable, Iterator

from eg_proxies.in_kernel.own import own_filters
from eg_proxies.in_kernel.watchdog import Hung, OutOfTime, Watchdog

SHARE_OF_TIME = 1 / 2  # or the gateway would give up on the whole restore
GRACE = 3  # how often the error that stops it may be caught, as by its own clean-up
MAX_SHOWN = 2_000  # writes and displays

_STOPPED: dict[type, str] = {Hung: "it hung", OutOfTime: "it took too long", MemoryError: "it needs more memory"}


def call(shell: Any, watchdog: Watchdog, on_wake: Callable[[], object]) -> list[str]:
    """Returns a sentence if it failed."""
    if inspect.iscoroutinefunction(on_wake):
        return ["on_wake() was not called, because it is async. Define it with a plain def."]
    shown: list[Callable[[], object]] = []
    streams = (shell._orig_sys_module_state["stdout"], shell._orig_sys_module_state["stderr"])

    def run() -> None:
        try:
            on_wake()
        except Exception as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            print(*traceback.format_exception(type(error), error, frames), sep="", end="", file=streams[1])
            raise

    with ExitStack() as stack:
        for target, method in ((streams[0], "write"), (streams[1], "write"), (shell.display_pub, "publish")):
            stack.enter_context(_held_back(target, method, shown))
        stack.enter_context(own_filters())
        stack.enter_context(shell.builtin_trap)
        stack.enter_context(_past_bare_excepts(run))
        error = watchdog.attempt(run, SHARE_OF_TIME)
    if shown:
        _show_under_next_cell(shell, shown)
    if error is None:
        return []
    if type(error) in _STOPPED:
        return [f"on_wake() was stopped, because {_STOPPED[type(error)]}."]
    return [f"on_wake() raised {type(error).__name__}."]


@contextmanager
def _held_back(target: Any, name: str, shown: list[Callable[[], object]]) -> Iterator[None]:
    """The stream itself stays, since a logger may hold it already, and `on_wake` may hand it to another."""
    method, before = getattr(target, name), vars(target).get(name)
    is_holding = True

    def hold(*arguments: Any, **keywords: Any) -> Any:
        if not is_holding:
            return method(*arguments, **keywords)
        if len(shown) < MAX_SHOWN:
            shown.append(partial(method, *arguments, **keywords))
        elif len(shown) == MAX_SHOWN:
            shown.append(lambda: print("\nThe rest of on_wake()'s output was dropped.", file=sys.stderr))
        return len(arguments[0]) if name == "write" else None

    setattr(target, name, hold)
    try:
        yield
    finally:
        is_holding = False
        if before is None:
            delattr(target, name)
        else:
            setattr(target, name, before)


@contextmanager
def _past_bare_excepts(caller: Callable[[], None]) -> Iterator[None]:
    """A loop that retries on a bare `except` would swallow the watchdog's error, so its next line raises it again."""
    tracer, check, ticks = sys.gettrace(), signal.getsignal(signal.SIGALRM), count()

    def insist(number: int, frame: Any) -> None:
        try:
            check(number, frame)  # type: ignore[misc, operator]
        except BaseException as error:
            if next(ticks) >= GRACE:
                while frame and frame.f_code is not caller.__code__:
                    frame.f_trace, frame = partial(_raise_at_line, error), frame.f_back
                sys.settrace(lambda *_: None)
            raise

    signal.signal(signal.SIGALRM, insist)
    try:
        yield
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGALRM, check)


def _raise_at_line(error: BaseException, frame: Any, event: str, argument: object) -> Any:
    if event == "line":
        raise error
    return frame.f_trace


def _show_under_next_cell(shell: Any, shown: list[Callable[[], object]]) -> None:
    def show(*_: object) -> None:
        shell.events.unregister("pre_run_cell", show)
        for each in shown:
            each()

    shell.events.register("pre_run_cell", show)
