"""Cuts a JSON object into the text of each member, without holding the event loop.

Parsing 10 MiB of small lists or numbers takes seconds. A thread does not help, because the parser keeps Python's global
lock throughout. So the values of a large object are not parsed: their ends are found by following quotes and brackets.
"""

import asyncio
import json
import re

MAX_MEMBERS = 32  # a Jupyter message has 8
LONGEST_PARSED = 2**16
SLICE = 2**13  # characters in one turn of the event loop

_KEY = re.compile(r'\s*(?P<separator>[{,])\s*"(?P<name>[^"]*)"\s*:\s*')
_TOKEN = re.compile(r'["\[\]{}\\]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_DECODER = json.JSONDecoder()


async def cut_members(text: str) -> dict[str, str]:
    """Raises ValueError, though not for every mistake inside a large object's values."""
    members, end = {}, 0
    for separator in "{" + "," * (MAX_MEMBERS - 1):
        if not (key := _KEY.match(text, end)) or key["separator"] != separator:
            break
        start = key.end()
        if len(text) > LONGEST_PARSED and text.startswith(("{", "[", '"'), start):
            end = await _find_end(text, start)
        else:
            _, end = _DECODER.raw_decode(text, start)
        members[key["name"]] = text[start:end]
    if text[end:].strip() != "}":
        raise ValueError(f"it is no JSON object of up to {MAX_MEMBERS} members")
    return members


async def _find_end(text: str, start: int) -> int:
    """Where the object, array or string that opens at `start` has closed."""
    depth, in_string, escaped = 0, False, -1
    for offset in range(start, len(text), SLICE):
        for token in _TOKEN.finditer(text, offset, offset + SLICE):
            if token.start() == escaped:
                continue
            if token[0] == "\\":
                escaped = token.end()
            elif token[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += _DEPTH_CHANGE[token[0]]
            if not (depth or in_string):
                return token.end()
        await asyncio.sleep(0)
    raise ValueError("a quote or a bracket in it is never closed")
