"""How long a call waits for the API server.

A short timeout soon finds a dead connection. But a busy control plane or an admission webhook may take many seconds,
and hanging up cancels the request. So timeouts begin short, lengthen on each retry, and follow the slowest replies.
"""

from collections.abc import Callable

FIRST = 4.0
FIRST_FOR_CREATE = 12.0  # an admission webhook may take 10 s
GROWTH = 3
LONGEST = 60.0  # the API server's own limit for a request
LATENCY_KEPT = 300.0

_Kind = tuple[str, str, bool]  # the method, the resource, and whether the path names one object


class Timeouts:
    def __init__(self, clock: Callable[[], float], first: float = FIRST) -> None:
        self._clock = clock
        self._first = first
        self._lengthened: dict[_Kind, float] = {}
        self._latency = self._measured_at = 0.0

    @property
    def latency(self) -> float:
        """About how long the slowest of the recent replies took."""
        return self._latency if self._clock() - self._measured_at < LATENCY_KEPT else 0

    def of(self, method: str, path: str) -> float:
        first = max(self._first, FIRST_FOR_CREATE if method == "POST" else 0)
        return min(LONGEST, max(first, 2 * self.latency, self._lengthened.get(_kind(method, path), 0)))

    def answered(self, method: str, path: str, seconds: float) -> None:
        self._lengthened.pop(_kind(method, path), None)
        if seconds > self.latency / 2:
            self._latency, self._measured_at = seconds, self._clock()

    def expired(self, method: str, path: str, timeout: float) -> None:
        kind = _kind(method, path)
        self._lengthened[kind] = max(self._lengthened.get(kind, 0), GROWTH * timeout)


def _kind(method: str, path: str) -> _Kind:
    """The kind of a call, each of which has a timeout of its own.

    A webhook slows only one kind of call, so the quick replies to the others must not shorten its timeout.
    """
    parts = path.split("/")[4 if path.startswith("/apis/") else 3 :] or [""]  # resources and names, in turn
    is_named = len(parts) % 2 == 0
    return method, parts[-2 if is_named else -1], is_named
