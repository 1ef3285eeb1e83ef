"""A kernel that keeps dying soon after it starts is restarted ever more slowly, and then left alone."""

from tenacity import RetryCallState, Retrying, wait_exponential

SOON = 10.0
MAX_DEATHS = 5

_backoff = wait_exponential(multiplier=0.5)


class CrashLoop:
    def __init__(self) -> None:
        self.count = 0

    @property
    def stopped(self) -> bool:
        return self.count >= MAX_DEATHS

    def died(self, age: float) -> float:
        """How long to wait before the restart."""
        self.count = self.count + 1 if age < SOON else 0
        attempt = RetryCallState(Retrying(), None, (), {})
        attempt.attempt_number = self.count - 1
        return _backoff(attempt) if self.count > 1 else 0
