"""One kernel's real parts around a `Context`, with no cluster and no session store.

No `Kernel` joins them, so nothing happens by itself: a test calls the part that it is about. Only the edges are fakes,
namely the API server, the pod's sockets, the launch, the saves and the looks for work. It needs the `looptime` mark.
"""

import asyncio
import logging
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, create_autospec

from eg_proxies.kernel.commands import Commands
from eg_proxies.kernel.context import Context, Host, KernelOptions
from eg_proxies.kernel.culler import Culler
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.kernel.events import EventQueue
from eg_proxies.kernel.following import Follower
from eg_proxies.kernel.kernel import Kernel
from eg_proxies.kernel.lifecycle import Lifecycle
from eg_proxies.kernel.memory_watch import MemoryWatch
from eg_proxies.kernel.resizer import Resizer
from eg_proxies.kernel.restarter import Restarter
from eg_proxies.kernel.saver import Saver
from eg_proxies.kernel.sleep import Sleep
from eg_proxies.kernel.states import StateMachine
from eg_proxies.kernel.status_lines import StatusLines
from eg_proxies.kernel.transitions import Transitions
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.launch.cleaner import PodCleaner
from eg_proxies.launch.footprint import Footprint
from eg_proxies.launch.launcher import Launched
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.router import MessageRouter, Mode
from eg_proxies.model.tasks import Tasks
from eg_proxies.model.variables import Files, Save, Shortfall, Variables
from eg_proxies.sessions.record import KernelRecord, State
from eg_proxies.sessions.sync import SessionSync
from eg_proxies.sessions.turns import Turns
from eg_proxies.telemetry.recorder import Recorder

from ..builders import MIB, terminated
from ..fake_api import FakeApi
from ..messaging.ends import Page
from ..plans import plan

LOG = logging.getLogger(__name__)
START = 3600.0  # the clock, as the first pod starts
OPTIONS = KernelOptions("k1", "python", "python", 2, autorestart=True, can_wake=True, buffers_offline=True)

SAVE = Save("/saves", "jo/1", MIB, 2, "key")
WHOLE = Variables(3, MIB)
NO_FILES = Variables(files=Files(), only_files=True)
SOCKET = replace(WHOLE, left_out=(("s", "a socket"),))
NO_ROOM = replace(WHOLE, left_out=(("big", "too large"),), shortfall=Shortfall.ROOM)
NO_MEMORY = replace(NO_ROOM, shortfall=Shortfall.MEMORY)


class Cluster(FakeApi):
    """Its kubelet does at once what is asked, and its watch reports that at once."""

    resizes = True
    resize_condition = None  # with which its kubelet refuses

    def change(self, name, state=None, metadata=(), **status):
        pod = self.objects[where := path("pods", "team", name)]
        pod["metadata"].update(metadata)
        pod["status"].update(status, **({"containerStatuses": [{"name": "kernel", "state": state}]} if state else {}))
        self.pods.observe(self.put(where, pod))

    async def patch(self, where, changes):
        if not self.resizes:
            raise ApiError(403, "forbidden")
        pod = self.objects[where := where.removesuffix("/resize")]
        if self.resize_condition:
            status = pod["status"]["containerStatuses"][0]
            status.setdefault("resources", pod["spec"]["containers"][0]["resources"])
            pod["status"]["conditions"] = [self.resize_condition | {"status": "True"}]
        pod["spec"]["containers"][0]["resources"] = changes["spec"]["containers"][0]["resources"]
        return self.put(where, pod)

    def _delete(self, where, options):
        self.change(where.rpartition("/")[2], terminated(137), phase="Failed")
        self.pods.observe(pod := self.objects.pop(where), deleted=True)
        return pod


class Sockets:
    """A pod's transport. Its cells run until a signal ends them."""

    unsent_count = unsent_size = 0
    used = 100 * MIB
    ignores_interrupts = False

    def __init__(self, address, on_message):
        self._on_message = on_message
        self.cells, self.signals = [], []

    def send(self, message):
        if message.is_cell:
            self.cells.append(message)
            self._say(message, "iopub", "status", execution_state="busy")
        elif message.kind == "usage_request":
            self._say(message, "control", "usage_reply", kernel_memory=self.used)

    async def signal(self, number):
        self.signals.append(number)
        if not self.ignores_interrupts:
            self.finish()
            await asyncio.sleep(0)

    def ask(self, cell):
        self._say(cell, "stdin", "input_request")

    def finish(self):
        while self.cells:
            self._say(cell := self.cells.pop(0), "shell", "execute_reply", status="ok")
            self._say(cell, "iopub", "status", execution_state="idle")

    def drain(self):
        pass

    close = drain

    def _say(self, request, channel, kind, **content):
        asyncio.get_running_loop().call_soon(self._on_message, Message.make(channel, kind, content, request.header))


class Saves:
    """Stands in for `KernelSaves`. Each call takes `seconds`, and has the next of `results`, whose last repeats."""

    progress = (0, 0)
    seconds = 1

    def __init__(self):
        self.results = [WHOLE]
        self.missing = ()  # the parts that a restore leaves out
        self.subjects = []
        self.discard = Mock()

    def turn(self, *, is_drain):
        return nullcontext()

    async def trial(self, pod):
        self.subjects.append(pod)
        await asyncio.sleep(self.seconds)
        result = self.results.pop(0) if len(self.results) > 1 else self.results[0]
        if isinstance(result, Exception):
            raise result
        return result

    async def save(self, pod, *, must_be_whole, commit):
        if pod.only_files:
            return NO_FILES
        variables = await self.trial(pod)
        if not (must_be_whole and variables.shortfall):
            await commit(SAVE, variables)
        return variables

    async def rescue(self, pod, secret):
        return (None, NO_FILES) if pod.only_files else (SAVE, await self.trial(pod))

    async def restore(self, pod, save, only=None):
        return replace(await self.trial(pod), is_restored=True), self.missing


class Parts:
    def __init__(self, options, settings):
        loop, tasks = asyncio.get_running_loop(), Tasks(LOG)
        self.clock = clock = lambda: START + loop.time()
        self.plan = plan(**{"memory_limit": "1Gi", "max_memory_limit": "8Gi"} | settings)
        self.launches = []  # when each began
        self.launch_errors = []  # for the next ones
        self.handled = []  # the events that a part has queued
        self.saves, self.cluster, self.reservation = Saves(), Cluster(), Mock(take=AsyncMock())

        def changed():
            self.router.changes.notify()

        describe = partial(Kernel._describe, self)
        host = create_autospec(Host, instance=True)
        host.launching = self._launching
        recorder = create_autospec(Recorder, instance=True)
        recorder.metrics = Mock()
        self.router = router = MessageRouter(LOG, clock, tasks, self.plan.settings.limits, describe, changed)
        self.machine = StateMachine(clock, KernelRecord(user="jo", namespace="team"), lambda *_: self._set_mode())
        events = EventQueue(tasks, AsyncMock(side_effect=self.handled.append), changed)
        session = SessionSync(LOG, clock, tasks, None, "gateway", "k1", Mock(), changed)
        self.context = context = Context(
            LOG,
            clock,
            tasks,
            options,
            self.plan.settings,
            host,
            recorder,
            self.machine,
            events,
            router,
            session,
            changed,
        )

        self.cluster.pods = pods = PodCache(self.cluster, "team", "k1", changed)
        turns = Turns(tasks, session, None, lambda: 30, lambda: 0)
        cleaner = PodCleaner(LOG, tasks, recorder.metrics, pods, lambda: context.settings.kernel, lambda: True, changed)
        self.current = current = CurrentPod(context, pods, Sockets)
        self.culler = culler = Culler(context, current)
        culler.work = Mock(update=lambda *_: None, glance=AsyncMock(return_value=None))  # it has looked, and seen none
        self.memory = memory = MemoryWatch(context, current)
        self.saver = saver = Saver(context, current, self.saves)
        self.follower = follower = Follower(context, current, cleaner, turns)
        self.resizer = resizer = Resizer(context, current, lambda demand: self.reservation, Mock)
        self.steps = steps = Transitions(context, current, cleaner, follower, saver, self._prepare)
        self.sleep = sleep = Sleep(context, current, saver, resizer, steps, turns)
        self.lines = StatusLines(context, current, culler, saver, follower, steps)
        self.commands = Commands(context, current, culler, saver, resizer, follower, steps, sleep)
        restarter = Restarter(context, current, saver, steps, sleep)
        self.lifecycle = Lifecycle(
            context, current, cleaner, culler, memory, saver, resizer, follower, steps, sleep, restarter
        )

    @property
    def record(self):
        return self.context.record

    @property
    def sockets(self):
        return self.current.control.connection.transport

    async def use(self, page=None, *, finish=True):
        """A second later, run a cell. Returns its page, which stays open."""
        await asyncio.sleep(1)
        page = page or Page(self.router)
        page.cell = page.send(code="x = 1")
        if finish:
            self.sockets.finish()
        await page.received()
        return page

    def die(self, reason="OOMKilled"):
        self.cluster.change(self.record.pod_name, terminated(137, reason), phase="Failed")

    def drain(self, grace=30):
        ends = f"1970-01-01T01:{(at := round(self.clock() - START + grace)) // 60:02}:{at % 60:02}Z"
        evicted = [{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]
        deletion = {"deletionTimestamp": ends, "deletionGracePeriodSeconds": grace}
        self.cluster.change(self.record.pod_name, metadata=deletion, conditions=evicted)

    def _set_mode(self):
        modes = {State.RUNNING: Mode.FORWARD, State.SUSPENDED: Mode.ANSWER, State.FAILED: Mode.ANSWER}
        self.router.update(modes.get(self.record.state, Mode.HOLD), self.record.news)
        self.context.changed()

    @asynccontextmanager
    async def _launching(self, placement):
        yield self.plan

    def _prepare(self, attempts):
        self.launches.append(self.clock())
        name = f"jo-{len(self.launches)}"

        async def run(admitted):
            await admitted()
            if self.launch_errors:
                raise self.launch_errors.pop(0)
            raw = self.cluster.put_pod(name=name, limits={"memory": str(attempts.plan.policy.memory.limit)})
            raw["spec"]["containers"][0]["lifecycle"] = {"preStop": {}}
            launch.pod = self.current.pods.observe(self.cluster.put(path("pods", "team", name), raw))
            return Launched(launch.pod, KernelConnection(Sockets, {"comm_port": 1}), {}, "")

        launch = SimpleNamespace(footprint=Footprint(name, True), pod=None, run=run, abandon=Mock(), progress=str)
        return launch


async def running(options=None, **settings):
    """The parts of a kernel whose first pod has just started, with a limit of 1Gi and a ceiling of 8Gi."""
    parts = Parts(replace(OPTIONS, **options or {}), settings)
    await parts.lifecycle.start(parts.plan)
    return parts


async def asleep(variables=WHOLE, **settings):
    parts = await running(**settings)
    parts.saves.results = [variables]
    await parts.sleep.give_up_pod(notices.culled(60, by_age=False, suspend=True), force=True, is_unwanted=bool)
    parts.steps.suspend()
    await parts.steps.cleaner.wait(None)
    return parts
