import pytest

from eg_proxies.kernel.states import TRANSITIONS, IllegalTransitionError, StateMachine
from eg_proxies.sessions.record import KernelRecord, State


def machine(state, moves):
    return StateMachine(lambda: 7.0, KernelRecord(state, failure="earlier"), lambda _, after: moves.append(after))


@pytest.mark.parametrize("before", State)
@pytest.mark.parametrize("after", State)
def test_a_transition_happens_only_if_the_table_has_it(before, after):
    kernel = machine(before, moves := [])
    if after in TRANSITIONS[before]:
        kernel.move(after, pod_name="new")
        assert [(record.state, record.pod_name, record.failure) for record in moves] == [(after, "new", "")]
    else:
        with pytest.raises(IllegalTransitionError):
            kernel.move(after)
        assert (kernel.record.state, moves) == (before, [])


def test_a_pod_is_always_stopped_before_anything_else_and_an_ended_kernel_stays_so():
    assert TRANSITIONS[State.RUNNING] == {State.STOPPING}
    with pytest.raises(IllegalTransitionError):
        machine(State.ENDED, []).follow(KernelRecord(State.RUNNING))
