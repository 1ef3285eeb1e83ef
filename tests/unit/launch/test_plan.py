"""What the planner decides for each kind of launch."""

import re

import pytest

from ..plans import plan

DNS_1035_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


@pytest.mark.parametrize("command", [[], ["launch_custom_resource.py"]], ids=["in-process", "script"])
@pytest.mark.parametrize(
    ("sent", "stem"),
    [
        ({"KERNEL_USERNAME": "20231234"}, "spark-20231234"),
        ({"KERNEL_USERNAME": "jo"}, "jo"),
        ({"KERNEL_POD_NAME": "7" * 100}, "spark-" + "7" * 34),
    ],
)
def test_an_application_and_its_services_get_names_that_begin_with_a_letter(command, sent, stem):
    name = plan(sent, command=command, operator=True).env["KERNEL_RESOURCE_NAME"]
    assert name.rpartition("-")[0] == stem
    assert DNS_1035_LABEL.fullmatch(f"{name}-ui-svc")


def test_a_plain_pods_name_may_begin_with_a_digit():
    assert plan({"KERNEL_USERNAME": "42"}).name.startswith("42-")
