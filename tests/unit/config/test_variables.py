import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.variables import (
    MAX_VARIABLES,
    MAX_VARIABLES_SIZE,
    checked,
    launch_timeout,
    literal,
    quotable,
    without_gateway,
)

from ..builders import refusal


def as_the_kubelet_expands(value):
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "<expanded>", value)


@given(st.text("$()HOME{} \n"))
def test_the_kubelet_turns_a_literal_back_into_the_text(text):
    assert as_the_kubelet_expands(literal(text)) == text


@pytest.mark.parametrize(("typed", "seconds"), [("40", 40), ("40.5", 40.5), ("5m", 300), ("", 30), (" ", 30)])
def test_launch_timeout(typed, seconds):
    assert launch_timeout({"KERNEL_LAUNCH_TIMEOUT": typed}, 30) == seconds


@pytest.mark.parametrize("typed", ["soon", "-1", "0", "never", "nan", "inf"])
def test_a_bad_launch_timeout_names_the_variable(typed):
    refused = refusal(launch_timeout, {"KERNEL_LAUNCH_TIMEOUT": typed}, 30)
    assert str(refused).startswith("KERNEL_LAUNCH_TIMEOUT")
    assert refused.status == 400


def test_a_refusal_quotes_input_briefly_and_without_control_characters():
    message = str(refusal(launch_timeout, {"KERNEL_LAUNCH_TIMEOUT": "\x1b[2J\n" * 10_000}, 30))
    assert message.isprintable()
    assert len(message) < 200


def test_padding_and_blanks_go_only_from_variables_that_name_things():
    text = {"KERNEL_TAG": " a\nb ", "KERNEL_EMPTY": "", "KERNEL_USERNAME": "Дарья "}
    env = text | {"KERNEL_IMAGE": " kernel:1\n", "KERNEL_NAMESPACE": " ", "KERNEL_MEMORY": ""}
    assert checked(env) == text | {"KERNEL_IMAGE": "kernel:1"}


def test_json_values_that_are_not_strings_become_their_json_text():
    env = {"KERNEL_MEMORY": 4000000000, "KERNEL_DEBUG": True, "KERNEL_VOLUMES": [{"name": "a"}], "KERNEL_TAG": None}
    assert checked(env) == {"KERNEL_MEMORY": "4000000000", "KERNEL_DEBUG": "true", "KERNEL_VOLUMES": '[{"name": "a"}]'}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"KERNEL_A B": "x"}, "'KERNEL_A B' is not a variable name"),
        ({"KERNEL_A=B": "x"}, "not a variable name"),
        ({"KERNEL_TAG": "a\0b"}, "KERNEL_TAG holds a NUL"),
        ({"KERNEL_TAG": "\ud83d"}, "KERNEL_TAG holds a NUL or half a surrogate"),
        ({"KERNEL_TAG": "é" * 70_000}, "KERNEL_TAG is longer than 130000 bytes"),
        ({f"KERNEL_{index}": "" for index in range(MAX_VARIABLES + 1)}, f"the most is {MAX_VARIABLES}"),
    ],
)
def test_what_no_process_can_carry_is_refused(env, cause):
    assert cause in str(refusal(checked, env))


def test_variables_may_fill_a_pod_to_the_byte():
    env = {f"KERNEL_{index:03}": "x" * (MAX_VARIABLES_SIZE // 500 - 10) for index in range(500)}
    assert checked(env) == env
    refused = refusal(checked, env | {"KERNEL_007": env["KERNEL_007"] + "x"})
    assert refused.status == 400
    assert re.search("1400001 bytes.* 1400000. The largest is KERNEL_007", str(refused))


@pytest.mark.parametrize("character", ["$", "é"])
def test_variables_are_measured_as_they_stand_in_the_pod(character):
    assert "together" in str(refusal(checked, {f"KERNEL_{index}": character * 4096 for index in range(200)}))


def test_the_gateways_own_environment_is_left_behind():
    gateway = {"EG_AUTH_TOKEN": "secret", "PATH": "/bin", "LANG": "C"}
    env = gateway | {"LANG": "de_DE", "KERNEL_ID": "k1"}
    assert without_gateway(env, gateway, kept=["PATH"]) == {"PATH": "/bin", "LANG": "de_DE", "KERNEL_ID": "k1"}


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("ModuleNotFoundError: No module named 'x'", "ModuleNotFoundError: No module named 'x'"),
        ("login failed for hunter2222", "login failed for <KERNEL_DB_PASSWORD>"),
        ("KERNEL_DB_PASSWORD=hunter2222", ""),
        ("lower_case=anything", ""),
        ("bootstrap-kernel.sh env: HOME=/home/jovyan OTHER=x", ""),
        ("second line of a key", ""),
        ("x" * 1000, "x" * 300),
    ],
)
def test_a_log_line_is_quoted_only_without_the_environment(line, shown):
    env = {"KERNEL_DB_PASSWORD": "hunter2222", "KERNEL_PEM": "first line\nsecond line of a key"}
    assert quotable(line, env) == shown


def test_a_username_is_bounded():
    assert checked({"KERNEL_USERNAME": "x" * 256})
    assert refusal(checked, {"KERNEL_USERNAME": "x" * 257}).status == 400
