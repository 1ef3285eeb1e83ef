import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.parsing.structures import (
    DEEPEST_NESTING,
    LONGEST_TEXT,
    MAX_YAML_PARTS,
    parse_objects,
    parse_structure,
    parse_text_mapping,
)

VOLUMES = [{"name": "data", "nfs": {"path": "/a b", "readOnly": True}}]


@pytest.mark.parametrize(
    "typed",
    [
        VOLUMES,
        json.dumps(VOLUMES),
        json.dumps(VOLUMES, separators=(",", ":")),
        json.dumps(VOLUMES, indent="\t").replace("\n", "\r\n"),
        "\ufeff" + json.dumps(VOLUMES),
        repr(VOLUMES),
        "[{name: data, nfs: {path: /a b, readOnly: true}},]",
        yaml.safe_dump(VOLUMES),
    ],
)
def test_a_list_as_json_or_yaml(typed):
    assert parse_objects(typed) == VOLUMES


def test_what_json_cannot_carry_stays_text():
    assert parse_objects("[{subPath: 2025-01-02, size: .inf}]") == [{"subPath": "2025-01-02", "size": "Infinity"}]


@pytest.mark.parametrize("typed", ["data", "{name: data}", "[data]", "[[]]", "null", "7", {"name": "data"}])
def test_other_shapes_are_refused_with_an_example(typed):
    with pytest.raises(ValueError, match="not a list of mappings"):
        parse_objects(typed)


@pytest.mark.parametrize(
    "typed",
    [
        *("[{name: data}", "a: b: c", "[]\n---\n[]", "\0", "{[a]: b}", "!!python/name:os.getcwd", "!!set {a}"),
        *("!!bool perhaps", "!!int x", '!!float ""', '"\\UFFFFFFFF"'),
    ],
)
def test_broken_text_is_refused(typed):
    with pytest.raises(ValueError, match="neither JSON nor YAML"):
        parse_structure(typed)


def test_the_nesting_limit():
    deepest = "[" * DEEPEST_NESTING + "]" * DEEPEST_NESTING
    assert json.dumps(parse_structure(deepest)) == deepest
    for typed in (f"[{deepest}]", "[" * LONGEST_TEXT, "- " * 5000, '{"a":' * 3000):
        with pytest.raises(ValueError, match=f"more than {DEEPEST_NESTING} levels"):
            parse_structure(typed)


def test_the_size_limit():
    assert parse_structure("[]".ljust(LONGEST_TEXT)) == []
    with pytest.raises(ValueError, match=f"longer than {LONGEST_TEXT}"):
        parse_structure("[]".ljust(LONGEST_TEXT + 1))


def test_long_yaml_is_refused_where_json_is_read():
    items = ["a"] * MAX_YAML_PARTS
    assert parse_structure(repr(items[1:])) == items[1:]
    assert parse_structure(json.dumps(items)) == items
    with pytest.raises(ValueError, match=f"more than {MAX_YAML_PARTS} parts"):
        parse_structure(repr(items))


def test_aliases_are_refused():
    with pytest.raises(ValueError, match="alias"):
        parse_structure("[&a [x, x], &b [*a, *a], [*b, *b]]")


@pytest.mark.parametrize(
    ("typed", "mapping"),
    [
        ({"spot": True, "tier": 3, "pool": "a"}, {"spot": "true", "tier": "3", "pool": "a"}),
        ('{"spot": true, "version": 1.10}', {"spot": "true", "version": "1.10"}),
        ("{spot: yes, zone: 010, on: 12:30}", {"spot": "yes", "zone": "010", "on": "12:30"}),
        ("pool: spot", {"pool": "spot"}),
    ],
)
def test_labels_stay_as_typed(typed, mapping):
    assert parse_text_mapping(typed) == mapping


@pytest.mark.parametrize("typed", ["pool=spot", "[a]", "{a: [b]}", '{"a": null}', {"a": {}}])
def test_not_labels(typed):
    with pytest.raises(ValueError, match="not a mapping of names to text"):
        parse_text_mapping(typed)


@given(st.lists(st.dictionaries(st.text(max_size=8), st.text() | st.integers(), max_size=3), max_size=3), st.booleans())
def test_any_json_list_comes_back_unchanged(objects, ensure_ascii):
    assert parse_objects(json.dumps(objects, ensure_ascii=ensure_ascii)) == objects


@given(st.text("[]{}:,-?&*!|>'\"#%@ \n\ta1.=<", max_size=20))
def test_any_text_is_plain_json_or_is_refused(typed):
    try:
        parsed = parse_structure(typed)
    except ValueError as error:
        assert str(error).startswith(("is ", "uses "))
    else:
        assert json.loads(json.dumps(parsed, allow_nan=False)) == parsed
