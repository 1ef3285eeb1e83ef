"""One seeded run: random operations that do not wait for each other, the rules after each, and no leak at the end."""

import asyncio
from contextlib import suppress

from eg_proxies.kube.api import MAX_TIMEOUT
from eg_proxies.model.errors import Refusal
from eg_proxies.saves.file_format import HEADER_SIZE, Header, fingerprint

from .fake_saves import Value
from .virtual_time import later, now
from .world import SHARED

OPERATIONS = 500
MOST_KERNELS = 3
SITES = [
    {"replicas": 1},
    {"replicas": 1, "persists": True, "standalone": True},
    {"replicas": 2, "persists": True, "atomic": False},
    {"replicas": 2, "persists": True},
    {"replicas": 2, "persists": True, "configmaps": False},
]
PAUSES = [0, 0, 0, 0.001, 0.001, 0.01, 0.01, 0.03, 0.1, 0.1, 0.2, 0.3, 0.5, 0.5, 1, 1, 2, 3, 5, 12]
TROUBLES = [0.5, 3, 6, 15, 45]  # seconds. A gateway's lock outlasts the longest.
NEED_MEMORY = Value(memory_to_save=2**31), Value(memory_to_load=2**31)
WEIGHTS = {
    "cell": 60,
    "silent_cell": 6,
    "other_request": 8,
    "command": 10,
    "exit": 2,
    "use_memory": 2,
    "change_resize_right": 2,
    "change_pool": 2,
    "interrupt": 4,
    "open_notebook": 14,
    "close_notebook": 6,
    "start": 10,
    "restart": 10,
    "delete": 3,
    "suspend": 5,
    "stop_pod": 1,
    "out_of_memory": 6,
    "evict": 4,
    "stall_node": 1.5,
    "cut_off_node": 1.5,
    "lose_node": 1,
    "fill_nodes": 0.5,
    "reject_pods": 1,
    "refuse_pods": 1,
    "fill_quota": 1,
    "stall_api": 2,
    "cut_api": 2,
    "lose_replies": 4,
    "stall_store": 1,
    "fail_store": 1,
    "stall_saves": 1,
    "fail_saves": 1,
    "damage_save": 1,
    "kill_gateway": 1.5,
    "roll_gateway": 2,
    "roll_during_outage": 1,
    "add_value": 4,
    "add_file": 2,
    "limit_saves": 1,
}
# These may cost a kernel its variables. A run without them has only passing faults, and so may lose next to nothing.
COSTLY = ("exit", "restart", "stop_pod", "out_of_memory", "evict", "lose_node", "damage_save")


class RandomRun:
    def __init__(self, world, *, is_gentle=False):
        self.is_gentle = is_gentle
        self.weights = {name: weight for name, weight in WEIGHTS.items() if not (is_gentle and name in COSTLY)}
        self.world, self.random, self.cluster = world, world.random, world.cluster
        self.kernel_ids, self.starting, self._rollouts = [], 0, []

    async def run(self):
        world = self.world
        for name in self.random.choices(list(self.weights), list(self.weights.values()), k=OPERATIONS):
            self.gateway = self.any(world.gateways)
            # An operation that has nothing to act on is replaced by one that makes something.
            for attempt in (name, "open_notebook", "start", "lose_replies"):
                if (subject := getattr(self, attempt)()) is not None:
                    break
            world.counts[attempt] += 1
            self.gateway.log.info("> %s %s", attempt, subject)
            await asyncio.sleep(self.any(PAUSES))
            world.check()
        await self._wind_down()

    async def _wind_down(self):
        """With every fault over, each kernel must work again, and then leave nothing."""
        world = self.world
        await asyncio.gather(*self._rollouts)
        ends = max([now(), self.cluster.full_until, *(pod.stalled_until for pod in self.cluster.pods.values())])
        for gateway in world.gateways:
            gateway.network.replies_to_lose = 0
        world.save_bandwidth = world.save_capacity = float("inf")
        self.cluster.is_quick, self.cluster.rejections, self.cluster.may_patch = True, 0, True
        for pod in self.cluster.pods.values():  # a slow save is a fault too, and a waiting pod may last until the end
            if pod.kernel:
                pod.kernel.transfer_time = 0.05
        await asyncio.sleep(ends - now() + 2 * max(TROUBLES))
        world.check()
        for kernel_id in world.specs:  # those too whose user never learnt that they had started
            gateway = self.any(world.gateways)
            if (kernel := gateway.kernel(kernel_id)) and not kernel.ending:
                await _until(lambda kernel=kernel: kernel.is_settled)  # a StopPod may be queued behind a slow restart
                notebook = world.open(gateway, kernel_id)
                for _ in range(2):  # the first may be stopped by a loss that no page has heard of
                    cell = notebook.run()
                    await _until(lambda cell=cell: cell.replies)
                is_stopped = kernel.ending or kernel.record.lost_state
                assert cell.replies == ["ok"] or is_stopped, f"{kernel_id} does not recover: {cell.notices}"
                await world.delete(kernel)
        if world.pool:
            size = world.pool["warm_pool"] * len(world.gateways)
            await _until(lambda: self._waiting() == size)
            assert self._waiting() == size, f"The pools have {self._waiting()} pods, and not {size}"
            world.pool = {}
        await _until(lambda: not world.unanswered())
        assert not (left := world.unanswered()), f"a cell got no reply: {left[0].id} of {left[0].notebook.key}"
        for notebook in world.notebooks:
            notebook.close()
        await _until(lambda: not world.leftovers())
        assert not world.leftovers(), f"Left over: {world.leftovers()}"

    def any(self, items):
        return self.random.choice(items) if items else None

    def _waiting(self):
        return sum(pod.is_waiting for pods in self.cluster.live.values() for pod in pods)

    def _request(self, work):
        async def request():
            with suppress(Refusal):
                await work

        self.gateway.tasks.spawn(request()).add_done_callback(lambda _: work.close())

    def _kernel(self):
        kernel_id = self.any(self.kernel_ids)
        kernel = kernel_id and self.gateway.kernel(kernel_id)
        if kernel_id and not (kernel or self.gateway.is_stopping):
            self.kernel_ids.remove(kernel_id)
        return kernel

    def _with_kernel(self, act):
        if kernel := self._kernel():
            act(kernel)
            return kernel.options.kernel_id
        return None

    def _with_notebook(self, act):
        if notebook := self.any(
            [each for each in self.world.notebooks if each.is_open and not each.kernel.finished.is_set()]
        ):
            self.gateway = notebook.gateway
            act(notebook)
            return f"{notebook.key} of {notebook.kernel.options.kernel_id}"
        return None

    def _with_pod(self, act):
        if pod := self.any([pod for pods in self.cluster.live.values() for pod in pods]):
            act(pod)
            return f"{pod.name} of {pod.kernel_id}"
        return None

    def _trouble(self, part, attribute):
        if part is None or now() < self.gateway.calm_since:
            return None
        seconds = self.any(TROUBLES)
        setattr(part, attribute, now() + seconds)
        self.gateway.troubled_until(now() + seconds + 12 + (MAX_TIMEOUT if attribute == "cut_until" else 0))
        return f"for {seconds} s"

    # Each operation returns what it acted on, or None if there was nothing.

    def start(self):
        async def start():
            self.starting += 1
            try:
                self.kernel_ids += filter(None, [await self.world.start(gateway, namespace, **settings)])
            finally:
                self.starting -= 1

        if len(self.kernel_ids) + self.starting >= MOST_KERNELS:
            return None
        gateway, namespace = self.gateway, self.any([None, SHARED] + [SHARED] * 3 * bool(self.world.pool))
        settings = {
            "cull_idle_timeout": self.any([10, 30, 30, "never"]),
            "idle_action": self.any(["suspend", "suspend", "suspend", "shutdown"]),
            "cull_connected": self.any([True, True, False]),
            "max_age": self.any([0, 0, 0, 60]),
            "suspend_timeout": self.any([100, 3000, 3000]),
            "wake_timeout": self.any([20, 600, 600, "never"]),
            "deletion_timeout": self.any([8, 8, 30, "never"]),
            "save_variables": self.any([True, True, True, False]),
            "save_files": self.any([True] * 5 + [False]),
            "save_timeout": self.any([10, 120]),
            "max_unsaved_idle": self.any([None] * 5 + [20]),
            "on_state_loss": self.any(["continue"] * 5 + ["fail"]),
            "memory_growth": self.any([True, False, False]),
            "max_memory_limit": "4Gi",
        }
        if self.is_gentle:
            settings |= {"idle_action": "suspend", "max_age": 0, "max_unsaved_idle": None, "save_variables": True}
        self._request(start())
        return f"{namespace} {settings}"

    def cell(self):
        return self._with_notebook(
            lambda notebook: notebook.run(self.any(["0", "0", "0 write", "0.2", "3 write", "20", "0 raise", "3 raise"]))
        )

    def silent_cell(self):
        return self._with_notebook(lambda notebook: notebook.run(self.any(["0", "3"]), silent=True))

    def other_request(self):
        kind = self.any(["kernel_info_request", "complete_request", "inspect_request", "comm_msg"])
        return self._with_notebook(lambda notebook: notebook.send(kind))

    def command(self):
        line = self.any(
            ["", *["sleep"] * 4, "sleep force", "restore", "memory 2Gi", "memory 3Gi\n0", "memory 9Gi", "idle 10s"]
        )
        line = line.removesuffix(" force") if self.is_gentle else line
        return self._with_notebook(lambda notebook: notebook.run(f"%kernel {line}"))

    def use_memory(self):
        return self._with_pod(lambda pod: pod.kernel and setattr(pod.kernel, "memory", 2**30))

    def change_resize_right(self):
        self.cluster.may_resize = not self.cluster.may_resize
        return self.cluster.may_resize

    def change_pool(self):
        if not self.world.pool:
            return None
        self.cluster.may_patch = self.random.random() < 0.85
        self.world.pool |= {"warm_pool": self.any([1, 2, 3]), "warm_imports": self.any(["json", "json", "csv"])}
        return self.world.pool, self.cluster.may_patch

    def exit(self):
        return self._with_notebook(lambda notebook: notebook.run("exit()"))

    def close_notebook(self):
        return self._with_notebook(lambda notebook: notebook.close())

    def open_notebook(self):
        kernel = self._kernel()
        if kernel and not kernel.ending and kernel.router.demand.connections < 3:
            return f"{self.world.open(self.gateway, kernel.options.kernel_id).key} of {kernel.options.kernel_id}"
        return None

    def interrupt(self):
        return self._with_kernel(lambda kernel: self._request(kernel.interrupt(2)))

    def restart(self):
        return self._with_kernel(lambda kernel: self._request(self.world.restart(kernel)))

    def delete(self):
        return self._with_kernel(lambda kernel: self._request(self.world.delete(kernel, self.any([True, False]))))

    def suspend(self):
        def suspend(kernel):
            if force := self.any([True, False]) and not self.is_gentle:
                self.world.excuse(kernel)
            self._request(kernel.suspend("Why.", force=force))

        return self._with_kernel(suspend)

    def stop_pod(self):
        return self._with_kernel(lambda kernel: (self.world.excuse(kernel), kernel.stop_pod()))

    def add_value(self):
        value = self.any([Value(10**4), Value(3 * 10**5), Value(is_socket=True), Value(module="xgboost"), *NEED_MEMORY])

        def act(pod):
            if pod.kernel and pod.kernel.variables and pod.kernel.can_run_code and not pod.deleted:
                pod.kernel.values.setdefault(str(value), value)

        return self._with_pod(act)

    def add_file(self):
        def act(pod):
            if pod.kernel and pod.kernel.variables and pod.kernel.can_run_code and not pod.deleted:
                pod.kernel.files["large"] = 3 * 10**5

        return self._with_pod(act)

    def limit_saves(self):
        attribute, amount = self.any([("save_bandwidth", 10**4), ("save_bandwidth", 10**5), ("save_capacity", 10**5)])
        setattr(self.world, attribute, amount)
        later(self.any(TROUBLES), setattr, self.world, attribute, float("inf"))
        return attribute, amount

    def out_of_memory(self):
        return self._with_pod(self.cluster.run_out_of_memory)

    def evict(self):
        return self._with_pod(self.cluster.evict)

    def stall_node(self):
        def stall(pod):  # never for less than before, since the kubelet's next steps are already scheduled
            pod.stalled_until = max(pod.stalled_until, now() + self.any([3, 3, 20, 20, 60, 60, 150, 400]))

        return self._with_pod(stall)

    def cut_off_node(self):
        return self._with_pod(lambda pod: self.cluster.cut_off(pod, self.any([10, 40, 70, 150])))

    def lose_node(self):
        def lose(pod):
            self.cluster.cut_off(pod, 150)
            later(self.any([1, 55, 120]), self.cluster.give_up, pod)

        return self._with_pod(lose)

    def fill_nodes(self):
        self.cluster.full_until = max(self.cluster.full_until, now() + self.any([5, 20, 60, 200]))
        return ""

    def reject_pods(self):
        self.cluster.rejections = self.any([1, 1, 3])
        return self.cluster.rejections

    def refuse_pods(self):
        self.cluster.refusing_until = now() + self.any(TROUBLES)
        return ""

    def fill_quota(self):
        self.cluster.most_pods = sum(map(len, self.cluster.live.values()))
        later(self.any(TROUBLES), setattr, self.cluster, "most_pods", None)
        return self.cluster.most_pods

    def stall_api(self):
        return self._trouble(self.gateway.network, "stalled_until")

    def cut_api(self):
        return self._trouble(self.gateway.network, "cut_until")

    def stall_store(self):
        return self._trouble(self.gateway.store, "stalled_until")

    def fail_store(self):
        return self._trouble(self.gateway.store, "failing_until")

    def stall_saves(self):
        return self._trouble(self.gateway.save_store, "stalled_until")

    def fail_saves(self):
        return self._trouble(self.gateway.save_store, "failing_until")

    def damage_save(self):
        if name := self.any([name for name in self.world.saves if name.endswith(".save")]):
            self.world.saves[name] = self.world.saves[name][:-9] + b"changed!!"
            written_for = Header.decode(self.world.saves[name][:HEADER_SIZE]).kernel
            self.world.excused |= {each: now() for each in self.world.specs if fingerprint(each) == written_for}
        return name

    def lose_replies(self):
        self.gateway.network.replies_to_lose = self.any([1, 1, 2, 4])
        return self.gateway.network.replies_to_lose

    def kill_gateway(self):
        self.gateway = self.world.replace(self.gateway)
        return ""

    def roll_gateway(self):
        if self.gateway.is_stopping:
            return None
        for notebook in self.world.notebooks:  # so that the rollout often meets a cell that waits for a pod
            if notebook.gateway is self.gateway and notebook.is_open and not notebook.kernel.ending:
                notebook.run()
        self._rollouts.append(
            asyncio.ensure_future(self.world.roll(self.gateway, *self.random.choices([0, 1, 5], k=2)))
        )
        return ""

    def roll_during_outage(self):
        """The session store fails while a kernel is being saved, and the gateway is replaced before it is back."""

        def act(notebook):
            notebook.run("%kernel sleep")
            later(0.06, setattr, store := notebook.gateway.store, "failing_until", max(store.failing_until, now() + 15))
            later(self.any([1, 3, 12]), lambda: notebook.gateway in world.gateways and world.replace(notebook.gateway))
            notebook.gateway.troubled_until(now() + 30)

        world = self.world
        return self._with_notebook(act) if self.gateway.store else None


async def _until(condition):
    """For at most as long as a lock's expiry and a sweep may take."""
    for _ in range(200):
        if condition():
            return
        await asyncio.sleep(5)
