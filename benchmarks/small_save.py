"""What `save_variables` costs a kernel with a few small variables: at a wake, at a restart and at a delete."""

from collections.abc import Callable
from functools import partial
from statistics import median

from eglab.scenes import sleep

from .meters import rest, seconds
from .sites import OURS, Site, compute, in_turns, site
from .tables import Figures, Table, Target

WAKE, RESTART, DELETE = "Wake to first result (s)", "Restart to first result (s)", "DELETE (s)"
WITHOUT = "ours, not saving"

VARIABLES = "import json\nrate, names, table = 0.2, ['a', 'b'], {'a': 1}\ndef fee(price): return price * rate"
NEARLY_AS_FAST = Target("≤ 1.2 times", lambda samples: median(samples[OURS]) <= 1.2 * median(samples[WITHOUT]))


def run(rounds: int = 21) -> Table:
    with site(OURS) as where:
        where.warm_up()
        measured = in_turns(rounds, lambda side: _round(where, saves=side == OURS), [WITHOUT, OURS])
        where.settle()
    table = Table(f"A kernel with four small variables (rounds: {rounds})", [WITHOUT, OURS])
    table.add_rounds(measured, dict.fromkeys((WAKE, RESTART, DELETE), NEARLY_AS_FAST))
    return table


def _round(where: Site, *, saves: bool) -> Figures:
    kernel, notebook = where.first_result(where.spec(save_variables=saves))
    compute(notebook, VARIABLES)
    sleep(where.gateway, kernel, notebook, force=not saves)
    figures: Figures = {}
    steps: dict[str, Callable[[], object]] = {
        WAKE: partial(compute, notebook, f"assert ('fee' in globals()) == {saves}"),
        RESTART: partial(where.restart_to_result, kernel, notebook),
        DELETE: partial(where.gateway.delete, kernel),
    }
    for name, step in steps.items():
        rest()
        figures[name] = seconds(step)
    where.clear()
    return figures
