import pytest

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice, Outlook
from eg_proxies.model.causes import Cause, Termination

from ..builders import GIB, MIB, disruption, pod, terminated

OUT_OF_MEMORY = diagnose(pod(terminated(137, "OOMKilled")))
CULLED = notices.culled(3600, by_age=False, suspend=True)
LOST = "Variables, background jobs and files outside volumes"


@pytest.mark.parametrize(
    ("ceiling", "remedy"),
    [(8 * GIB, "KERNEL_MEMORY_LIMIT (up to 8Gi)."), (None, "KERNEL_MEMORY_LIMIT."), (300 * MIB, "max_memory_limit.")],
)
def test_out_of_memory_gives_the_cause_the_outcome_and_a_remedy_that_can_work(ceiling, remedy):
    notice = notices.pod_ended(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(None, 300 * MIB, ceiling), "")
    cause, outcome, _, advice = notice.text.splitlines()
    assert notice.error == "KernelOutOfMemory"
    assert "300Mi" in cause
    assert outcome.startswith("The kernel was restarted.")
    assert advice.endswith(remedy)


@pytest.mark.parametrize("cause", [cause for cause in Cause if cause is not Cause.CULLED])
def test_every_death_is_a_red_error(cause):
    notice = notices.pod_ended(Termination(cause, "The cause."), Outlook.RESTARTED, ResourceLimits(), "")
    assert notice.error
    assert notice.text.startswith("The cause.")


@pytest.mark.parametrize(
    ("dead", "remedy"),
    [
        (pod(deleting=True, conditions=disruption("EvictionByEvictionAPI")), "Your code was not the cause"),
        (
            pod(
                reason="Evicted",
                message="Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ",
            ),
            "Running the same cells may do it again",
        ),
        (pod(reason="Evicted", message="The node was low on resource: memory. "), LOST),
        (pod(terminated(137, "OOMKilled"), limits={}), "A higher limit would not help"),
        (pod(terminated(137)), "For more, start a new kernel"),
    ],
)
def test_the_remedy_follows_the_evidence(dead, remedy):
    notice = notices.pod_ended(diagnose(dead), Outlook.RESTARTED, ResourceLimits(), "")
    assert notice.text.splitlines()[-1].startswith(remedy)


def test_a_kernel_that_keeps_dying_is_not_said_to_be_restarted():
    text = notices.pod_ended(OUT_OF_MEMORY, Outlook.GIVEN_UP, ResourceLimits(), "").text
    assert "automatic restarts have stopped" in text
    assert "was restarted" not in text


@pytest.mark.parametrize(
    ("notice", "words"),
    [
        (
            Notice(notices.cull_warning(3600, 300, "", max_age=None, suspend=True)),
            ["suspended in 5 min (at 01:00 UTC)", LOST],
        ),
        (
            Notice(notices.cull_warning(0, 300, "", max_age=86400, suspend=False)),
            ["shut down in 5 min", "age of 1 d", LOST],
        ),
        (Notice(notices.asleep(90_000, "")), ["asleep since 01:00 UTC on 1970-01-02", LOST, "Run any cell"]),
        (notices.pod_ended(CULLED, Outlook.RESTARTED, ResourceLimits(), ""), ["idle for 1 h", LOST]),
        (notices.pod_ended(notices.ASKED_TO_EXIT, Outlook.RESTARTED, ResourceLimits(), ""), ["asked to exit", LOST]),
        (notices.memory_warning(276 * MIB, 300 * MIB, ResourceLimits()), ["276Mi, 92% of its 300Mi limit"]),
    ],
)
def test_warnings_are_not_errors_and_say_what_is_at_stake(notice, words):
    assert not notice.error
    assert [text for text in words if text not in notice.text] == []


@pytest.mark.parametrize(
    "text",
    [
        lambda home: notices.pod_ended(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(), home).text,
        lambda home: notices.pod_ended(CULLED, Outlook.RESTARTED, ResourceLimits(), home).text,
        lambda home: notices.stopped(CULLED, home).text,
        lambda home: notices.start_failed("No room.", None, home).text,
        lambda home: notices.cull_warning(0, 300, home, max_age=None, suspend=True),
        lambda home: notices.cull_warning(0, 300, home, max_age=60, suspend=True),
        lambda home: notices.asleep(0, home),
    ],
)
def test_whatever_names_a_loss_says_that_the_home_is_kept_if_there_is_one(text):
    assert "Files in your home folder, /home/jo, are kept." in text("/home/jo")
    assert "home" not in text("")


def test_a_pod_that_someone_deleted_may_have_gone_with_its_home():
    notice = notices.pod_ended(Termination(Cause.DELETED, "Deleted."), Outlook.RESTARTED, ResourceLimits(), "/home/jo")
    assert "are kept, unless it was deleted too." in notice.text
