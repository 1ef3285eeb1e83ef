import pytest

from eg_proxies.launch.attempts import PORT_CLASH, PORTS_UNOPENED, Attempts

from ..builders import pod, refusal, terminated
from ..plans import plan


def stopped(last_line):
    return pod(terminated(143, message=f"Traceback (most recent call last):\n{last_line}\n"), phase="Failed")


@pytest.mark.parametrize("error", ["[Errno 28] No space left on device", "[Errno 122] Disk quota exceeded"])
def test_a_full_home_moves_ipythons_folder_for_all_further_pods(error):
    attempts = Attempts(lambda: 0, first := plan(), 60)
    attempts.plan_next(PORTS_UNOPENED, stopped(f"OSError: {error}: '/home/jovyan/.ipython'"))
    assert error in str(attempts.timed_out("No node"))
    attempts.plan_next(PORT_CLASH, None)
    assert (attempts.plan.env["IPYTHONDIR"], attempts.plan.name != first.name) == ("/tmp/.ipython", True)
    assert "home folder is full" in attempts.notice.text


def test_any_other_exception_fails_the_launch_with_its_words():
    refused = refusal(Attempts(lambda: 0, plan(), 60).plan_next, PORTS_UNOPENED, stopped("ImportError: no zmq"))
    assert str(refused).startswith("Kernel failed at start: ImportError: no zmq")


def test_a_kernel_that_may_be_merely_slow_is_given_its_time_the_second_time():
    attempts = Attempts(lambda: 0, plan(), 60)
    assert attempts.checks_opening
    attempts.plan_next(PORTS_UNOPENED, stopped("Signal socket bound to host"))
    assert (attempts.checks_opening, attempts.notice, "IPYTHONDIR" in attempts.plan.env) == (False, None, False)


@pytest.mark.parametrize(
    "slow", [{"sent": {"KERNEL_CLASS_NAME": "a.B"}}, {"sent": {"KERNEL_LANGUAGE": "scala"}}, {"command": ["run.sh"]}]
)
def test_kernels_that_may_rightly_be_slow_are_never_hurried(slow):
    assert not Attempts(lambda: 0, plan(**slow), 60).checks_opening
