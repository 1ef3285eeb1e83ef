"""Which pages of an allocation have to be stored."""

import mmap
import random

import pytest

from eg_proxies.in_kernel import pages

PAGE = pages.PAGE


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_pagemap", [True, False], ids=["Linux", "gVisor"])
@pytest.mark.parametrize("seed", range(5))
def test_all_but_whole_pages_of_zeros(seed, has_pagemap, monkeypatch, tmp_path):
    if not has_pagemap:
        monkeypatch.setattr(pages, "_PAGEMAP", tmp_path / "missing")
    rng, size = random.Random(seed), pages.WORTH_ASKING + 8 * PAGE
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    low, high = rng.randrange(2 * PAGE), size - rng.randrange(2 * PAGE)
    marks = [low, high - 1, *rng.sample(range(low, high), 200)]
    for place in rng.sample(range(size), 200):
        memory[place] = 0
    for place in marks:
        memory[place] = 1
    start = pages.address_of(memory)
    runs = [(first - start, end - start) for first, end in pages.used_runs(start + low, start + high)]
    assert (runs[0][0], runs[-1][1]) == (low, high)
    stored = [page for first, end in runs for page in range(first // PAGE, (end - 1) // PAGE + 1)]
    assert stored == sorted({place // PAGE for place in marks})
    assert all(memory[place] == 1 for place in marks)
