"""When a pool may start its next pod."""

from eg_proxies.model.types import Clock

AFTER_CLAIM = 0.5  # so that a starting pod does not slow the first cell of the kernel that it replaces
LONGEST_AFTER_CLAIMS = 2.0  # however many follow each other
FIRST_BACKOFF, LONGEST_BACKOFF = 5.0, 60.0  # in which a user's pod can take the room that was freed for it


class RefillTimer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest = self._backs_off_until = 0.0
        self.due_at = 0.0
        self.backoff = 0.0  # the last one, and 0 while all is well

    def claimed(self) -> None:
        now, self.backoff = self._clock(), 0
        if now >= self.due_at:
            self._latest = now + LONGEST_AFTER_CLAIMS
        self.put_off(min(now + AFTER_CLAIM, self._latest))

    def failed(self) -> bool:
        """False for a failure within the last one's back-off, so that pods which are lost together count once."""
        if (now := self._clock()) < self._backs_off_until:
            return False
        self.backoff = min(LONGEST_BACKOFF, max(FIRST_BACKOFF, 2 * self.backoff))
        self._backs_off_until = now + self.backoff
        self.put_off(self._backs_off_until)
        return True

    def put_off(self, until: float) -> None:
        self.due_at = max(self.due_at, until)
