"""How kernels share the store of saves."""

from asyncio import sleep

from eg_proxies.sessions.record import State

from .scenarios import SLEEPY, opened, scenario


@scenario()
async def test_kernels_that_expect_to_be_large_take_no_room_from_each_other(world):
    kernels = [await opened(world, **SLEEPY, save_variables=True) for _ in range(12)]
    for _, notebook, pod in kernels:
        pod.kernel.expected_size = 2 * 2**30
        notebook.run("%kernel sleep")
    await sleep(60)
    assert world.gateways[0].gauge("eg_proxies_save_store_used_bytes") == sum(map(len, world.saves.values()))
    assert [(kernel.shown_state, bool(kernel.record.save)) for kernel, _, _ in kernels] == [
        (State.SUSPENDED, True)
    ] * 12
