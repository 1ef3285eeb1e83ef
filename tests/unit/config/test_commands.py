"""`%kernel` lines as people type them, and the bounds on them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.commands import SetIdle, SetMemory, Show, Sleep, check_idle, check_memory, parse_command
from eg_proxies.config.policy import Adjustments, ResourceLimits, adjusted
from eg_proxies.config.precedence import resolve
from eg_proxies.messaging.message import Message
from eg_proxies.model.errors import Refusal

from ..builders import GIB, MIB, policy, refusal

HOUR = 3600


def words(code):
    return Message.make("shell", "execute_request", {"code": code}, session="page").command


def parsed(code):
    return parse_command(words(code)[1:])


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
    ],
)
def test_spellings(code, command):
    assert parsed(code) == command


@pytest.mark.parametrize("code", ["%kernel\nx = 1", "x = 1\n%kernel", "%kernels", "%%kernel", "'%kernel'", "kernel"])
def test_any_other_cell_goes_to_the_kernel(code):
    assert words(code) == []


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
    ],
)
def test_a_mistake_is_named(code, message):
    assert message in str(refusal(parsed, code))


@given(st.sampled_from(["", "memory", "idle", "sleep"]), st.text(max_size=30))
def test_any_text_gives_a_command_or_a_printable_refusal(name, text):
    try:
        assert isinstance(parse_command([name, *text.split()]), Show | Sleep | SetMemory | SetIdle)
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
    [("256Mi", 3 * GIB, (256 * MIB, 3 * GIB)), ("2Gi", 3 * GIB, (3 * GIB,) * 2), ("1Gi", 512 * MIB, (512 * MIB,) * 2)],
)
def test_the_request_follows_a_limit_that_it_equalled_or_would_exceed(request_, asked, amounts):
    spec = {"memory_request": request_, "memory_limit": "2Gi"}
    memory = adjusted(policy(spec), Adjustments(asked), resolve(spec, {}, {}), 0).memory
    assert (memory.request, memory.limit) == amounts


def test_ceilings_that_were_lowered_since_cut_a_users_choices_down():
    spec = {"max_memory_limit": "1Gi", "max_cull_idle_timeout": "2h"}
    now = adjusted(policy(spec), Adjustments(4 * GIB, idle_timeout=0), resolve(spec, {}, {}), 0)
    assert (now.memory.limit, now.idle_timeout) == (GIB, 2 * HOUR)
