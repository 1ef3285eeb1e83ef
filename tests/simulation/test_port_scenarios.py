"""When a kernel's ports are closed, for a new pod and for one that an earlier release has left open."""

from asyncio import sleep

import pytest

from eg_proxies.in_kernel.close_ports import NOT_IPYKERNEL
from eg_proxies.messaging.ports import ALL_OPEN
from eg_proxies.model.errors import Refusal

from .fake_kernel import FakeKernel, FakeTransport
from .scenarios import opened, scenario
from .world import SHARED


async def taken_over(world, cell=None, **settings):
    """A kernel with open ports, whose gateway has just been replaced. Also its page, its pod and that cell."""
    _, notebook, pod = await opened(world, **settings)
    running = cell and notebook.run(cell)
    await sleep(2)
    pod.kernel.has_keeper = False
    successor = await world.roll(world.gateways[0], away=0)
    notebook.reconnect(successor)
    return notebook, pod, running


@scenario(persists=True)
async def test_an_idle_kernel_that_is_taken_over_is_closed_before_the_cell_that_comes_at_once(world):
    notebook, pod, _ = await taken_over(world)
    cell = notebook.run()
    await sleep(2)
    assert (cell.replies, cell.notices, pod.kernel.has_keeper, pod.kernel.ran_open) == (["ok"], [], True, [])


@pytest.mark.parametrize("delay", [97.9 + step / 50 for step in range(25)])
@scenario(persists=True)
async def test_a_busy_one_is_closed_after_its_cell_and_a_cell_that_comes_just_then_is_not_lost(world, delay):
    notebook, pod, running = await taken_over(world, "100")
    await sleep(delay)
    cell = notebook.run("1")
    await sleep(10)
    assert (running.replies, cell.replies, cell.notices, pod.kernel.has_keeper) == (["ok"], ["ok"], [], True)


@scenario(persists=True)
async def test_a_drain_that_interrupts_such_a_cell_still_saves(world):
    notebook, pod, _ = await taken_over(world, "100", save_variables=True)
    await sleep(5)
    world.cluster.evict(pod)
    await sleep(30)
    [new] = world.cluster.live[notebook.kernel.options.kernel_id]
    assert (new is not pod, new.kernel.variables) == (True, pod.kernel.variables)


@scenario(persists=True)
async def test_a_kernel_that_holds_variables_runs_on_if_the_closing_fails_but_a_new_one_is_refused(world):
    notebook, pod, _ = await taken_over(world)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FakeKernel, "declines_closing", OSError("no threads left"))
        cell = notebook.run()
        await sleep(2)
        assert (cell.replies, cell.pods) == (["ok"], [pod.name])
        assert any("stay open" in each and "no threads left" in each for each in world.log.lines)
        with pytest.raises(Refusal, match=r"could not be closed.*no threads left"):
            await world.restart(notebook.kernel)
        await sleep(2)
        assert not world.cluster.live[notebook.kernel.options.kernel_id]


@scenario()
async def test_a_python_kernel_that_is_no_ipykernel_runs_as_r_does_and_the_log_says_so(world, monkeypatch):
    monkeypatch.setattr(FakeKernel, "declines_closing", NOT_IPYKERNEL)
    assert await world.start(world.gateways[0], SHARED)
    assert any(ALL_OPEN in each for each in world.log.lines)


@scenario()
async def test_an_interrupt_goes_by_message_once_a_stray_connection_has_ended_the_listener(world, monkeypatch):
    async def refuse(*_):
        raise ConnectionRefusedError

    kernel, notebook, pod = await opened(world)
    monkeypatch.setattr(FakeTransport, "signal", refuse)
    cell = notebook.run("100")
    await sleep(1)
    await kernel.interrupt(2)
    await sleep(1)
    assert cell.replies == ["error"]

    notebook.run("100")
    await sleep(1)
    monkeypatch.setattr(pod.kernel, "receive", lambda *_: None)  # as IRkernel, which reads nothing during a cell
    with pytest.raises(Refusal, match="did not take the interrupt"):
        await kernel.interrupt(2)


@scenario(persists=True)
async def test_a_page_that_only_reconnects_is_not_left_showing_busy(world):
    notebook, _, _ = await taken_over(world)
    await sleep(5)
    assert notebook.status == "idle"
