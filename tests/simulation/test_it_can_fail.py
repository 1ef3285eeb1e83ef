"""The simulation is worth running only if it catches real bugs. Each of these breaks one of its rules."""

from dataclasses import replace

import pytest

from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kernel.sleep import Sleep
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.launch.cleaner import Cleanup
from eg_proxies.messaging import notices
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.requests import needs_pod
from eg_proxies.messaging.router import MessageRouter
from eg_proxies.model.variables import Save
from eg_proxies.pool.pool import WarmPool
from eg_proxies.sessions.lock import KernelLock
from eg_proxies.sessions.record import State

from .fake_gateway import Store
from .test_random_runs import simulate

GIVE_UP_POD, BEGIN_ANEW, OF_NEWS = Sleep.give_up_pod, Transitions.begin_anew, notices.of_news
LOST = "was well, and lost its variables"
FAIL_WAITING, SHOWN_STATE = MessageRouter.fail_waiting, Kernel.shown_state


async def _always(*_):
    return True


async def _no_lock(*_):
    pass


async def _name_save_in_the_background(steps, save, variables):
    steps.context.machine.amend(replace(steps.record, save=save, variables=variables))
    return True


def _shown_too_early(kernel):
    return State.SUSPENDED if kernel.record.state is State.SUSPENDED else SHOWN_STATE.fget(kernel)


def _begin_anew_with_the_save(steps):
    if not (steps.record.save and steps.record.state is State.SUSPENDED):
        BEGIN_ANEW(steps)


def _hand_over_in_silence(router, notice):
    if notice is notices.GATEWAY_RESTARTING:
        router._held.remove(needs_pod)
    else:
        FAIL_WAITING(router, notice)


BUGS = {
    "a kernel counts as suspended while its pod lives": (
        (Kernel, "shown_state", property(_shown_too_early)),
        "is live, and its kernel shown as",
    ),
    "a deletion that is overdue goes unnoticed": (
        (Cleanup, "_report_overdue", lambda _: None),
        "stuck, and not counted",
    ),
    "a pod is given up whatever becomes of its save": (
        (
            Sleep,
            "give_up_pod",
            lambda sleep, why, force, **rest: GIVE_UP_POD(sleep, why, force=True, **rest),
        ),
        LOST,
    ),
    "a pod is killed before the session names its save": (
        (Transitions, "name_save", _name_save_in_the_background),
        LOST,
    ),
    "a cell that waits for a pod vanishes at a rollout": (
        (MessageRouter, "fail_waiting", _hand_over_in_silence),
        "a cell got no reply",
    ),
    "a loss does not stop the next cell": (
        (MessageRouter, "_is_stopped", lambda *_: False),
        "ran as it heard of a loss",
    ),
    "a restart is announced before it has happened": (
        (notices, "of_news", lambda news, _, *rest: OF_NEWS(news, notices.Outlook.RESTARTED, *rest)),
        "a restart that had not happened",
    ),
    "a silent request uses up the notice": ((Message, "is_visible_cell", Message.is_cell), "a silent request was told"),
    "a restart keeps the save of a sleeping kernel": (
        (Transitions, "begin_anew", _begin_anew_with_the_save),
        "variables from before a restart",
    ),
    "a restart drops the save with its files": ((Save, "without_variables", lambda _: None), "lost (its )?files"),
    "a restart makes the loss of files old news": (
        (Transitions, "_loses_files", lambda *_: False),
        "lost files untold",
    ),
    "a claimed pod goes back to the pool": (
        (WarmPool, "claimed", lambda pool, pod: pool.put_back(pod)),
        "claimed twice|deleted from under its gateway|reflector.remove",  # the last, when it is deleted twice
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
        for seed in range(9, 300, 15) if violation == LOST else range(4, 100, 5):  # two replicas, and gentle or any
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
