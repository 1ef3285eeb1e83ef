import pytest

from eg_proxies.kube.resize import KUBELET_WAIT, NotInPlace
from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Code

from ..builders import GIB
from .parts import running

pytestmark = pytest.mark.looptime


def limits(parts):
    """Of this pod, and what later ones are to have in place of the kernelspec's."""
    return parts.current.memory.limit, parts.record.adjustments.memory_limit


async def test_a_limit_holds_for_this_pod_and_later_ones_and_is_recorded_before_the_pod_has_it():
    parts, seen = await running(), []
    parts.reservation.take.side_effect = lambda *_: seen.append(limits(parts))
    await parts.resizer.set_limit(2 * GIB)
    assert (seen, limits(parts), parts.record.policy.memory.limit) == ([(GIB, 2 * GIB)], (2 * GIB, 2 * GIB), 2 * GIB)


@pytest.mark.parametrize("error", [NotInPlace, Refusal])
async def test_a_limit_that_is_refused_changes_nothing_and_reserves_nothing(error):
    parts = await running()
    parts.cluster.resizes = error is not NotInPlace
    parts.reservation.take.side_effect = Refusal("Too much for one user.") if error is Refusal else None
    with pytest.raises(error):
        await parts.resizer.set_limit(2 * GIB)
    assert (limits(parts), parts.reservation.release.call_count) == ((GIB, None), 1)


async def test_growth_doubles_up_to_the_ceiling_and_says_so():
    parts, seen = await running(max_memory_limit="3Gi"), []
    page = await parts.use(finish=False)
    for _ in range(3):
        await parts.resizer.grow()
        seen.append(parts.current.memory.limit // GIB)
    assert (seen, await page.codes(page.cell)) == ([2, 3, 3], [Code.LIMIT_SET] * 2)


async def test_a_loan_is_for_this_pod_alone_and_has_a_bound():
    parts = await running()
    while parts.resizer.can_lend:
        assert await parts.resizer.lend()
    assert limits(parts) == (4 * GIB, GIB)


@pytest.mark.parametrize(
    ("words", "resizes", "after", "codes"),
    [
        ("memory 2Gi", True, (2 * GIB, 2 * GIB), [Code.LIMIT_SET]),
        ("memory 2Gi", False, (GIB, 2 * GIB), [Code.LIMIT_WAITS]),
        ("memory 9Gi", True, (GIB, None), [Code.COMMAND_REFUSED]),
        ("memory 512Mi", True, (GIB, None), []),
        ("sleep", True, (GIB, None), []),
    ],
)
async def test_only_a_higher_limit_overtakes_a_running_cell(words, resizes, after, codes):
    parts = await running()
    page, parts.cluster.resizes = await parts.use(finish=False), resizes
    cell = page.send(code=f"%kernel {words}")
    await parts.resizer.raise_for_running_cell(parts.router.take_early_command())
    assert (limits(parts), await page.codes(cell), await page.outcomes(cell)) == (after, codes, [None])


@pytest.mark.parametrize(
    ("kind", "reason", "is_final"),
    [
        ("PodResizePending", "Deferred", True),
        ("PodResizePending", "Infeasible", True),
        ("PodResizeInProgress", "Error", True),
        ("PodResizeInProgress", "", False),
    ],
)
async def test_a_nodes_refusal_is_quoted_at_once_and_the_request_is_withdrawn(kind, reason, is_final):
    parts = await running()
    parts.cluster.resize_condition, began = {"type": kind, "reason": reason, "message": "swap is on"}, parts.clock()
    with pytest.raises(NotInPlace) as refusal:
        await parts.resizer.set_limit(2 * GIB)
    assert ("swap is on" in str(refusal.value), parts.clock() - began < KUBELET_WAIT) == (is_final, is_final)
    assert (limits(parts), parts.current.pod.memory_claimed) == ((GIB, None), GIB)
