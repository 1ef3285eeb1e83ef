"""Cutting an object into its members, against the standard parser."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.messaging import json_members
from eg_proxies.messaging.json_members import LONGEST_PARSED, SLICE, cut_members

TEXTS = st.text('"\\[]{},: aé\n\ud83d', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)
PADDING = " " * LONGEST_PARSED


@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]), st.booleans())
async def test_each_member_is_cut_whole_wherever_the_slices_end(values, slice_size, indent, ascii_only):
    whole = {f"member{number}": value for number, value in enumerate(values)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_members, "SLICE", slice_size)
        members = await cut_members(json.dumps(whole, indent=indent, ensure_ascii=ascii_only) + PADDING)
    assert {name: json.loads(text) for name, text in members.items()} == whole


async def test_a_large_value_is_not_parsed_and_the_event_loop_gets_a_turn_after_each_slice():
    value = "[" + "[not JSON]," * SLICE + "]"
    cutting, turns = asyncio.ensure_future(cut_members(f'{{"content": {value}, "channel": "shell"}}')), 0
    while not cutting.done():
        turns += 1
        await asyncio.sleep(0)
    assert cutting.result() == {"content": value, "channel": '"shell"'}
    assert turns > len(value) // SLICE


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
@pytest.mark.parametrize(
    "text", ['{"a":[{}', '{"a":"b}', '{"a":"b\\"}', '{"a":{}', ',"a":{}}', '{"a":{}{"b":1}', '{"a":{}}}']
)
async def test_broken_punctuation_is_a_value_error(text, padding):
    with pytest.raises(ValueError):
        await cut_members(text + padding)
