"""All that can change a kernel, and the queue that handles it one at a time, in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from eg_proxies.launch.plan import Plan
from eg_proxies.model.causes import Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import Tasks


@dataclass(frozen=True)
class Start:
    plan: Plan = field(compare=False)


@dataclass(frozen=True)
class Restart:
    """The restart button."""


@dataclass(frozen=True)
class Wake:
    """A cell has arrived for a kernel that has no pod."""


@dataclass(frozen=True)
class Reconcile:
    """The pods or the stored session no longer match the record."""


@dataclass(frozen=True)
class Expire:
    """A deadline has passed."""


@dataclass(frozen=True)
class RunCommand:
    """A `%kernel` cell has come to its turn."""


@dataclass(frozen=True)
class Grow:
    """A running cell needs more memory: `memory_growth` says so, or a `%kernel memory` that waits behind the cell."""


@dataclass(frozen=True)
class Suspend:
    """An operator's. `message` is for the kernel's user."""

    message: str
    force: bool
    asked_at: float = field(compare=False)


@dataclass(frozen=True)
class StopPod:
    """Somebody has called the process proxy's `terminate_container_resources`."""


@dataclass(frozen=True)
class Delete:
    """With no termination, the kernel never started, or its end has been recorded already."""

    termination: Termination | None = None
    with_claims: bool = False


@dataclass(frozen=True)
class HandOver:
    """The gateway is stopping, and leaves the kernel for the next."""


Event = Start | Restart | Wake | Reconcile | Expire | RunCommand | Grow | Suspend | StopPod | Delete | HandOver
Outcome = asyncio.Future[BaseException | None]  # what handling the event raised, which nobody has to wait for


def shutting_down() -> Refusal:
    return Refusal("The kernel is being shut down, or its gateway is stopping.", 409, Failure.CANCELLED)


class EventQueue:
    """An event is handled whether or not whoever asked for it is still waiting."""

    def __init__(
        self, tasks: Tasks, handle: Callable[[Event], Coroutine[Any, Any, None]], on_handled: Callable[[], None]
    ) -> None:
        self._tasks = tasks
        self._handle = handle
        self._on_handled = on_handled
        self._events: deque[tuple[Event, Outcome]] = deque()  # the first is being handled
        self._task: asyncio.Task[None] | None = None
        self._last_event: Event | None = None
        self.last: Outcome | None = None  # of the event after which there are no more

    def __bool__(self) -> bool:
        return bool(self._events)

    def holds(self, *kinds: type) -> bool:
        return any(isinstance(event, kinds) for event, _ in self._events)

    def holds_only(self, kind: type) -> bool:
        return all(isinstance(event, kind) for event, _ in self._events)

    @property
    def takes_pod(self) -> bool:
        """Whether an event waits that makes any work on this pod, or for the next, pointless."""
        return self.holds(Restart, StopPod, HandOver)

    @property
    def is_deleting(self) -> bool:
        return self.holds(Delete)

    @property
    def is_handing_over(self) -> bool:
        """From when a HandOver is asked for, and for ever after."""
        return isinstance(self._last_event, HandOver)

    def put(self, event: Event) -> Outcome:
        """Add an event. One that is in the queue already is joined, as by a second press of the restart button."""
        outcome: Outcome = asyncio.get_event_loop().create_future()
        if self.last:
            outcome.set_result(shutting_down())
            return outcome
        for queued, its_outcome in self._events:
            if queued == event:
                return its_outcome
        self._events.append((event, outcome))
        self._next()
        return outcome

    def put_last(self, event: Delete | HandOver) -> Outcome:
        """Add the event after which there are no more. A Delete cancels all others but the one that asks for it."""
        if self.last is None:
            while isinstance(event, Delete) and len(self._events) > 1:
                self._events.pop()[1].set_result(shutting_down())
            if isinstance(event, Delete) and self._task and self._task is not asyncio.current_task():
                self._task.cancel()
            self.last, self._last_event = self.put(event), event
        return self.last

    def _next(self) -> None:
        if self._events and self._task is None:
            self._task = self._tasks.spawn(self._handle(self._events[0][0]))
            self._task.add_done_callback(self._handled)

    def _handled(self, task: "asyncio.Task[None]") -> None:
        self._task = None
        self._events.popleft()[1].set_result(shutting_down() if task.cancelled() else task.exception())
        self._next()
        self._on_handled()


async def wait_for(outcome: Outcome) -> None:
    """Raises what handling the event raised."""
    if error := await asyncio.shield(outcome):
        raise error
