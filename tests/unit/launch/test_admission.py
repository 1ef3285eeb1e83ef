import asyncio

import pytest

from eg_proxies.launch.admission import Admission, Priority, Ticket
from eg_proxies.model.errors import Refusal


class Door:
    def __init__(self, limit, most_queued=100):
        self.admission, self.limit, self.most_queued = Admission(), limit, most_queued
        self.entries = {}

    async def knock(self, user, image="python", urgent=False):
        ticket = Ticket(user, image, "spec", self.limit, Priority.RETURN if urgent else Priority.START)
        self.entries[ticket] = asyncio.ensure_future(self.admission.enter(ticket, self.most_queued))
        await asyncio.sleep(0)
        return ticket

    def drain(self):
        order = []
        while self.admission.pending:
            [ticket] = self.admission.pending
            order.append(ticket.user)
            self.admission.leave(ticket)
        return order


async def test_users_take_turns_and_restarts_go_first():
    door = Door(limit=1)
    for user in "aaaabbc":
        await door.knock(user)
    await door.knock("r", urgent=True)
    assert "".join(door.drain()) == "arbcabaa"


@pytest.mark.parametrize(("limit", "cold"), [(2, 1), (3, 2), (8, 6), (64, 48)])
async def test_one_image_leaves_places_for_others_and_the_bound_holds(limit, cold):
    door = Door(limit, most_queued=1000)
    for number in range(100):
        await door.knock(str(number), "cold")
    assert len(door.admission.pending) == cold
    assert await door.knock("x", "warm") in door.admission.pending
    for number in range(100):
        await door.knock(str(number), f"image-{number}")
    assert len(door.admission.pending) == limit


async def test_no_limit_admits_all():
    door = Door(limit=0)
    for number in range(200):
        await door.knock(str(number))
    assert not door.admission.queue


async def test_a_full_queue_turns_away_the_user_with_most_in_it_and_never_a_restart():
    door = Door(limit=1, most_queued=2)
    *_, greedy = [await door.knock("a") for _ in range(3)]
    modest, restart = await door.knock("b"), await door.knock("c", urgent=True)
    with pytest.raises(Refusal, match=r"Try again in \d+ s") as refusal:
        await door.entries[greedy]
    assert refusal.value.status == 429
    assert {modest, restart} <= set(door.admission.queue)


async def test_a_queue_whose_bound_is_off_takes_everyone():
    door = Door(limit=1, most_queued=0)
    for user in "abc":
        await door.knock(user)
    assert door.drain() == ["a", "b", "c"]


async def test_a_launch_that_gives_up_frees_its_place_in_the_queue():
    door = Door(limit=1)
    _, tired, _ = [await door.knock(user) for user in "abc"]
    door.entries[tired].cancel()
    door.admission.leave(tired)
    assert door.drain() == ["a", "c"]


async def test_a_refill_waits_behind_every_user_fills_no_queue_and_is_told_to_give_way():
    door, told = Door(limit=1, most_queued=1), []
    refills = [Ticket("pool", "python", "spec", 1, Priority.REFILL, lambda: told.append(True)) for _ in range(3)]
    entries = [asyncio.ensure_future(door.admission.enter(refill, 1)) for refill in refills]
    await asyncio.sleep(0)
    assert (door.admission.pending, door.admission.queue, told) == ([refills[0]], [], [])
    await door.knock("a")
    assert (told, door.drain()) == ([True], ["pool", "a", "pool", "pool"])
    await asyncio.gather(*entries, *door.entries.values())
