"""Karpenter terminates a node: after a spot notice, which no kernel may sit out, or by choice, when none need move."""

from asyncio import ensure_future, gather, sleep

import pytest

from eg_proxies.kube.paths import path
from eg_proxies.manifests.autoscalers import DO_NOT_DISRUPT
from eg_proxies.model.notice import Code

from .random_run import SITES, RandomRun
from .scenarios import HOUR, opened, scenario
from .virtual_time import now
from .world import SHARED, run

SAVING = {"save_variables": True}
DAY = 24 * HOUR


def pod_of(world, kernel):
    [pod] = world.cluster.live[kernel.options.kernel_id]
    return pod


def is_protected(world, pod):
    return DO_NOT_DISRUPT in world.cluster.objects[pod.where]["metadata"]["annotations"]


async def assert_moved_whole(world, notebook, old):
    cell = notebook.run()
    await sleep(200)
    new = pod_of(world, notebook.kernel)
    assert (cell.replies, cell.pods, old.endings) == (["ok"], [new.name], ["evicted"])
    assert new.kernel.variables[:-1] == old.kernel.variables


@pytest.mark.parametrize("may_watch", [True, False])
@scenario()
async def test_a_save_gets_most_of_the_notice_with_or_without_the_right_to_watch_nodes(world, may_watch):
    world.cluster.may_watch_nodes = may_watch
    _, notebook, pod = await opened(world, **SAVING)
    assert is_protected(world, pod) is may_watch
    pod.kernel.transfer_time, running = 100, notebook.run("1000")
    await sleep(1)
    world.cluster.terminate_node()
    await sleep(115)
    assert (pod.live, Code.INTERRUPTING in running.codes) == (False, True)
    await assert_moved_whole(world, notebook, pod)


@pytest.mark.parametrize(
    "how",
    [
        {"reason": "Drifted"},
        {"reason": "Underutilized"},
        {"age": 30 * DAY},
        {"age": HOUR, "expire_after": "45m"},
        {"capacity": "on-demand"},
    ],
)
@scenario()
async def test_a_node_that_karpenter_chose_to_replace_waits_for_the_cell(world, how):
    kernel, notebook, pod = await opened(world, **SAVING)
    cell = notebook.run("1000")
    world.cluster.terminate_node(notice=None, **how)
    await sleep(1100)
    assert (cell.replies, cell.codes, pod_of(world, kernel)) == (["ok"], [], pod)


@pytest.mark.parametrize("may_watch", [True, False])
@scenario()
async def test_a_kernel_that_cannot_save_has_all_of_the_notice_for_its_cell(world, may_watch):
    world.cluster.may_watch_nodes = may_watch
    _, notebook, pod = await opened(world, save_variables=False)
    cell = notebook.run("100")
    world.cluster.terminate_node()
    await sleep(110)
    assert (cell.replies, pod.live) == (["ok"], True)


@pytest.mark.parametrize("claim", ["never expires", "is missing"])
@scenario()
async def test_a_node_whose_claim_shows_no_plan_has_had_a_notice(world, claim):
    _, notebook, pod = await opened(world, **SAVING)
    world.cluster.terminate_node(age=100 * DAY, expire_after="Never" if claim == "never expires" else "1h")
    if claim == "is missing":
        world.cluster.remove(path("nodeclaims", name="of-node"))
    await sleep(10)
    await assert_moved_whole(world, notebook, pod)


@scenario(persists=True)
async def test_a_gateway_that_starts_during_the_notice_saves_the_kernel(world):
    _, notebook, pod = await opened(world, **SAVING)
    rolling = ensure_future(world.roll(world.gateways[0], down=40))
    await sleep(5)
    world.cluster.terminate_node()
    await gather(rolling, sleep(60))
    await assert_moved_whole(world, notebook, pod)


@scenario(persists=True)
async def test_a_node_that_has_outlived_any_notice_gives_no_hurried_save(world):
    _, notebook, pod = await opened(world, **SAVING)
    rolling = ensure_future(world.roll(world.gateways[0], down=200))
    await sleep(5)
    world.cluster.terminate_node(notice=None)
    await gather(rolling, sleep(300))
    assert pod_of(world, notebook.kernel) is pod


@scenario()
async def test_a_notice_during_an_outage_of_the_api_is_acted_on_afterwards(world):
    [gateway], (_, notebook, pod) = world.gateways, await opened(world, **SAVING)
    gateway.network.cut_until = gateway.calm_since = now() + 50
    world.cluster.terminate_node()
    await sleep(110)
    await assert_moved_whole(world, notebook, pod)


@scenario(replicas=2, persists=True)
async def test_two_replicas_that_hear_one_notice_move_the_kernel_once(world):
    kernel, notebook, pod = await opened(world, **SAVING)
    world.open(world.gateways[1], kernel.options.kernel_id)
    await sleep(5)
    world.cluster.terminate_node()
    await sleep(30)
    await assert_moved_whole(world, notebook, pod)
    assert len(world.cluster.pods) == 2


@scenario()
async def test_a_notice_during_a_sleep_or_a_start_costs_neither(world):
    _, notebook, pod = await opened(world, **SAVING)
    pod.kernel.transfer_time, world.cluster.quick_start = 20, 10
    notebook.run("%kernel sleep")
    starting = ensure_future(world.start(world.gateways[0], SHARED, **SAVING))
    await sleep(5)
    world.cluster.terminate_node()
    [started] = world.cluster.live[await starting]
    await sleep(60)
    await assert_moved_whole(world, notebook, pod)
    assert started.live


@scenario()
async def test_a_new_node_of_the_same_name_has_had_no_notice(world):
    await opened(world, **SAVING)
    world.cluster.terminate_node(notice=20)
    await sleep(30)
    world.cluster.node = "node"
    kernel, _, pod = await opened(world, **SAVING)
    await sleep(200)
    assert pod_of(world, kernel) is pod


@scenario(pool=1)
async def test_a_role_that_is_added_later_protects_the_next_pods_even_from_a_pool(world):
    world.cluster.may_watch_nodes, pods = False, []
    for _ in range(3):
        await sleep(70)
        pods.append((await opened(world, **SAVING))[2])
        world.cluster.may_watch_nodes = True
    assert [pod.waited for pod in pods] == [True] * 3
    assert (is_protected(world, pods[0]), is_protected(world, pods[2])) == (False, True)


class RunOnSpotNodes(RandomRun):
    def evict(self):
        self.cluster.terminate_node()
        return "every pod of a spot node"


@pytest.mark.parametrize("seed", range(len(SITES)))
def test_the_rules_hold_in_random_runs_on_spot_nodes(seed):
    world = run(lambda world: RunOnSpotNodes(world).run(), seed, pool=2 * (seed % 2), **SITES[seed])
    assert any("spot node" in record.message for record in world.history)
