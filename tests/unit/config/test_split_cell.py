"""Finding a cell's `%kernel` lines among Python code."""

import ast

from hypothesis import example, given
from hypothesis import strategies as st

from eg_proxies.config.commands import MAX_SCANNED, split_cell

COMMAND = "%kernel memory 2Gi"
PIECES = st.lists(st.sampled_from(["a", "\n", "#", "(", "]", "`", "' ", '" ', "\\\\", "\\'", '\\"', "\n!", "\n%"]))
STRINGS = st.builds(
    lambda prefix, quote, before, after: f"{prefix}{quote}{''.join(before)}\n{COMMAND}\n{''.join(after)}{quote}",
    st.sampled_from(["", "r", "b", "f"]),
    st.sampled_from(['"""', "'''"]),
    PIECES,
    PIECES,
)
PLACES = [
    "x = {}",
    "{}",
    "x = \\\n{}",
    "x = 'a' \\\n  % {}",
    "x = ('%s'\n  % {})",
    "x = (a\n  != f(b,\n  c), {})",
    "x = ['#', \"'\"]  # it's (\ny = {}",
    "def f():\n    return {}",
]
CELLS = st.lists(st.builds(str.format, st.sampled_from(PLACES), STRINGS), min_size=1, max_size=3).map("\n".join)


@given(CELLS)
def test_a_line_inside_a_string_is_no_command(code):
    ast.parse(code)
    assert split_cell(code) == ([], code)


@given(CELLS)
@example("print('%s'\n      % x)")
def test_a_line_after_any_code_is_found_and_the_code_is_kept(code):
    lines, rest = split_cell(f"{code}\n{COMMAND}")
    assert ([line.words for line in lines], rest) == (["memory 2Gi"], f"{code}\n")


def test_only_the_beginning_of_a_long_cell_is_searched_and_the_rest_is_kept():
    tail = "#\n" * MAX_SCANNED + COMMAND
    lines, rest = split_cell(f"%kernel\n{tail}")
    assert (len(lines), rest) == (1, f"\n{tail}")
