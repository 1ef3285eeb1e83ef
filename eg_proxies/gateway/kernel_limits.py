"""Keeps sleeping kernels out of EG's `max_kernels` and `max_kernels_per_user`, and bounds them by limits of their own.

A kernel that sleeps uses no pod, and may do so for weeks, so it takes no place from a start of any kernelspec. In
return it needs a free place to wake, or sleeping would be a way round the limits. No limit ever ends a kernel.

The check is EG's own, run while the sleeping kernels are hidden from it. They are counted afresh each time, so there is
no tally that could go wrong. Like EG's, the counts are those of the kernels that this replica has loaded.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tornado.web import HTTPError

from eg_proxies.config.settings import GatewaySettings
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.sessions.record import PODLESS, KernelRecord, State

_WITHOUT_POD = frozenset({*PODLESS, State.ENDED})


class KernelLimits:
    """Creating it hooks the gateway's check of its limits. `kernels` are ours, by id."""

    def __init__(self, app: Any, kernels: Mapping[str, Kernel], settings: GatewaySettings) -> None:
        self._app = app
        self._kernels = kernels
        self._settings = settings
        self._waking: set[str] = set()  # these have a place, though their records may not show it yet
        self._stock_check = app.kernel_manager._enforce_kernel_limits
        app.kernel_manager._enforce_kernel_limits = self._check_places

    def check_start(self, user: str) -> None:
        """Raise a Refusal if too many kernels sleep for another of ours to start."""
        asleep = [self._kernels[each].record for each in self._without_place()]
        users = [record.user for record in asleep if record.state is not State.ENDED]
        if 0 < (most := self._settings.max_sleeping_kernels_per_user) <= users.count(user):
            why = f"You have {users.count(user)} sleeping kernels, and max_sleeping_kernels_per_user is {most}."
            remedy = "Shut down those that you no longer need, or ask an operator to, and try again."
            raise Refusal(f"{why} {remedy}", 403, Failure.QUOTA)
        if 0 < (most := self._settings.max_sleeping_kernels) <= len(users):
            why = f"This gateway has {len(users)} sleeping kernels, and max_sleeping_kernels is {most}."
            remedy = "Shut down those that you no longer need, or ask an operator to raise the limit, and try again."
            raise Refusal(f"{why} {remedy}", 403, Failure.QUOTA)

    def check_wake(self, record: KernelRecord) -> None:
        """Raise a Refusal if that kernel has given up its place, and none is free."""
        try:
            if _has_no_place(record):
                self._check_places(record.user)
        except HTTPError as error:
            remedy = "Shut down another kernel, put one to sleep with `%kernel sleep` or wait for one, and try again."
            why = f"This kernel has no place to wake in. {error.log_message} Sleeping kernels do not count."
            raise Refusal(f"{why} {remedy}", 403, Failure.QUOTA) from None

    @contextmanager
    def place_for(self, kernel_id: str) -> Iterator[None]:
        """Hold a place while the kernel gets a new pod. Raises as `check_wake` does."""
        self.check_wake(self._kernels[kernel_id].record)
        self._waking.add(kernel_id)
        try:
            yield
        finally:
            self._waking.discard(kernel_id)

    def _without_place(self) -> set[str]:
        return {name for name, kernel in self._kernels.items() if _has_no_place(kernel.record)} - self._waking

    def _check_places(self, username: str) -> None:
        shared, sessions = self._app.kernel_manager, self._app.kernel_session_manager
        hidden, own = self._without_place(), sessions._sessionsByUser.get(username, ())
        listed = shared._kernels.keys() - hidden
        active = sessions.active_sessions(username) - len(hidden.intersection(own))
        shared.list_kernels, sessions.active_sessions = lambda: listed, lambda _: active
        try:
            self._stock_check(username)
        finally:
            del shared.list_kernels, sessions.active_sessions


def _has_no_place(record: KernelRecord) -> bool:
    """A kernel that waits for its old pod to go keeps its place, for the new pod that follows."""
    return record.state in _WITHOUT_POD and not (record.awaits_deletion and record.state is State.FAILED)
