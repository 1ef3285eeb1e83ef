import json
from dataclasses import replace
from pathlib import Path

import pytest

from eg_proxies.config.policy import Adjustments, Policy, ResourceLimits
from eg_proxies.kube.lock import Holder
from eg_proxies.model.causes import Cause, Remedy, Termination
from eg_proxies.model.variables import Save, Shortfall, Variables
from eg_proxies.sessions.record import (
    KEY,
    KernelRecord,
    Presence,
    State,
    StoredSession,
    UnreadableSessionError,
    our_part,
    read_session,
    write_session,
)

from ..builders import GIB, MIB

OUT_OF_MEMORY = Termination(Cause.OOM_KILLED, "Out of memory.", Remedy.RAISE_LIMIT)
RECORD = KernelRecord(
    state=State.SUSPENDED,
    since=200.5,
    user="Zoë",
    namespace="zoe-111111111111",
    owns_namespace=True,
    first_name="zoe-111111111111",
    pod_name="zoe-222222222222",
    pod_uid="uid-2",
    address={"ip": "192.0.2.7", "comm_port": 9},
    has_companions=True,
    policy=Policy(ResourceLimits(256 * MIB, 2 * GIB, 8 * GIB), ResourceLimits(limit=500), 3600),
    kernel_info={"language_info": {"name": "python"}},
    termination=OUT_OF_MEMORY,
)
STORED = StoredSession(RECORD, generation=3, last_active=100.25, untold=OUT_OF_MEMORY)


def session(process_info):
    return {"connection_info": {"ip": "192.0.2.7"}, "process_info": process_info | {"comm_port": 9}}


@pytest.fixture
def version_1():
    """Every later version must read this file, so never edit it."""
    return json.loads((Path(__file__).parents[1] / "fixtures/session-v1.json").read_text("utf-8"))


def test_version_1_is_read(version_1):
    assert read_session(session(version_1)) == STORED


def test_a_gateway_that_reads_version_1_finds_all_its_fields(version_1):
    assert json.loads(json.dumps(our_part(STORED))).items() >= version_1[KEY].items()


def test_only_states_that_every_release_knows_are_stored():
    assert {state.value for state in State} == {
        "queued",
        "starting",
        "running",
        "stopping",
        "suspended",
        "failed",
        "ended",
    }


def test_what_is_stored_comes_back_beside_the_stock_keys_and_a_sites_own():
    shared = {"writer": "a", "presence": {"b": Presence(2, 9.5)}, "lock": Holder("t", "a:1", "", 7.0), "forget_at": 5}
    record = replace(RECORD, state=State.FAILED, failure="Stuck.", awaits_deletion=True)
    stored = replace(STORED, record=record, untold=replace(OUT_OF_MEMORY, remedy=Remedy.USE_LESS_MEMORY), **shared)
    written = json.loads(json.dumps(write_session({"process_info": {"own": 1}}, stored)))
    assert read_session(written) == stored
    stock = {"own": 1, "assigned_host": RECORD.pod_name, "assigned_ip": "192.0.2.7", "kernel_ns": RECORD.namespace}
    assert written["process_info"].items() >= stock.items()


def test_a_save_and_what_the_user_has_adjusted_come_back():
    variables = Variables(3, 9, (("conn", "a socket"),), 1, shortfall=Shortfall.ROOM, cell_was_interrupted=True)
    record = replace(
        RECORD,
        policy=replace(RECORD.policy, fails_on_loss=True),
        termination=Termination(Cause.EVICTED, "Evicted.", doubt="Or not.", variables=variables),
        save=Save("s3://bucket", "lab/a.save", 9),
        adjustments=Adjustments(2**32, 0),
        lost_state="Lost.",
    )
    stored = replace(STORED, record=record)
    assert read_session(json.loads(json.dumps(write_session({"process_info": {}}, stored)))) == stored


def test_fields_from_a_later_version_are_ignored_after_a_rollback(version_1):
    ours = version_1[KEY]
    for part in (ours, ours["policy"], ours["policy"]["memory"], ours["untold"]):
        part["later"] = 1
    assert read_session(session(version_1)) == STORED


def test_a_cause_from_a_later_version_keeps_its_message(version_1):
    version_1[KEY]["untold"]["cause"] = "migrated"
    assert read_session(session(version_1)).untold == Termination(Cause.CRASHED, "Out of memory.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2, "state": "saving"}, "a newer eg-proxies stored it, in format version 2"),
        ({"state": "saving"}, "damaged.*'saving'"),
        ({"since": "yesterday"}, "damaged.*since"),
        ({"policy": {"memory": 1}}, "damaged"),
    ],
)
def test_what_cannot_be_understood_says_why(version_1, change, words):
    with pytest.raises(UnreadableSessionError, match=words):
        read_session(session({KEY: version_1[KEY] | change}))


def test_the_stock_proxys_session_counts_as_running_and_busy():
    stored = read_session(session({"assigned_host": "jo-k1", "kernel_ns": "team", "delete_ns": False}))
    assert (stored.record.state, stored.busy, stored.record.policy) == (State.RUNNING, True, None)
    assert (stored.record.pod_name, stored.record.namespace, stored.record.owns_namespace) == ("jo-k1", "team", False)


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_is_stored_as_one_that_the_first_release_knows(cause):
    known = "oom_killed evicted preempted node_lost deleted crashed exited restarted shutdown culled launch_failed"
    stored = StoredSession(KernelRecord(), untold=Termination(cause, "Why."))
    session = write_session({"process_info": {}}, stored)
    assert session["process_info"]["eg_proxies"]["untold"]["cause"] in [*known.split(), "over_ceiling", "orphaned"]
    assert read_session(session).untold.cause is cause
