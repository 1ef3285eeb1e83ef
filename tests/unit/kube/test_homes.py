"""The one case in which a claim is deleted: it is just as we made it, for settings that were wrong, and is empty."""

import pytest

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.homes import ensure_home
from eg_proxies.kube.paths import path
from eg_proxies.manifests.homes import Home

WRONG, MENDED = (Home("jo", 2**30, name, "ReadWriteOnce", "/home/jo") for name in ("fsat", "fast"))
WHERE = path("persistentvolumeclaims", "team", WRONG.claim_name)


async def test_a_claim_that_never_got_a_volume_is_asked_for_again(api):
    api.put(WHERE, WRONG.claim())
    with pytest.raises(ApiError) as caught:
        await ensure_home(api, "team", MENDED)
    assert caught.value.retryable
    await ensure_home(api, "team", MENDED)
    assert api.objects[WHERE]["spec"]["storageClassName"] == "fast"


@pytest.mark.parametrize(
    "change",
    [
        {"volumeName": "pv-1"},
        {"dataSource": {"kind": "VolumeSnapshot", "name": "monday"}},
        {"dataSourceRef": {"kind": "VolumeSnapshot", "name": "monday"}},
        {"selector": {"matchLabels": {"restored": "jo"}}},
        {"storageClassName": "another"},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_a_claim_that_may_have_files_is_never_deleted(api, change):
    claim = WRONG.claim()
    stored = api.put(WHERE, claim | {"spec": claim["spec"] | change})
    assert (await ensure_home(api, "team", MENDED)).uid == stored["metadata"]["uid"]
    assert api.calls == [("GET", WHERE)]
