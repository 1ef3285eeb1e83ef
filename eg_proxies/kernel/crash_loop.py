"""A kernel that keeps dying soon after it starts is restarted ever more slowly, and then left alone."""

SOON = 10.0
MAX_DEATHS = 5


class CrashLoop:
    def __init__(self) -> None:
        self.count = 0

    @property
    def stopped(self) -> bool:
        return self.count >= MAX_DEATHS

    def died(self, age: float) -> float:
        """How long to wait before the restart."""
        self.count = self.count + 1 if age < SOON else 0
        return 0.5 * 2.0 ** (min(self.count, MAX_DEATHS) - 2) if self.count > 1 else 0
