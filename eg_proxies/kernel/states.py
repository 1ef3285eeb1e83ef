"""The states that a kernel can move between, and the one place where its record is written."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eg_proxies.model.types import Clock
from eg_proxies.sessions.record import PODLESS, KernelRecord, State

TRANSITIONS: dict[State, set[State]] = {
    State.QUEUED: {State.STARTING, State.STOPPING, State.FAILED, State.ENDED},
    State.STARTING: {State.RUNNING, State.STOPPING, State.FAILED, State.ENDED},
    State.RUNNING: {State.STOPPING},
    State.STOPPING: {State.QUEUED, State.SUSPENDED, State.FAILED, State.ENDED},
    State.SUSPENDED: {State.QUEUED, State.FAILED, State.ENDED},
    State.FAILED: {State.QUEUED, State.SUSPENDED, State.FAILED, State.ENDED},
    State.ENDED: set(),
}


class IllegalTransitionError(Exception):
    """Always a bug."""


class StateMachine:
    """`on_move` gets the record after each transition."""

    def __init__(self, clock: Clock, record: KernelRecord, on_move: Callable[[KernelRecord], None]) -> None:
        self._clock = clock
        self._record = record
        self._on_move = on_move

    @property
    def record(self) -> KernelRecord:
        return self._record

    def move(self, state: State, **changes: Any) -> None:
        if state not in TRANSITIONS[self._record.state]:
            raise IllegalTransitionError(f"A kernel cannot go from {self._record.state.value} to {state.value}.")
        implied: dict[str, Any] = {"state": state, "failure": "", "awaits_deletion": False}
        if state is State.RUNNING or state in PODLESS:
            implied["since"] = self._clock()
        self._record = replace(self._record, **implied | changes)
        self._on_move(self._record)

    def follow(self, record: KernelRecord) -> None:
        """Take up the result of the transitions that another replica has made."""
        if self._record.state is State.ENDED:
            raise IllegalTransitionError("A kernel that has ended follows nobody.")
        self._record = record
