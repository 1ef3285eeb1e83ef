"""Bounds the pods that are not running yet. Other launches wait their turn, in a queue that is fair between users."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from eg_proxies.model.errors import Failure, Refusal

TRY_AGAIN_IN = 10


@dataclass(eq=False)
class Ticket:
    user: str
    image: str
    kernelspec: str
    limit: int  # 0 is none
    urgent: bool  # a restart or a wake
    give_way: Callable[[], None] | None = None  # for a refill of the warm pool, which this calls off
    reason: str = "creating"  # why its pod is pending, as a metric label
    turn: "asyncio.Future[None]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @property
    def image_limit(self) -> int:
        """Some places stay free for other images, or one that is slow to pull would take them all."""
        return max(1, self.limit - max(1, self.limit // 4))

    @property
    def is_refill(self) -> bool:
        return self.give_way is not None

    @property
    def refill_limit(self) -> float:
        """A refill begins only below this many pending pods, since one that is in a pull cannot give its place up."""
        return max(1, self.image_limit // 2) if self.limit else math.inf


class Admission:
    def __init__(self) -> None:
        self.pending: set[Ticket] = set()
        self.queue: list[Ticket] = []
        self._refills: list[Ticket] = []  # pending or not. They get a place only while the queue is empty.
        self._turns: dict[str, int] = {}  # when each user last got a place
        self._clock = 0

    async def enter(self, ticket: Ticket, most_queued: int) -> None:
        """Whatever the outcome, `leave` must follow. A `most_queued` of 0 is no bound."""
        (self._refills if ticket.is_refill else self.queue).append(ticket)
        self._admit()
        starts = [waiting for waiting in self.queue if not waiting.urgent]
        if ticket in starts and 0 < most_queued < len(starts):
            # The user with most in the queue gives way, so that one person's retries cannot fill it.
            load = Counter(waiting.user for waiting in starts)
            loser = max(reversed(starts), key=lambda waiting: load[waiting.user])
            self.queue.remove(loser)
            message = f"The launch queue is full. Try again in {TRY_AGAIN_IN} s. Ahead are {self.describe()}."
            loser.turn.set_exception(Refusal(message, 429, Failure.QUEUE_FULL))
        await asyncio.shield(ticket.turn)

    def leave(self, ticket: Ticket) -> None:
        for tickets in (self.queue, self._refills):
            if ticket in tickets:
                tickets.remove(ticket)
        self.pending.discard(ticket)
        self._admit()

    def is_queued(self, ticket: Ticket) -> bool:
        return ticket in self.queue or (ticket in self._refills and ticket not in self.pending)

    def ahead_of(self, ticket: Ticket) -> int:
        """The pending pods, and the launches that came before it and are at least as urgent."""
        earlier = self.queue[: self.queue.index(ticket)]
        return len(self.pending) + sum(waiting.urgent >= ticket.urgent for waiting in earlier)

    def describe(self) -> str:
        kinds = Counter((ticket.image, ticket.reason) for ticket in self.pending).most_common(3)
        detail = "; ".join(f"{count} {reason.replace('_', ' ')}, image {image}" for (image, reason), count in kinds)
        return f"{len(self.pending)} pending pods ({detail})"

    def _admit(self) -> None:
        self._admit_users()
        for refill in self._refills:
            if refill not in self.pending:
                if not self.queue and len(self.pending) < refill.refill_limit:
                    self.pending.add(refill)
                    refill.turn.set_result(None)
            elif refill.give_way and any(
                waiting.image == refill.image or len(self.pending) >= waiting.limit for waiting in self.queue
            ):
                refill.give_way()

    def _admit_users(self) -> None:
        while self.queue:
            images = Counter(ticket.image for ticket in self.pending)
            users = Counter(ticket.user for ticket in self.pending)
            ready = [
                (not ticket.urgent, users[ticket.user], self._turns.get(ticket.user, 0), position)
                for position, ticket in enumerate(self.queue)
                if not ticket.limit or (len(self.pending) < ticket.limit and images[ticket.image] < ticket.image_limit)
            ]
            if not ready:
                return
            chosen = self.queue.pop(min(ready)[-1])
            self._clock += 1
            self._turns[chosen.user] = self._clock
            self.pending.add(chosen)
            chosen.turn.set_result(None)
        self._turns = {ticket.user: self._turns.get(ticket.user, 0) for ticket in self.pending}
