"""How calls to the API server are tried again. None gives up by itself: a caller with a deadline cancels."""

from collections.abc import Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random

from eg_proxies.kube.api import ApiError

MAX_RETRY_AFTER = 60
MAX_REFUSALS = 10  # in one outage: a restarting API server answers 403 until it has loaded its roles

_backoff = wait_exponential(multiplier=0.1, max=2) + wait_random(0, 0.1)


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _wait(state: RetryCallState) -> float:
    error = _error(state)
    return max(_backoff(state), min(error.retry_after, MAX_RETRY_AFTER) if isinstance(error, ApiError) else 0)


def any_error(_: ApiError) -> bool:
    """Have `persistently` repeat even a refusal.

    For work in the background, with nobody to refuse. Even a 403 passes once an operator has mended the role.
    """
    return True


def persistently(
    on_error: Callable[[ApiError], object] | None = None,
    when: Callable[[ApiError], bool] = lambda error: error.retryable,
) -> AsyncRetrying:
    """Repeat a call with back-off while `when` accepts its ApiError.

    Use as `await persistently()(function, *arguments)`.
    """

    def report(state: RetryCallState) -> None:
        if on_error and isinstance(error := _error(state), ApiError):
            on_error(error)

    retry = retry_if_exception(lambda error: isinstance(error, ApiError) and when(error))
    return AsyncRetrying(retry=retry, wait=_wait, before_sleep=report, reraise=True)
