"""The one exception that carries a message meant for a person."""

LONGEST_QUOTE = 80


class Refusal(Exception):
    """Why something cannot be done: the cause first, then the remedy.

    `status` is the HTTP status for the client, and `reason` a metric label from a small fixed set.
    """

    def __init__(self, message: str, status: int = 400, reason: str = "bad_input") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


def quoted(value: object) -> str:
    """Someone's input, short and with control characters escaped, for use in a message."""
    text = repr(value)
    return text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "..."
