import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.policy import Policy, ResourceLimits, policy_variables
from eg_proxies.model.errors import Refusal

from ..builders import GIB, MIB, policy, refusal

PACKAGED = {"memory_request": "256Mi", "memory_limit": "2Gi", "max_memory_limit": "8Gi"}


def asking(request=None, limit=None):
    return {name: value for name, value in (("KERNEL_MEMORY", request), ("KERNEL_MEMORY_LIMIT", limit)) if value}


def test_nothing_is_set_by_default():
    assert policy() == Policy(ResourceLimits(), ResourceLimits(), None)
    assert policy_variables(policy()) == {}


@pytest.mark.parametrize(
    ("env", "request_", "limit"),
    [
        ({}, 256 * MIB, 2 * GIB),
        ({"KERNEL_MEMORY": "", "KERNEL_MEMORY_LIMIT": " "}, 256 * MIB, 2 * GIB),
        (asking(limit="8 GiB"), 256 * MIB, 8 * GIB),
        (asking(limit="128Mi"), 128 * MIB, 128 * MIB),
        (asking("1Gi"), GIB, 2 * GIB),
        (asking("4Gi"), 4 * GIB, 4 * GIB),
        (asking("3Gi", "3072Mi"), 3 * GIB, 3 * GIB),
    ],
)
def test_a_users_choice_within_the_ceiling(env, request_, limit):
    assert policy(PACKAGED, env).memory == ResourceLimits(request_, limit, 8 * GIB)


@pytest.mark.parametrize(
    ("kernelspec", "env", "message"),
    [
        (PACKAGED, asking("4Gi", "3Gi"), "KERNEL_MEMORY=4Gi is above KERNEL_MEMORY_LIMIT=3Gi"),
        (PACKAGED, asking("9Gi"), "KERNEL_MEMORY=9Gi is above max_memory_limit=8Gi"),
        (PACKAGED, asking(limit="8193Mi"), "KERNEL_MEMORY_LIMIT=8193Mi is above max_memory_limit=8Gi"),
        (PACKAGED, asking(limit="512"), "KERNEL_MEMORY_LIMIT='512' is under 16 MiB"),
        (PACKAGED, asking("lots"), "KERNEL_MEMORY='lots' is not an amount of memory. Write it like 512Mi"),
        (PACKAGED, asking("1,5Gi"), "KERNEL_MEMORY='1,5Gi' has a comma"),
        (PACKAGED | {"memory_request": "3Gi"}, {}, "memory_request=3Gi is above memory_limit=2Gi"),
        (PACKAGED | {"memory_limit": "9Gi"}, {}, "memory_limit=9Gi is above max_memory_limit=8Gi"),
        ({"max_cpu_limit": 2}, {"KERNEL_CPUS_LIMIT": "2.5"}, "KERNEL_CPUS_LIMIT=2500m is above max_cpu_limit=2"),
    ],
)
def test_a_refusal_names_the_values(kernelspec, env, message):
    refused = refusal(policy, kernelspec, env)
    assert str(refused).startswith(message)
    assert refused.status == 400


def test_an_operators_ceiling_lowers_a_kernelspecs_default():
    assert policy(PACKAGED, config={"max_memory_limit": "1Gi"}).memory == ResourceLimits(256 * MIB, GIB, GIB)


def test_a_ceiling_alone_is_the_limit_but_is_not_reserved():
    assert policy({"max_memory_limit": "8Gi"}).memory == ResourceLimits(16 * MIB, 8 * GIB, 8 * GIB)


def test_sparks_pods_share_the_ceiling_so_it_is_not_their_limit():
    assert policy({"max_memory_limit": "8Gi"}, spark=True).memory == ResourceLimits(None, None, 8 * GIB, is_fixed=True)


def test_the_pod_gets_canonical_quantities_and_jupyterhubs_variables():
    env = asking("512m", "1.5 GiB") | {"KERNEL_CPUS": "0.25", "KERNEL_CPUS_LIMIT": "2 cores"}
    assert policy_variables(policy(env=env)) == {
        "KERNEL_MEMORY": "512M",
        "KERNEL_MEMORY_LIMIT": "1536Mi",
        "MEM_LIMIT": "1610612736",
        "KERNEL_CPUS": "250m",
        "KERNEL_CPUS_LIMIT": "2",
        "CPU_LIMIT": "2.0",
    }


AMOUNT = st.integers(1, 6).map(lambda count: count * GIB)
SOURCE = st.dictionaries(st.sampled_from(list(PACKAGED)), AMOUNT)


@given(SOURCE, SOURCE, st.none() | AMOUNT, st.none() | AMOUNT)
def test_what_is_granted_is_ordered_and_is_what_the_user_asked_for(kernelspec, config, asked_request, asked_limit):
    try:
        memory = policy(kernelspec, asking(asked_request, asked_limit), config).memory
    except Refusal as refused:
        assert " is above " in str(refused)
        return
    amounts = [amount for amount in (memory.request, memory.limit, memory.ceiling) if amount]
    assert amounts == sorted(amounts)
    assert asked_request in (None, memory.request)
    assert asked_limit in (None, memory.limit)
    for source in (kernelspec, config):
        if "max_memory_limit" in source:
            assert memory.limit <= source["max_memory_limit"]


def idle_timeout(default, ceiling, gateway, asked):
    kernelspec = {"cull_idle_timeout": default, "max_cull_idle_timeout": ceiling}
    return policy(kernelspec, {"KERNEL_CULL_IDLE_TIMEOUT": asked}, gateway_timeout=gateway).idle_timeout


@pytest.mark.parametrize(
    ("default", "ceiling", "gateway", "asked", "seconds"),
    [
        (None, None, 3600, "", None),
        (None, None, 3600, "10m", 600),
        (None, None, 0, "7d", 604800),
        (None, "30m", 3600, "", 1800),
        (None, "30m", 0, "", 1800),
        (None, "2h", 3600, "", None),
        ("1h", None, 60, "", 3600),
        ("1h", None, 0, "60 min", 3600),
        ("1h", "8h", 0, "8h", 28800),
        ("1h", "never", 0, "never", 0),
        ("never", None, 3600, "", 0),
        ("never", "2h", 0, "", 7200),
    ],
)
def test_the_idle_timeout(default, ceiling, gateway, asked, seconds):
    assert idle_timeout(default, ceiling, gateway, asked) == seconds


@pytest.mark.parametrize(
    ("default", "ceiling", "gateway", "asked", "both"),
    [
        ("1h", None, 0, "3601", ("3601 s", "3600 s")),
        ("1h", None, 0, "never", ("never", "1 h")),
        ("1h", "8h", 0, "1d", ("1 d", "8 h")),
        (None, None, 600, "1h", ("1 h", "10 min")),
    ],
)
def test_a_longer_idle_timeout_is_refused_with_both_values(default, ceiling, gateway, asked, both):
    message = str(refusal(idle_timeout, default, ceiling, gateway, asked))
    assert all(text in message for text in ("KERNEL_CULL_IDLE_TIMEOUT", *both))
