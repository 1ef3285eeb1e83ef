"""Seeded users do everything at once, to a lone gateway and to two replicas, while the API server keeps pausing.

SOAK_SEED fixes each user's choices, though not how they interleave. SOAK_SECONDS is how long they go on,
and each site sees every act at least once.
"""

import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress

from eglab import census, kube, node
from eglab.api_proxy import ApiProxy
from eglab.gateway import MANAGER
from eglab.ledger import Ledger
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

SECONDS = float(os.environ.get("SOAK_SECONDS", 12))
SEED = os.environ.get("SOAK_SEED", "1")
USERS_PER_SITE = 2
ACTS = ("restart", "delete", "kill", "evict", "suspend", "work", "delete_in_restart")
LONGEST_PAUSE = 6  # past the timeout of one call
# Pools and the shared watch, which are bounded and stay for the next kernel.
LASTING = ("thread eg-proxies-", "thread asyncio_", "task Watch._run")


class User:
    """Most acts do not wait for what they cause, so the next one meets it half done."""

    def __init__(self, site, number, gateways):
        self.name, self.gateways = f"{site}-{number}", gateways
        self.random = random.Random(f"{SEED}/{self.name}")
        self.duties = random.Random(f"{SEED}/{site}").sample(ACTS, len(ACTS))[number::USERS_PER_SITE]
        self.kernels, self.notebooks, self.done = [], [], Counter()
        self.blows = 0  # kills and evictions that no cell has paid for yet
        self.untold = Counter()  # by notebook: those for which it may still have a cell stopped

    def live(self, ends):
        self.start()
        while self.duties or time.monotonic() < ends:
            act = self.duties.pop() if self.duties else self.any(ACTS)
            print(f"{time.strftime('%X')} {self.name}: {act} {self.kernel}")
            getattr(self, act)()
            self.done[act] += 1
            time.sleep(self.any([0, 0, 0.2, 1]))
        self.work()
        self.end()

    @property
    def kernel(self):
        return self.kernels[-1]

    def any(self, items):
        return self.random.choice(items)

    def start(self):
        self.kernels.append(self.any(self.gateways).start_kernel("soak", KERNEL_USERNAME=self.name))
        self.notebooks = [gateway.notebook(self.kernel) for gateway in self.gateways]

    def end(self):
        assert self.any(self.gateways).delete(self.kernel).status == 204
        for notebook in self.notebooks:
            notebook.close()

    def delete(self):
        self.end()
        self.start()

    def restart(self):
        gateway = self.any(self.gateways)
        assert gateway.restart(self.kernel).status == 200, gateway.model(self.kernel)

    def delete_in_restart(self):
        gateway, kernel, delay = self.any(self.gateways), self.kernel, self.random.uniform(0, 1.5)
        restart, _ = side_by_side(lambda: gateway.restart(kernel), lambda: (time.sleep(delay), self.end()))
        assert restart.status in (200, 404, 409), restart.text
        self.start()

    def kill(self):
        self.any(self.notebooks).execute("import os; os.kill(os.getpid(), 9)")
        self.count_blow()

    def evict(self):
        for pod in kube.pods(self.kernel):
            with suppress(kube.ApiError):  # it has just gone
                kube.evict(pod)
                self.count_blow()

    def count_blow(self):
        self.blows += 1
        self.untold.update(self.notebooks)

    def suspend(self):
        gateway = self.any(self.gateways)
        self.work()  # which also ends a crash loop that earlier acts may have begun
        until(lambda: self.state(gateway) == "suspended", 120, "the idle kernel to be suspended", 0.2)

    def work(self):
        """Each earlier blow may cost the cell that it meets, and in each notebook one that tells of it."""
        notebook = self.any(self.notebooks)
        while "42" not in (cell := notebook.run("6 * 7", 120)).text.split():
            if "state_lost" in cell.notices and self.untold[notebook]:
                self.untold[notebook] -= 1
                continue
            assert self.blows, f"{self.kernel} lost a cell for no reason: {cell.messages}"
            assert cell.reply["status"] == "aborted" or cell.errors
            self.blows -= 1

    def state(self, gateway):
        return next(row["state"] for row in gateway.get("/api/eg-proxies/kernels").json if row["id"] == self.kernel)


def keep_pausing(proxy, over):
    chance, pauses = random.Random(f"{SEED}/api"), 0
    while not over.wait(chance.uniform(2, 10)):
        with proxy.paused():
            over.wait(chance.uniform(0.5, LONGEST_PAUSE))
        pauses += 1
    return pauses


def settled(gateway):
    """Its census when it has no kernel, once the websockets have closed."""
    found = census.take(gateway)
    return Counter({name: count for name, count in found.items() if not name.startswith(LASTING)})


def describe(item):
    metadata = item["metadata"]
    kind = "pod" if "namespace" in metadata else "namespace"
    return f"{item['status']['phase']} {kind} {metadata['name']} of {metadata['labels']['kernel_id']}"


def test_no_kernel_ever_has_two_pods_and_nothing_is_left(make_gateway, namespace, tmp_path):
    print(f"SOAK_SEED={SEED} SOAK_SECONDS={SECONDS:g}")
    store, over = FileStore(tmp_path), threading.Event()
    with ApiProxy() as proxy, Ledger() as ledger:

        def started(env):
            gateway = make_gateway(env | {"EG_NAMESPACE": namespace}, [MANAGER], api_port=proxy.port, start=False)
            gateway.spec("soak", cull_idle_timeout=3)
            census.enrol(gateway).start()
            # The first kernel opens what all later ones share.
            kernel = gateway.start_kernel()
            in_use = census.take(gateway)
            assert gateway.delete(kernel).status == 204
            until(lambda: not census.take(gateway)["object Kernel"], what="the first kernel to be freed", every=0.5)
            until(
                lambda: {"object KernelConnection", "socket", "anon_inode"} <= set(in_use - census.take(gateway)),
                every=0.5,
            )
            return gateway

        gateways = side_by_side(lambda: started({}), lambda: started(store.env), lambda: started(store.env))
        before = [settled(gateway) for gateway in gateways]
        sites = {"lone": gateways[:1], "pair": gateways[1:]}
        users = [User(site, number, sites[site]) for site in sites for number in range(USERS_PER_SITE)]

        def use():
            ends = time.monotonic() + SECONDS
            try:
                side_by_side(*(lambda user=user: user.live(ends) for user in users))
            finally:
                over.set()

        _, pauses = side_by_side(use, lambda: keep_pausing(proxy, over))
        kernels = [kernel for user in users for kernel in user.kernels]
        pods = [pod for kernel in kernels for pod in ledger.pods(kernel)]
        print(f"{len(kernels)} kernels, {len(pods)} pods, {pauses} pauses, {sum((u.done for u in users), Counter())}")
        assert len(pods) > len(kernels)
        assert pauses
        clashes = sum(each.metrics()['eg_proxies_kernel_ends_total{cause="port_clash"}'] for each in gateways)
        assert clashes == 0  # the lab's launcher makes none

        def left():
            objects = kube.items("pods", labels="kernel_id") + kube.items("namespaces", labels="kernel_id")
            return [
                *(describe(item) for item in objects if item["metadata"]["labels"]["kernel_id"] in kernels),
                *(f"processes of {describe(pod)}" for pod in pods if node.live_pids(pod)),
                *(lease["metadata"]["name"] for lease in kube.items("configmaps", namespace, "eg-proxies/lease")),
                *(f"session {kernel}" for kernel in kernels if store.file(kernel).exists()),
            ]

        with suppress(TimeoutError):
            until(lambda: not left(), 90, every=0.5)
        assert (left(), ledger.overlaps(*kernels)) == ([], [])
        for gateway, usual in zip(gateways, before, strict=True):
            with suppress(TimeoutError):
                until(lambda gateway=gateway, usual=usual: not settled(gateway) - usual, 45, every=1)
            assert settled(gateway) - usual == Counter()
            assert census.take(gateway)["thread eg-proxies-watch"] <= 1
            assert gateway.get("/api/kernels").json == []
