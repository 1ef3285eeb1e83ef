import pytest

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kernel.idleness import Deadline
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.messaging import notices
from eg_proxies.model.causes import Cause, Termination

from ..builders import GIB, MIB, pod, terminated

OUT_OF_MEMORY = diagnose(pod(terminated(137, "OOMKilled")))
IDLE = Deadline(3600, 3300, 3600, by_age=False)
AGED = Deadline(86400, 86100, 86400, by_age=True)
LOST = "Variables, background jobs and files outside volumes"


@pytest.mark.parametrize(
    ("ceiling", "remedy"),
    [(8 * GIB, "KERNEL_MEMORY_LIMIT (up to 8Gi)."), (None, "KERNEL_MEMORY_LIMIT."), (300 * MIB, "max_memory_limit.")],
)
def test_out_of_memory_gives_the_cause_the_outcome_and_a_remedy_that_can_work(ceiling, remedy):
    notice = notices.died(OUT_OF_MEMORY, ResourceLimits(None, 300 * MIB, ceiling))
    cause, outcome, _, advice = notice.text.splitlines()
    assert notice.error == "KernelOutOfMemory"
    assert "300Mi" in cause
    assert outcome.startswith("The kernel was restarted.")
    assert advice.endswith(remedy)


@pytest.mark.parametrize("cause", Cause)
def test_every_death_is_a_red_error(cause):
    notice = notices.died(Termination(cause, "The cause."), ResourceLimits())
    assert notice.error
    assert notice.text.startswith("The cause.")


def test_a_kernel_that_keeps_dying_is_not_said_to_be_restarted():
    text = notices.died(OUT_OF_MEMORY, ResourceLimits(), stopped_after=5).text
    assert "5 times in a row" in text
    assert "was restarted" not in text


@pytest.mark.parametrize(
    ("notice", "words"),
    [
        (notices.cull_warning(IDLE, 300, suspend=True), ["suspended in 5 min", LOST, "Run any cell"]),
        (notices.cull_warning(AGED, 300, suspend=False), ["shut down in 5 min", "maximum age of 1 d", LOST]),
        (notices.woken(notices.culled(IDLE, suspend=True), 9000), ["idle for 1 h", "2 h 30 min", LOST]),
        (notices.memory_warning(276 * MIB, 300 * MIB, ResourceLimits()), ["276Mi, 92% of its 300Mi limit"]),
    ],
)
def test_warnings_are_not_errors_and_say_what_is_at_stake(notice, words):
    assert not notice.error
    assert [text for text in words if text not in notice.text] == []
