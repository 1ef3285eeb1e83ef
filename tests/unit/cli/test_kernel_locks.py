from types import SimpleNamespace

import pytest
from traitlets.config import Config

from eg_proxies.cli.kernel_locks import examine_locks
from eg_proxies.specs.gateway_config import GatewayConfig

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
