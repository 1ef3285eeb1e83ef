"""The exceptions that stand for a known situation, as against a bug."""

from enum import Enum

from eg_proxies.model.causes import WOKEN, Cause

LONGEST_QUOTE = 80


class ExpectedError(Exception):
    """Whoever asked for the work deals with it, so it needs no traceback in the log."""


class Failure(str, Enum):
    """The kind of a Refusal. It is the `reason` label of the metric for failed launches."""

    BAD_INPUT = "bad_input"
    REFUSED = "refused"
    OVER_CEILING = "over_ceiling"
    MISSING_OBJECT = "missing_object"
    SERVICE_ACCOUNT = "service_account"
    QUOTA = "quota"
    IMAGE = "image"
    EXIT = "exit"
    SCRIPT = "script"
    TIMEOUT = "timeout"
    QUEUED = "queued"
    QUEUE_FULL = "queue_full"
    BREAKER = "breaker"
    STUCK = "stuck"
    SESSION = "session"
    CANCELLED = "cancelled"


# A failed start's cause in the history is its Failure.
_RECORDED_FAILURES = [each.value for each in Failure if each is not Failure.CANCELLED]
RECORDED_CAUSES = tuple(dict.fromkeys([*(each.value for each in Cause), WOKEN, *_RECORDED_FAILURES]))


class Refusal(ExpectedError):
    """Why something cannot be done, in words for a person: the cause first, then the remedy.

    `status` is the HTTP status for the client. `reason` is a Cause when a starting pod was ended from outside.
    """

    def __init__(
        self, message: str, status: int = 400, reason: Failure | Cause = Failure.BAD_INPUT, *, to_operator: bool = False
    ) -> None:
        super().__init__(message)
        self.needs_operator = to_operator or reason is not Failure.BAD_INPUT  # its user cannot simply retype it
        self.status = status
        self.reason = reason


def quoted(value: object) -> str:
    """Someone's input, short and with control characters escaped, for use in a message."""
    text = repr(value)
    return text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "..."
