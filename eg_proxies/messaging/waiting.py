"""Waiting for what sends no event when it changes."""

from collections.abc import Callable

from tenacity import AsyncRetrying, retry_if_not_result, stop_after_delay, wait_exponential


async def until(condition: Callable[[], object], longest: float) -> None:
    """Returns after `longest` seconds all the same."""

    async def holds() -> object:
        return condition()

    wait, stop = wait_exponential(multiplier=0.001, max=0.02), stop_after_delay(longest)
    await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait, stop=stop, retry_error_callback=bool)(holds)
