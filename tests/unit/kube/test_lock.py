import asyncio
import uuid

import pytest

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.lock import ConfigMapLock, Held, Holder
from eg_proxies.kube.retries import persistently
from eg_proxies.manifests.ownership import GatewayIdentity

from ..fake_api import DOWN

pytestmark = pytest.mark.looptime
NOW = 1000


class Attempt:
    """One replica's attempt to take the lock."""

    def __init__(self, api, address):
        self._lock = ConfigMapLock(api, "k1", "gateway", "site")
        self._identity = GatewayIdentity("instance", address, "", True)
        self._holder = Holder(uuid.uuid4().hex, address, "", NOW + 600)

    async def take(self):
        return await self._lock.take(self._holder, NOW, self._identity)

    async def renew(self):
        await self._lock.renew(self._holder)

    async def release(self):
        await self._lock.release({self._holder.token})


def expire(api):
    [held] = api.objects.values()
    held["data"]["expires"] = str(float(held["data"]["expires"]) - 601)


def holders(api):
    return [(where.split("/")[4], item["data"]["address"]) for where, item in api.objects.items()]


async def test_replicas_take_turns(api):
    api.latency = 0.01
    turns = []

    async def replica(address):
        mine = Attempt(api, address)
        await persistently()(mine.take)
        turns.append(address)
        await asyncio.sleep(5)
        turns.append(address)
        await mine.release()

    await asyncio.gather(*map(replica, "abc"))
    assert turns[::2] == turns[1::2]
    assert (sorted(turns[::2]), api.objects) == (["a", "b", "c"], {})


async def test_the_refusal_names_the_holder_and_the_loser_releases_nothing(api):
    await Attempt(api, "a:8888").take()
    loser = Attempt(api, "b:8888")
    with pytest.raises(Held, match="a:8888"):
        await loser.take()
    await loser.release()
    assert holders(api) == [("gateway", "a:8888")]


@pytest.mark.parametrize("address", ["a", "b"], ids=["expired", "its holder was replaced"])
async def test_a_stale_lock_is_broken_and_its_holder_cannot_release_the_next(api, address):
    stale = Attempt(api, address)
    await stale.take()
    if address == "a":
        expire(api)
    await asyncio.wait_for(persistently()(Attempt(api, "b").take), 5)
    await stale.release()
    assert holders(api) == [("gateway", "b")]


async def test_a_lock_whose_reply_was_lost_is_recognised(api):
    api.lost_replies = 1
    mine = Attempt(api, "a")
    await persistently()(mine.take)
    assert (holders(api), api.graces) == ([("gateway", "a")], [])


async def test_a_lock_that_expired_before_its_reply_came_is_not_held(api):
    api.lost_replies = 1
    mine = Attempt(api, "a")
    with pytest.raises(ApiError):
        await mine.take()
    expire(api)
    with pytest.raises(Held):
        await mine.take()


async def test_a_renewed_lock_outlasts_its_first_expiry_and_is_released_whole(api):
    mine = Attempt(api, "a")
    await mine.take()
    expire(api)
    await mine.renew()
    for _ in range(2):
        with pytest.raises(Held, match="at a"):
            await Attempt(api, "b").take()
    await mine.release()
    assert api.objects == {}


async def test_a_lock_that_is_refused_is_taken_nowhere_else(api):
    api.refuse = lambda method, where: DOWN
    with pytest.raises(ApiError):
        await Attempt(api, "a").take()
    api.refuse = lambda method, where: ApiError(403, "forbidden") if "/gateway/" in where else None
    assert (await Attempt(api, "a").take(), api.objects) == (None, {})
