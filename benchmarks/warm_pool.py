"""Starts, restarts and wakes that claim a waiting pod. Both sides' kernels run in a namespace that exists already."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from eglab import kube
from eglab.pools import await_pool, outcomes
from eglab.scenes import sleep
from eglab.waiting import until

from .classroom import LAST, SERVED, first_results
from .meters import rest, seconds
from .sites import OURS, SIDES, Site, compute, in_turns, site
from .tables import Figures, Table, exactly, share_of_stock

START = "Start to first result (s)"
RESTART = "Restart to first result (s)"
WAKE = "Wake to first result, beside stock's start (s)"
COLD = "Start with no pool, and a token (s)"
NO_TOKEN = "Start with no pool and no token (s)"
MISSES = "Launches that missed the pool"


@dataclass(frozen=True)
class Pooled:
    where: Site
    namespace: str
    spec: str
    size: int

    def rest(self) -> None:
        """Until the pool is full again, and the node is quiet."""
        if self.where.side == OURS:
            await_pool(self.where.gateway, self.size, self.spec, timeout=300)
        until(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in kube.items("pods", self.namespace)))
        rest()

    def misses(self) -> float:
        return sum(count for name, count in outcomes(self.where.gateway, self.spec).items() if name != "hit")


@contextmanager
def _pooled(side: str, size: int) -> Iterator[Pooled]:
    with kube.namespace() as namespace, site(side) as where:
        if side == OURS:
            where.gateway.account.grant_optional_role()
        spec = where.spec(namespace=namespace, warm_pool=size)
        where.first_result(spec, KERNEL_NAMESPACE=namespace)  # which begins the filling
        where.clear()
        yield Pooled(where, namespace, spec, size)
    until(lambda: not kube.get("namespaces", namespace), 600, "the namespace to go", every=0.5)


def alone(rounds: int = 15) -> Table:
    with ExitStack() as stack:
        sites = {side: stack.enter_context(_pooled(side, 1)) for side in SIDES}
        measured = in_turns(rounds, lambda side: _one_user(sites[side]))
    targets = {START: share_of_stock(0.1), RESTART: share_of_stock(0.25), WAKE: share_of_stock(0.25)}
    table = Table(f"One user, with a pool of 1 (rounds: {rounds})")
    table.add_rounds(measured, targets | {MISSES: exactly(0)})
    return table


def _one_user(pooled: Pooled) -> Figures:
    where, is_ours = pooled.where, pooled.where.side == OURS
    start = partial(where.first_result, KERNEL_NAMESPACE=pooled.namespace)
    pooled.rest()
    missed, began = pooled.misses() if is_ours else 0, time.monotonic()
    kernel, notebook = start(pooled.spec)
    took = time.monotonic() - began
    pooled.rest()
    began = time.monotonic()
    notebook = where.restart_to_result(kernel, notebook)
    figures = {START: took, RESTART: time.monotonic() - began, WAKE: took, COLD: took, NO_TOKEN: took}
    if is_ours:
        compute(notebook, "a, b, c, d = 1, 'two', [3], {4: 4}")
        sleep(where.gateway, kernel, notebook)
        pooled.rest()
        figures[WAKE] = seconds(partial(compute, notebook, "a, b, c, d"))
        figures[MISSES] = pooled.misses() - missed
        for row, has_token in ((COLD, True), (NO_TOKEN, False)):
            cold = where.spec(namespace=pooled.namespace, service_account_token=has_token)
            pooled.rest()
            figures[row] = seconds(partial(start, cold))
    where.clear()
    pooled.rest()
    return figures


def classroom(rounds: int = 5, users: int = 30) -> Table:
    table = Table(f"{users} users at once, with a pool of {users} (rounds: {rounds})")
    measured = in_turns(rounds, lambda side: _whole_class(side, users))
    table.add_rounds(measured, {SERVED: exactly(users), LAST: share_of_stock(0.1), MISSES: exactly(0)})
    return table


def _whole_class(side: str, users: int) -> Figures:
    with _pooled(side, users) as pooled:
        pooled.rest()
        where, missed, began = pooled.where, pooled.misses() if side == OURS else 0, time.monotonic()
        figures = first_results(where, pooled.spec, users, KERNEL_NAMESPACE=pooled.namespace)
        if side == OURS:
            figures[MISSES] = pooled.misses() - missed
            await_pool(where.gateway, users, pooled.spec, timeout=300)
            figures["Until the pool is full again (s)"] = time.monotonic() - began
        return figures
