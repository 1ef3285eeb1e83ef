from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from eg_proxies.config.parsing.quantities import (
    LEAST_MEMORY,
    MAX_MEMORY,
    MAX_MILLICORES,
    cpu_quantity,
    memory_label,
    memory_quantity,
    memory_text,
    parse_cpu,
    parse_memory,
    parse_size,
)

from ..builders import GIB, MIB

SIZES = st.builds(
    lambda count, unit: count * unit, st.integers(1, 10**6), st.sampled_from([1, 1000, 1024, 10**6, MIB, 10**9, GIB])
).filter(lambda size: size >= LEAST_MEMORY)

SPELLINGS = {
    4 * GIB: ["4Gi", "4 GiB", "4gi", "4096Mi", "4GI", "4.0Gi", "+4Gi", "4194304Ki", "4294967296", "4294967296 bytes"],
    2 * GIB: [" 2Gi\r\n", '"2Gi"', "'2Gi'", "\u201c2Gi\u201d", "2\u00a0GiB", "\uff12Gi", "\ufeff2Gi", "2Gi\u200b"],
    4 * 10**9: ["4G", "4GB", "4g", "4 gb", "4e9", "4E9", "4e+09", "4000M", 4000000000, 4e9],
    1536 * MIB: ["1.5Gi", "1.50 GiB"],
    512 * MIB: [".5Gi", "0.5Gi"],
    512 * 10**6: ["512m", "512M", "512 mb"],
    16 * MIB: ["16Mi"],
    2**40: ["1Ti"],
    MAX_MEMORY: ["1024Pi", "1Ei", "1 EiB"],
    1181116007: ["1.1Gi"],
}


@pytest.mark.parametrize(("typed", "size"), [(typed, size) for size, row in SPELLINGS.items() for typed in row])
def test_memory_as_people_type_it(typed, size):
    assert parse_memory(typed) == size


@pytest.mark.parametrize(
    "typed",
    [
        *("512", "4", "0", "15Mi", "16M", "-1Gi", "inf", "nan", "lots", "Gi", "4Gi4", "4 G i", "1.2.3Gi", "4 000Mi"),
        *("4Xi", "1e99", "0x10000000", "1_000Mi", "50%", "2\u00b2Gi", 512, True, float("inf"), ["4Gi"]),
    ],
)
def test_unreadable_memory_is_refused_with_a_good_spelling(typed):
    with pytest.raises(ValueError, match="like 512Mi or 4Gi"):
        parse_memory(typed)


@pytest.mark.parametrize("typed", ["1025Pi", "2Ei", "2 EB", "1e99", "15Mi", "512", "0", "-1Gi"])
def test_memory_out_of_range_is_told_the_range(typed):
    with pytest.raises(ValueError, match="outside the range of 16 MiB to 1024 PiB"):
        parse_memory(typed)


@pytest.mark.parametrize("typed", ["0", "-1", "0.5m", "1000001", "1e20"])
def test_cpu_out_of_range_is_told_the_range(typed):
    with pytest.raises(ValueError, match="is outside the range of 1m to 1000000 cores"):
        parse_cpu(typed)


@pytest.mark.parametrize("typed", ["1,5Gi", "1,500Mi", "4,000,000,000", "1\uff0c5Gi"])
def test_a_comma_is_named_as_the_cause(typed):
    with pytest.raises(ValueError, match="comma"):
        parse_memory(typed)


@pytest.mark.parametrize(
    ("typed", "millicores"),
    [("2", 2000), (2, 2000), (0.5, 500), ("500m", 500), ("0.29", 290), ("1.5 cores", 1500), ("2 vCPU", 2000)],
)
def test_cpu_as_people_type_it(typed, millicores):
    assert parse_cpu(typed) == millicores


@pytest.mark.parametrize("typed", ["0", "-1", "0.0001", "2Gi", "many", "1e20"])
def test_unreadable_cpu_is_refused_with_a_good_spelling(typed):
    with pytest.raises(ValueError, match="like 500m or 2"):
        parse_cpu(typed)


@pytest.mark.parametrize(
    ("size", "quantity", "label"),
    [
        (300 * MIB, "300Mi", "300 MiB"),
        (1000 * MIB, "1000Mi", "1000 MiB"),
        (GIB, "1Gi", "1 GiB"),
        (1536 * MIB, "1536Mi", "1.5 GiB"),
        (4 * 10**9, "4G", "4 GB"),
        (512 * 10**6, "512M", "512 MB"),
    ],
)
def test_memory_is_written_as_it_was_set(size, quantity, label):
    assert (memory_quantity(size), memory_label(size)) == (quantity, label)


@pytest.mark.parametrize("typed", ["1.2Gi", "0.7Gi", "100.1Mi", "300Mi", "1536Mi", "1100M", "123456789"])
def test_a_person_reads_a_fraction_as_it_was_set(typed):
    assert memory_text(parse_memory(typed)) == typed


def test_a_fraction_in_a_display_name():
    assert memory_label(parse_memory("1.2Gi")) == "1.2 GiB"


@given(SIZES)
def test_what_a_person_reads_can_be_typed_back(size):
    assert parse_memory(memory_text(size)) == size


@given(SIZES)
def test_kubernetes_and_we_read_our_memory_quantity_alike(size):
    quantity = memory_quantity(size)
    assert parse_memory(quantity) == parse_quantity(quantity) == size


@given(st.integers(1, MAX_MILLICORES))
def test_kubernetes_and_we_read_our_cpu_quantity_alike(millicores):
    quantity = cpu_quantity(millicores)
    assert parse_cpu(quantity) == parse_cpu(millicores / 1000) == millicores
    assert parse_quantity(quantity) == Decimal(millicores) / 1000


@given(SIZES, st.sampled_from([str.lower, str.upper, " {} ".format, "{}B".format, '"{}"'.format]))
def test_case_and_padding_never_change_an_amount(size, retype):
    assert parse_memory(retype(memory_quantity(size))) == size


@given(st.text() | st.text("0123456789.e+- kmgtpib", max_size=12) | st.floats() | st.integers())
def test_any_value_is_an_amount_in_range_or_is_refused(typed):
    for parse, least, most in ((parse_memory, LEAST_MEMORY, MAX_MEMORY), (parse_cpu, 1, MAX_MILLICORES)):
        try:
            assert least <= parse(typed) <= most
        except ValueError as error:
            assert str(error).startswith(("is ", "has "))


@pytest.mark.parametrize("typed", [-1, "-1", "-64Mi"])
def test_a_negative_size_is_refused_and_off_is_named(typed):
    with pytest.raises(ValueError, match="or off"):
        parse_size(typed)
