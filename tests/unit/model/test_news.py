from dataclasses import replace
from functools import reduce
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.news import MAX_NEWS, MAX_PAGES, Heard, News, with_news
from eg_proxies.model.variables import Shortfall, Variables

OUTCOMES = [None, Variables(), Variables(left_out=(("s", "a socket"),)), Variables(shortfall=Shortfall.ROOM)]
CAUSES = [Cause.OOM_KILLED, Cause.CULLED, Cause.OPERATOR, Cause.LAUNCH_FAILED]
ITEMS = st.builds(
    lambda cause, variables, stops: News(
        Termination(cause, ""), variables, stops and not (variables and variables.is_whole)
    ),
    st.sampled_from(CAUSES),
    st.sampled_from(OUTCOMES),
    st.booleans(),
)


def pairs_of_cursors(pages):
    """Each of a pair knows some of that many pages, in an order of its own."""
    random = Random(0)

    def cursors():
        names = random.sample(range(pages), random.randint(pages // 2, MAX_PAGES))
        return Heard(3, {str(name): random.randint(0, 3) for name in names})

    return [(cursors(), cursors()) for _ in range(200)]


@given(st.lists(ITEMS, min_size=MAX_NEWS, max_size=4 * MAX_NEWS))
def test_wherever_a_page_has_got_to_it_hears_of_a_loss_as_grave_as_any_that_was_trimmed(items):
    news = reduce(with_news, items, ())
    assert (len(news), news[-1]) == (MAX_NEWS, replace(items[-1], number=len(items)))
    for heard in range(len(items)):
        unheard = [each for each in news if each.number > heard]
        assert max(each.weight for each in unheard) == max(each.weight for each in items[heard:])


def test_a_restart_drops_what_came_before_and_the_numbers_go_on():
    died, restarted = News(Termination(Cause.CRASHED, ""), stops_cell=True), News(Termination(Cause.RESTARTED, ""))
    news = reduce(with_news, [died, died, restarted, died], ())
    assert [(each.number, each.stops_cell) for each in news] == [(3, False), (4, True)]


def test_a_new_page_begins_where_the_furthest_has_got_to():
    heard = Heard(0, {"behind": 0}).merged(Heard(5, {"ahead": 5}))
    assert [heard.by(page) for page in ("behind", "ahead", "new")] == [0, 5, 5]


def test_a_merge_moves_no_page_past_what_it_has_heard_and_none_back():
    for one, other in pairs_of_cursors(MAX_PAGES):
        merged = one.merged(other)
        for page in {*one.by_page, *other.by_page}:
            assert merged.by(page) == max(each.by_page.get(page, 0) for each in (one, other))


def test_a_gateway_and_its_store_agree_after_one_merge_however_many_pages_there_were():
    """Or each would keep bringing back the pages that the other had dropped, with a write every time."""
    for own, found in pairs_of_cursors(MAX_PAGES + 8):
        stored = found.merged(own)
        assert own.merged(stored) == stored
        assert len(stored.by_page) <= MAX_PAGES
