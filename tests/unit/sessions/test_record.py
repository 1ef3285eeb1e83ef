import json
from pathlib import Path

import pytest

from eg_proxies.config.policy import Policy, ResourceLimits
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.sessions.record import KEY, KernelRecord, State, read_stored

from ..builders import GIB, MIB

STORED = KernelRecord(
    generation=3,
    state=State.SUSPENDED,
    since=200.5,
    user="Zoë",
    namespace="zoe-111111111111",
    owns_namespace=True,
    first_name="zoe-111111111111",
    pod_name="zoe-222222222222",
    pod_uid="uid-2",
    has_companions=True,
    policy=Policy(ResourceLimits(256 * MIB, 2 * GIB, 8 * GIB), ResourceLimits(limit=500), 3600),
    last_active=100.25,
    untold=Termination(Cause.OOM_KILLED, "Out of memory."),
    kernel_info={"language_info": {"name": "python"}},
)


@pytest.fixture
def version_1():
    """Every later version must read this file, so never edit it."""
    return json.loads((Path(__file__).parents[1] / "fixtures/session-v1.json").read_text("utf-8"))


def test_version_1_is_read(version_1):
    assert read_stored(version_1) == STORED


def test_a_gateway_that_reads_version_1_finds_all_its_fields(version_1):
    assert json.loads(json.dumps(STORED.to_json())).items() >= version_1[KEY].items()


@pytest.mark.parametrize("stored", [KernelRecord(), STORED])
def test_what_is_stored_comes_back(stored):
    assert read_stored({KEY: json.loads(json.dumps(stored.to_json()))}) == stored


def test_fields_from_a_later_version_are_ignored_after_a_rollback(version_1):
    ours = version_1[KEY]
    for part in (ours, ours["policy"], ours["policy"]["memory"], ours["untold"]):
        part["later"] = 1
    assert read_stored(version_1) == STORED


def test_the_stock_proxys_session_counts_as_running_and_busy():
    stored = read_stored(
        {"assigned_host": "jo-k1", "assigned_ip": "192.0.2.7", "kernel_ns": "team", "delete_ns": False}
    )
    assert (stored.state, stored.busy, stored.policy) == (State.RUNNING, True, None)
    assert (stored.pod_name, stored.namespace, stored.owns_namespace) == ("jo-k1", "team", False)
