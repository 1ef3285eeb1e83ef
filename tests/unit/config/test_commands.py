"""`%kernel` lines as people type them, and the bounds on them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.commands import (
    Restore,
    SetIdle,
    SetMemory,
    Show,
    Sleep,
    check_idle,
    check_memory,
    parse_command,
    parse_commands,
)
from eg_proxies.config.policy import Adjustments, ResourceLimits, adjusted
from eg_proxies.config.precedence import resolve
from eg_proxies.messaging.message import Message
from eg_proxies.model.errors import Refusal

from ..builders import GIB, MIB, policy, refusal

HOUR = 3600


def cell(code):
    return Message.make("shell", "execute_request", {"code": code, "allow_stdin": True}, session="page")


def parsed(code):
    [command] = parse_commands(cell(code).commands)
    return command


@pytest.mark.parametrize(
    ("code", "command"),
    [
        ("%kernel", Show()),
        ("\ufeff\r\n  %kernel \r\n\r\n", Show()),
        ("%kernel?", Show()),
        ("%kernel memory", Show()),
        ("%kernel SLEEP  # until Monday", Sleep()),
        ("%kernel memory 4Gi", SetMemory(4 * GIB)),
        ("%kernel\tMemory\u00a04 GiB", SetMemory(4 * GIB)),
        ('%kernel memory="4gi"', SetMemory(4 * GIB)),
        ("%kernel memory 1.5G", SetMemory(1_500_000_000)),
        ("%kernel idle 12h", SetIdle(12 * HOUR)),
        ("%kernel idle = 1 hour 30 min", SetIdle(1.5 * HOUR)),
        ("%kernel idle never", SetIdle(0)),
        ("%kernel idle 0", SetIdle(0)),
        ("%kernel sleep --force", Sleep(force=True)),
        ("%kernel sleep Force", Sleep(force=True)),
        ("%kernel restore", Restore()),
        ("%kernel  # " + "why " * 500, Show()),
    ],
)
def test_spellings(code, command):
    assert parsed(code) == command


@pytest.mark.parametrize(
    "code",
    [
        *("%kernels", "%%kernel", "'%kernel'", "kernel", "# %kernel sleep", "x = 7 %kernel"),
        'notes = """\n%kernel sleep\n"""',
        "text <- 'one\n%kernel sleep\ntwo'",
        "rest = (size\n%kernel\n)",
        "rest = size \\\n%kernel",
        "%%writefile notes.txt\n%kernel sleep",
    ],
)
def test_any_other_cell_goes_to_the_kernel_as_it_is(code):
    assert cell(code).commands == []


@pytest.mark.parametrize(
    ("code", "commands", "rest"),
    [
        ("%kernel memory 2Gi\nx = 1", [SetMemory(2 * GIB)], "\nx = 1"),
        ("# it's large\n%kernel memory 2Gi\n# done", [SetMemory(2 * GIB)], None),
        ("%kernel memory 2Gi\r\n%kernel idle 1h\r\n", [SetMemory(2 * GIB), SetIdle(HOUR)], None),
        ("!echo it's\nimport os\n%kernel memory 2Gi\nf()", [SetMemory(2 * GIB)], "!echo it's\nimport os\n\nf()"),
        ("%kernel\nx = '" + "a" * 10**5 + "'", [Show()], "\nx = '" + "a" * 10**5 + "'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_commands_share_a_cell_with_code_whose_lines_keep_their_numbers(code, commands, rest):
    left = cell(code).without_commands()
    assert parse_commands(cell(code).commands) == commands
    assert (left and left.content) == (rest and {"code": rest, "allow_stdin": True})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%kernel memroy 4Gi", "Did you mean memory?"),
        ("%kernel gpu 1", "no command 'gpu'. The commands are"),
        ("%kernel memory 4", "a bare number is bytes"),
        ("%kernel memory 1,5Gi", "has a comma"),
        ("%kernel memory -1Gi", "%kernel memory: '-1Gi'"),
        ("%kernel idle soon", "%kernel idle: 'soon'"),
        ("%kernel sleep 2h", "`%kernel idle 2h`"),
        ("%kernel idle 5", "has no unit"),
        ("%kernel idle 0.0001s", "less than a second"),
        ("%kernel memory " + "9" * 300, "has 307 characters"),
        ("%kernel\n" * 17, "17 %kernel lines"),
        ("x = 1\n%kernel sleep", "cannot follow code"),
        ("if large:\n    %kernel memory 4Gi", "cannot follow code"),
    ],
)
def test_a_mistake_is_named(code, message):
    assert message in str(refusal(parsed, code))


@given(st.sampled_from(["", "memory", "idle", "sleep"]), st.text(max_size=30))
def test_any_text_gives_a_command_or_a_printable_refusal(name, text):
    try:
        assert isinstance(parse_command(f"{name} {text}"), Show | Sleep | SetMemory | SetIdle)
    except Refusal as refused:
        assert str(refused).isprintable()


@pytest.mark.parametrize(
    ("settings", "memory", "message"),
    [
        ({"max_memory_limit": "3Gi"}, ResourceLimits(), "4Gi is above max_memory_limit, 3Gi."),
        ({"max_memory_limit": "8Gi", "max_memory_per_user": "2Gi"}, ResourceLimits(), "max_memory_per_user, 2Gi."),
        ({"client_may_choose": ["cpu"]}, ResourceLimits(), "client_may_choose"),
        ({}, ResourceLimits(is_fixed=True), "fixed by its kernelspec"),
    ],
)
def test_the_bounds_on_memory(settings, memory, message):
    assert message in str(refusal(check_memory, 4 * GIB, memory, resolve(settings, {}, {})))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"cull_idle_timeout": "1m", "max_cull_idle_timeout": "1h"}, "max_cull_idle_timeout"),
        ({"cull_idle_timeout": "1h"}, "cull_idle_timeout"),
        ({}, "the gateway's cull_idle_timeout"),
    ],
)
def test_a_refused_timeout_names_the_setting_that_the_operator_wrote(settings, name):
    check_idle(HOUR, resolve(settings, {}, {}), HOUR)
    assert f"is above {name}, 1 h" in str(refusal(check_idle, HOUR + 1, resolve(settings, {}, {}), HOUR))


@pytest.mark.parametrize(
    ("request_", "asked", "amounts"),
    [
        ("256Mi", 3 * GIB, (1280 * MIB, 3 * GIB)),
        ("256Mi", GIB, (256 * MIB, GIB)),
        ("2Gi", GIB, (GIB, GIB)),
        ("2Gi", 3 * GIB, (3 * GIB,) * 2),
        ("1Gi", 512 * MIB, (512 * MIB,) * 2),
    ],
)
def test_what_is_added_to_a_limit_is_reserved_whatever_limits_came_between(request_, asked, amounts):
    spec = {"memory_request": request_, "memory_limit": "2Gi"}
    now = policy(spec)
    for between in (None, 8 * GIB, 128 * MIB):
        for limit in (between, asked):
            now = adjusted(now, Adjustments(limit), resolve(spec, {}, {}), 0)
        assert (now.memory.request, now.memory.limit) == amounts


def test_ceilings_that_were_lowered_since_cut_a_users_choices_down():
    spec = {"max_memory_limit": "1Gi", "max_cull_idle_timeout": "2h"}
    now = adjusted(policy(spec), Adjustments(4 * GIB, idle_timeout=0), resolve(spec, {}, {}), 0)
    assert (now.memory.limit, now.idle_timeout) == (GIB, 2 * HOUR)
