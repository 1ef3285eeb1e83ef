"""Bounds the pods that are not running yet. Other launches wait their turn, in a queue that is fair between users."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from eg_proxies.model.errors import Failure, Refusal

TRY_AGAIN_IN = 10


class Priority(IntEnum):
    REFILL = 0  # of the warm pool
    START = 1
    RETURN = 2  # a restart or a wake


@dataclass(eq=False)
class Ticket:
    user: str
    image: str
    kernelspec: str
    limit: int  # of pending pods, where 0 is none
    priority: Priority
    give_way: Callable[[], None] = lambda: None  # calls a refill off, when a user's launch needs its place
    reason: str = "creating"  # why its pod is pending, as a metric label
    turn: "asyncio.Future[None]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    def has_room(self, pending: int, of_its_image: int) -> bool:
        """Whether it may begin beside that many pending pods.

        Some places stay free for other images, or one that is slow to pull would take them all. A refill leaves more,
        since one that is in a pull cannot give its place up.
        """
        for_one_image = max(1, self.limit - max(1, self.limit // 4))
        if self.priority is Priority.REFILL:
            return not self.limit or pending < max(1, for_one_image // 2)
        return not self.limit or (pending < self.limit and of_its_image < for_one_image)


class Admission:
    def __init__(self) -> None:
        self.pending: list[Ticket] = []
        self.waiting: list[Ticket] = []
        self._turns: dict[str, int] = {}  # when each user last got a place
        self._clock = 0

    @property
    def queue(self) -> list[Ticket]:
        """The users' launches that wait. Refills get a place only while there are none."""
        return [ticket for ticket in self.waiting if ticket.priority > Priority.REFILL]

    async def enter(self, ticket: Ticket, max_queued: int) -> None:
        """Wait for a place. Whatever the outcome, `leave` must follow. A `max_queued` of 0 is no bound."""
        self.waiting.append(ticket)
        self._admit()
        starts = [each for each in self.waiting if each.priority is Priority.START]
        if ticket in starts and 0 < max_queued < len(starts):
            # The user with most in the queue gives way, so that one person's retries cannot fill it.
            load = Counter(each.user for each in starts)
            loser = max(reversed(starts), key=lambda each: load[each.user])
            self.waiting.remove(loser)
            message = f"The launch queue is full. Try again in {TRY_AGAIN_IN} s. Ahead are {self.describe()}."
            loser.turn.set_exception(Refusal(message, 429, Failure.QUEUE_FULL))
        await asyncio.shield(ticket.turn)

    def leave(self, ticket: Ticket) -> None:
        for tickets in (self.waiting, self.pending):
            if ticket in tickets:
                tickets.remove(ticket)
        self._admit()

    def ahead_of(self, ticket: Ticket) -> int:
        """Count the pending pods, and the launches that came before it and have at least its priority."""
        earlier = self.waiting[: self.waiting.index(ticket)]
        return len(self.pending) + sum(each.priority >= ticket.priority for each in earlier)

    def describe(self) -> str:
        kinds = Counter((ticket.image, ticket.reason) for ticket in self.pending).most_common(3)
        detail = "; ".join(f"{count} {reason.replace('_', ' ')}, image {image}" for (image, reason), count in kinds)
        return f"{len(self.pending)} pending pods ({detail})"

    def _admit(self) -> None:
        while ticket := self._next():
            self._clock += 1
            self._turns[ticket.user] = self._clock
            self.waiting.remove(ticket)
            self.pending.append(ticket)
            ticket.turn.set_result(None)
        if not (queue := self.queue):
            self._turns = {each.user: self._turns.get(each.user, 0) for each in self.pending}
        for refill in [each for each in self.pending if each.priority is Priority.REFILL]:
            if any(each.image == refill.image or len(self.pending) >= each.limit for each in queue):
                refill.give_way()

    def _next(self) -> Ticket | None:
        """Of the highest priority, the ticket whose user has fewest pending pods, and then has waited longest."""
        if not self.waiting:
            return None
        images = Counter(each.image for each in self.pending)
        users = Counter(each.user for each in self.pending)
        ready = (each for each in self.queue or self.waiting if each.has_room(len(self.pending), images[each.image]))
        return min(
            ready, key=lambda each: (-each.priority, users[each.user], self._turns.get(each.user, 0)), default=None
        )
