import asyncio
import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from eg_proxies.config.settings import Settings
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.model.errors import Refusal
from eg_proxies.sessions.record import KernelRecord
from eg_proxies.telemetry.metrics import Metrics

from ..builders import terminated
from ..fake_api import DOWN

pytestmark = pytest.mark.looptime

FORBIDDEN = ApiError(403, "forbidden")
NAMESPACE = path("namespaces", name="team")


@pytest.fixture
def lodging(api, tmp_path):
    services = SimpleNamespace(
        api=api,
        feed=Mock(),
        log=logging.getLogger(__name__),
        metrics=Metrics(),
        now=lambda: asyncio.get_running_loop().time(),
        site=SimpleNamespace(pod_templates=tmp_path),
        spawn=asyncio.ensure_future,
    )
    api.put(NAMESPACE, {"metadata": {"name": "team", "labels": {"kernel_id": "k1"}}})
    lodging = PodCleaner(services, "k1", KernelRecord(user="jo", namespace="team", owns_namespace=True), lambda: None)
    lodging.occupied = True
    return lodging


async def test_an_unexpected_error_confirms_nothing_and_the_deletion_goes_on(api, lodging, looptime, caplog):
    lodging.group.observe(api.put_pod(terminated(0), phase="Succeeded"))
    api.refuse = lambda method, where: KeyError("uid") if looptime < 60 else None
    with pytest.raises(Refusal, match=r"Pod jo-1 is not confirmed gone after 30 s \(unexpected KeyError\)"):
        await lodging.vacated(Settings())
    await lodging.dismantle(Settings(), with_claims=True)
    assert api.objects == {}
    assert caplog.messages == ["eg-proxies met an unexpected error, and tries again."]


async def test_a_teardown_that_broke_is_no_confirmation(api, lodging):
    lodging.group.observe(api.put_pod())
    lodging.script = SimpleNamespace(running=True, kill=AsyncMock(side_effect=PermissionError))
    with pytest.raises(PermissionError):
        await lodging.vacated(Settings())


async def test_refusals_from_a_restarting_api_server_leave_no_namespace(api, lodging, looptime):
    api.refuse = lambda method, where: DOWN if looptime < 20 else FORBIDDEN if looptime < 25 else None
    await lodging.dismantle(Settings(), with_claims=True)
    assert api.objects == {}


@pytest.mark.parametrize(("outage", "longest"), [(0, 0), (20, 45)])
async def test_without_rights_and_with_no_pod_at_stake_it_gives_up(api, lodging, looptime, caplog, outage, longest):
    api.refuse = lambda method, where: DOWN if looptime < outage else FORBIDDEN
    await lodging.dismantle(Settings(), with_claims=True)
    assert (list(api.objects), float(looptime) <= longest) == ([NAMESPACE], True)
    assert "could not clean up after kernel k1: forbidden" in caplog.text
