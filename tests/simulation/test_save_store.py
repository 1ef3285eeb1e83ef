"""`KernelSaves` and the sweep on a store with limited bandwidth, with no kernel's state machine around them."""

import asyncio
from dataclasses import replace

import pytest

from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.model.variables import Shortfall
from eg_proxies.runtime.stray_saves import StraySaves
from eg_proxies.saves.kernel_saves import KernelSaves, Subject
from eg_proxies.saves.store import SaveError
from eg_proxies.sessions.record import KernelRecord

from .fake_kernel import FakeKernel, FakeTransport
from .fake_saves import Value
from .scenarios import scenario
from .virtual_time import now

MB = 10**6


class Pod:
    """A kernel's process, and the first gateway's way to save it."""

    def __init__(self, world, name, seconds=120, user="ada", **values):
        self.kernel = FakeKernel(name, None)
        self.kernel.values, self.kernel.has_keeper = values, True
        connection = KernelConnection(lambda _, receive: FakeTransport(self.kernel, None, receive), {})
        self.subject = Subject(connection, 2**30, seconds, world.settings())
        self.gateway = ThisGateway(None, lambda: "address", None, False)
        self.saves = KernelSaves(world.gateways[0].registry.saves, self.gateway, "own", name, user)

    async def save(self):
        async def commit(save, variables):
            self.saved = save
            return True

        async with self.saves.turn(is_drain=False):
            return await self.saves.save(self.subject, must_be_whole=True, commit=commit)


def names(variables):
    return [name for name, _ in variables.left_out]


@scenario()
async def test_forty_saves_that_would_swamp_the_store_together_all_end_in_time(world):
    world.save_bandwidth = MB / 40
    pods = [Pod(world, f"k{n}", user=f"user{n % 5}", data=Value(MB // 10)) for n in range(40)]
    assert all(variables.is_whole for variables in await asyncio.gather(*(pod.save() for pod in pods)))


@pytest.mark.parametrize(("bandwidth", "is_saved"), [(25 * MB, True), (5 * MB, False)])
@scenario()
async def test_a_large_save_earns_time_on_a_healthy_store(world, bandwidth, is_saved):
    world.save_bandwidth = bandwidth
    [result] = await asyncio.gather(Pod(world, "k", 1.5, data=Value(45 * MB)).save(), return_exceptions=True)
    assert result.shortfall is (None if is_saved else Shortfall.TIME)


@scenario()
async def test_a_rescue_on_a_slow_store_keeps_what_fits_its_time(world):
    world.save_bandwidth = MB
    pod = Pod(world, "k", 28, small=Value(MB), large=Value(40 * MB))
    _, variables = await pod.saves.rescue(pod.subject, "secret")
    assert (variables.count, names(variables), variables.shortfall) == (1, ["large"], Shortfall.TIME)


@scenario()
async def test_a_full_disk_is_a_shortfall_of_room_and_the_ledger_follows_it(world):
    world.save_capacity = 10 * MB
    first, second, other = (Pod(world, name, user=name[0], data=Value(4_500_000)) for name in ("a1", "a2", "b1"))
    other.kernel.values = {"data": Value(4 * MB)}
    assert [(await pod.save()).shortfall for pod in (first, second, other)] == [None, Shortfall.ROOM, None]
    ledger = world.gateways[0].registry.saves.ledger(first.subject.settings, "own")
    assert (ledger.used, ledger.capacity) == (sum(map(len, world.saves.values())), 10 * MB)


@scenario()
async def test_a_kernel_that_is_slow_to_answer_has_all_the_time(world):
    slow, silent = Pod(world, "slow"), Pod(world, "silent")
    slow.kernel.cut_until, silent.kernel.cut_until = now() + 60, now() + 600
    assert (await slow.save()).is_whole
    with pytest.raises(SaveError) as raised:
        await silent.save()
    assert raised.value.shortfall is Shortfall.KERNEL


@scenario()
async def test_the_fake_kernel_leaves_values_out_and_restores_them_late(world):
    first, second = Pod(world, "k", conn=Value(is_socket=True), model=Value(9, module="m")), Pod(world, "k")
    assert names(await first.save()) == ["conn"]
    variables, missing = await second.saves.restore(second.subject, first.saved)
    assert (names(variables), second.kernel.values) == (["conn", "model"], {})
    second.kernel.modules.add("m")
    _, missing = await second.saves.restore(second.subject, first.saved, missing)
    assert (missing, list(second.kernel.values)) == ((), ["model"])


class Holder:
    """What the sweep reads of a kernel."""

    reads = 0

    def __init__(self, record):
        self._record = record

    @property
    def record(self):
        self.reads += 1
        return self._record


@scenario()
async def test_the_sweep_keeps_a_rescue_while_its_pod_is_named_and_reads_each_record_once(world):
    pods, drained = [Pod(world, f"k{n}") for n in range(20)], Pod(world, "drained")
    for pod in pods:
        await pod.save()
    rescued, _ = await drained.saves.rescue(drained.subject, "secret")
    record = KernelRecord(user="ada", namespace="")
    own = {f"k{n}": Holder(replace(record, save=pod.saved)) for n, pod in enumerate(pods)}
    own["drained"] = Holder(replace(record, rescue_secret="secret"))
    [gateway] = world.gateways
    sweeper = StraySaves(gateway.log, now, None, drained.gateway, None, gateway.registry.saves, "own", own)
    await sweeper.sweep(0)
    assert (len(world.saves), own["k0"].reads) == (21, 1)
    own["drained"] = Holder(record)
    await sweeper.sweep(0)
    assert (len(world.saves), rescued.name in world.saves) == (20, False)
