"""A pod that is well is given up only when nothing is lost, whatever asks for it and whatever fails meanwhile."""

from asyncio import ensure_future, gather, sleep

import pytest

from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Code
from eg_proxies.model.variables import Shortfall
from eg_proxies.runtime.listing import UNSAVED, Listing
from eg_proxies.saves.file_format import DAMAGED
from eg_proxies.saves.stores import rescue_name
from eg_proxies.sessions.record import State, our_part

from .fake_saves import Value
from .scenarios import HOUR, SLEEPY, opened, rows, scenario
from .virtual_time import later, now
from .world import code_of

GIB = 2**30
OUTCOMES = "partial", "failed"
TRUE_REPLIES = ["ok", "error", "aborted"]


def pod_of(world, kernel):
    [pod] = world.cluster.live[kernel.options.kernel_id]
    return pod


async def ran(notebook, code="0", seconds=30):
    cell = notebook.run(code)
    await sleep(seconds)
    return cell


def kept_awake(gateway):
    [family] = [each for each in gateway._gauges.collect() if each.name == "eg_proxies_kernels_kept_awake"]
    return {sample.labels["reason"]: sample.value for sample in family.samples if sample.value}


def fall_short(world, pod, fault, seconds):
    """Returns what the save lacks."""
    gateway, pod.kernel.save_size = world.gateways[0], 10**6
    target, name, broken, shortfall = {
        "store down": (gateway.save_store, "failing_until", now() + seconds, Shortfall.STORE),
        "store frozen": (gateway.save_store, "stalled_until", now() + seconds, Shortfall.STORE),
        "store full": (world, "save_capacity", 10**5, Shortfall.ROOM),
        "store slow": (world, "save_bandwidth", 1000, None),
        "kernel slow": (pod.kernel, "transfer_time", 1000, None),
        "no memory": (pod.kernel, "values", {"frame": Value(memory_to_save=2 * GIB)}, Shortfall.MEMORY),
    }[fault]
    later(seconds, setattr, target, name, getattr(target, name))
    setattr(target, name, broken)
    world.cluster.may_resize = False
    return shortfall


FAULTS = ["store down", "store frozen", "store full", "store slow", "kernel slow", "no memory"]


@pytest.mark.parametrize("fault", FAULTS)
@scenario(replicas=2, persists=True)
async def test_an_idle_kernel_says_why_it_is_awake_and_sleeps_once_the_fault_has_passed(world, fault):
    kernel, notebook, pod = await opened(world, **SLEEPY)
    shortfall = fall_short(world, pod, fault, 3 * HOUR)
    await sleep(2.5 * HOUR)
    while kernel.shown_state is not State.RUNNING:  # noqa: ASYNC110
        await sleep(1)
    await sleep(2)
    gateway, other = world.gateways
    [own], ([stored], _) = rows(gateway), await Listing(now, other.registry, other.store).rows()
    assert (pod.live, own["kept_by"], stored["kept_by"], stored["reason"]) == (True, UNSAVED, UNSAVED, own["reason"])
    assert [code_of(each) for each in notebook.messages if code_of(each)][-1] is Code.KEPT_AWAKE
    assert list(kept_awake(gateway).values()) == [1] and (not shortfall or kept_awake(gateway) == {shortfall: 1})
    tries = [
        gateway.metrics.registry.get_sample_value("eg_proxies_saves_total", {"outcome": each}) for each in OUTCOMES
    ]
    assert 5 < sum(tries) < 20  # it backs off
    await sleep(HOUR)
    assert (kernel.shown_state, kept_awake(gateway)) == (State.SUSPENDED, {})
    cell = await ran(notebook)
    assert (cell.replies, cell.codes, pod_of(world, kernel).kernel.save_size) == (["ok"], [Code.STATE_KEPT], 10**6)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("request_", ["%kernel sleep", "%kernel memory 1500Mi", "suspend"])
@scenario()
async def test_a_request_that_would_lose_something_gets_an_error_and_the_pod_is_kept(world, fault, request_):
    kernel, notebook, pod = await opened(world)
    fall_short(world, pod, fault, 2000)
    if request_ == "suspend":
        with pytest.raises(Refusal) as refused:
            await kernel.suspend("", force=False)
        assert refused.value.status == 500
    else:
        asked = await ran(notebook, request_, 500)
        assert (asked.replies, asked.codes[-1] in (Code.KEPT_AWAKE, Code.LIMIT_WAITS)) == (["error"], True)
    cell = await ran(notebook, seconds=2100)
    assert (cell.replies, cell.codes, cell.pods, world.saves) == (["ok"], [], [pod.name], {})


@pytest.mark.parametrize("how", ["max_age", "max_unsaved_idle", "%kernel sleep force", "suspend", "drain"])
@scenario()
async def test_what_goes_ahead_at_a_loss_saves_what_it_can_and_stops_a_page_that_has_not_heard(world, how):
    settings = {"max_age": {"max_age": HOUR}, "max_unsaved_idle": SLEEPY | {"max_unsaved_idle": 600}}.get(how, {})
    kernel, notebook, pod = await opened(world, **settings)
    console = world.open(world.gateways[0], kernel.options.kernel_id)
    pod.kernel.values = {"small": Value(1000), "large": Value(10**6)}
    world.save_capacity = 10**5
    world.excuse(kernel)
    if how == "suspend":
        await kernel.suspend("", force=True)
    elif how == "drain":
        world.cluster.evict(pod)
    elif how.startswith("%"):
        console.run(how)
    await sleep(HOUR + 590 if how == "max_unsaved_idle" else 0)
    assert pod.live or how != "max_unsaved_idle"
    await sleep(HOUR + 20 if how == "max_age" else 20)
    assert not pod.live
    stopped, cell = await ran(notebook), await ran(notebook)
    assert (stopped.replies, stopped.codes, stopped.pods) == (["error"], [Code.STATE_LOST], [])
    assert "large" in stopped.notices[0]
    assert (cell.replies, cell.codes, list(pod_of(world, kernel).kernel.values)) == (["ok"], [], ["small"])
    if how.startswith("%"):  # its answer has told that page
        assert (await ran(console)).replies == ["ok"]


@pytest.mark.parametrize("code", ["%kernel sleep", "exit()"])
@scenario()
async def test_a_socket_or_an_exit_stops_nothing(world, code):
    kernel, notebook, pod = await opened(world)
    pod.kernel.values = {"conn": Value(is_socket=True)}
    await ran(world.open(world.gateways[0], kernel.options.kernel_id), code)
    cell = await ran(notebook)
    assert (pod.live, cell.replies, "conn" in cell.notices[0]) == (False, ["ok"], code != "exit()")


@scenario()
async def test_a_kernel_that_saves_nothing_sleeps_when_idle_and_otherwise_only_by_force(world):
    kernel, notebook, pod = await opened(world, **SLEEPY, save_variables=False)
    assert (await ran(notebook, "%kernel sleep")).codes == [Code.KEPT_AWAKE]
    with pytest.raises(Refusal, match="--force"):
        await kernel.suspend("", force=False)
    assert pod.live
    await sleep(HOUR + 10)
    assert (kernel.shown_state, (await ran(notebook)).replies) == (State.SUSPENDED, ["error"])


@scenario()
async def test_a_save_that_needs_memory_gets_it_in_place_and_the_next_pod_does_not(world):
    kernel, notebook, pod = await opened(world, **SLEEPY, max_memory_limit="8Gi")
    pod.kernel.values = {"frame": Value(memory_to_save=3 * GIB)}
    await sleep(HOUR + 20)
    assert (kernel.shown_state, kernel.record.variables.is_whole) == (State.SUSPENDED, True)
    await ran(notebook)
    assert (list(pod_of(world, kernel).kernel.values), kernel.current.memory.limit) == (["frame"], GIB)


@scenario()
async def test_forty_idle_kernels_are_saved_a_few_at_a_time_and_a_drain_goes_first(world):
    kernels = await gather(*(opened(world, **SLEEPY) for _ in range(40)))
    for _, _, pod in kernels:
        pod.kernel.save_size = 4 * 10**5
    world.save_bandwidth = 10**5  # 4 s for each, so that all at once would pass save_timeout
    await sleep(HOUR + 10)
    states = [kernel.shown_state for kernel, _, _ in kernels]
    assert 1 < states.count("saving") <= 4
    drained, _, pod = next(each for each in reversed(kernels) if each[0].shown_state is State.RUNNING)
    world.cluster.evict(pod)
    await sleep(26)
    assert (drained.record.termination.cause, drained.record.variables.is_whole) == ("evicted", True)
    await sleep(200)
    others = [kernel for kernel, _, _ in kernels if kernel is not drained]
    assert {(kernel.shown_state, kernel.record.variables.is_whole) for kernel in others} == {(State.SUSPENDED, True)}


# A restore that leaves something out


@pytest.mark.parametrize("sleeps_again", [False, True])
@scenario(persists=True)
async def test_the_rest_is_restored_once_the_cause_is_mended(world, sleeps_again):
    kernel, notebook, pod = await opened(world)
    pod.kernel.values = {"model": Value(module="xgboost")}
    await ran(notebook, "%kernel sleep")
    woken = await ran(notebook)
    assert (woken.replies, woken.codes, len(world.saves)) == (["ok"], [Code.STATE_LEFT_OVER], 1)
    if sleeps_again:
        await ran(notebook, "%kernel sleep")
        kernel = (await world.roll(world.gateways[0])).kernel(kernel.options.kernel_id)
        await sleep(HOUR)
    early = await ran(notebook, "%kernel restore")
    assert (early.replies, "model" in (await ran(notebook, "%kernel")).notices[0]) == (["error"], True)
    pod_of(world, kernel).kernel.modules.add("xgboost")
    assert (await ran(notebook, "%kernel restore")).replies == ["ok"]
    assert (list(pod_of(world, kernel).kernel.values), world.saves) == (["model"], {})


@scenario()
async def test_a_save_that_kills_its_new_pod_waits_for_a_request(world):
    kernel, notebook, first = await opened(world, max_memory_limit="4Gi")
    await ran(notebook, "%kernel sleep")
    world.gateways[0].save_store.stalled_until = now() + 10
    stopped = await ran(notebook, seconds=5)
    world.cluster.run_out_of_memory(pod_of(world, kernel))
    await sleep(30)
    assert (stopped.replies, stopped.codes, pod_of(world, kernel).kernel.variables) == (
        ["error"],
        [Code.STATE_LOST],
        [],
    )
    assert (await ran(notebook, "%kernel memory 4Gi\n%kernel restore")).replies == ["ok"]
    assert (pod_of(world, kernel).kernel.variables, world.saves) == (first.kernel.variables, {})


@scenario()
async def test_a_restart_deletes_what_was_left_over_and_aborts_the_cells_that_waited(world):
    kernel, notebook, pod = await opened(world)
    pod.kernel.values = {"model": Value(module="xgboost")}
    for code in ("%kernel sleep", "0", "%kernel sleep"):
        await ran(notebook, code)
    world.gateways[0].save_store.stalled_until = now() + 10
    cells = [notebook.run() for _ in range(3)]
    await sleep(5)
    assert (kernel.shown_state, len(world.saves)) == ("restoring", 2)
    await world.restart(kernel)
    await sleep(20)
    assert ([(cell.replies, cell.pods) for cell in cells], world.saves) == ([(["aborted"], [])] * 3, {})


# The session store, and the gateway's own end


@scenario(persists=True)
async def test_the_pod_is_kept_if_the_session_cannot_name_the_save(world):
    _, notebook, pod = await opened(world)
    pod.kernel.transfer_time = 2
    later(1, setattr, world.gateways[0].store, "failing_until", now() + 60)
    asked, cell = await ran(notebook, "%kernel sleep"), await ran(notebook, seconds=1)
    assert (asked.codes, cell.replies, cell.pods, world.saves) == ([Code.KEPT_AWAKE], ["ok"], [pod.name], {})


@pytest.mark.parametrize("is_replaced", [False, True])
@scenario(persists=True)
async def test_a_drain_is_saved_while_the_session_store_is_down(world, is_replaced):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world)
    await sleep(5)
    gateway.store.failing_until = gateway.calm_since = now() + 100
    world.cluster.evict(pod)
    await sleep(40)
    if is_replaced:
        notebook = world.open(world.replace(gateway), kernel.options.kernel_id)
    await sleep(100)
    cell = await ran(notebook)
    assert (cell.replies, cell.codes) == (["ok"], [Code.STATE_KEPT])
    assert pod_of(world, kernel).kernel.variables[:-1] == pod.kernel.variables


@pytest.mark.parametrize("is_rescued", [False, True])
@scenario(persists=True)
async def test_a_file_that_is_planted_as_a_pods_rescue_is_refused_and_told_as_a_loss(world, is_rescued):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world)
    other, others_notebook, _ = await opened(world)
    await ran(others_notebook, "%kernel sleep")
    await sleep(5)
    name = rescue_name(other.record.save.name.partition("/")[0], kernel.record.rescue_secret)
    gateway.store.failing_until = gateway.calm_since = now() + 100
    world.excuse(kernel)
    (world.cluster.evict if is_rescued else world.cluster.run_out_of_memory)(pod)
    await sleep(40)
    assert (name in world.saves) == is_rescued
    world.saves[name] = world.saves[other.record.save.name]
    notebook = world.open(world.replace(gateway), kernel.options.kernel_id)
    await sleep(100)
    cell = await ran(notebook)
    assert (cell.replies, cell.codes, DAMAGED in cell.notices[0]) == (["error"], [Code.STATE_LOST], True)
    await ran(notebook)
    assert len(pod_of(world, kernel).kernel.variables) == 1


@scenario(persists=True)
async def test_each_pod_and_each_save_has_a_secret_of_its_own_which_ends_with_it(world):
    (kernel, notebook, _), secrets = await opened(world), set()
    for _ in range(2):
        secrets.add(kernel.record.rescue_secret)
        await ran(notebook, "%kernel sleep")
        secrets.add(kernel.record.save.key)
        await ran(notebook)
    assert len(secrets - {""}) == 4
    stored = str(our_part(world.sessions[kernel.options.kernel_id]))
    assert kernel.record.rescue_secret in stored and not [each for each in secrets if each in stored]


@scenario(persists=True, replicas=2)
async def test_a_users_share_of_the_store_counts_their_saves_on_another_replica(world):
    _, notebook, pod = await opened(world)
    world.save_capacity, pod.kernel.save_size = 10**6, 45 * 10**4
    await ran(notebook, "%kernel sleep")
    other = world.gateways[1]
    kernel_id = await world.start(other)
    ledger = next(iter(other.registry.saves.ledgers.values()))
    await ledger.refresh()
    await sleep(1)
    assert set(other.registry.kernels) == {kernel_id}
    assert (ledger.room("ada") // 10**4, ledger.room("bob") // 10**4) == (34, 43)


@scenario(persists=True)
async def test_a_death_during_an_outage_is_shown_as_a_death(world):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world)
    running = await ran(notebook, "600", 5)
    gateway.store.failing_until = gateway.calm_since = now() + 200
    world.cluster.run_out_of_memory(pod)
    await sleep(100)
    assert (kernel.shown_state, kernel.reason.startswith("Out of memory")) == (State.STOPPING, True)
    assert Code.UNREACHABLE not in map(code_of, notebook.messages)
    await sleep(200)
    assert running.codes == [Code.STATE_LOST]


@pytest.mark.parametrize("is_clean", [False, True])
@pytest.mark.parametrize("moment", [0.002 * 1.25**step for step in range(34)])
@scenario(persists=True)
async def test_a_gateway_may_be_replaced_at_any_moment_of_a_sleep_and_a_wake(world, moment, is_clean):
    [gateway], (kernel, notebook, pod) = world.gateways, await opened(world)
    await sleep(2)
    kept, cells = list(pod.kernel.variables), [notebook.run("%kernel sleep"), notebook.run("0.5")]
    await sleep(moment)
    successor = await world.roll(gateway) if is_clean else world.replace(gateway)
    notebook = notebook if is_clean else world.open(successor, kernel.options.kernel_id)
    last = await ran(notebook, seconds=200)
    assert (last.replies, pod_of(world, kernel).kernel.variables[: len(kept)]) == (["ok"], kept)
    assert not is_clean or all(cell.replies for cell in cells)


@pytest.mark.parametrize(
    ("gap", "replies"), [(1, TRUE_REPLIES), (7, ["error", "error", "aborted"]), (30, ["error"] * 3)]
)
@pytest.mark.parametrize("replicas", [1, 2])
def test_cells_that_a_rollout_overtakes_get_true_replies(gap, replies, replicas):
    @scenario(replicas=replicas, persists=True)
    async def story(world):
        kernel, notebook, _ = await opened(world)
        await sleep(2)
        elsewhere = world.gateways[-1].kernel(kernel.options.kernel_id)
        cells = [notebook.run(code) for code in ("5", "5 raise", "0")]
        await sleep(1)
        rolling = ensure_future(world.roll(world.gateways[0], gap + 100 * (replicas - 1), 0))
        if replicas == 2:  # which has watched all along
            await sleep(gap)
            notebook.reconnect(world.gateways[1])
            assert notebook.kernel is elsewhere
        await sleep(60)
        assert [cell.replies for cell in cells] == [[each] for each in (replies if replicas == 1 else TRUE_REPLIES)]
        assert [Code.OUTCOME_UNKNOWN in cell.codes for cell in cells[::2]] == [
            cell.replies == ["error"] for cell in cells[::2]
        ]
        assert world.sessions[kernel.options.kernel_id].unanswered == ()
        rolling.cancel()

    story()


@scenario(persists=True)
async def test_a_cell_that_waits_for_a_pod_is_answered_at_a_rollout(world):
    _, notebook, _ = await opened(world)
    await ran(notebook, "%kernel sleep")
    world.cluster.full_until = now() + 100
    waiting = await ran(notebook)
    await world.roll(world.gateways[0])
    assert (waiting.replies, waiting.codes) == (["error"], [Code.GATEWAY_RESTARTING])
    assert (await ran(notebook, seconds=200)).codes == [Code.STATE_KEPT]


@scenario(persists=True)
async def test_a_page_that_has_not_heard_of_a_loss_is_still_stopped_after_a_rollout(world):
    kernel, notebook, pod = await opened(world)
    console = world.open(world.gateways[0], kernel.options.kernel_id)
    world.cluster.run_out_of_memory(pod)
    await sleep(5)
    assert (await ran(console)).replies == ["error"]
    await world.roll(world.gateways[0])
    assert [(await ran(each)).replies for each in (console, notebook, notebook)] == [["ok"], ["error"], ["ok"]]


# Operators, and a cell that needs memory now


@scenario()
async def test_an_operators_suspend_does_not_wait_behind_a_wake(world):
    kernel, notebook, _ = await opened(world)
    await ran(notebook, "%kernel sleep")
    world.cluster.full_until = now() + 300
    waiting, began = await ran(notebook, "20"), now()
    with pytest.raises(Refusal) as refused:
        await kernel.suspend("", force=True)
    assert (refused.value.status, now()) == (409, began)
    await sleep(400)
    assert waiting.replies == ["ok"]


@scenario()
async def test_an_idle_sleep_that_cannot_end_gives_way_to_an_operator(world):
    kernel, _, pod = await opened(world, **SLEEPY)
    world.gateways[0].save_store.stalled_until = now() + 2 * HOUR
    await sleep(HOUR + 10)
    assert kernel.shown_state == "saving"
    assert ((await kernel.suspend("", force=True)).shortfall, pod.live) == (Shortfall.STORE, False)


@pytest.mark.parametrize("is_restarted", [False, True])
@scenario()
async def test_a_stopped_kernel_tells_every_cell_why_until_its_user_is_done_with_it(world, is_restarted):
    kernel, notebook, _ = await opened(world)
    world.deleted.add(kernel.options.kernel_id)
    await kernel.stop("Back at 3")
    for _ in range(2):
        await sleep(HOUR)
        cell = await ran(notebook)
        assert (cell.replies, cell.codes, "Back at 3" in cell.notices[0]) == (["error"], [Code.SHUT_DOWN], True)
    assert "dead" not in [each.execution_state for each in notebook.messages]
    if is_restarted:
        with pytest.raises(Refusal, match="Back at 3"):
            await kernel.restart()
    else:
        await kernel.shutdown()
    await sleep(1)
    assert (notebook.messages[-1].execution_state, world.leftovers()) == ("dead", [])


@pytest.mark.parametrize("may_resize", [True, False])
@scenario()
async def test_a_higher_limit_does_not_wait_for_the_cell_that_needs_it(world, may_resize):
    kernel, notebook, pod = await opened(world, max_memory_limit="4Gi")
    world.cluster.may_resize = may_resize
    running, command = await ran(notebook, "600", 5), await ran(notebook, "%kernel memory 4Gi", 5)
    assert (running.replies, command.codes) == ([], [Code.LIMIT_SET if may_resize else Code.LIMIT_WAITS])
    assert kernel.current.memory.limit == (4 if may_resize else 1) * GIB
    world.cluster.run_out_of_memory(pod)
    await sleep(30)
    assert kernel.current.memory.limit == 4 * GIB


@scenario(persists=True)
async def test_a_limit_whose_patch_outlives_its_gateway_holds_for_the_next_pod(world):
    [gateway], (kernel, notebook, _) = world.gateways, await opened(world, max_memory_limit="4Gi")
    handle = world.cluster.handle

    def handle_and_die(caller, method, where, *rest):
        if where.endswith("/resize"):
            later(0, world.replace, gateway)
        return handle(caller, method, where, *rest)

    world.cluster.handle = handle_and_die
    await ran(notebook, "%kernel memory 3Gi")
    notebook = world.open(world.gateways[0], kernel.options.kernel_id)
    for code in ("%kernel sleep", "0"):
        await ran(notebook, code)
    assert notebook.kernel.current.memory.limit == 3 * GIB
