"""`history` and `kernels` against a canned server. tests/cluster/test_cli.py has the real gateway."""

import json
import socket
from dataclasses import asdict

import pytest

from eg_proxies.telemetry.history import HistoryRecord

from ..commands import cli

RECORD = asdict(
    HistoryRecord(86400.5, "end", "k1", "ada", "py", "ada-1", "n1", "oom_killed", "Out.", 300 * 2**20, 5400)
)
KERNEL = {"id": "k1", "user": "ada", "kernelspec": "py", "state": "running", "pod": "ada-1", "limit": 2**31}
KERNEL |= {"busy": False, "idle": 65, "time_left": 3535, "reason": "", "kept_by": ""}
KERNEL |= {"request": None, "memory_used": None, "memory_peak": None, "node": "", "saved_bytes": 0}

MEASURED = {"request": 2**28, "memory_used": 1536 * 2**20, "memory_peak": 1800 * 2**20, "node": "n1"}


def test_history(server):
    server.body = [RECORD]
    filters = ["--since", "2 days", "--user", "a&b=c", "--cause", "OOMKilled"]
    assert cli("history", *filters, "--url", f"{server.url}/", "--token", "secret\n").stdout.splitlines() == [
        "TIME (UTC)           USER  KERNELSPEC  KERNEL  POD    NODE  EVENT  CAUSE       LIMIT  AGE         MESSAGE",
        "1970-01-02 00:00:00  ada   py          k1      ada-1  n1    end    oom_killed  300Mi  1 h 30 min  Out.",
    ]
    query = "since=172800.000000&user=a%26b%3Dc&cause=oom_killed&limit=1000"
    assert server.asked == [(f"/api/eg-proxies/history?{query}", "token secret")]
    assert "there may be more" in cli("history", "--limit", 1, "--url", server.url).stderr


def test_kernels(server):
    suspended = {"user": "李雷", "state": "suspended", "pod": None, "limit": None, "time_left": None, "reason": "Idle."}
    suspended["saved_bytes"] = 120 * 10**6
    server.body = [KERNEL | suspended, KERNEL | {"user": "bo", "busy": True}, KERNEL | MEASURED]
    assert cli("kernels", "--url", server.url).stdout.splitlines() == [
        "USER  KERNELSPEC  KERNEL  POD    STATE      LIMIT  REQUEST  MEMORY        PEAK    NODE  IDLE       TIME LEFT    REASON",  # noqa: E501
        "ada   py          k1      ada-1  running    2Gi    256Mi    1536Mi (75%)  1800Mi  n1    1 min 5 s  58 min 55 s  -",  # noqa: E501
        "bo    py          k1      ada-1  running    2Gi    -        -             -       -     busy       58 min 55 s  -",  # noqa: E501
        "李雷  py          k1      -      suspended  -      -        120 MB saved  -       -     1 min 5 s  -            Idle.",  # noqa: E501
    ]


@pytest.mark.parametrize(("command", "row"), [("history", RECORD), ("kernels", KERNEL)])
def test_users_text_stays_text(server, command, row):
    server.body = [row | {"user": "[red]:smile:[/] Zoë\x1b[2J\r\n\x9b\u202e\ud800"}]
    _, line = cli(command, "--url", server.url).stdout.splitlines()
    assert r"[red]:smile:[/] Zoë\x1b[2J\r\n\x9b\u202e\ud800" in line
    printed = cli(command, "--json", "--url", server.url).stdout
    assert printed.isascii()
    assert json.loads(printed) == server.body


@pytest.mark.parametrize(("command", "row"), [("history", RECORD), ("kernels", KERNEL)])
def test_a_very_long_name_widens_only_its_own_row(server, command, row):
    server.body = [row]
    alone = cli(command, "--url", server.url).stdout.splitlines()
    server.body = [row, row | {"user": "x" * 3000}]
    *others, long = cli(command, "--url", server.url).stdout.splitlines()
    assert (others, "x" * 3000 in long) == (alone, True)


def test_in_the_gateways_pod_no_option_is_needed(server):
    env = {"EG_PORT": server.server_port, "EG_BASE_URL": "/eg/", "EG_AUTH_TOKEN": "secret"}
    # Through a proxy, the path would be a whole URL.
    assert cli("kernels", **env, http_proxy=server.url, no_proxy="").stdout == "No managed kernels.\n"
    assert server.asked == [("/eg/api/eg-proxies/kernels?", "token secret")]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (401, {}, "refused the token"),
        (403, {"message": "The admin token is wrong."}, "answered 403: The admin token is wrong."),
        (404, b"<html>", "ManagedMappingKernelManager"),
        (500, {"message": "The history cannot be read\x1b"}, r"answered 500: The history cannot be read\x1b"),
        (502, b"<html>", "answered 502: Bad Gateway"),
        (200, b"<html>", "is not a gateway"),
    ],
)
def test_a_bad_reply_says_what_to_do(server, status, body, cause):
    server.status, server.body = status, body
    result = cli("history", "--url", server.url, "--token", "secret")
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
    assert "secret" not in result.stderr


def test_a_gateway_that_is_down():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = cli("kernels", "--url", address)
    assert result.exit_code == 1
    assert f"No answer from http://{address}" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--since", "yesterday"], "--since 'yesterday' is not a length of time"),
        (["--cause", "oom"], "--cause 'oom' is not one of oom_killed"),
        (["--token", "secret\nmore"], "The token holds"),
        (["--url", "{url}/?token=secret"], "A token goes in --token"),
    ],
)
def test_bad_options_send_nothing(server, options, cause):
    result = cli("history", "--url", server.url, *(option.format(url=server.url) for option in options))
    assert (result.exit_code, server.asked) == (1, [])
    assert cause in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["--user", "bo"], "b"),
        (["--kernelspec", " R "], "c"),
        (["--state", "Asleep"], "c"),
        (["--node", "node/n1"], "ab"),
        (["--idle-for", "0"], "ac"),
        (["--idle-for", "2 hours"], "c"),
        (["--user", "ada", "--state", "running"], "a"),
    ],
)
def test_filters(server, options, ids):
    asleep = {"id": "c", "kernelspec": "r", "state": "suspended", "node": "", "idle": 7200}
    measured = KERNEL | MEASURED
    server.body = [measured | {"id": "a"}, measured | {"id": "b", "user": "bo", "busy": True}, measured | asleep]
    assert (
        "".join(row["id"] for row in json.loads(cli("kernels", "--json", "--url", server.url, *options).stdout)) == ids
    )


def test_a_filter_that_finds_nothing_offers_the_near_name(server):
    server.body = [KERNEL | MEASURED | {"user": "u-one"}]
    printed = cli("kernels", "--user", "U-One", "--url", server.url).stdout
    assert printed == "No managed kernel matches, of 1. Did you mean --user 'u-one'?\n"
    assert "Did you mean" not in cli("kernels", "--user", "grace", "--url", server.url).stdout
