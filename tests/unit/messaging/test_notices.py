from dataclasses import replace

import pytest

from eg_proxies.config.policy import ResourceLimits
from eg_proxies.config.settings import MessageLimits
from eg_proxies.kube.diagnosis import diagnose
from eg_proxies.messaging import command_notices, notices
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.messaging.variable_notices import MAX_SHOWN, fate, forecast, size_label, why_not_saved
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.news import News
from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Files, Shortfall, Variables

from ..builders import GIB, MIB, disruption, pod, terminated

OUT_OF_MEMORY = diagnose(pod(terminated(137, "OOMKilled")))
CULLED = notices.culled(3600, by_age=False, suspend=True)
LOST = "Variables, background jobs and files outside volumes"


def told(termination, outlook, memory, home, variables=None):
    return notices.of_news([News(termination, variables)], outlook, memory, home)


def warning(at, home="", *, max_age=0, suspend=True, awaits_input=False):
    outlook = forecast(home, saves_variables=False, saves_files=False)
    return notices.cull_warning(at, 300, outlook, max_age=max_age, suspend=suspend, awaits_input=awaits_input)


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
    notice = told(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(None, 300 * MIB, ceiling), "")
    cause, outcome, _, advice = notice.text.splitlines()
    assert (notice.code, notice.error) == (Code.STATE_LOST, "KernelOutOfMemory")
    assert "300Mi" in cause
    assert outcome.startswith("The kernel was restarted.")
    assert advice.endswith(remedy)


@pytest.mark.parametrize("cause", Cause)
def test_every_death_is_a_red_error(cause):
    notice = told(Termination(cause, "The cause."), Outlook.RESTARTED, ResourceLimits(), "")
    assert notice.error and notice.code is Code.STATE_LOST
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
    notice = told(diagnose(dead), Outlook.RESTARTED, ResourceLimits(), "")
    assert notice.text.splitlines()[-1].startswith(remedy)


def test_a_kernel_that_keeps_dying_is_not_said_to_be_restarted():
    text = told(OUT_OF_MEMORY, Outlook.GIVEN_UP, ResourceLimits(), "").text
    assert "automatic restarts have stopped" in text
    assert "was restarted" not in text


@pytest.mark.parametrize(
    ("notice", "code", "words"),
    [
        (warning(3600), Code.IDLE_WARNING, ["suspended in 5 min (at 01:00 UTC)", LOST, "Run any cell"]),
        (warning(3600, awaits_input=True), Code.IDLE_WARNING, ["Answer its prompt"]),
        (warning(0, max_age=86400, suspend=False), Code.IDLE_WARNING, ["shut down in 5 min", "age of 1 d", LOST]),
        (notices.asleep(90_000, None, None, ""), Code.ASLEEP, ["since 01:00 UTC on 1970-01-02", LOST, "Run any cell"]),
        (
            told(notices.ASKED_TO_EXIT, Outlook.RESTARTED, ResourceLimits(), ""),
            Code.STATE_LOST,
            ["asked to exit", LOST],
        ),
        (
            notices.memory_warning(276 * MIB, ResourceLimits(limit=300 * MIB)),
            Code.MEMORY_WARNING,
            ["276Mi, 92% of its 300Mi limit"],
        ),
    ],
)
def test_warnings_are_not_errors_and_say_what_is_at_stake(notice, code, words):
    assert (notice.code, notice.error) == (code, "")
    assert [text for text in words if text not in notice.text] == []


def test_a_cull_with_no_save_gives_the_rule_and_the_loss():
    notice = told(CULLED, Outlook.RESTARTED, ResourceLimits(), "")
    assert (notice.code, "idle for 1 h" in notice.text, LOST in notice.text) == (Code.STATE_LOST, True, True)


@pytest.mark.parametrize(
    "notice",
    [
        lambda home: told(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(), home),
        lambda home: told(CULLED, Outlook.RESTARTED, ResourceLimits(), home),
        lambda home: told(notices.launch_failure("No room."), Outlook.UNSAID, ResourceLimits(), home),
        lambda home: notices.shut_down(CULLED, home),
        lambda home: warning(0, home),
        lambda home: warning(0, home, max_age=60),
        lambda home: notices.asleep(0, None, None, home),
    ],
)
def test_whatever_names_a_loss_says_that_the_home_is_kept_if_there_is_one(notice):
    assert "Files in your home folder, /home/jo, are kept." in notice("/home/jo").text
    assert "home" not in notice("").text


def test_a_pod_that_someone_deleted_may_have_gone_with_its_home():
    notice = told(Termination(Cause.DELETED, "Deleted."), Outlook.RESTARTED, ResourceLimits(), "/home/jo")
    assert "are kept, unless it was deleted too." in notice.text


RESTORED = Variables(14, 312 * 10**6, (("conn", "a socket"), ("rows", "a generator")), is_restored=True)


@pytest.mark.parametrize(
    "termination", [CULLED, diagnose(pod(deleting=True, conditions=disruption("PreemptionByScheduler")))]
)
def test_a_restore_is_no_loss_and_names_what_was_not_kept(termination):
    notice = told(termination, Outlook.RESTARTED, ResourceLimits(), "", RESTORED)
    assert "Restored 14 variables (312 MB). Not kept: conn (a socket), rows (a generator)." in notice.text
    assert notice.code is Code.STATE_KEPT
    assert LOST not in notice.text and "run your cells again" not in notice.text


@pytest.mark.parametrize(
    ("size", "label"), [(10, "1 kB"), (999_400, "999 kB"), (999_600, "1 MB"), (1_234_567, "1.23 MB"), (10**9, "1 GB")]
)
def test_sizes_are_round(size, label):
    assert size_label(size) == label


def test_a_wake_that_fails_says_that_the_save_is_kept_and_never_suggests_the_restart_that_would_drop_it():
    notice = notices.start_failed(Refusal("No node."), is_saved=True)
    assert notice.code is Code.START_FAILED
    assert "still saved" in notice.text and "restart" not in notice.text.lower()
    assert "saved" not in notices.start_failed(Refusal("No node."), is_saved=False).text
    assert "try again" not in notices.start_failed(Refusal("Full.", 403, Failure.QUOTA), is_saved=True).text


async def test_the_help_message_goes_only_with_what_needs_a_person():
    replies = SyntheticReplies(lambda: 0, MessageLimits(), True, "Call 42.")
    at_ceiling, below = (
        told(OUT_OF_MEMORY, Outlook.RESTARTED, ResourceLimits(None, GIB, ceiling), "") for ceiling in (GIB, 2 * GIB)
    )
    assert replies.outcome(at_ceiling)["evalue"] == f"{at_ceiling.text}\nCall 42."
    assert replies.outcome(below)["evalue"] == below.text
    assert notices.refusal_with_help(Refusal("No image.", 400, Failure.IMAGE), "Call 42.") == "No image. Call 42."
    assert notices.refusal_with_help(Refusal("A typing error."), "Call 42.") == "A typing error."


@pytest.mark.parametrize(("limit_now", "asks_operator"), [(GIB, True), (2 * GIB, False)])
def test_a_limit_that_was_raised_since_the_death_needs_no_further_remedy(limit_now, asks_operator):
    news = [News(OUT_OF_MEMORY, stops_cell=True, memory_limit=GIB)]
    notice = notices.of_news(news, Outlook.RESTARTED, ResourceLimits(None, limit_now, limit_now), "")
    assert (notice.needs_operator, "2Gi" in notice.text) == (asks_operator, not asks_operator)


@pytest.mark.parametrize(
    ("earlier", "code"),
    [
        (News(OUT_OF_MEMORY, stops_cell=True), Code.STATE_LOST),
        (News(CULLED, Variables(shortfall=Shortfall.ROOM), stops_cell=True), Code.STATE_LOST),
        (News(CULLED, replace(RESTORED, has_leftover=True)), Code.STATE_LEFT_OVER),
        (News(CULLED, RESTORED), Code.STATE_KEPT),
    ],
)
def test_a_later_sleep_that_kept_everything_hides_nothing_that_came_before(earlier, code):
    news = [earlier, News(CULLED, Variables(3, is_restored=True))]
    assert notices.of_news(news, Outlook.RESTARTED, ResourceLimits(), "").code is code


WHOLE = Variables(3, 2000, is_restored=True, files=Files())
PACKAGES = Files(12, 3 * 10**6, has_packages=True)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "Restored 3 variables (2 kB)."),
        ({"files": PACKAGES}, "Restored 3 variables (2 kB) and 12 files (3 MB, with installed packages)."),
        (
            {"files": None},
            "Restored 3 variables (2 kB).\n"
            "Files outside volumes are lost. Files in your home folder, /home/jo, are kept.",
        ),
        (
            {"ended": ("thread poll", "process sleep 9"), "remarks": ("on_wake() raised KeyError.",)},
            "Restored 3 variables (2 kB).\nEnded with the old pod: thread poll, process sleep 9.\n"
            "on_wake() raised KeyError.",
        ),
        (
            {"left_out": (("s", "a socket"), ("loss", "kept without its autograd graph"))},
            "Restored 3 variables (2 kB). Not kept: s (a socket). Kept in part: loss (without its autograd graph).",
        ),
        ({"only_files": True}, "Variables and background jobs are lost."),
        (
            {"only_files": True, "files": Files(1, 5000), "left_out": (("/tmp/pipe", "a pipe"),)},
            "Variables and background jobs are lost. Restored 1 file (5 kB). Not kept: /tmp/pipe (a pipe).",
        ),
        (
            {"failure": "It is off.", "files": Files(1, 5000)},
            "Variables and background jobs are lost. Restored 1 file (5 kB). It is off.",
        ),
        ({"is_counted": False, "files": None}, "Its variables were saved."),
    ],
)
def test_a_notice_says_what_was_kept_and_speaks_only_of_real_losses(changes, text):
    assert fate(replace(WHOLE, **changes), "/home/jo") == text


def test_a_second_sleep_does_not_hide_what_the_first_has_ended():
    news = [News(CULLED, replace(WHOLE, ended=("thread poll",), remarks=("A remark.",))), News(CULLED, WHOLE)]
    text = notices.of_news(news, Outlook.RESTARTED, ResourceLimits(), "").text
    assert (text.count("thread poll"), text.count("A remark.")) == (1, 1)


def test_a_notice_shortens_a_long_list_and_the_command_that_it_names_does_not():
    many = replace(WHOLE, left_out=tuple((f"s{number}", "a socket") for number in range(MAX_SHOWN + 25)))
    assert fate(many, "").endswith("(a socket), and 25 more, which `%kernel` lists.")
    for line in (command_notices.losses(many), command_notices.would_keep(many, "", "")["Losses"]):
        assert (line.count("a socket"), "more" in line) == (MAX_SHOWN + 25, False)


@pytest.mark.parametrize("shortfall", [Shortfall.ROOM, Shortfall.TIME])
def test_the_remedy_names_files_where_they_may_be_the_cause(shortfall):
    assert "Delete large variables or files" in why_not_saved(Variables(shortfall=shortfall))
    assert "Delete large files" in why_not_saved(Variables(shortfall=shortfall, only_files=True))


def test_files_that_one_pod_saved_are_not_said_to_be_kept_after_a_later_one_has_lost_them():
    slept = News(CULLED, Variables(only_files=True, files=PACKAGES), stops_cell=True, number=1)
    died = News(OUT_OF_MEMORY, stops_cell=True, number=2, lost_files=True)
    alone, both = (notices.of_news(news, Outlook.RESTARTED, ResourceLimits(), "") for news in ([slept], [slept, died]))
    assert [("12 files" in each.text, LOST in each.text) for each in (alone, both)] == [(True, False), (False, True)]


def test_a_late_restore_names_the_files_that_it_has_brought():
    assert command_notices.restored([Variables(files=Files(2, 5000)), Variables()]).text == "Restored 2 files (5 kB)."
