"""The states that a kernel can move between, and the one place where its record is written."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum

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


class Phase(str, Enum):
    """What is shown in place of RUNNING, or of STARTING. It ends with its gateway, so it is never stored."""

    SAVING = "saving"
    RESTORING = "restoring"


class IllegalTransitionError(Exception):
    """Always a bug."""


class StateMachine:
    """`on_change` gets the record before and after each change that this gateway makes."""

    def __init__(
        self, clock: Clock, record: KernelRecord, on_change: Callable[[KernelRecord, KernelRecord], None]
    ) -> None:
        self._clock = clock
        self._record = record
        self._on_change = on_change

    @property
    def record(self) -> KernelRecord:
        return self._record

    def move(self, state: State, changed: KernelRecord | None = None, *, since: float | None = None) -> None:
        """Go to that state. `changed` is the present record, with whatever else changes in the same step."""
        if state not in TRANSITIONS[self._record.state]:
            raise IllegalTransitionError(f"A kernel cannot go from {self._record.state.value} to {state.value}.")
        record = replace(changed or self._record, state=state)
        if state is not State.FAILED:
            record = replace(record, failure="", awaits_deletion=False)
        if state is State.RUNNING or state in PODLESS:
            record = replace(record, since=self._clock() if since is None else since)
        if state is State.ENDED:
            record = replace(record, save=None, leftovers=())
        self._write(record)

    def amend(self, changed: KernelRecord) -> None:
        """Change the record within its state."""
        if changed.state is not self._record.state or changed.state is State.ENDED:
            raise IllegalTransitionError("Only a move changes a kernel's state, and one that has ended stays as it is.")
        self._write(changed)

    def follow(self, record: KernelRecord) -> None:
        """Take up the result of the transitions that another replica has made."""
        if self._record.state is State.ENDED:
            raise IllegalTransitionError("A kernel that has ended follows nobody.")
        self._record = record

    def _write(self, record: KernelRecord) -> None:
        before, self._record = self._record, record
        self._on_change(before, record)
