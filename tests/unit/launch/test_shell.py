import pytest

from eg_proxies.launch.plan import check_evaluated

from ..builders import refusal

OPTIONS = "--name ${KERNEL_USERNAME} --conf image=$KERNEL_IMAGE ${KERNEL_EXTRA_SPARK_OPTS}"
SPARK = ({"SPARK_OPTS": OPTIONS}, "python")
SPARK_SCALA = ({"__TOREE_SPARK_OPTS__": OPTIONS}, "scala")
SCALA = ({}, "Scala")
PYTHON = ({}, "python")


@pytest.mark.parametrize("kernelspec", [SPARK, SPARK_SCALA, SCALA])
def test_each_metacharacter_in_a_username_is_refused(kernelspec):
    for character in " \t\n;&|<>()$`\\\"'#*?[]{}":
        message = str(refusal(check_evaluated, {"KERNEL_USERNAME": f"a{character}b"}, *kernelspec))
        assert message.startswith(f"KERNEL_USERNAME holds the shell metacharacter {character!r}")


@pytest.mark.parametrize("kernelspec", [SPARK, SPARK_SCALA])
@pytest.mark.parametrize("name", ["KERNEL_EXTRA_SPARK_OPTS", "KERNEL_IMAGE", "KERNEL_LAUNCHERS_DIR"])
def test_whatever_sparks_script_evaluates_is_checked(kernelspec, name):
    assert str(refusal(check_evaluated, {name: "a;b"}, *kernelspec)).startswith(name)


def test_a_request_that_picks_scala_is_checked_as_scala():
    request = {"KERNEL_LANGUAGE": "SCALA", "KERNEL_USERNAME": "a;b"}
    assert "Scala image" in str(refusal(check_evaluated, request, *PYTHON))


@pytest.mark.parametrize(
    ("env", "kernelspec"),
    [
        ({"KERNEL_USERNAME": "Jo.Smith+ml@example.com"}, SPARK),
        ({"KERNEL_USERNAME": "Дарья"}, SCALA),
        ({"KERNEL_EXTRA_SPARK_OPTS": "--conf spark.a=b --packages org.a:b_2.12:1.0,c:d:2"}, SPARK),
        ({"KERNEL_TAG": "$(HOME)"}, SPARK),
        ({"KERNEL_USERNAME": "Jo O'Neil"}, PYTHON),
    ],
)
def test_what_no_shell_acts_on_passes(env, kernelspec):
    assert check_evaluated(env, *kernelspec) is None
