"""`suspend` and `stop` against a canned server. tests/cluster/test_operating.py has the real gateway."""

from urllib.parse import parse_qs, urlsplit

import pytest

from ..commands import cli

KERNEL = {"user": "ada", "kernelspec": "py", "state": "running", "node": "n1", "busy": False, "idle": 65}
KERNEL |= {"saves_variables": True}


@pytest.fixture
def run(server):
    server.body = [
        KERNEL | {"id": "idle"},
        KERNEL | {"id": "busy", "busy": True},
        KERNEL | {"id": "r", "kernelspec": "r", "saves_variables": False, "user": "bo"},
        KERNEL | {"id": "asleep", "state": "suspended", "node": ""},
    ]
    return lambda *arguments, **more: cli(*arguments, "--url", server.url, **more)


def touched(server):
    return sorted(path.split("/")[-2] for path in server.posted)


def test_a_dry_run_says_what_would_become_of_each_and_touches_none(server, run):
    assert run("suspend", "--idle-for", "0", "--dry-run", "--yes").stdout.splitlines() == [
        "USER  KERNELSPEC  KERNEL  NODE  STATE      IDLE       PLAN",
        "ada   py          asleep  -     suspended  1 min 5 s  skip: it has no pod already",
        "ada   py          idle    n1    running    1 min 5 s  suspend, and save its variables",
        "bo    r           r       n1    running    1 min 5 s  skip: it cannot save its variables (see --force)",
        "This is a dry run. It would suspend 1 kernel.",
    ]
    assert "suspend, and LOSE its variables" in run("suspend", "--user", "bo", "--dry-run", "--force").stdout
    assert server.posted == []


@pytest.mark.parametrize(("typed", "status", "ids"), [("y\n", 0, ["idle"]), ("n\n", 1, []), ("\n", 1, []), ("", 1, [])])
def test_it_asks_first(server, run, typed, status, ids):
    result = run("stop", " IDLE\r", typed=typed)
    assert "Stop 1 kernel?" in result.stdout
    assert (result.exit_code, touched(server)) == (status, ids)
    assert ("give --yes" in result.stderr) == bool(status)


@pytest.mark.parametrize(("force", "ids"), [([], ["idle"]), (["--force"], ["busy", "idle", "r"])])
def test_a_kernel_that_is_busy_or_saves_nothing_is_skipped_unless_forced(server, run, force, ids):
    result = run("suspend", "--node", "n1", "--yes", *force)
    assert (result.exit_code, touched(server)) == (0, ids)
    assert f"[{len(ids)}/{len(ids)}] suspended " in result.stdout
    assert result.stdout.endswith(f"{len(ids)} suspended, {3 - len(ids)} skipped, 0 failed.\n")


def test_the_filters_and_one_line_of_plain_text_go_to_the_gateway(server, run):
    run("stop", "--user", "bo", "--yes", "--message", " a&b=c\r\n\x1b[31m Zoë ")
    [path] = server.posted
    assert parse_qs(urlsplit(path).query) == {"user": ["bo"], "message": ["a&b=c ?[31m Zoë"], "force": ["False"]}


def test_one_failure_does_not_stop_the_rest(server, run):
    server.posts = {"idle": (504, {"message": "Stuck."}), "busy": (410, {"message": "Gone."})}
    result = run("stop", "--node", "n1", "--yes")
    assert "failed idle (ada). Stuck." in result.stdout
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "1 stopped, 1 skipped, 1 failed.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Say which kernels to stop"),
        (["--user", ""], "--user is empty"),
        (["--node", " "], "--node is empty"),
        (["--idle-for", "never"], "--idle-for 'never' is not a length of time"),
        (["--state", "zombie"], "--state 'zombie' is not one of queued"),
        (["idle", "typo"], "no managed kernel 'typo', so nothing was changed"),
        ([""], "no managed kernel ''"),
        (["idle", "--message", "x" * 501], "has 501 characters, and may have 500"),
        (["idle", "--admin-token", "Zoë"], "The admin token holds a character"),
    ],
)
def test_bad_options_touch_nothing(server, run, options, cause):
    result = run("stop", "--yes", *options)
    assert (result.exit_code, server.posted) == (1, [])
    assert cause in result.stderr


def test_a_selection_that_may_have_missed_kernels_says_so(server, run):
    server.headers = {"X-EG-Proxies-Incomplete": "the store failed"}
    server.body = [KERNEL | {"id": "idle"}, KERNEL | {"id": "old", "node": "", "saves_variables": None}]
    result = run("suspend", "--node", "n1", "--yes")
    assert (result.exit_code, touched(server)) == (1, ["idle"])
    assert (
        "missing, because the store failed" in result.stderr
        and "node of 1 of the kernels is not known" in result.stderr
    )
    assert run("suspend", "old", "--yes").exit_code == 0
