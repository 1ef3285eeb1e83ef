import asyncio
import signal
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from eg_proxies.kernel.current_pod import GRACE_MARGIN, MIN_GRACE, NODE_SHUTDOWN_GRACE
from eg_proxies.model.causes import Cause
from eg_proxies.model.notice import Code

from ..builders import terminated
from ..messaging.ends import Page
from .parts import running

pytestmark = pytest.mark.looptime


@pytest.mark.parametrize(("gone", "left"), [(0, 30 - GRACE_MARGIN), (20, 10 - GRACE_MARGIN), (40, MIN_GRACE)])
async def test_the_grace_that_is_left_counts_the_time_already_gone(gone, left):
    parts = await running()
    assert parts.current.grace_left == 0
    parts.drain(30)
    await asyncio.sleep(gone)
    assert parts.current.grace_left == left
    parts.die()
    assert parts.current.grace_left == 0


async def test_a_node_that_shuts_down_is_known_from_the_hook_alone():
    parts = await running()
    parts.current.control.stopping_since = parts.clock()
    await asyncio.sleep(5)
    assert (parts.current.grace_left, parts.current.is_usable) == (NODE_SHUTDOWN_GRACE - GRACE_MARGIN - 5, False)


@pytest.mark.parametrize("is_hard_eviction", [True, False])
async def test_a_kernel_that_only_its_hook_has_reported_is_first_left_for_the_kubelet_to_end(is_hard_eviction):
    parts = await running()
    parts.current.control.stopping_since, parts.current.control.kill = parts.clock(), (kill := Mock())
    parts.current.release()
    waiting = asyncio.ensure_future(parts.current.await_cause())
    await asyncio.sleep(1.5)
    assert not kill.called
    if is_hard_eviction:
        parts.cluster.change(parts.record.pod_name, terminated(143), phase="Failed", reason="Evicted")
    await waiting
    cause = Cause.EVICTED if is_hard_eviction else Cause.NODE_LOST
    assert (parts.current.termination().cause, kill.called) == (cause, not is_hard_eviction)


async def test_a_kernel_that_is_known_to_have_died_is_not_called_unreachable():
    parts = await running()
    parts.sockets.probe = AsyncMock(side_effect=OSError)
    Page(parts.router)
    parts.current.control.watch()
    await asyncio.sleep(60)
    assert (parts.current.unreachable.code, parts.current.termination()) == (Code.UNREACHABLE, None)
    assert not parts.current.is_usable
    parts.die()
    assert (parts.current.unreachable, parts.current.termination().cause) == (None, Cause.OOM_KILLED)


async def test_an_adopted_pod_has_vanished_only_once_the_api_server_has_said_so():
    parts = await running()
    parts.machine.follow(replace(parts.record, pod_uid="unknown"))
    parts.cluster.latency = 10
    parts.current.adopt(was_busy=False)
    await asyncio.sleep(5)
    assert parts.current.termination() is None
    await asyncio.sleep(10)
    assert parts.current.termination().cause is Cause.DELETED


@pytest.mark.parametrize(("has_vanished", "signals"), [(False, [signal.SIGKILL]), (True, [])])
async def test_no_kill_goes_to_an_address_that_may_be_another_pods(has_vanished, signals):
    parts = await running()
    await parts.use()
    if has_vanished:
        parts.current.pods.mark_gone(parts.current.uid)
    parts.current.kill()
    await asyncio.sleep(1)
    assert parts.sockets.signals == signals
