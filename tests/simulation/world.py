"""A cluster, its gateways and their users, and the rules that must hold between them at every moment."""

import asyncio
import json
import logging
import random
import re
import sqlite3
from collections import Counter
from dataclasses import dataclass, field

from eg_proxies.config.precedence import resolve
from eg_proxies.kernel.restarter import SECOND_PRESS
from eg_proxies.kube.paths import path
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Outlook
from eg_proxies.model.errors import Refusal
from eg_proxies.model.notice import Code
from eg_proxies.model.tasks import UNEXPECTED
from eg_proxies.sessions.record import State
from eg_proxies.telemetry import schema, spans

from .fake_cluster import FakeCluster
from .fake_gateway import NAMESPACE, FakeGateway
from .fake_saves import Value
from .virtual_time import VirtualLoop, now

SHARED = "team"
DEATHS = ("oom_killed", "evicted", "deleted", "crashed", "exited", "node_lost")
OPERATOR = resolve({}, {"orphan_grace": 240}, {})
LOSS_OF_FILES = re.compile("iles outside volumes (are lost|are gone|were not kept)")
LOG_LINES = 80
PROBE_TIME = 8  # a probe that was lost, and the pause before the next
ASKED_AHEAD = 120  # how long a request that loses variables may wait, and so meet a later pod
NOTICING = 1.0  # how long a gateway that has had no trouble may take to learn of a change


@dataclass(eq=False)
class Cell:
    notebook: "Notebook"
    id: str
    silent: bool
    is_command: bool
    pods: list = field(default_factory=list)  # on which it began to run
    replies: list = field(default_factory=list)
    notices: list = field(default_factory=list)  # the texts that the gateway put under it
    codes: list = field(default_factory=list)  # and their codes
    hears_of_loss: bool = False  # of variables that its notebook had


class Notebook:
    """One page with one websocket."""

    is_open = True

    def __init__(self, world, gateway, kernel):
        self.status = None  # as its status bar shows it
        self.world, self.gateway, self.kernel = world, gateway, kernel
        self.key = f"page-{world.counts['notebook']}"
        world.counts["notebook"] += 1
        self.messages = []
        self.last_pod = None  # where its variables are, as far as it has been told
        self.last_cell = None  # which those variables include
        self.files = set()  # those that it has written, and has not been told are lost
        kernel.router.join(self)

    def send(self, kind, channel="shell", **content):
        message = Message.make(channel, kind, content, session=self.key)
        if kind == "execute_request":
            self.world.cells[message.id] = Cell(self, message.id, content["silent"], bool(message.commands))
        self.kernel.router.receive(self, message)
        return self.world.cells.get(message.id)

    def run(self, code="0", silent=False, **content):
        if "force" in code:
            self.world.excuse(self.kernel)
        return self.send("execute_request", code=code, silent=silent, **content)

    def reconnect(self, gateway):
        """The same page, after its gateway has been replaced."""
        if not self.is_open and (kernel := gateway.kernel(self.kernel.options.kernel_id)) and not kernel.ending:
            self.gateway, self.kernel, self.is_open = gateway, kernel, True
            kernel.router.join(self)

    def close(self):
        self.is_open = False
        if self.gateway.alive:
            self.kernel.router.leave(self)

    def write_batch(self, messages):
        self.status = next((each.execution_state for each in reversed(messages) if each.kind == "status"), self.status)
        self.messages += messages
        for message in messages:
            cell = self.world.cells.get(message.parent_id)
            if cell and cell.notebook is self and message.kind == "execute_reply":
                cell.replies.append(message.field("status"))
                self.world.expect(len(cell.replies) == 1, "a cell got two replies")
                self._check_reply(cell, message)
            elif cell and cell.notebook is self and message.kind in ("error", "stream") and code_of(message):
                self._told(cell, code_of(message), message.field("evalue") or message.field("text"))
        (written := asyncio.get_running_loop().create_future()).set_result(None)
        return written

    def _check_reply(self, cell, reply):
        outcome = self.world.cluster.pods[cell.pods[0]].kernel.outcomes.get(cell.id) if cell.pods else None
        if reply.field("status") == "ok" and not cell.is_command:
            self.world.expect(outcome == "ok", f"a cell was answered with ok, and its outcome was {outcome}")

    def _told(self, cell, code, text):
        cell.notices.append(text)
        cell.codes.append(code)
        self.world.expect(not cell.silent, f"a silent request was told: {text}")
        self.files = set() if LOSS_OF_FILES.search(text) else {name for name in self.files if name not in text}
        if code is Code.RESTART_REFUSED:
            self.world.counts["restart refused"] += 1
        if code in (Code.STATE_LOST, Code.SHUT_DOWN):
            restarted = self.world.restarted.get(self.kernel.options.kernel_id, 0)
            cell.hears_of_loss |= bool(self.last_pod and restarted <= self.last_pod.created and not cell.pods)
            self.last_pod = self.last_cell = None
        if Outlook.RESTARTED.value in text and cell.pods:
            newest = self.world.pods_of(self.kernel.options.kernel_id)[-1]
            self.world.expect(newest.name != cell.pods[0], "a cell was told of a restart that had not happened")


def code_of(message):
    """The code of the notice that a message shows, if it shows one."""
    code = json.loads(bytes(message.frames[2])).get("eg_proxies", {}).get("notice")
    return code and Code(code)


class World:
    def __init__(self, seed, *, replicas=1, persists=False, atomic=True, configmaps=True, standalone=False, pool=0):
        self.random = random.Random(seed)
        random.seed(seed)  # for the jitter of the core's retries
        self.violations = []
        self.counts = Counter()
        self.log = _Log(self)
        self.sessions, self.specs, self.cells, self.saves = {}, {}, {}, {}
        self.save_bandwidth, self.save_capacity, self.save_link = float("inf"), float("inf"), asyncio.Lock()
        self.history = []
        self.usage = sqlite3.connect(":memory:", isolation_level=None)  # one file, which the replicas share
        schema.migrate(self.usage)
        self.notebooks = []
        self.deleted = set()  # the kernels whose deletion somebody has asked for
        self.restarted = {}  # when each kernel's restart button was last pressed, or answered
        self.emptied = {}  # when it was last pressed with success
        self.insisted = {}  # until when a press goes ahead, after a refusal
        self.excused = {}  # when somebody last did what may cost a kernel its variables
        self._pods_with_cells, self._began = set(), {}
        self._persists = persists
        self.has_atomic_store, self.has_replicas = atomic, not standalone
        # The settings of the waiting pods. A kernel can claim one if its own pod would be the same.
        self.pool = {"warm_pool": pool, "namespace": SHARED, "save_variables": True} if pool else {}
        self.cluster = FakeCluster(self.random, self._cell_began)
        self.cluster.on_restore = self._restored
        self.cluster.on_claim = self._claimed
        self.cluster.forbids_configmaps = not configmaps
        for name in (NAMESPACE, SHARED):
            self.cluster.put(path("namespaces", name=name), {"kind": "Namespace", "metadata": {"name": name}})
        labels = {"kernel_id": "theirs", "eg-proxies/installation": "another", "eg-proxies/gateway": "long-gone"}
        self.cluster.put(
            path("namespaces", name="theirs"), {"kind": "Namespace", "metadata": {"name": "theirs", "labels": labels}}
        )
        self.cluster.put(path("configmaps", NAMESPACE, "theirs"), {"kind": "ConfigMap", "metadata": {"name": "theirs"}})
        self.foreign = dict(self.cluster.objects)
        self.gateways = [self._new_gateway(f"replica-{number}") for number in range(replicas)]
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self.expect(False, str(context)))

    # What users and operators do

    async def start(self, gateway, namespace=None, **settings):
        """The new kernel's id, or None if the start was refused."""
        kernel_id = f"kernel-{len(self.specs)}"
        env = {"KERNEL_USERNAME": "ada"} | ({"KERNEL_NAMESPACE": namespace} if namespace else {})
        self.specs[kernel_id] = self.settings(**{"warm_pool": self.pool.get("warm_pool"), **settings}), env
        try:
            await gateway.start(kernel_id)
        except Refusal:
            return None
        return kernel_id

    def settings(self, **settings):
        site = {"memory_limit": "1Gi", "keep_kernels_on_exit": True, "client_may_choose": "all"}
        return resolve({}, site | settings, {}).checked()

    def open(self, gateway, kernel_id):
        self.notebooks.append(Notebook(self, gateway, gateway.kernel(kernel_id)))
        return self.notebooks[-1]

    async def restart(self, kernel):
        self.restarted[kernel.options.kernel_id] = float("inf")
        kernel_id, pressed = kernel.options.kernel_id, now()
        try:
            await kernel.restart()
            stored = self.sessions.get(kernel_id)
            if self.insisted.get(kernel_id, 0) >= pressed + SECOND_PRESS:  # a refusal that only a cell is told
                return
            if kernel.is_settled and not kernel.session.is_behind:
                self.emptied[kernel_id] = pressed
                if pod := self.cluster.pods.get(kernel.record.pod_name):
                    self._check_emptied(pod, pod.kernel.variables)
            elif stored and stored.record.restart_is_due and kernel.record.restart_is_due:  # until it is refused
                self.emptied[kernel_id] = pressed
        finally:
            self.restarted[kernel_id] = now()

    async def delete(self, kernel, by_operator=False):
        self.deleted.add(kernel.options.kernel_id)
        await (kernel.stop("") if by_operator else kernel.shutdown())

    def replace(self, gateway):
        """Kill it, and start another in its place. No other can reach a pod that it has failed to name in a session."""
        for kernel_id, kernel in gateway.registry.kernels.items():
            stored, is_running = self.sessions.get(kernel_id), kernel.record.state is State.RUNNING
            if stored and is_running and not stored.record.save and stored.record.pod_name != kernel.record.pod_name:
                self.excuse(kernel)
        gateway.kill()
        for notebook in self.notebooks:
            if notebook.gateway is gateway:
                notebook.close()
        self.gateways[self.gateways.index(gateway)] = successor = self._new_gateway(gateway.slot)
        return successor

    async def roll(self, gateway, down=0, away=1):
        """Stop it cleanly and start another, to which its notebooks reconnect. Without sessions, its kernels end.

        The next gateway starts `down` seconds later, and the notebooks are `away` for longer still.
        """
        if not self._persists:
            self.deleted |= gateway.registry.kernels.keys()
        notebooks, was_calm = [each for each in self.notebooks if each.gateway is gateway], now() >= gateway.calm_since
        await gateway.stop()
        # A gateway that could not store which cells it had sent is no better than one that was killed.
        notebooks = [each for each in notebooks if each.is_open and each.kernel.finished.is_set() and was_calm]
        for notebook in notebooks:
            notebook.close()
        await asyncio.sleep(down)
        if gateway in self.gateways:
            self.replace(gateway)
        await asyncio.sleep(away)
        successor = next(each for each in self.gateways if each.slot == gateway.slot)
        for notebook in notebooks:
            notebook.reconnect(successor)
        return successor

    def excuse(self, kernel):
        self.excused[kernel.options.kernel_id] = now()

    # The history, as the gateways write it

    async def flush(self, timeout):
        pass

    def add_span(self, span):
        self.expect(span.kernel in self.specs, "a waiting pod is in the usage")
        spans.account(self.usage, [span], [])

    def add(self, record):
        spans.account(self.usage, [], [record])
        self.history.append(record)
        self.expect(record.kernel in self.specs, "a waiting pod is in the history")
        self.counts[f"{record.event} {record.cause}"] += 1
        if record.cause == "refused" and "restart" in record.event:
            self.insisted[record.kernel] = now() + SECOND_PRESS
            self.emptied.pop(record.kernel, None)
        if record.event in ("end", "suspend") and (pod := self.cluster.pods.get(record.pod)):
            # A gateway may be killed between recording a pod's end and storing that.
            explained = pod.struck or pod.endings or record.kernel in self.deleted
            self.expect(record.cause not in DEATHS or explained, f"{pod.name} was deleted from under its gateway")
            pod.endings.append(record.cause)

    # The rules

    def expect(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def check(self):
        self.expect(self.cluster.most_live <= 1, "a kernel had two live pods")
        self.expect(self.foreign.items() <= self.cluster.objects.items(), "something of another's was deleted")
        for gateway in self.gateways:
            for kernel_id, kernel in gateway.registry.kernels.items():
                self._check_shown(kernel, calm_for=now() - max(gateway.calm_since, gateway.loaded[kernel_id]))
        for pods in self.cluster.live.values():
            for pod in pods:
                self._check_stuck(pod)
        assert not self.violations, self.violations

    def about_to_store(self, kernel_id, read, new):
        """Only a deletion, which goes ahead with no lock, may meet another write half way."""
        stored = self.sessions.get(kernel_id)
        if read and stored and State.ENDED not in (stored.record.state, new.record.state):
            self.expect(stored.record == read.record, "a write replaced a newer record")

    def unanswered(self):
        return [cell for cell in self.cells.values() if cell.notebook.is_open and not cell.replies]

    def leftovers(self):
        """What remains, once every kernel has been deleted."""
        own = {path("pods", NAMESPACE, gateway.slot) for gateway in self.gateways}
        left = [
            *self.cluster.objects.keys() - self.foreign.keys() - own,
            *(f"session {each}" for each in self.sessions),
        ]
        left += [f"the save {name}" for name in self.saves]
        for gateway in self.gateways:
            left += [f"{kernel_id} in memory" for kernel_id in gateway.registry.kernels]
            left += ["a socket" for transport in gateway.transports if not transport.closed]
            left += ["a place in the launch queue" for _ in (*gateway.admission.pending, *gateway.admission.queue)]
        tasks = Counter(task.get_coro().__qualname__ for task in asyncio.all_tasks() - {asyncio.current_task()})
        count = len(self.gateways)  # each has a meter, and a sweep and a watch which wait on an event each
        pools = Counter(dict.fromkeys(["WarmPool._keep_full", "Event.wait"], tasks["WarmPool._keep_full"]))
        own = ["KernelRegistry._keep_metering", "Sweeper.run", "Watch._run", "Event.wait", "Event.wait"]
        own += ["Watch._run", "Event.wait"]  # on the nodes
        own += ["poll_sessions"] if self._persists and self.has_replicas else []
        return left + list(tasks - Counter(own * count) - pools)

    def _check_shown(self, kernel, calm_for):
        state, pod = kernel.shown_state, self.cluster.pods.get(kernel.record.pod_name)
        if state is State.RUNNING and kernel.reason:
            is_silent = not pod.kernel.alive or now() < pod.kernel.cut_until + PROBE_TIME
            self.expect(is_silent and kernel.current.unreachable, "a kernel that answers has a reason")
            self.counts["unreachable"] += 1
        if calm_for < 5 or not kernel.is_settled or not pod:
            return
        if state is State.RUNNING:
            self.expect(pod.died is None or now() - pod.died < NOTICING, f"{pod.name} is dead, and shown as running")
            oldest = kernel.settings.kernel.max_age
            self.expect(not oldest or now() - kernel.record.since < oldest + NOTICING, f"{pod.name} outlived max_age")
        elif state in (State.SUSPENDED, State.ENDED):
            is_its_own = not pod.is_waiting  # a claim that was called off leaves the pod to its pool, which deletes it
            self.expect(not (pod.live and is_its_own), f"{pod.name} is live, and its kernel shown as {state.value}")
        else:
            self.expect(state in (State.FAILED, State.STOPPING), f"nothing is being done for a {state.value} kernel")

    def _check_stuck(self, pod):
        if "orphaned" in pod.endings or pod.is_waiting:  # the sweep asks for a deletion, and does not follow it
            return
        gateway, when = pod.deleted or (None, 0)
        timeout = self.specs[pod.kernel_id][0].kernel.deletion_timeout
        began = max(when, gateway.calm_since, gateway.network.slack_until) if gateway else now()
        # Following another replica begins the count again, so that gets time too.
        if gateway and gateway.alive and now() - began > 3 * timeout + 5 and timeout:
            self.counts["stuck"] += 1
            stuck = sum(each.gauge("eg_proxies_stuck_pods") for each in self.gateways)
            self.expect(
                stuck or any(now() < each.calm_since + 2 * timeout for each in self.gateways),
                f"{pod.name} is stuck, and not counted",
            )

    def _claimed(self, pod, kernel_id):
        self.counts["claimed"] += 1
        self.expect(pod.is_waiting and pod.kernel.claims == [kernel_id], f"{pod.name} was claimed twice")
        self.expect(not pod.kernel.variables, f"{pod.name} was claimed after it had run a cell")

    def _restored(self, pod, variables):
        """They must be the very last that the kernel had, from before no restart."""
        self.counts["restored"] += 1
        earlier = [each for each in self.cluster.pods.values() if each.kernel_id == pod.kernel_id and each is not pod]
        used = [each for each in earlier if each.name in self._pods_with_cells]
        self.expect(not variables or variables == used[-1].kernel.variables, f"{pod.name} got stale variables")
        self._check_emptied(pod, variables)

    def pods_of(self, kernel_id):
        return [each for each in self.cluster.pods.values() if each.kernel_id == kernel_id]

    def _check_nothing_lost(self, pod):
        """A kernel whose pod was well loses nothing to a passing fault. `pod` is about to run its first cell."""
        pods = self.pods_of(pod.kernel_id)
        used = [each for each in pods if each.name in self._pods_with_cells]
        if not used:
            return
        old, new, settings = used[-1].kernel, pod.kernel, self.specs[pod.kernel_id][0].kernel
        keepable = {name for name, value in old.values.items() if value == Value(value.size)}
        self._check_files_kept(used[-1], pod, pods[pods.index(used[-1]) : -1])
        if old.variables == new.variables and keepable <= new.values.keys() and old.save_size == new.save_size:
            self.counts["kept"] += 1
            return
        since = used[-1].created
        was_well = not (old.has_exited or any(each.struck for each in pods[pods.index(used[-1]) :] if each is not pod))
        was_asked = (
            self.restarted.get(pod.kernel_id, 0) > since or self.excused.get(pod.kernel_id, 0) > since - ASKED_AHEAD
        )
        was_asked |= pod.kernel_id in self.deleted  # though its gateway was killed before it could store that
        may_lose = settings.max_age or settings.max_unsaved_idle or settings.idle_action == "shutdown"
        self.expect(
            not was_well or was_asked or may_lose or not settings.save_variables,
            f"{used[-1].name} was well, and lost its variables",
        )

    def _check_files_kept(self, old, new, left):
        """A well pod loses files only to a second press of Restart, or to what may cost a sleep its variables too."""
        kernel_id, settings = new.kernel_id, self.specs[new.kernel_id][0].kernel
        if old.kernel.files.keys() <= new.kernel.files.keys():
            self.counts["kept files at a restart"] += bool(old.kernel.files) and "restarted" in old.endings
            return
        was_well = not any(each.struck or (each.kernel and each.kernel.cut_until) for each in left)
        was_asked = max(self.insisted.get(kernel_id, 0), self.excused.get(kernel_id, 0)) > old.created - ASKED_AHEAD
        may_lose = settings.max_age or settings.max_unsaved_idle or settings.idle_action == "shutdown"
        is_excused = not was_well or was_asked or may_lose or kernel_id in self.deleted or not settings.save_files
        self.expect(is_excused, f"{old.name} was well, and lost its files")

    def _check_emptied(self, pod, variables):
        emptied = self.emptied.get(pod.kernel_id, 0)
        self.expect(
            not variables or self._began[variables[0]] > emptied, f"{pod.name} got variables from before a restart"
        )

    def _cell_began(self, kernel, request):
        cell = self.cells[request.id]
        self.expect(not request.commands, "a command went to the kernel")
        if kernel.name not in self._pods_with_cells:
            self._check_nothing_lost(self.cluster.pods[kernel.name])
        self._pods_with_cells.add(kernel.name)
        self._began[request.id[:8]] = now()
        cell.pods.append(kernel.name)
        self.expect(len(cell.pods) == 1, "a cell ran twice")
        notebook, pod = cell.notebook, self.cluster.pods[kernel.name]
        self.expect(pod.kernel_id == notebook.kernel.options.kernel_id, "a cell ran in a pod that is not its kernel's")
        # A pod that will not die may still run what it was sent, but the next must not.
        self.expect(
            not (cell.replies and pod.kernel.alive and not pod.endings and not pod.deleted),
            "a cell ran after its reply",
        )
        if not (cell.silent or cell.replies) and notebook.is_open:
            if (last := notebook.last_pod) and notebook.last_cell not in kernel.variables:
                restarted = self.restarted.get(pod.kernel_id, 0) > last.created
                self.expect(restarted, f"{notebook.key} lost {last.name} untold")
            is_after_exit = any(each.kernel and each.kernel.has_exited for each in self.pods_of(pod.kernel_id))
            self.expect(not cell.hears_of_loss or cell.is_command or is_after_exit, "a cell ran as it heard of a loss")
            notebook.last_pod, notebook.last_cell = pod, request.id[:8]
            if self.specs[pod.kernel_id][0].kernel.save_files:
                self.expect(notebook.files <= kernel.files.keys(), f"{notebook.key} lost files untold")
                notebook.files |= {request.id[:8]} if "write" in request.field("code") else set()

    def _new_gateway(self, slot):
        return FakeGateway(self, slot, persists=self._persists, operator=OPERATOR)


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world
        self.lines = []

    def emit(self, record):
        self.lines.append(f"{asyncio.get_running_loop().time():9.3f} {record.name}: {self.format(record)}")
        self._world.expect(UNEXPECTED not in record.getMessage(), self.lines[-1])


def run(story, seed=0, **site):
    """Call `story` with a new world, on a virtual clock, and return that world. A failure shows the gateways' log."""

    async def told():
        world = World(seed, **site)
        try:
            await story(world)
            world.check()
        except AssertionError as error:
            raise AssertionError("\n".join([*world.log.lines[-LOG_LINES:], str(error)])) from error
        finally:
            for gateway in world.gateways:
                gateway.kill()
        return world

    loop = VirtualLoop()
    try:
        return loop.run_until_complete(told())
    finally:
        loop.set_exception_handler(lambda *_: None)
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=0.001))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
