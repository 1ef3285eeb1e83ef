"""Nodes that take minutes to come, nodes that go without a word, and a slow API server."""

from asyncio import ensure_future, sleep

import pytest

from eg_proxies.model.errors import Refusal
from eg_proxies.sessions.record import State

from .scenarios import HOUR, SLEEPY, banners, opened, rows, scenario
from .virtual_time import now
from .world import SHARED

REPLICAS = {"replicas": 2, "persists": True}


async def asleep(world, **settings):
    kernel, notebook, _ = await opened(world, **SLEEPY, **settings)
    await sleep(HOUR + 5)
    assert kernel.shown_state is State.SUSPENDED
    notebook.messages.clear()
    return kernel, notebook


def progress(notebook):
    return [text for text in banners(notebook) if "Interrupt the kernel" in text]


def pods_of(world, kernel):
    return [pod for pod in world.cluster.pods.values() if pod.kernel_id == kernel.options.kernel_id]


# A wake that waits


@scenario()
async def test_one_line_follows_a_wake_from_the_queue_to_its_pod(world):
    kernel, notebook = await asleep(world, max_pending_launches=1)
    world.cluster.full_until, world.cluster.quick_start = now() + 240, 120
    ahead = ensure_future(world.start(world.gateways[0], SHARED))
    await sleep(1)
    cell = notebook.run()
    await sleep(400)
    assert (await ahead, cell.replies, len(pods_of(world, kernel))) == (None, ["ok"], 2)
    assert [text.removesuffix(". Interrupt the kernel to stop waiting.") for text in progress(notebook)] == [
        "Queued for a start, behind 1 other kernel",
        "Waiting for a node: 0/1 nodes are available: 1 Insufficient memory",
        "Pulling the image kernel:1, or attaching volumes, on node node",
    ]
    lines = [each for each in notebook.messages if each.kind.endswith("display_data") and each.parent_id == cell.id]
    assert [each.kind for each in lines] == ["display_data"] + ["update_display_data"] * 3
    assert (len({each.field("transient")["display_id"] for each in lines}), lines[-1].field("data")) == (1, {})


@scenario()
async def test_the_line_names_an_api_server_that_does_not_answer(world):
    _, notebook = await asleep(world)
    world.gateways[0].network.cut_until = now() + 100
    cell = notebook.run()
    await sleep(200)
    assert (cell.replies, progress(notebook)[1][:37]) == (["ok"], "Waiting for the Kubernetes API server")


@scenario()
async def test_a_quick_wake_shows_no_line(world):
    _, notebook = await asleep(world)
    cell = notebook.run()
    await sleep(10)
    assert (cell.replies, progress(notebook)) == (["ok"], [])


@pytest.mark.parametrize(
    ("settings", "launch_timeout", "seconds", "words"),
    [
        ({}, "5", 600, "10 min"),
        ({}, "1800", 1800, "30 min"),
        ({"wake_timeout": "10m"}, "1800", 600, "10 min"),
        ({"wake_timeout": 20}, "40", 20, "20 s"),
    ],
)
@scenario()
async def test_a_wake_has_a_timeout_of_its_own(world, settings, launch_timeout, seconds, words):
    kernel, notebook = await asleep(world, **settings)
    world.specs[kernel.options.kernel_id][1]["KERNEL_LAUNCH_TIMEOUT"] = launch_timeout
    world.cluster.full_until = now() + HOUR
    cell = notebook.run()
    await sleep(seconds - 1)
    assert cell.replies == []
    await sleep(3)
    assert (cell.replies, world.cluster.live[kernel.options.kernel_id]) == (["error"], [])
    assert "Insufficient memory" in cell.notices[0]
    assert f"timed out after {words}" in cell.notices[0]


@pytest.mark.parametrize("settings", [{}, {"wake_timeout": "never"}])
@scenario()
async def test_a_recovery_waits_for_a_node_too(world, settings):
    kernel, _, pod = await opened(world, **settings)
    world.cluster.full_until = now() + (10 * HOUR if settings else 500)
    world.cluster.evict(pod)
    await sleep(world.cluster.full_until - now() + 5)
    assert (kernel.shown_state, len(pods_of(world, kernel))) == (State.RUNNING, 2)


@pytest.mark.parametrize("after", [0, 0.015, 0.5, 100])
@scenario(persists=True)
async def test_an_interrupt_cancels_the_wait_and_gives_the_pod_back(world, after):
    kernel, notebook = await asleep(world)
    since, world.cluster.full_until = kernel.record.since, now() + 200
    cells = notebook.run(), notebook.run()
    await sleep(after)
    await kernel.interrupt(2)
    await sleep(5)
    assert [cell.replies for cell in cells] == [["error"], ["aborted"]]
    assert (kernel.shown_state, kernel.record.since, kernel.reason) == (State.SUSPENDED, since, "")
    assert world.cluster.live[kernel.options.kernel_id] == []
    cell = notebook.run()
    await sleep(210)
    assert (cell.replies, "idle for 1 h" in cell.notices[0]) == (["ok"], True)


@scenario()
async def test_a_wake_waits_for_a_cancelled_pod_whose_pull_holds_it(world):
    kernel, notebook = await asleep(world)
    world.cluster.quick_start = 200
    notebook.run()
    await sleep(10)
    pods_of(world, kernel)[-1].stalled_until, world.cluster.quick_start = now() + 190, 1
    await kernel.interrupt(2)
    cell = notebook.run()
    await sleep(200)
    assert cell.replies == ["ok"]
    assert progress(notebook)[1].startswith("Waiting for node node to remove the kernel's last pod")


@scenario()
async def test_the_restart_button_does_not_wait_behind_a_wake(world):
    kernel, notebook = await asleep(world)
    world.cluster.full_until = now() + 300
    notebook.run()
    await sleep(10)
    began = now()
    with pytest.raises(Refusal, match="timed out after 40 s"):
        await world.restart(kernel)
    assert now() - began < 42


@pytest.mark.parametrize("configmaps", [True, False])
def test_a_long_wake_keeps_its_lock_and_the_other_replica_shows_its_progress(configmaps):
    @scenario(**REPLICAS, configmaps=configmaps)
    async def story(world):
        kernel, notebook = await asleep(world)
        other = world.open(world.gateways[1], kernel.options.kernel_id)
        world.cluster.full_until = now() + 500
        cells = [notebook.run()]
        await sleep(5)
        cells.append(other.run())
        await sleep(550)
        assert ([cell.replies for cell in cells], len(pods_of(world, kernel))) == ([["ok"], ["ok"]], 2)
        assert any(text.startswith("Waiting for a node") for text in progress(other))

    story()


@scenario(**REPLICAS)
async def test_a_wake_that_cannot_renew_its_lock_ends_before_the_lock_does(world):
    kernel, notebook = await asleep(world)
    other = world.open(world.gateways[1], kernel.options.kernel_id)
    world.cluster.full_until = now() + 300
    first = notebook.run()
    await sleep(5)
    world.gateways[0].store.failing_until = now() + 400
    world.gateways[0].troubled_until(now() + 420)
    second = other.run()
    await sleep(450)
    assert (first.replies, "session cannot be checked" in first.notices[0], second.replies) == (["error"], True, ["ok"])


# A pod that its node does not start


@scenario()
async def test_a_pod_that_a_kubelet_rejects_is_tried_again(world):
    world.cluster.rejections = 3
    kernel, _, _ = await opened(world)
    assert [record.message for record in world.history] == [
        "Node node rejected the pod: Node didn't have enough resource: memory."
    ] * 3
    world.cluster.rejections = 100
    began = now()
    with pytest.raises(Refusal, match=r"rejected the pod.*No time was left"):
        await world.restart(kernel)
    assert (now() - began < 42, 100 - world.cluster.rejections) == (True, 7)


@scenario()
async def test_a_wake_outlasts_the_loss_of_the_node_that_was_starting_its_pod(world):
    kernel, notebook = await asleep(world)
    world.cluster.quick_start = 100
    cell = notebook.run()
    await sleep(50)
    world.cluster.give_up(pods_of(world, kernel)[-1])
    await sleep(110)
    assert (cell.replies, [record.cause for record in world.history]) == (["ok"], ["culled", "node_lost", "woken"])


@scenario()
async def test_a_restart_keeps_to_its_timeout_while_a_lost_starting_pod_is_removed(world):
    kernel, _, _ = await opened(world)
    world.cluster.quick_start = 100
    restart, began = ensure_future(world.restart(kernel)), now()
    await sleep(8)
    pods_of(world, kernel)[-1].stalled_until = now() + 300
    world.cluster.evict(pods_of(world, kernel)[-1])
    with pytest.raises(Refusal, match="That pod is not confirmed gone"):
        await restart
    assert now() - began < 42


@pytest.mark.parametrize(("pull", "ran", "blames"), [(38, "only 2.1 s", False), (1, "39 s", True)])
@scenario()
async def test_a_timeout_blames_the_network_only_if_the_container_has_run_for_long(world, pull, ran, blames):
    kernel, _, _ = await opened(world)
    world.cluster.callbacks[world.gateways[0].address], world.cluster.quick_start = lambda *_: None, pull - 0.1
    with pytest.raises(Refusal, match=f"has run for {ran}, but never called back to replica-0") as caught:
        await world.restart(kernel)
    assert ("network policy" in str(caught.value)) == blames


# A lost node


@pytest.mark.parametrize("running", [True, False])
@scenario()
async def test_a_kernel_that_is_cut_off_says_so_within_a_minute_and_carries_on(world, running):
    kernel, notebook, pod = await opened(world)
    first = notebook.run("100" if running else "0")
    await sleep(1)
    world.cluster.cut_off(pod, 200)
    await sleep(60)
    [line] = banners(notebook)
    assert line.startswith("This kernel cannot be reached: its pod on node node has not answered since 03:04 UTC")
    assert [row["reason"] for row in rows(world.gateways[0])] == [line]
    second = notebook.run()
    await sleep(5)
    assert banners(notebook)[-1] == line
    await sleep(150)
    assert (first.replies, second.replies, second.pods, second.notices) == (["ok"], ["ok"], [pod.name], [])
    assert (banners(notebook)[-1], kernel.reason, world.history) == ("", "", [])


@scenario()
async def test_what_no_person_can_see_does_not_hide_that_a_kernel_is_cut_off(world):
    _, notebook, pod = await opened(world)
    world.cluster.cut_off(pod, 100)
    notebook.run(silent=True)
    await sleep(60)
    notebook.send("complete_request")
    await sleep(5)
    assert [text[:29] for text in banners(notebook)] == ["This kernel cannot be reached"]


@scenario()
async def test_a_cell_for_a_kernel_that_is_cut_off_can_be_interrupted(world):
    kernel, notebook, pod = await opened(world)
    world.cluster.cut_off(pod, 100)
    await sleep(60)
    cell = notebook.run()
    await kernel.interrupt(2)
    await sleep(60)
    assert (cell.replies, cell.pods, kernel.reason) == (["error"], [], "")


@pytest.mark.parametrize("seconds", [0, 10])
@scenario()
async def test_a_long_silent_cell_and_a_short_cut_raise_no_alarm(world, seconds):
    _, notebook, pod = await opened(world)
    cell = notebook.run("600")
    await sleep(100)
    world.cluster.cut_off(pod, seconds)
    await sleep(510)
    assert (cell.replies, banners(notebook)) == (["ok"], [])


@scenario()
async def test_a_kernel_whose_open_connections_work_is_reachable(world):
    async def blocked():
        raise TimeoutError

    kernel, notebook, _ = await opened(world)
    world.gateways[0].transports[-1].probe = blocked
    await sleep(600)
    assert (banners(notebook), kernel.reason) == ([], "")


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("site", [{}, REPLICAS], ids=["alone", "after its gateway was replaced"])
def test_a_kernel_recovers_when_its_pod_is_given_up_though_a_restart_had_timed_out(site, watched):
    @scenario(**site)
    async def story(world):
        kernel, notebook, pod = await opened(world)
        world.cluster.cut_off(pod, HOUR)
        with pytest.raises(Refusal, match="not confirmed gone"):
            await world.restart(kernel)
        cell = notebook.run()
        await sleep(40)
        assert "starts by itself once that pod has gone" in cell.notices[0]
        notebook.run()
        await sleep(5)
        await kernel.interrupt(2)
        await sleep(5)
        if site:
            notebook = world.open(world.replace(world.gateways[0]), kernel.options.kernel_id)
        if not watched:
            notebook.close()
        await sleep(300)
        assert pods_of(world, kernel) == [pod]
        world.cluster.give_up(pod)
        await sleep(5)
        assert (notebook.kernel.shown_state, notebook.kernel.reason) == (
            State.RUNNING if watched else State.SUSPENDED,
            "",
        )

    story()


# A slow API server


@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("slow", [{"latency": 10}, {"webhook": 8}], ids=["each reply", "each DELETE"])
def test_everything_works_with_a_slow_api_server(slow, persists):
    @scenario(persists=persists)
    async def story(world):
        [gateway] = world.gateways
        vars(gateway.network).update(slow)
        gateway.troubled_until(now() + 2 * HOUR)
        await sleep(60)
        notebook = world.open(gateway, await world.start(gateway, **SLEEPY | {"cull_idle_timeout": 600}))
        await world.restart(kernel := notebook.kernel)
        world.cluster.run_out_of_memory(pods_of(world, kernel)[-1])
        await sleep(900)
        cell = notebook.run()
        await sleep(120)
        await world.delete(kernel)
        await sleep(300)
        causes = [record.cause for record in world.history]
        assert causes == ["restarted", "oom_killed", "culled", "woken", "shutdown"]
        assert (cell.replies, world.leftovers()) == (["ok"], [])
        assert [line for line in world.log.lines if "stuck" in line] == []

    story()
