import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from traitlets.config import Config

from eg_proxies.cli.sessions import examine_locks, examine_rollouts
from eg_proxies.sessions.mounts import ACCOUNT
from eg_proxies.specs.gateway_config import GatewayConfig

from ..commands import cli, kernelspec

STORES = "enterprise_gateway.services.sessions.kernelsessionmanager"
PERSISTS = {"EG_KERNEL_SESSION_PERSISTENCE": "True"}
WEBHOOK = PERSISTS | {"EG_WEBHOOK_URL": "http://127.0.0.1/sessions"}


@pytest.mark.parametrize(
    ("environ", "store", "verbs", "statuses"),
    [
        ({}, None, "", []),
        (PERSISTS, None, "", ["ok"]),
        (WEBHOOK, "FileKernelSessionManager", "", ["ok"]),
        (WEBHOOK, None, "get list create delete", ["ok"]),
        (WEBHOOK, None, "get list create", ["problem"]),
        ({"EG_AVAILABILITY_MODE": "replication"}, "WebhookKernelSessionManager", "", ["problem"]),
        (WEBHOOK | {"EG_AVAILABILITY_MODE": "standalone"}, None, "", ["warning"]),
        (PERSISTS, "Missing", "", ["problem"]),
    ],
)
async def test_doctor_makes_the_gateways_choice_and_leaves_no_file(tmp_path, environ, store, verbs, statuses):
    async def review(_, body):
        return {"status": {"allowed": body["spec"]["resourceAttributes"]["verb"] in verbs.split()}}

    config = Config({"EnterpriseGatewayApp": {"kernel_session_manager_class": f"{STORES}.{store}"} if store else {}})
    (root := tmp_path / "root").mkdir()
    gateway = GatewayConfig(config, environ | {"EG_PERSISTENCE_ROOT": str(root)})
    findings = await examine_locks(SimpleNamespace(create=review), gateway)
    assert ([finding.status for finding in findings], list(root.iterdir())) == (statuses, [])


POD = [
    "1 0 0:1 / / rw - overlay overlay rw",
    f"2 1 0:2 / {ACCOUNT.resolve()} ro - tmpfs tmpfs rw",
    "3 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/a /empty rw - ext4 /dev/sda1 rw",
    "4 1 0:4 / /memory rw - tmpfs tmpfs rw",
    "5 1 8:16 / /my\\040claim rw shared:1 - ext4 /dev/sdb rw",
    "6 1 0:6 / /azure rw - cifs //a/b rw,nobrl",
    "7 1 0:7 / /nfs rw - nfs a:/b rw,local_lock=posix",
    "8 1 0:8 / /nfs/shared rw - nfs4 a:/c rw,local_lock=flock",
]


@pytest.mark.parametrize(
    ("mounts", "folder", "statuses"),
    [
        (POD, "/home/jovyan", "problem problem problem"),
        (POD, "/empty", "problem problem problem"),
        (POD, "/memory", "problem problem problem"),
        (POD, "/my claim", "ok ok ok"),
        (POD, "/my claims", "problem problem problem"),
        (POD, "/azure", "ok warning ok"),
        (POD, "/nfs", "ok warning ok"),
        (POD, "/nfs/shared", "ok ok ok"),
        (POD[:1], "/home/jovyan", "ok ok ok"),
    ],
)
def test_doctor_sees_the_volume_under_the_sessions_the_history_and_the_saves(
    tmp_path, monkeypatch, mounts, folder, statuses
):
    (tmp_path / "mounts").write_text("\n".join(mounts))
    monkeypatch.setattr("eg_proxies.sessions.mounts.MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr("os.access", lambda path, _: Path(path).exists())  # whoever runs this may write there
    kernelspec(tmp_path / "kernels/one")
    places = {"EG_PERSISTENCE_ROOT": f"{folder}/sessions", "EG_PROXIES_HISTORY_PATH": f"{folder}/history.sqlite"}
    printed = cli("doctor", "--json", JUPYTER_PATH=tmp_path, **PERSISTS, **places).stdout
    found = {each["subject"]: each["status"] for each in json.loads(printed)}
    assert [found[each] for each in ("rollouts", "history", "saved variables")] == statuses.split()


@pytest.mark.parametrize(
    ("environ", "words"),
    [({}, "Sessions are not stored"), (WEBHOOK | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "no"}, "on_exit is off")],
)
def test_a_gateway_that_would_end_its_kernels_is_a_problem(environ, words):
    finding = examine_rollouts(GatewayConfig(Config(), environ))
    assert (finding.status, words in finding.detail) == ("problem", True)
