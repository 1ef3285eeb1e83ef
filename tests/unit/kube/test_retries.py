import asyncio
from itertools import pairwise

import pytest

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.retries import MAX_RETRY_AFTER, persistently

from ..fake_api import DOWN

pytestmark = pytest.mark.looptime


async def waits_after(*errors, on_error=None):
    times = []

    async def call():
        times.append(asyncio.get_running_loop().time())
        if len(times) <= len(errors):
            raise errors[len(times) - 1]

    await persistently(on_error)(call)
    return [round(later - earlier, 4) for earlier, later in pairwise(times)]


async def test_it_backs_off_to_two_seconds_and_never_gives_up():
    reported = []
    errors = [ApiError(0, "no reply") for _ in range(1100)]  # 2 to that power is more than a float holds
    waits = await waits_after(*errors, on_error=reported.append)
    assert 0.1 <= waits[0] <= 0.2
    assert all(2 <= wait <= 2.1 for wait in waits[5:])
    assert reported == errors


async def test_retry_after_is_honoured_within_reason():
    assert await waits_after(ApiError(429, "", 7), ApiError(429, "", 86400)) == [7, MAX_RETRY_AFTER]


@pytest.mark.parametrize("error", [ApiError(403, "forbidden"), ApiError(422, "invalid"), KeyError("a bug")])
async def test_what_will_not_pass_is_raised_at_once(error):
    with pytest.raises(type(error)):
        await waits_after(error)


async def test_a_callers_deadline_ends_it(looptime):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(waits_after(*[DOWN] * 100), 5)
    assert looptime == 5
