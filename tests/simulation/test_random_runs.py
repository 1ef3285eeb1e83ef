"""The seeded simulation. SIMULATION_OPERATIONS sets its length, and SIMULATION_SEED the first of its seeds."""

import os
from collections import Counter

import pytest

from .random_run import OPERATIONS, SITES, WEIGHTS, RandomRun
from .world import run

FIRST_SEED = int(os.environ.get("SIMULATION_SEED", 0))
RUNS = max(1, int(os.environ.get("SIMULATION_OPERATIONS", 17_000)) // OPERATIONS)
SHARES = min(2, RUNS)  # so that two processes can share a long simulation


def simulate(seed):
    site, is_gentle = SITES[seed % len(SITES)], seed % 3 == 0
    try:
        return run(
            lambda world: RandomRun(world, is_gentle=is_gentle).run(), seed, pool=2 * (seed // len(SITES) % 2), **site
        )
    except AssertionError as error:
        again = f"make simulate SIMULATION_SEED={seed} SIMULATION_OPERATIONS={OPERATIONS}"
        raise AssertionError(f"{error}\nSeed {seed} failed. To repeat it: {again}") from None


@pytest.mark.parametrize("share", range(SHARES))
def test_the_rules_hold_after_every_operation_and_nothing_leaks(share, record_property):
    seeds = range(FIRST_SEED + share, FIRST_SEED + RUNS, SHARES)
    counts = sum((simulate(seed).counts for seed in seeds), Counter())
    record_property("counts", dict(counts))
    if len(seeds) >= 15:  # or it may have become too gentle to prove anything
        outcomes = [
            "end restarted",
            "end oom_killed",
            "end evicted",
            "end node_lost",
            "end launch_failed",
            "suspend culled",
            "end resized",
            "wake woken",
        ]
        outcomes += [
            "stuck",
            "unreachable",
            "restored",
            "claimed",
            "kept",
            "kept files at a restart",
            "restart refused",
        ]
        assert [name for name in [*WEIGHTS, *outcomes] if not counts[name]] == []


def test_a_seed_gives_the_same_run_again():
    first, second = ([(record.time, record.kernel, record.cause) for record in simulate(7).history] for _ in range(2))
    assert first == second != []
