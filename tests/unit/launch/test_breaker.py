from contextlib import suppress

import pytest

from eg_proxies.launch.breaker import FORGET_AFTER, Breaker
from eg_proxies.launch.failures import ImageFailure
from eg_proxies.model.errors import Refusal

from ..builders import IMAGE, refusal
from ..builders import settings as settings_of

PULL = (f"Image {IMAGE} cannot be pulled", 400, "image")
EXIT = (f"Kernel exited with code 1 (image {IMAGE})", 500, "exit")


class Launches:
    def __init__(self):
        self.now = 0.0
        self.trips = []
        self.settings = settings_of()
        self.breaker = Breaker(lambda: self.now, lambda: self.trips.append(self.now))

    def guard(self, user="jo", image=IMAGE, **request):
        return self.breaker.guard(image, "python", user, request | {"KERNEL_USERNAME": user}, self.settings)

    def tried(self, failure=None, kind=ImageFailure, **who):
        """Whether a launch, which would end in `failure`, is let through."""
        tried = False
        with suppress(Refusal), self.guard(**who):
            tried = True
            if failure:
                raise kind(*failure)
        return tried

    def fail(self, failure, times=3, **who):
        assert all(self.tried(failure, **who) for _ in range(times))


@pytest.fixture
def launches():
    return Launches()


def test_it_opens_after_three_failures_with_their_cause_and_when_to_try_again(launches):
    launches.fail(PULL)
    launches.now = 10
    refused = refusal(launches.guard(user="sam").__enter__)
    assert str(refused).startswith(PULL[0])
    assert str(refused).endswith("Try again in 20 s.")
    assert (refused.status, launches.breaker.open_count(), launches.trips) == (503, 1, [0])


def test_a_success_starts_the_count_again(launches):
    for _ in range(3):
        launches.fail(PULL, times=2)
        assert launches.tried()


def test_failures_for_different_reasons_do_not_add_up(launches):
    launches.fail(PULL, times=2)
    launches.fail(EXIT, times=2)
    assert launches.tried()


def test_a_single_trial_closes_it(launches):
    launches.fail(PULL)
    launches.now = 30
    with launches.guard():
        assert not launches.tried(user="sam")
    assert launches.breaker.open_count() == 0
    assert launches.tried(user="sam")


def test_a_trial_that_waits_for_long_does_not_keep_the_next_out(launches):
    launches.fail(PULL)
    launches.now = 30
    with launches.guard():
        launches.now = 60
        assert launches.tried(user="sam")


def test_a_failed_trial_starts_another_cooldown(launches):
    launches.fail(PULL)
    launches.now = 30
    assert launches.tried(PULL)
    launches.now = 59
    assert not launches.tried()
    launches.now = 60
    assert launches.tried()
    assert launches.trips == [0]


def test_an_abandoned_trial_makes_way_for_the_next(launches):
    launches.fail(PULL)
    launches.now = 30
    with pytest.raises(TimeoutError), launches.guard():
        raise TimeoutError
    assert launches.tried()


@pytest.mark.parametrize("cooldown", [30, 3600])
def test_it_holds_for_the_cooldown_and_closes_by_itself(launches, cooldown):
    launches.settings = settings_of(breaker_cooldown=cooldown)
    launches.fail(PULL)
    launches.now = cooldown - 1
    assert not launches.tried()
    launches.now = cooldown + FORGET_AFTER
    assert launches.breaker.open_count() == 0


@pytest.mark.parametrize(
    ("failure", "bad"),
    [
        (PULL, {"KERNEL_NAMESPACE": "no-pull-secret"}),
        (PULL, {"KERNEL_SERVICE_ACCOUNT_NAME": "no-pull-secret"}),
        (("Image typo:1 cannot be pulled", 400, "image"), {"image": "typo:1"}),
        (EXIT, {"KERNEL_WORKING_DIR": "/nowhere"}),
        (EXIT, {}),
    ],
)
def test_one_users_bad_input_stops_only_that_input(launches, failure, bad):
    launches.fail(failure, **bad)
    assert not launches.tried(**bad)
    assert launches.tried(user="sam")


def test_an_exit_that_two_users_met_stops_everyone(launches):
    launches.fail(EXIT, times=2)
    launches.fail(EXIT, times=1, user="sam")
    assert not launches.tried(user="kim")


@pytest.mark.parametrize(
    "failure",
    [
        (f"Image {IMAGE} is probably still being pulled", 504, "timeout"),
        ("Exceeded quota", 403, "quota"),
        (f"Image {IMAGE}-sidecar cannot be pulled", 400, "image"),
    ],
)
def test_what_says_nothing_about_the_image_never_opens_it(launches, failure):
    launches.fail(failure, times=10, kind=Refusal)
    assert launches.trips == []


def test_it_can_be_turned_off(launches):
    launches.settings = settings_of(breaker_threshold="off")
    launches.fail(PULL, times=10)
    assert launches.trips == []
