from types import SimpleNamespace

import pytest

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.following import Follower
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.sessions.record import KernelRecord, State


@pytest.mark.parametrize(
    ("state", "is_new_home", "is_kept"),
    [(State.RUNNING, False, True), (State.RUNNING, True, False), (State.SUSPENDED, True, True)],
)
def test_files_are_not_said_to_be_kept_when_another_replica_restarted_on_a_new_home(state, is_new_home, is_kept):
    died = Termination(Cause.EXITED, "It died.")
    theirs = KernelRecord(state=state, termination=died, home="/home/jo", is_new_home=is_new_home)
    follower = SimpleNamespace(current=SimpleNamespace(memory=ResourceLimits()))
    assert ("are kept" in Follower._notice(follower, theirs).text) == is_kept
