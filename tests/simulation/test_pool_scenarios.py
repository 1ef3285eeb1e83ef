"""Orders of events around the warm pool."""

from asyncio import ensure_future, gather, sleep

import pytest

from eg_proxies.model.errors import Refusal
from eg_proxies.sessions.record import State

from .scenarios import HOUR, opened, scenario
from .virtual_time import now
from .world import SHARED

MATCHING = {"save_variables": True}


def waiting(world):
    return [pod for pod in world.cluster.pods.values() if pod.is_waiting and pod.live and not pod.deleted]


def pod_of(world, kernel_id):
    [pod] = world.cluster.live[kernel_id]
    return pod


async def start(world, **settings):
    return await world.start(world.gateways[0], SHARED, **MATCHING | settings)


@scenario(pool=1)
async def test_a_restart_claims_nothing_until_the_old_pod_is_confirmed_gone(world):
    await sleep(5)
    kernel, _, old = await opened(world, **MATCHING)
    await sleep(5)
    [spare], old.stalled_until = waiting(world), now() + 100
    with pytest.raises(Refusal, match="not confirmed gone"):
        await world.restart(kernel)
    assert (waiting(world), spare.kernel.claims) == ([spare], [])
    await sleep(80)
    assert (kernel.shown_state, pod_of(world, old.kernel_id)) == (State.RUNNING, spare)


@scenario(pool=3)
async def test_a_pool_on_a_lost_node_costs_a_start_one_short_wait(world):
    await sleep(5)
    for pod in waiting(world):
        world.cluster.cut_off(pod, HOUR)
    began, kernel_id = now(), await start(world)
    assert (pod_of(world, kernel_id).waited, now() - began < 4) == (False, True)
    await sleep(120)
    assert [pod.kernel.cut_until for pod in waiting(world)] == [0, 0, 0]


@pytest.mark.parametrize("ends", ["waits", "is deleted"])
@scenario(pool=1)
async def test_a_patch_that_lands_after_its_timeout_gives_no_kernel_a_second_pod(world, ends):
    [gateway] = world.gateways
    await sleep(5)
    [spare], gateway.network.stalled_until, gateway.calm_since = waiting(world), now() + 20, now() + 40
    spare.stalled_until = now() + 25  # or its end would change its version first
    starting = ensure_future(start(world))
    await sleep(1)
    if ends == "is deleted":
        await world.delete(gateway.kernel("kernel-0"))
    await gather(starting, sleep(60))
    assert (spare.kernel_id, spare.live) == ("kernel-0", False)
    assert [pod.waited for pod in world.cluster.live["kernel-0"]] == [False] * (ends == "waits")


@scenario(pool=1)
async def test_a_change_of_status_that_the_watch_has_not_brought_costs_no_pod(world):
    await sleep(5)
    [spare] = waiting(world)
    world.cluster.objects[spare.where]["metadata"]["resourceVersion"] = "1000"
    world.cluster._version = 1000
    assert pod_of(world, await start(world)) is spare


@scenario(pool=2)
async def test_a_refill_gives_its_place_to_a_user_and_waits_behind_the_queue(world):
    world.pool["max_pending_launches"], world.cluster.quick_start = 1, 10
    await sleep(1)
    [refill] = waiting(world)
    kernels = await gather(*(start(world, max_pending_launches=1) for _ in range(3)))
    assert (all(kernels), refill.live, refill.kernel) == (True, False, None)
    await sleep(30)
    assert [pod.waited for pod in world.cluster.pods.values()] == [True, False, False, False, True, True]


@scenario(pool=4)
async def test_a_pool_whose_pods_are_refused_tries_one_at_a_time_and_ever_more_rarely(world):
    world.cluster.rejections = 1000
    await sleep(600)
    assert len(world.cluster.pods) <= 4 + 12
    world.cluster.rejections = 0
    await sleep(70)
    assert len(waiting(world)) == 4


@scenario(pool=30)
async def test_an_autoscaler_sees_the_whole_pool_wait_and_no_pod_is_dropped_before_its_node_comes(world):
    [gateway], world.cluster.full_until = world.gateways, now() + 240
    await sleep(1)
    asked = waiting(world)
    assert (len(asked), gateway.admission.pending) == (30, [])
    await sleep(225)
    assert await start(world)  # whose own wait for that node frees nothing, and so deletes nothing
    await sleep(10)
    assert (waiting(world), all(pod.kernel for pod in asked)) == (asked, True)


@scenario(pool=3)
async def test_a_pool_for_which_no_node_ever_comes_asks_again_only_rarely(world):
    world.cluster.full_until = now() + HOUR
    await sleep(HOUR)
    assert len(world.cluster.pods) <= 3 * 12
    await sleep(70)
    assert [pod.kernel is not None for pod in waiting(world)] == [True] * 3


@scenario(pool=2)
async def test_a_stream_of_claims_does_not_put_the_refill_off(world):
    world.pool["warm_pool"] = 30
    await sleep(60)
    before = len(world.cluster.pods)
    for _ in range(10):
        await gather(start(world), sleep(0.3))
    assert len(world.cluster.pods) > before


@scenario(pool=3)
async def test_pods_that_have_waited_an_hour_are_renewed_one_at_a_time(world):
    await sleep(HOUR - 10)
    first, fewest = set(waiting(world)), 3
    for _ in range(200):
        await sleep(0.5)
        fewest = min(fewest, sum(pod.kernel is not None for pod in waiting(world)))
    assert (len(first), first & set(waiting(world)), fewest) == (3, set(), 2)


@scenario(pool=2, replicas=2, persists=True)
async def test_a_gateway_that_stops_in_a_claim_takes_its_own_pool_and_no_other(world):
    await sleep(5)
    leaving, _ = world.gateways
    starting = ensure_future(start(world))
    await sleep(0.001)
    await leaving.registry.close()
    assert (await starting, sum(map(len, world.cluster.live.values())), len(waiting(world))) == (None, 2, 2)


@scenario(pool=1)
async def test_a_pod_whose_deletion_begins_while_it_is_held_is_not_claimed(world):
    await sleep(5)
    [spare] = waiting(world)
    spare.kernel.cut_until, starting = now() + 1, ensure_future(start(world))
    await sleep(0.5)
    world.cluster.evict(spare)
    assert (pod_of(world, await starting).waited, spare.is_waiting) == (False, True)


@scenario(pool=12)
async def test_a_full_quota_costs_the_pool_one_pod_for_each_cold_start(world):
    await sleep(20)
    world.cluster.most_pods, before = 12, set(waiting(world))
    kernels = await gather(*(world.start(world.gateways[0], SHARED) for _ in range(5)))
    assert (all(kernels), len(before & set(waiting(world)))) == (True, 7)


@scenario(pool=1)
async def test_a_waiting_pod_that_will_not_go_does_not_turn_a_refusal_into_a_timeout(world):
    await sleep(5)
    world.cluster.cut_off(waiting(world)[0], HOUR)
    world.cluster.most_pods, began = 1, now()
    assert (await world.start(world.gateways[0], SHARED), now() - began < 7) == (None, True)


@scenario(pool=4)
async def test_refills_that_are_stuck_in_a_pull_leave_users_their_places(world):
    world.pool["max_pending_launches"], world.cluster.quick_start = 4, 500
    await sleep(1)
    for pod in waiting(world):
        pod.stalled_until = now() + 500
    world.cluster.quick_start = 1
    assert await start(world, max_pending_launches=4)


@scenario(pool=2)
async def test_one_users_starts_that_queue_for_their_memory_hold_no_pod(world):
    await sleep(5)
    greedy = gather(*(start(world, max_memory_per_user="1Gi") for _ in range(4)))
    await sleep(0.2)
    assert pod_of(world, await start(world)).waited
    assert len(list(filter(None, await greedy))) == 1


@scenario(pool=2)
async def test_a_refill_that_a_quota_refuses_does_not_wait_to_take_the_next_room(world):
    await sleep(5)
    world.cluster.most_pods = 2
    kernel_id = await start(world)
    await sleep(1)
    await world.delete(world.gateways[0].kernel(kernel_id))
    await sleep(2)
    assert len(waiting(world)) == 1
    await sleep(5)
    assert len(waiting(world)) == 2


@scenario(pool=4)
async def test_an_open_breaker_holds_refills_back_and_a_trial_closes_it(world):
    [gateway], world.cluster.lacks_image = world.gateways, True
    await sleep(25)  # past two back-offs, and within the breaker's cooldown
    assert (len(world.cluster.pods), gateway.gauge("eg_proxies_open_breakers")) == (4, 1)
    world.cluster.lacks_image = False
    await sleep(30)
    assert (len(waiting(world)), gateway.gauge("eg_proxies_open_breakers")) == (4, 0)
