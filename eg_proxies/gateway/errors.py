"""Between our refusals and the HTTP errors that the gateway raises and sends."""

from collections.abc import Iterator
from contextlib import contextmanager

from tornado.web import HTTPError

from eg_proxies.model.errors import Failure, Refusal


class Refused(HTTPError):
    """EG sends `log_message` as the reply's `message`, and Tornado's own doubles each % in it."""

    log_message = ""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.status, str(refusal))
        self.log_message = str(refusal)
        self.refusal = refusal


@contextmanager
def as_reply() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refused(refusal) from None


@contextmanager
def as_refusal() -> Iterator[None]:
    """EG puts the cause in `reason`, where no notebook shows it and a line break would corrupt the reply."""
    try:
        yield
    except Refused as error:
        raise error.refusal from None
    except HTTPError as error:
        raise Refusal(str(error.reason or error.log_message), error.status_code, Failure.REFUSED) from None
