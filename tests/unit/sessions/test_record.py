import json
from dataclasses import replace
from pathlib import Path

import pytest

from eg_proxies.config.policy import Adjustments, Policy, ResourceLimits
from eg_proxies.kube.lock import Holder
from eg_proxies.messaging.inherited import UnansweredCell
from eg_proxies.model.causes import Cause, Remedy, Termination
from eg_proxies.model.memory import MemorySample
from eg_proxies.model.news import Heard, News
from eg_proxies.model.variables import Leftover, Save, Shortfall, Variables
from eg_proxies.sessions.record import (
    KEY,
    KernelRecord,
    NotAsleep,
    Presence,
    RefusedRestart,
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
    news=(News(OUT_OF_MEMORY, stops_cell=True, number=1),),
)
STORED = StoredSession(RECORD, generation=3, last_active=100.25)

SUSPENDED = Termination(Cause.OPERATOR, "An operator suspended this kernel: Maintenance.")
VARIABLES = Variables(3, 9000, (("conn", "a socket"), ("big", "too large")), 1, Shortfall.ROOM, True)
SAVE = Save("s3://bucket", "lab/0123456789abcdef0123456789abcdef.save", 9000, 1, "")
WITH_SAVE = StoredSession(
    replace(
        RECORD,
        namespace="team",
        owns_namespace=False,
        pod_uid="",
        node="node1",
        has_companions=False,
        home="/home/jovyan",
        home_uid="uid-home",
        policy=Policy(ResourceLimits(256 * MIB, 4 * GIB, 8 * GIB, True), ResourceLimits(limit=500), 7200, 1, True),
        adjustments=Adjustments(4 * GIB, 7200),
        launch_timeout=40,
        saves_variables=True,
        termination=SUSPENDED,
        variables=VARIABLES,
        save=SAVE,
        news=(News(SUSPENDED, VARIABLES, stops_cell=True, number=1),),
        lost_state="An operator suspended this kernel.",
    ),
    generation=7,
    writer="gateway-a",
    last_active=100.25,
    forget_at=86600.5,
    presence={"gateway-b": Presence(2, 260.5)},
    lock=Holder("token", "a:1", "gateway/a", 300),
    memory=MemorySample("zoe-222222222222", GIB, 2 * GIB, 99),
)
VERSION_2 = replace(
    WITH_SAVE,
    record=replace(
        WITH_SAVE.record,
        rescue_secret="5ec2e7",
        save=replace(SAVE, version=2, key="c0ffee", only_files=True, files_end=4000, closing_at=8900),
        restart_is_due=True,
        refused_restart=RefusedRestart(800.5, Shortfall.STORE, 1),
        news=(News(SUSPENDED, VARIABLES, stops_cell=True, number=1, lost_files=True, was_refused=True),),
        leftovers=(Leftover(replace(SAVE, name="lab/older.save"), (4, 9), ("model",)),),
    ),
    heard=Heard(1, {"console": 1, "notebook": 0}),
    unanswered=(UnansweredCell("cell-1", {"msg_id": "cell-1", "session": "notebook"}, "kernel:notebook"),),
    not_asleep=NotAsleep(150, "The store failed."),
)


def session(process_info):
    return {"connection_info": {"ip": "192.0.2.7"}, "process_info": process_info | {"comm_port": 9}}


def fixture(name):
    """Every later version must read these files, so never edit one."""
    return json.loads((Path(__file__).parents[1] / f"fixtures/session-{name}.json").read_text("utf-8"))


@pytest.mark.parametrize(("name", "stored"), [("v1", STORED), ("v1-with-save", WITH_SAVE), ("v2", VERSION_2)])
def test_every_format_is_read_whole_and_written_back_as_the_latest(name, stored):
    assert read_session(session(fixture(name))) == stored
    written = json.loads(json.dumps(write_session({"process_info": {"own": 1}}, stored)))
    assert (read_session(written), written["process_info"][KEY]["version"]) == (stored, 2)
    stock = {"own": 1, "assigned_host": RECORD.pod_name, "assigned_ip": "192.0.2.7"}
    assert written["process_info"].items() >= stock.items()


def test_format_1_of_a_sleep_that_was_heard_or_kept_everything_stops_no_cell():
    old = fixture("v1-with-save")[KEY]
    old["untold"]["variables"]["lacked_room"] = False
    assert [each.stops_cell for each in read_session(session({KEY: old})).record.news] == [False]
    heard = read_session(session({KEY: old | {"untold": None}})).record
    assert (heard.news, heard.variables, heard.save) == ((), VARIABLES, SAVE)


def test_only_a_session_of_format_1_can_name_a_save_without_a_key():
    ours = fixture("v2")[KEY]
    with pytest.raises(UnreadableSessionError, match="damaged"):
        read_session(session({KEY: ours | {"save": fixture("v1-with-save")[KEY]["save"]}}))


@pytest.mark.parametrize("ours", [{KEY: fixture("v1")[KEY] | {"state": "running"}}, {}])
def test_every_gateway_gives_the_same_secret_to_a_pod_from_before_saves_had_keys(ours):
    def secret(key):
        stock = session({"assigned_host": "jo-k1", "kernel_ns": "team", "delete_ns": False} | ours)
        return read_session(stock | {"connection_info": {"key": key}}).record.rescue_secret

    assert secret(b"one") == secret("one") not in (secret(b"two"), "one", "")


def test_no_secret_is_in_a_records_text():
    assert "c0ffee" not in repr(VERSION_2) and "5ec2e7" not in repr(VERSION_2)


def test_a_kernels_key_stays_out_of_our_part():
    assert "hunter2" not in json.dumps(our_part(replace(STORED, record=replace(RECORD, address={"key": "hunter2"}))))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "a newer eg-proxies stored it, in format version 3"),
        ({"state": "saving"}, "damaged.*'saving'"),
        ({"since": "yesterday"}, "damaged.*since"),
        ({"policy": {"memory": 1}}, "damaged"),
    ],
)
def test_what_cannot_be_understood_says_why(change, words):
    with pytest.raises(UnreadableSessionError, match=words):
        read_session(session({KEY: fixture("v1")[KEY] | change}))


def test_the_stock_proxys_session_counts_as_running_and_busy():
    stored = read_session(session({"assigned_host": "jo-k1", "kernel_ns": "team", "delete_ns": False}))
    assert (stored.record.state, stored.busy, stored.record.policy) == (State.RUNNING, True, None)
    assert (stored.record.pod_name, stored.record.namespace, stored.record.owns_namespace) == ("jo-k1", "team", False)
