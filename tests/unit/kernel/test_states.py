from dataclasses import replace

import pytest

from eg_proxies.kernel.states import IllegalTransitionError, StateMachine
from eg_proxies.sessions.record import KernelRecord, State

ALLOWED = """
    queued>starting queued>stopping queued>failed queued>ended
    starting>running starting>stopping starting>failed starting>ended
    running>stopping
    stopping>queued stopping>suspended stopping>failed stopping>ended
    suspended>queued suspended>failed suspended>ended
    failed>queued failed>suspended failed>failed failed>ended
"""


def machine(state, moves):
    return StateMachine(lambda: 7.0, KernelRecord(state, failure="earlier"), lambda _, after: moves.append(after))


@pytest.mark.parametrize("before", State)
@pytest.mark.parametrize("after", State)
def test_only_these_transitions_happen(before, after):
    kernel = machine(before, moves := [])
    if f"{before.value}>{after.value}" in ALLOWED.split():
        kernel.move(after, replace(kernel.record, pod_name="new"))
        failure = "earlier" if after is State.FAILED else ""
        assert [(record.state, record.pod_name, record.failure) for record in moves] == [(after, "new", failure)]
    else:
        with pytest.raises(IllegalTransitionError):
            kernel.move(after)
        assert (kernel.record.state, moves) == (before, [])


def test_an_ended_kernel_follows_nobody():
    with pytest.raises(IllegalTransitionError):
        machine(State.ENDED, []).follow(KernelRecord(State.RUNNING))
