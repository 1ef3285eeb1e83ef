"""What counts as lost, with a kernel whose every message, number and date the test decides."""

import asyncio
from datetime import datetime, timezone

import pytest

from eg_proxies.messaging.losses import LossWatch
from eg_proxies.messaging.message import Message
from eg_proxies.model.notice import Code

from .outputs import codes

pytestmark = pytest.mark.looptime
LINE, IDLE = Code.OUTPUT_LOST, "idle"


class Kernel:
    """Its messages wait in `queue` until `arrive`. Its clock is far from the gateway's."""

    def __init__(self):
        self.made_up, self.probes, self.queue = [], [], []
        self.number, self.is_watched = 0, False
        self.losses = LossWatch(self, self.made_up.append, 0)

    def send(self, message):
        self.probes.append(message)
        self.losses.sent(message)

    def watch(self, *, on):
        self.is_watched = on

    def make(self, request, kind="stream", channel="iopub", **content):
        self.number += 1
        date = datetime.fromtimestamp(10**9 + asyncio.get_running_loop().time(), timezone.utc).isoformat()
        made = Message.make(channel, kind, content, request.header)
        return made.with_header(made.header | {"msg_id": f"kernel_7_{self.number}", "date": date})

    def print(self, request, times):
        self.queue += [self.make(request) for _ in range(times)]

    def begin(self, kind="execute_request", ours=True, **header):
        request = Message.make("shell", kind, {})
        request = request.with_header(request.header | header)
        if ours:
            self.losses.sent(request)
        self.losses.received(self.make(request, "status", execution_state="busy"))
        return request

    def finish(self, request, idle=True, status="ok"):
        self.losses.received(self.make(request, request.kind.replace("request", "reply"), "shell", status=status))
        self.queue += [self.make(request, "status", execution_state="idle")][:idle]

    async def arrive(self, after=0.1):
        await asyncio.sleep(after)
        while self.queue:
            self.losses.received(self.queue.pop(0))

    async def settle(self):
        for _ in range(10):
            await self.arrive(1)
            while self.probes:
                self.finish(self.probes.pop(0))

    def told(self, request):
        messages = [each for each in self.made_up if each.parent_id == request.id]
        return [code or each.execution_state for each, code in zip(messages, codes(messages), strict=True)]


async def test_a_cell_whose_end_was_dropped_is_told_and_closed_and_so_is_one_dropped_whole():
    kernel = Kernel()
    kernel.print(cell := kernel.begin(), 1000)
    kernel.number += 2000
    kernel.finish(cell, idle=False)
    kernel.losses.sent(quick := Message.make("shell", "execute_request", {}))
    kernel.finish(quick, idle=False)
    await kernel.settle()
    assert (kernel.told(cell), kernel.told(quick), kernel.is_watched) == ([LINE, IDLE], [LINE, IDLE], False)


@pytest.mark.parametrize("ends", [True, False])
async def test_gaps_in_the_middle_of_a_cell_get_one_line_by_its_end_or_soon_after_them(ends):
    kernel = Kernel()
    cell = kernel.begin()
    for _ in range(3):
        kernel.print(cell, 600)
        kernel.number += 50
    kernel.print(cell, 1)
    if ends:
        kernel.finish(cell)
    await (kernel.arrive() if ends else kernel.settle())
    assert kernel.told(cell) == [LINE]


@pytest.mark.parametrize("kind", ["comm_msg", "execute_request"])
async def test_a_widgets_callback_and_another_replicas_cell_are_closed_too(kind):
    kernel = Kernel()
    kernel.print(request := kernel.begin(kind, ours=False), 1000)
    await kernel.settle()
    assert kernel.told(request) == [LINE, IDLE]


async def test_a_subshells_cell_is_closed_only_by_a_probe_of_that_subshell():
    kernel = Kernel()
    kernel.finish(cell := kernel.begin(subshell_id="s"), idle=False)
    await kernel.arrive(5)
    assert [probe.header["subshell_id"] for probe in kernel.probes] == ["s"]
    await kernel.settle()
    assert kernel.told(cell) == [IDLE]


async def test_an_aborted_cell_is_closed_with_no_line():
    kernel = Kernel()
    kernel.print(flood := kernel.begin(), 1000)
    kernel.finish(flood)
    kernel.losses.sent(cell := Message.make("shell", "execute_request", {}))
    kernel.finish(cell, idle=False, status="aborted")
    await kernel.settle()
    assert (kernel.told(flood), kernel.told(cell)) == ([], [IDLE])


async def test_an_idle_status_that_is_merely_late_is_waited_for():
    kernel = Kernel()
    kernel.print(cell := kernel.begin(), 1000)
    kernel.finish(cell)
    await asyncio.sleep(30)
    kernel.finish(kernel.probes.pop())
    await kernel.settle()
    assert kernel.made_up == []


async def test_numbers_that_are_never_published_are_no_loss_while_the_gateway_keeps_up():
    kernel = Kernel()
    cell = kernel.begin()
    for _ in range(20):
        kernel.print(cell, 100)
        kernel.number += 100
        await kernel.arrive(0.01)
    kernel.finish(cell)
    await kernel.settle()
    assert kernel.made_up == []


async def test_nor_are_other_replicas_replies_slow_threads_or_forked_processes_while_it_is_behind():
    kernel = Kernel()
    kernel.print(cell := kernel.begin(), 600)
    for _ in range(50):
        kernel.number += 1
        kernel.print(cell, 1)
    slow = [kernel.make(cell) for _ in range(30)]
    kernel.print(cell, 10)
    kernel.queue += [*slow, slow[0].with_header(slow[0].header | {"msg_id": "kernel_8_99999"})]
    kernel.finish(cell)
    await kernel.settle()
    assert kernel.made_up == []


async def test_ordinary_cells_cause_no_probe_and_a_kernel_that_has_died_no_line():
    kernel = Kernel()
    kernel.finish(kernel.begin())
    await kernel.arrive()
    kernel.begin()
    await asyncio.sleep(60)
    kernel.losses.broke("iopub")
    await asyncio.sleep(60)
    assert (kernel.probes, kernel.made_up) == ([], [])
