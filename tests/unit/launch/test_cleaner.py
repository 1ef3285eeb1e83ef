import asyncio
import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from eg_proxies.config.settings import KernelSettings
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.footprint import Footprint
from eg_proxies.manifests.names import INSTALLATION_LABEL, LAUNCH_ANNOTATION
from eg_proxies.model.tasks import Tasks
from eg_proxies.telemetry.metrics import Metrics

from ..builders import raw_pod, terminated
from ..fake_api import DOWN

pytestmark = pytest.mark.looptime

FORBIDDEN = ApiError(403, "forbidden")
NAMESPACE = path("namespaces", name="team")
EVERYTHING = {"owns_namespace": True, "with_claims": True, "again": False}


@pytest.fixture
async def kernel(api):
    log, pods = logging.getLogger(__name__), PodCache(api, "team", "k1", lambda: None)
    kernel = SimpleNamespace(pods=pods, exclusive=True)
    tasks = Tasks(log)
    kernel.cleaner = PodCleaner(log, tasks, Metrics(), pods, KernelSettings, lambda: kernel.exclusive, lambda: None)
    kernel.cleaner.track(Footprint("jo-1", may_have_pods=True))
    api.put(NAMESPACE, {"metadata": {"name": "team", "labels": {"kernel_id": "k1"}}})
    yield kernel
    tasks.cancel()


def secret(api, made_for):
    labels = {"kernel_id": "k1", INSTALLATION_LABEL: "site"}
    metadata = {"name": made_for, "labels": labels, "annotations": {LAUNCH_ANNOTATION: made_for}}
    api.put(path("secrets", "team", made_for), {"metadata": metadata})


@pytest.mark.logs_unexpected_error("deleting, and tries again")
async def test_an_unexpected_error_confirms_nothing_and_the_deletion_goes_on(api, kernel, looptime, caplog):
    kernel.pods.observe(api.put_pod(terminated(0), phase="Succeeded"))
    api.refuse = lambda method, where: KeyError("uid") if looptime < 60 else None
    assert not await kernel.cleaner.wait(31)
    assert kernel.cleaner.stuck_reason == "Pod jo-1 is not confirmed gone after 30 s (unexpected KeyError)."
    await kernel.cleaner.delete_all(**EVERYTHING)
    assert (api.objects, kernel.cleaner.stuck_pods) == ({}, [])
    assert caplog.text.count("unexpected error") == 1


async def test_a_node_is_named_only_once_the_grace_period_of_an_eviction_is_over(api, kernel):
    evicted = raw_pod(deleting=True, node="the-node")
    evicted["metadata"]["deletionGracePeriodSeconds"] = 60
    kernel.pods.observe(api.put(path("pods", "team", "jo-1"), evicted))
    assert not await kernel.cleaner.wait(31)
    assert "the-node" not in f"{kernel.cleaner.not_confirmed()} {kernel.cleaner.stuck_reason}"
    assert not await kernel.cleaner.wait(40)
    assert "the-node" in kernel.cleaner.stuck_reason


@pytest.mark.logs_unexpected_error("background task")
async def test_a_cleanup_that_broke_is_no_confirmation(api, kernel):
    kernel.pods.observe(api.put_pod())
    kernel.cleaner.footprint.script = SimpleNamespace(running=True, kill=AsyncMock(side_effect=PermissionError))
    with pytest.raises(PermissionError):
        await kernel.cleaner.wait(30)


async def test_a_cleanup_that_outlasts_the_lock_spares_what_another_replica_has_made(api, kernel):
    kernel.cleaner.footprint.has_companions = True
    kernel.pods.observe(api.put_pod())
    secret(api, "jo-1")
    api.refuse = lambda method, where: DOWN
    assert not await kernel.cleaner.wait(30)

    kernel.exclusive = False
    api.remove_pod()
    api.put_pod(name="jo-2")
    secret(api, "jo-2")
    api.refuse = lambda method, where: None
    await asyncio.wait_for(kernel.cleaner.delete_pods(), 30)
    assert set(api.objects) == {NAMESPACE, path("pods", "team", "jo-2"), path("secrets", "team", "jo-2")}
    assert "deletionTimestamp" not in api.objects[path("pods", "team", "jo-2")]["metadata"]


async def test_refusals_from_a_restarting_api_server_leave_no_namespace(api, kernel, looptime):
    api.refuse = lambda method, where: DOWN if looptime < 20 else FORBIDDEN if looptime < 25 else None
    await kernel.cleaner.delete_all(**EVERYTHING)
    assert api.objects == {}


@pytest.mark.parametrize(("outage", "longest"), [(0, 0), (20, 45)])
async def test_without_rights_and_with_no_pod_left_it_gives_up(api, kernel, looptime, caplog, outage, longest):
    api.refuse = lambda method, where: DOWN if looptime < outage else FORBIDDEN
    await kernel.cleaner.delete_all(**EVERYTHING)
    assert (list(api.objects), float(looptime) <= longest) == ([NAMESPACE], True)
    assert "could not clean up after kernel k1: forbidden" in caplog.text
