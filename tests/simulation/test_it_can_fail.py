"""The simulation is worth running only if it catches real bugs. Each of these breaks one of its rules."""

import pytest

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.launch.cleaner import Cleanup
from eg_proxies.messaging import notices
from eg_proxies.messaging.message import Message
from eg_proxies.model.causes import Cause
from eg_proxies.pool.pool import WarmPool
from eg_proxies.sessions.lock import KernelLock

from .fake_gateway import Store
from .test_random_runs import simulate

POD_ENDED = notices.pod_ended


async def _always(*_):
    return True


async def _no_lock(*_):
    pass


def _amend_unless_restart(steps, **changes):
    if not (steps.record.save and "termination" in changes and changes["termination"].cause is Cause.RESTARTED):
        steps.machine.amend(**changes)


BUGS = {
    "a kernel counts as suspended while its pod lives": (
        (Kernel, "shown_state", property(lambda kernel: kernel.record.state)),
        "is live, and its kernel shown as",
    ),
    "a deletion that is overdue goes unnoticed": (
        (Cleanup, "_report_overdue", lambda _: None),
        "stuck, and not counted",
    ),
    "a restart is announced before it has happened": (
        (notices, "pod_ended", lambda why, _, *rest: POD_ENDED(why, notices.Outlook.RESTARTED, *rest)),
        "a restart that had not happened",
    ),
    "a silent request uses up the notice": ((Message, "is_visible_cell", Message.is_cell), "a silent request was told"),
    "a restart keeps the save of a sleeping kernel": (
        (Transitions, "amend", _amend_unless_restart),
        "variables from before a restart",
    ),
    "a claimed pod goes back to the pool": (
        (WarmPool, "claimed", lambda pool, pod: pool.put_back(pod)),
        "claimed twice|deleted from under its gateway",
    ),
    "replicas go unlocked": (
        (KernelLock, "_take_in_session", _no_lock),
        "two live pods|deleted from under its gateway|does not recover.*Another replica",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_that_is_put_back_is_caught_and_its_seed_is_named(bug, monkeypatch):
    patch, violation = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=rf"(?s)({violation}).*Seed \d+ failed"):
        for seed in range(4, 100, 5):  # two replicas, with the lock in the session
            simulate(seed)


LOCK_BUGS = {
    "it holds the lock": (Store, "is_atomic", _always),
    "usage is written to it with no lock": (KernelLock, "guards_writes", False),
}


@pytest.mark.parametrize("bug", LOCK_BUGS)
def test_a_store_with_no_atomic_update_shows_the_bugs_that_it_invites(bug, monkeypatch):
    monkeypatch.setattr(*LOCK_BUGS[bug])
    with pytest.raises(AssertionError, match=r"replaced a newer record|two live pods"):
        for seed in range(2, 100, 5):
            simulate(seed)
