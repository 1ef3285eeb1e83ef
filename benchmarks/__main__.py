"""`make bench`: measure ours beside stock in the lab, print the tables, and fail if a target is missed."""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

from eglab import node
from eglab.paths import INSIDE

from . import (
    ceilings,
    classroom,
    data_path,
    files,
    large_save,
    latency,
    reactions,
    scale,
    slow_pull,
    small_save,
    stuck,
    values,
    wake,
    warm_pool,
)
from .tables import Table

# Each with the sizes of its trial run.
BENCHMARKS: dict[str, tuple[Callable[..., Table], dict[str, Any]]] = {
    "latency": (latency.run, {}),
    "wake": (wake.run, {}),
    "warm-pool": (warm_pool.alone, {}),
    "warm-classroom": (warm_pool.classroom, {"users": 4}),
    "small-save": (small_save.run, {}),
    "large-save": (large_save.run, {"megabytes": 100}),
    "values": (values.run, {"objects": 100_000}),
    "files": (files.run, {"small": 500, "megabytes": 50}),
    "files-restart": (files.restarts, {"files": 2000}),
    "reactions": (reactions.run, {}),
    "data-path": (data_path.run, {"cells": 10, "outputs": 500, "megabytes": 2}),
    "stuck": (stuck.run, {"pause": 2}),
    "classroom": (classroom.run, {"users": 4, "idle": 10}),
    "slow-pull": (slow_pull.run, {"users": 4, "pull": 26}),
    "scale-real": (scale.real, {"kernels": 6, "idle": 10}),
    "scale-simulated": (scale.simulated, {"sizes": (20, 100), "idle": 7, "events": 300, "patience": 15}),
    "ceilings": (ceilings.run, {"kernels": 300}),
}


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--rounds", type=int, help="how often to measure each side")
    parser.add_argument("--trial", action="store_true", help="one small round, which shows only that it all runs")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no such benchmark: {', '.join(unknown)}. The benchmarks are: {', '.join(BENCHMARKS)}.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not INSIDE:
        parser.error("the benchmarks need the lab. Run: make bench")

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, cgroup v{2 if node.CGROUP_V2 else 1}, "
        f"{most_files} open files, load {os.getloadavg()[0]:.1f}. Figures are medians, with the range in brackets."
    )
    missed = []
    for name in options.names or BENCHMARKS:
        run, small = BENCHMARKS[name]
        sizes = small | {"rounds": 1} if options.trial else {}
        began = time.monotonic()
        table = run(**sizes | ({"rounds": options.rounds} if options.rounds else {}))
        print(f"\n{table}\n\n`{name}` took {time.monotonic() - began:.0f} s.", flush=True)
        missed += [f"\n  {name}: {row}" for row in table.missed]
    if missed and not options.trial:
        sys.exit(f"\nTargets missed:{''.join(missed)}")


if __name__ == "__main__":
    main()
