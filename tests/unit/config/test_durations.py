import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.parsing.durations import LONGEST, duration_label, parse_duration

SPELLINGS = {
    90: [90, 90.0, "90", '"90"', "90s", "1m30s", "1m 30s", "1.5 min", "90 Seconds", "1 minute and 30 seconds", "+90"],
    7200: ["2h", "2 hours", "2 HRS", " 2h\n", "PT2H", "pt120m", "PT1H60M"],
    86400: ["1d", "1 day", "24h", "P1D"],
    93600: ["P1DT2H", "1d2h"],
    604800: ["1w", "P1W"],
    365 * 86400: ["1y", "1 year", "1 yr", "P1Y"],
    LONGEST: ["100y", "100 Years", "36500d"],
    1_200_000: ["1.2e+06", 1.2e06, "1.2E6"],
    0.5: ["500ms", ".5", "0.5s"],
    0: [0, "0", "0s", "0.0", "never", "Never", "off", "OFF", "none", False],
}


@pytest.mark.parametrize(("typed", "seconds"), [(typed, key) for key, row in SPELLINGS.items() for typed in row])
def test_durations_as_people_type_them(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(
    "typed",
    ["soon", "-5", "-1h", "1h30", "1:30", "h", "P", "PT", "P1M", "1 month", "1.2.3s", "1 000", "inf", "nan", True],
)
def test_an_unreadable_duration_is_refused_with_a_good_spelling(typed):
    with pytest.raises(ValueError, match="like 90s"):
        parse_duration(typed)


@pytest.mark.parametrize("typed", ["101y", "100y 1s", "36501d", "P101Y", "-5", "-1h", -1])
def test_a_duration_out_of_range_is_told_the_range(typed):
    with pytest.raises(ValueError, match="is outside the range of 0 to 100 years"):
        parse_duration(typed)


@pytest.mark.parametrize(("typed", "cause"), [("1,5h", "comma"), ("3,600", "comma"), ("1e99", "100 years")])
def test_other_refusals_name_their_cause(typed, cause):
    with pytest.raises(ValueError, match=cause):
        parse_duration(typed)


@pytest.mark.parametrize(
    ("seconds", "label"),
    [(0.5, "0.5 s"), (45, "45 s"), (59.7, "1 min"), (90, "1 min 30 s"), (3601, "1 h"), (5400, "1 h 30 min")],
)
def test_labels(seconds, label):
    assert duration_label(seconds) == label


@given(st.integers(0, 999), st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_every_notation_gives_the_same_sum(days, hours, minutes, seconds):
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    for typed in (
        total,
        f"{total:.9e}",
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days} Days {hours} hours {minutes} min {seconds} sec",
        f"P{days}DT{hours}H{minutes}M{seconds}S",
    ):
        assert parse_duration(typed) == total


@given(st.integers(1, LONGEST))
def test_a_label_can_be_typed_back_and_never_overstates(seconds):
    assert 0.95 * seconds <= parse_duration(duration_label(seconds)) <= seconds


@given(st.text() | st.text("0123456789.e+- ptdhmsw", max_size=12) | st.floats() | st.integers())
def test_any_value_is_a_stable_duration_in_range_or_is_refused(typed):
    try:
        seconds = parse_duration(typed)
    except ValueError as error:
        assert str(error).startswith(("is ", "has "))
    else:
        assert 0 <= seconds <= LONGEST
        assert parse_duration(seconds) == seconds
