import pytest

from eg_proxies.config.parsing.scalars import LONGEST_VALUE, parse_count, parse_share, parse_switch


@pytest.mark.parametrize("typed", [True, "true", "True", '"True"', "yes", "YES", " on ", 1, "1"])
def test_switched_on(typed):
    assert parse_switch(typed) is True


@pytest.mark.parametrize("typed", [False, "false", "False", "no", "off", "never", 0, "0"])
def test_switched_off(typed):
    assert parse_switch(typed) is False


@pytest.mark.parametrize(("typed", "count"), [(64, 64), ("64", 64), (64.0, 64), ("1.2e+06", 1_200_000), ("off", 0)])
def test_counts(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize(
    ("typed", "share"), [(0.8, 0.8), ("80%", 0.8), ("80 %", 0.8), (80, 0.8), ("1%", 0.01), (True, 0.9), ("off", 0)]
)
def test_shares(typed, share):
    assert parse_share(typed, when_on=0.9) == share


@pytest.mark.parametrize("typed", ["maybe", 2, "-1", "tru"])
def test_not_a_switch(typed):
    with pytest.raises(ValueError, match="true or false"):
        parse_switch(typed)


@pytest.mark.parametrize("typed", ["1.5", -1, "many", True, "1e10"])
def test_not_a_count(typed):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(typed)


@pytest.mark.parametrize("typed", ["100%", 150, "1.0", "-0.5", "most"])
def test_not_a_share(typed):
    with pytest.raises(ValueError, match="below the whole"):
        parse_share(typed, when_on=0.9)


def test_the_length_limit():
    assert parse_count("7".zfill(LONGEST_VALUE)) == 7
    with pytest.raises(ValueError, match=f"longer than {LONGEST_VALUE}"):
        parse_count("7".zfill(LONGEST_VALUE + 1))
