from dataclasses import replace

import pytest

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.messaging import notices
from eg_proxies.messaging.notices import Notice, Outlook
from eg_proxies.messaging.variable_notices import forecast, size_label
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.variables import Variables

from ..builders import GIB, MIB, disruption, pod, terminated

OUT_OF_MEMORY = diagnose(pod(terminated(137, "OOMKilled")))
CULLED = notices.culled(3600, by_age=False, suspend=True)
LOST = "Variables, background jobs and files outside volumes"


@pytest.mark.parametrize(
    ("ceiling", "remedy"),
    [
        (8 * GIB, "`%kernel memory 600Mi` (up to 8Gi)."),
        (400 * MIB, "`%kernel memory 400Mi` (up to 400Mi)."),
        (None, "`%kernel memory 600Mi`."),
        (300 * MIB, "max_memory_limit."),
    ],
)
def test_out_of_memory_gives_the_cause_the_outcome_and_a_remedy_that_can_work(ceiling, remedy):
    notice = notices.pod_ended(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(None, 300 * MIB, ceiling), "")
    cause, outcome, _, advice = notice.text.splitlines()
    assert notice.error == "KernelOutOfMemory"
    assert "300Mi" in cause
    assert outcome.startswith("The kernel was restarted.")
    assert advice.endswith(remedy)


@pytest.mark.parametrize(
    "cause", [cause for cause in Cause if cause not in (Cause.CULLED, Cause.OPERATOR, Cause.RESIZED)]
)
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
        (pod(terminated(137)), "To get more, run `%kernel memory"),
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
            Notice(
                notices.cull_warning(3600, 300, forecast("", saves=False, is_python=True), max_age=None, suspend=True)
            ),
            ["suspended in 5 min (at 01:00 UTC)", LOST],
        ),
        (
            Notice(
                notices.cull_warning(0, 300, forecast("", saves=False, is_python=True), max_age=86400, suspend=False)
            ),
            ["shut down in 5 min", "age of 1 d", LOST],
        ),
        (Notice(notices.asleep(90_000, None, "")), ["asleep since 01:00 UTC on 1970-01-02", LOST, "Run any cell"]),
        (notices.pod_ended(CULLED, Outlook.RESTARTED, ResourceLimits(), ""), ["idle for 1 h", LOST]),
        (notices.pod_ended(notices.ASKED_TO_EXIT, Outlook.RESTARTED, ResourceLimits(), ""), ["asked to exit", LOST]),
        (notices.memory_warning(276 * MIB, ResourceLimits(limit=300 * MIB)), ["276Mi, 92% of its 300Mi limit"]),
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
        lambda home: notices.start_failed(Refusal("No room."), None, None, home).text,
        lambda home: notices.cull_warning(
            0, 300, forecast(home, saves=False, is_python=True), max_age=None, suspend=True
        ),
        lambda home: notices.cull_warning(
            0, 300, forecast(home, saves=False, is_python=True), max_age=60, suspend=True
        ),
        lambda home: notices.asleep(0, None, home),
    ],
)
def test_whatever_names_a_loss_says_that_the_home_is_kept_if_there_is_one(text):
    assert "Files in your home folder, /home/jo, are kept." in text("/home/jo")
    assert "home" not in text("")


def test_a_pod_that_someone_deleted_may_have_gone_with_its_home():
    notice = notices.pod_ended(Termination(Cause.DELETED, "Deleted."), Outlook.RESTARTED, ResourceLimits(), "/home/jo")
    assert "are kept, unless it was deleted too." in notice.text


RESTORED = Variables(14, 312 * 10**6, (("conn", "a socket"), ("rows", "a generator")), is_restored=True)


@pytest.mark.parametrize(
    "termination", [CULLED, diagnose(pod(deleting=True, conditions=disruption("PreemptionByScheduler")))]
)
def test_a_restore_is_no_error_and_names_what_was_not_kept(termination):
    notice = notices.pod_ended(replace(termination, variables=RESTORED), Outlook.RESTARTED, ResourceLimits(), "")
    assert "Restored 14 variables (312 MB). Not kept: conn (a socket), rows (a generator)." in notice.text
    assert not notice.error
    assert LOST not in notice.text and "run your cells again" not in notice.text


@pytest.mark.parametrize(
    ("size", "label"), [(10, "1 kB"), (999_400, "999 kB"), (999_600, "1 MB"), (1_234_567, "1.23 MB"), (10**9, "1 GB")]
)
def test_sizes_are_round(size, label):
    assert size_label(size) == label


def test_a_wake_that_fails_says_that_the_save_is_kept_and_never_suggests_the_restart_that_would_drop_it():
    saved = replace(RESTORED, is_restored=False)
    text = notices.start_failed(Refusal("No node."), None, saved, "").text
    assert "Saved 14 variables" in text and "restart" not in text.lower()
    assert "try again" not in notices.start_failed(Refusal("Full.", 403, Failure.QUOTA), None, saved, "").text


def test_the_help_message_goes_only_with_what_needs_a_person():
    at_ceiling, below = (
        notices.pod_ended(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(None, GIB, ceiling), "").text
        for ceiling in (GIB, 2 * GIB)
    )
    assert notices.with_help(at_ceiling, "Call 42.") == f"{at_ceiling}\nCall 42."
    assert notices.with_help(below, "Call 42.") == below
    assert notices.refusal_with_help(Refusal("No image.", 400, Failure.IMAGE), "Call 42.") == "No image. Call 42."
    assert notices.refusal_with_help(Refusal("A typing error."), "Call 42.") == "A typing error."
