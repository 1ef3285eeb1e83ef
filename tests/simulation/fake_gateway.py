"""One gateway process: the real core, with fakes where the adapter, the network and the session store would be."""

import asyncio
import json
import logging
from bisect import bisect_right
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from eg_proxies.kernel.context import KernelOptions
from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.gateways import ThisGateway
from eg_proxies.kube.paths import path, plural
from eg_proxies.kube.spot_notices import SpotNotices
from eg_proxies.launch.admission import Admission
from eg_proxies.launch.breaker import Breaker
from eg_proxies.launch.launcher import Launcher
from eg_proxies.launch.plan import GatewayRules, Kernelspec, StartRequest, plan_launch
from eg_proxies.model.tasks import Tasks, is_set_within
from eg_proxies.runtime.gauges import Gauges
from eg_proxies.runtime.registry import KernelRegistry
from eg_proxies.saves.stores import SaveStores
from eg_proxies.sessions.record import KernelRecord, StoreError, read_session, write_session
from eg_proxies.telemetry.metrics import Metrics

from ..unit.fake_api import is_selected
from .fake_kernel import FakeTransport
from .fake_saves import SaveStore
from .virtual_time import later, now

NAMESPACE = "gateway"
LAUNCH_TIMEOUT = 40  # JupyterLab's
_STOCK_VARIABLES = {"KERNEL_IMAGE": "kernel:1", "KERNEL_UID": "1000", "KERNEL_GID": "100"}


class Network(Api):
    """One gateway's way to the API server. During a stall, requests pile up, and land in order when it ends."""

    def __init__(self, gateway):
        self._gateway = gateway
        self._cluster = gateway.world.cluster
        self._piled = []
        self.stalled_until = self.cut_until = 0
        self.replies_to_lose = 0
        self.latency = 0.002  # of each reply
        self.webhook = 0  # how long it holds a pod's DELETE, which a caller who hangs up cancels
        self.slack_until = 0  # a deadline has been extended to then, after a slow reply

    def slack(self):
        if (seconds := super().slack()) > 1:
            self.slack_until = max(self.slack_until, now() + seconds)
        return seconds

    def close(self):
        self._piled.clear()

    async def _send(self, method, where, query, body, accept, seconds):
        if self.webhook and method == "DELETE" and "/pods/" in where:
            await asyncio.sleep(min(self.webhook, seconds + 0.001))
            if seconds < self.webhook:
                raise ApiError(0, "no reply")
        reply = asyncio.get_running_loop().create_future()
        if now() >= self.cut_until and self._gateway.alive:
            self._piled.append((reply, (method, where, query, body)))
            if len(self._piled) == 1:
                later(self._gateway.world.random.uniform(0.002, 0.02), self._land)
        timeout = later(seconds + 0.001, _settle, reply, ApiError(0, "no reply"))
        try:
            result = await reply
        finally:
            timeout.cancel()
        if isinstance(result, ApiError):
            raise result
        return result

    def _land(self):
        if now() < self.stalled_until:
            later(self.stalled_until - now(), self._land)
            return
        piled, self._piled = self._piled, []
        for reply, request in piled:
            try:
                result = self._cluster.handle(self._gateway, *request)
            except ApiError as error:
                result = error
            if self.replies_to_lose:
                self.replies_to_lose -= 1
                self._gateway.troubled_until(now() + 5)
                result = ApiError(0, "the reply was lost")
            later(self.latency, _settle, reply, result)

    async def events(self, where, query, silence):
        events, ends = self._cluster.events, now() + int(query["timeoutSeconds"])
        position = bisect_right(events, int(query["resourceVersion"]), key=lambda event: event[0])
        while now() < ends:
            if position == len(events):
                await is_set_within(self._cluster.changed, ends - now() + 0.001)
            await asyncio.sleep(max(0.01, self.stalled_until - now()))
            if now() < self.cut_until:
                raise ApiError(0, "the watch broke")
            for _, kind, item in events[position:]:
                position += 1
                if where == path(plural(item["kind"])) and is_selected(item, query["labelSelector"]):
                    yield {"type": kind, "object": item}


def _settle(future, result):
    if not future.done():
        future.set_result(result)


class Store:
    """One gateway's way to the sessions, which pass through their JSON form.

    An atomic update is one step, as with files. Any other has a delay between its read and its write, as with a
    webhook, during which only this gateway's own writes are kept out.
    """

    def __init__(self, gateway):
        self._gateway = gateway
        self._world = gateway.world
        self._sessions = gateway.world.sessions
        self._own_writes = defaultdict(asyncio.Lock)
        self.has_replicas = gateway.world.has_replicas
        self.is_lasting = True
        self.stalled_until = self.failing_until = 0
        self.delays = [0.002, 0.02, 0.02, 0.3]
        self.calls = 0

    async def is_atomic(self):
        await self._reach()
        return self._world.has_atomic_store

    async def versions(self):
        await self._reach()
        return dict(self._sessions)

    async def read(self, kernel_id):
        await self._reach()
        return self.peek(kernel_id)

    async def read_all(self, but=()):
        await self._reach()
        return {kernel_id: self.peek(kernel_id) for kernel_id in self._sessions if kernel_id not in but}

    async def update(self, kernel_id, change):
        await self._reach()
        async with self._own_writes[kernel_id]:
            found = self.peek(kernel_id)
            if new := change(found):
                if not self._world.has_atomic_store:
                    await asyncio.sleep(self._world.random.choice(self.delays))
                self._world.about_to_store(kernel_id, found, new)
                written = json.loads(json.dumps(write_session({"process_info": {}}, new)))
                self._sessions[kernel_id] = read_session(written)
        await asyncio.sleep(0.001)
        return new or found

    async def delete(self, kernel_id):
        await self._reach()
        async with self._own_writes[kernel_id]:
            self._sessions.pop(kernel_id, None)

    async def revive(self, kernel_id):
        await self._reach()
        self._gateway.kernel(kernel_id)
        return kernel_id in self._sessions

    def peek(self, kernel_id):
        return self._sessions.get(kernel_id)

    async def _reach(self):
        self.calls += 1
        await asyncio.sleep(max(0.002, self.stalled_until - now()))
        if now() < self.failing_until or not self._gateway.alive:
            raise StoreError("the session store failed")


class MortalTasks(Tasks):
    dead = False

    def spawn(self, work):
        if self.dead:
            work.close()
            return asyncio.get_running_loop().create_future()
        return super().spawn(work)


class Host:
    def __init__(self, gateway, kernel_id):
        self._gateway, self._kernel_id = gateway, kernel_id

    def plan(self, placement):
        settings, env = self._gateway.world.specs[self._kernel_id]
        spec = Kernelspec("python", "python", {}, [], None, False, settings)
        return plan_launch(spec, StartRequest(self._kernel_id, env, env), self._gateway.rules, placement)

    def check_launch(self, placement):
        pass

    @asynccontextmanager
    async def launching(self, placement):
        yield self.plan(placement)

    def pod_attached(self, record, pod):
        pass

    def pod_stopping(self, deleted):
        pass

    def kernel_ended(self):
        pass


class FakeGateway:
    """`world` has the cluster, the sessions, each kernel's settings and variables, and takes the history."""

    def __init__(self, world, slot, *, persists, operator):
        self.world, self.slot, self.alive = world, slot, True
        self.address = f"{slot}:{now()}"
        self.calm_since, self.is_stopping = now(), False
        self.loaded = {}  # when each kernel was
        self.transports = []
        self._expected = {}
        self.log = logging.Logger(f"gateway {slot}")
        self.log.addHandler(world.log)
        world.cluster.callbacks[self.address] = self._called_back
        world.cluster.put(path("pods", NAMESPACE, slot), {"kind": "Pod", "metadata": {"name": slot}})
        callback_env = {"RESPONSE_ADDRESS": self.address}
        self.rules = GatewayRules(_STOCK_VARIABLES.__or__, "", "default", 0, LAUNCH_TIMEOUT, callback_env, {})

        self.network, self.store, self.tasks = Network(self), Store(self) if persists else None, MortalTasks(self.log)
        self.metrics, self.admission, breaker = Metrics(), Admission(), Breaker(now, lambda: None)
        identity = ThisGateway(self.network, lambda: slot, (NAMESPACE, slot), persists)
        self.spot_notices = notices = SpotNotices(self.network, self.log, now, self.tasks)
        launcher = Launcher(
            now,
            self.tasks,
            self.metrics,
            identity,
            self.admission,
            breaker,
            self,
            self._connect,
            "role",
            notices,
            self.log.warning,
        )
        self.save_store = SaveStore(self)
        self.save_stores = saves = SaveStores(self.log, self.tasks, "/saves", lambda _: self.save_store)
        self.registry = KernelRegistry(
            self.log,
            operator,
            self.network,
            launcher,
            world,
            self.store,
            saves,
            NAMESPACE,
            lambda _: None,
            self._plan_pool,
        )
        self.registry.start_sweep()
        self._gauges = Gauges(self.registry, self.admission, breaker)
        if world.pool:
            self.registry.pools.keep("python")

    def gauge(self, name):
        return next(family.samples[0].value for family in self._gauges.collect() if family.name == name)

    async def start(self, kernel_id):
        host = Host(self, kernel_id)
        plan = host.plan(None)
        await self.registry.require_lock(plan.timeout)
        record = KernelRecord(user=plan.user, namespace=plan.placement.namespace, first_name=plan.name)
        self.loaded[kernel_id] = now()
        await self.registry.add(_options(kernel_id), plan.settings, record, host).start(plan)

    def kernel(self, kernel_id):
        """As a request finds it: revived from the store if need be, and None for a 404."""
        if self.is_stopping:  # it takes no more requests
            return None
        if kernel_id not in self.registry.kernels and self.store and (stored := self.store.peek(kernel_id)):
            self.loaded[kernel_id] = now()
            self.registry.revive(_options(kernel_id), self.world.specs[kernel_id][0], stored, Host(self, kernel_id))
        return self.registry.kernels.get(kernel_id)

    def troubled_until(self, moment):
        self.calm_since = max(self.calm_since, moment)

    async def stop(self):
        """As at SIGTERM."""
        self.is_stopping = True
        self.troubled_until(float("inf"))
        await self.registry.close()

    def kill(self):
        """Nothing that it does from now on reaches anything, its `finally` blocks included."""
        self.alive, self.tasks.dead = False, True
        self.log.handlers[:] = [logging.NullHandler()]
        for transport in self.transports:
            transport.closed_for_good = True
            transport.close()
        self.network.close()
        self.tasks.cancel()
        self.registry.reflector.close()
        self.spot_notices.close()
        self.world.cluster.remove(path("pods", NAMESPACE, self.slot))

    @contextmanager
    def expected(self, kernel_id):
        report = self._expected[kernel_id] = asyncio.get_running_loop().create_future()
        try:
            yield partial(asyncio.shield, report)
        finally:
            del self._expected[kernel_id]

    async def _plan_pool(self, name):
        env = {"KERNEL_USERNAME": "anyone"}
        spec = Kernelspec(name, "python", {}, [], None, False, self.world.settings(**self.world.pool))
        return plan_launch(spec, StartRequest("sample", env, env), self.rules, None) if self.world.pool else None

    def _called_back(self, kernel_id, report):
        if kernel_id in self._expected:
            _settle(self._expected[kernel_id], report)

    def _connect(self, address, on_message):
        pod = self.world.cluster.pods[address["ip"]]
        self.transports.append(FakeTransport(pod.kernel, partial(self.world.cluster.signal, pod), on_message))
        return self.transports[-1]


def _options(kernel_id):
    return KernelOptions(
        kernel_id,
        "python",
        "python",
        2,
        autorestart=True,
        can_wake=True,
        buffers_offline=True,
        gateway_namespace=NAMESPACE,
    )
