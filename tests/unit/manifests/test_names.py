import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.parsing.names import check_name
from eg_proxies.manifests.names import fresh_name, installation_label, slug

from ..builders import refusal

DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def stem(**env):
    name = fresh_name(env)
    assert DNS_LABEL.fullmatch(name)
    return name.rpartition("-")[0]


@pytest.mark.parametrize(
    ("username", "expected"),
    [
        ("a" * 27, "a" * 27),
        ("a" * 200, "a" * 32),
        ("a" * 31 + ".b", "a" * 31),
        ("Jo.Smith+ml@example.com", "jo-smith-ml-example-com"),
        ("CORP\\jo_smith", "corp-jo-smith"),
        ("Zoë", "zoe"),
        ("Zoe\u0308", "zoe"),
        ("Дарья", "darya"),
        ("Νίκος", "nikos"),
        ("Søren Weiß", "soren-weiss"),
        ("42", "42"),
        ("-", "kernel"),
        ("", "kernel"),
        ("李雷", "lilei"),
        ("O\u2019Brien", "obrien"),
    ],
)
def test_a_name_begins_with_what_is_readable_of_the_username(username, expected):
    assert stem(KERNEL_USERNAME=username) == expected


@pytest.mark.parametrize(
    ("pod_name", "expected"),
    [
        ("etl-{{ kernel_username }}", "etl-zoe"),
        ("etl-{{kernel_username}}-{{ KERNEL_ID }}", "etl-zoe-k1"),
        ("My_Pod", "my-pod"),
        ("p" * 100, "p" * 40),
        ("etl-{{ kernel_missing }}", "zoe"),
        ("{{ 7*7 }}", "zoe"),
        ("{{ api_token }}", "zoe"),
        ("---", "zoe"),
    ],
)
def test_kernel_pod_name_is_the_stem(pod_name, expected):
    assert stem(KERNEL_USERNAME="Zoë", KERNEL_ID="k1", API_TOKEN="hunter2", KERNEL_POD_NAME=pod_name) == expected


def test_no_name_comes_twice():
    assert len({fresh_name({"KERNEL_USERNAME": "jo"}) for _ in range(2000)}) == 2000


@given(st.text(max_size=250), st.text(max_size=80), st.sampled_from(["", "{{ kernel_username }}"]))
def test_any_text_gives_a_valid_name_with_room_for_sparks_suffix(username, pod_name, placeholder):
    name = fresh_name({"KERNEL_USERNAME": username, "KERNEL_POD_NAME": pod_name + placeholder})
    assert DNS_LABEL.fullmatch(name)
    assert DNS_LABEL.fullmatch(name + "-driver")


@given(st.text())
def test_a_slug_is_its_own_slug(text):
    assert slug(slug(text)) == slug(text)


@pytest.mark.parametrize("name", ["team-a", "42", "a" * 63])
def test_an_installation_name_that_is_a_slug_is_its_own_label(name):
    assert installation_label(name) == name


def test_installations_with_one_slug_get_different_labels():
    names = ["team-a", "Team_A", "team_a", "team--a", "李", "里", "-", "_", "\udc80", "a" * 63, "a" * 64, "a" * 65]
    assert len(set(map(installation_label, names))) == len(names)


def test_an_installation_with_no_name_goes_by_the_gateways_namespace():
    labels = [installation_label(*given) for given in (("mine", "eg"), (None, "eg"), (None, ""))]
    assert labels == ["mine", "eg", "default"]


def test_an_installations_label_is_the_same_in_every_release():
    assert installation_label("Team_A") == "team-a-e61a548267"


@given(st.text(min_size=1, max_size=200))
def test_any_installation_name_gives_a_valid_label(name):
    assert DNS_LABEL.fullmatch(installation_label(name))


@pytest.mark.parametrize("name", ["team", "a", "42", "a-b", "a" * 63])
def test_a_kubernetes_name_passes(name):
    assert check_name("KERNEL_NAMESPACE", name) == name


@pytest.mark.parametrize("name", ["", "Team", "a_b", "-a", "a-", "a.b", "a/b", "..", "a,b=c", "team\n", "a" * 64])
def test_any_other_name_is_refused(name):
    assert str(refusal(check_name, "KERNEL_NAMESPACE", name)).startswith("KERNEL_NAMESPACE=")


def test_some_names_may_have_dots():
    assert check_name("KERNEL_SERVICE_ACCOUNT_NAME", "jo.smith", dots=True) == "jo.smith"
