"""An API server and a kubelet in memory. Stored objects are never changed in place, so replies need no copy."""

import asyncio
import signal
from dataclasses import dataclass, field
from datetime import datetime, timezone

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.manifests.autoscalers import CAPACITY_TYPE, DO_NOT_DISRUPT
from eg_proxies.manifests.names import POOL_LABEL
from eg_proxies.messaging.connection import KERNEL_PORTS

from ..unit.fake_api import is_selected
from .fake_kernel import FakeKernel
from .virtual_time import later, now


@dataclass(eq=False)
class Pod:
    """The truth about a pod, whatever the API server says of it."""

    where: str
    name: str
    kernel_id: str
    created: float
    waited: bool = False  # in a warm pool, under an id of its own
    live: bool = True  # from its creation until the kubelet has stopped it
    kernel: FakeKernel | None = None
    stalled_until: float = 0  # its kubelet does nothing before that
    struck: bool = False  # something other than a gateway has ended it
    died: float | None = None  # when the API server first showed that
    deleted: tuple | None = None  # by which gateway, and when
    endings: list = field(default_factory=list)  # the causes that the gateways recorded

    @property
    def is_waiting(self):
        return self.kernel_id.startswith("warm-")


class FakeCluster:
    def __init__(self, random, on_cell):
        self._random = random
        self._on_cell = on_cell
        self.objects = {}
        self.pods = {}  # by name
        self.live = {}  # lists of pods, by kernel id
        self.events = []  # of pods and nodes: (version, type, object)
        self.changed = asyncio.Event()
        self.callbacks = {}  # functions, by response address
        self.deletions = []  # of everything that a gateway deleted
        self.forbids_configmaps = False
        self.refusing_until = 0  # as a full quota does
        self.full_until = 0  # no node has room
        self.lacks_image = False
        self.rejections = 0  # how many of the next pods their kubelet rejects
        self.is_quick = False  # no slow pulls, and no port clashes
        self.quick_start = 1  # seconds, if `is_quick`
        self.may_resize = self.may_patch = self.may_watch_nodes = True
        self.node = "node"  # where new pods go
        self.most_pods = None  # a quota, which counts every kernel's pod and every waiting one
        self.most_live = 0
        self._version = 0

    # The API server

    def handle(self, caller, method, where, query, body):
        if self.forbids_configmaps and "/configmaps" in where:
            raise ApiError(403, "configmaps is forbidden")
        if where == path("selfsubjectaccessreviews"):
            rights = {"configmaps": not self.forbids_configmaps, "nodes": self.may_watch_nodes, "pods": self.may_patch}
            return {"status": {"allowed": rights[body["spec"]["resourceAttributes"]["resource"]]}}
        if method == "POST":
            return self._create(where, body)
        if method == "PATCH" and where.endswith("/resize"):
            return self._resize(where.removesuffix("/resize"), body)
        if method == "PATCH":
            return self._relabel(where, body["metadata"])
        if query:
            inside = "/pods/" if where == path("pods") else where + "/"
            found = [item for key, item in self.objects.items() if inside in key and "/" not in key.split(inside)[1]]
            items = [item for item in found if is_selected(item, query["labelSelector"])]
            return {"metadata": {"resourceVersion": str(self._version)}, "items": items}
        if (item := self.objects.get(where)) is None:
            raise ApiError(404, "not found")
        if method == "GET":
            return item
        if not body["preconditions"].items() <= item["metadata"].items():
            raise ApiError(409, "precondition failed")
        self.deletions.append(item)
        return self._delete(where, body["gracePeriodSeconds"], caller)

    def put(self, where, item):
        self._version += 1
        metadata = {"uid": f"uid-{self._version}"} | item["metadata"] | {"resourceVersion": str(self._version)}
        item = self.objects[where] = item | {"metadata": metadata}
        self._announce("MODIFIED", item)
        return item

    def remove(self, where):
        item = self.put(where, self.objects[where])
        del self.objects[where]
        self._announce("DELETED", item)
        return item

    def _announce(self, kind, item):
        if item["kind"] == "Node" or (item["kind"] == "Pod" and "kernel_id" in item["metadata"].get("labels", {})):
            self.events.append((self._version, kind, item))
            self.changed.set()
            self.changed = asyncio.Event()

    def _create(self, where, body):
        if (namespace := where.split("/namespaces/")[1:]) and (name := namespace[0].split("/")[0]):
            found = self.objects.get(path("namespaces", name=name))
            if not found or "deletionTimestamp" in found["metadata"]:
                raise ApiError(403 if found else 404, f'namespaces "{name}" not found')
        where += "/" + body["metadata"]["name"]
        if where in self.objects:
            raise ApiError(409, "already exists")
        if body["kind"] != "Pod":
            return self.put(where, body)
        if now() < self.refusing_until:
            raise ApiError(403, "admission webhook denied the request: not now")
        if self.most_pods is not None and (used := sum(map(len, self.live.values()))) >= self.most_pods:
            raise ApiError(
                403, f"exceeded quota: q, requested: pods=1, used: pods={used}, limited: pods={self.most_pods}"
            )
        labels = body["metadata"]["labels"]
        pod = Pod(where, body["metadata"]["name"], labels["kernel_id"], now(), waited=POOL_LABEL in labels)
        self.pods[pod.name] = pod
        self._count_live(pod)
        delay = self.quick_start if self.is_quick else self._random.choice([0.3, 1, 1, 1, 1, 1, 1, 1, 4, 4, 4, 40])
        later(0.01, self._schedule, pod, delay)
        return self.put(where, body | {"metadata": body["metadata"] | {"creationTimestamp": _stamp()}})

    def _count_live(self, pod):
        self.live.setdefault(pod.kernel_id, []).append(pod)
        self.most_live = max(self.most_live, len(self.live[pod.kernel_id]))

    def _relabel(self, where, changes):
        if not self.may_patch or (item := self.objects.get(where)) is None:
            raise ApiError(404 if self.may_patch else 403, "cannot patch")
        metadata = dict(item["metadata"])
        if changes.get("resourceVersion", metadata["resourceVersion"]) != metadata["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        for part in ("labels", "annotations"):
            metadata[part] = {key: text for key, text in (metadata[part] | changes[part]).items() if text is not None}
        pod, kernel_id = self.pods[metadata["name"]], metadata["labels"]["kernel_id"]
        self.on_claim(pod, kernel_id)
        if pod.live:
            self.live[pod.kernel_id].remove(pod)
        pod.kernel_id, pod.created = kernel_id, now()
        self.pods[pod.name] = self.pods.pop(pod.name)  # a kernel's pods are in the order in which it got them
        if pod.live:
            self._count_live(pod)
        return self.put(where, item | {"metadata": metadata})

    def _resize(self, where, changes):
        if not self.may_resize or (item := self.objects.get(where)) is None:
            raise ApiError(404 if self.may_resize else 403, "cannot patch")
        container = item["spec"]["containers"][0] | changes["spec"]["containers"][0]
        return self.put(where, item | {"spec": item["spec"] | {"containers": [container]}})

    def _schedule(self, pod, delay):
        if pod.deleted or not pod.live:
            return
        if now() < self.full_until:
            message = "0/1 nodes are available: 1 Insufficient memory. preemption: no victims"
            self._set_status(pod, conditions=[{"type": "PodScheduled", "status": "False", "message": message}])
            later(self.full_until - now(), self._schedule, pod, delay)
            return
        item = self.objects[pod.where]
        self.put(pod.where, item | {"spec": item["spec"] | {"nodeName": self.node}})
        if self.rejections:
            self.rejections -= 1
            self._end(pod, reason="OutOfmemory", message="Pod was rejected: Node didn't have enough resource: memory")
        elif self.lacks_image:
            state = {"waiting": {"reason": "ErrImagePull", "message": "not found"}}
            self._set_status(pod, conditions=[], containerStatuses=[{"name": "kernel", "state": state}])
        else:
            creating = [{"name": "kernel", "state": {"waiting": {"reason": "ContainerCreating"}}}]
            self._set_status(pod, conditions=[], containerStatuses=creating)
            self._kubelet(pod, delay, self._start)

    def _delete(self, where, grace, caller=None):
        item = self.objects[where]
        if item["kind"] == "Pod" and (pod := self.pods.get(item["metadata"]["name"])):
            pod.deleted, pod.died = pod.deleted or (caller, now()), pod.died or now()
            # A preStop hook holds the pod for its grace period, unless its kernel is killed.
            hold = grace if "lifecycle" in item["spec"]["containers"][0] and pod.kernel and pod.kernel.alive else 0
            self._kubelet(pod, hold + self._random.uniform(0.05, 0.6), self._stop, 137, "Error")
            if "nodeName" not in item["spec"]:
                self._end(pod)
            if grace == 0 or "nodeName" not in item["spec"]:  # the API server forgets it, stopped or not
                return self.remove(where)
            self._kubelet(pod, hold + 1, self._forget)
        elif item["kind"] == "Namespace":
            later(0.5, self._empty, where)
        else:
            return self.remove(where)
        requested, before = now(), item["metadata"].get("deletionGracePeriodSeconds")
        if before is not None:  # a second request can only shorten the grace, which still counts from the first
            deadline = datetime.strptime(item["metadata"]["deletionTimestamp"], "%Y-%m-%dT%H:%M:%S%z")
            requested = deadline.timestamp() - before
            grace = min(grace, before)
        deleting = {"deletionTimestamp": _stamp(requested + (grace or 0)), "deletionGracePeriodSeconds": grace}
        return self.put(where, item | {"metadata": item["metadata"] | deleting})

    def _empty(self, namespace):
        inside = [key for key in self.objects if f"/namespaces/{namespace.rsplit('/', 1)[1]}/" in key]
        for key in inside:
            if "deletionTimestamp" not in self.objects[key]["metadata"]:
                self._delete(key, 1)
        if inside:
            later(5, self._empty, namespace)
        elif namespace in self.objects:
            self.remove(namespace)

    # What happens to pods

    def on_restore(self, pod, variables):
        pass

    def on_claim(self, pod, kernel_id):
        pass

    def run_out_of_memory(self, pod):
        if pod.kernel and pod.kernel.alive:
            pod.struck, pod.kernel.alive = True, False
            self._kubelet(pod, 0.05, self._stop, 137, "OOMKilled")

    def evict(self, pod):
        if pod.where in self.objects:
            pod.struck = True
            condition = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
            self._set_status(pod, conditions=[condition])
            self._delete(pod.where, self.objects[pod.where]["spec"].get("terminationGracePeriodSeconds", 30))

    def terminate_node(self, capacity="spot", *, notice=120, age=3600, expire_after="720h0m0s", reason=None):
        """Karpenter drains the node of all new pods, but for those that ask not to be disrupted.

        The cloud takes the node after the `notice`, if there is one. Later pods get a node of another name.
        """
        name, self.node = self.node, f"node-{self._version}"
        conditions = [{"type": "DisruptionReason", "status": "True", "reason": reason}] if reason else []
        claim = {"kind": "NodeClaim", "metadata": {"creationTimestamp": _stamp(now() - age)}}
        claim |= {"spec": {"expireAfter": expire_after}, "status": {"conditions": conditions}}
        self.put(path("nodeclaims", name=f"of-{name}"), claim)
        labels = {CAPACITY_TYPE: capacity, "node.kubernetes.io/exclude-from-external-load-balancers": "karpenter"}
        owners = [{"kind": "NodeClaim", "name": f"of-{name}"}]
        metadata = {"name": name, "labels": labels, "ownerReferences": owners, "deletionTimestamp": _stamp()}
        self.put(path("nodes", name=name), {"kind": "Node", "metadata": metadata})
        present = [(pod, self.objects[pod.where]) for pod in self.pods.values() if pod.where in self.objects]
        on_node = [(pod, item) for pod, item in present if item["spec"].get("nodeName") == name]
        for pod, item in on_node:
            pod.struck |= bool(notice)
            if item["metadata"]["annotations"].get(DO_NOT_DISRUPT) != "true":
                self.evict(pod)

        def take():
            for pod, _ in on_node:
                self.give_up(pod)
            for where in {path("nodeclaims", name=f"of-{name}"), path("nodes", name=name)} & self.objects.keys():
                self.remove(where)

        if notice:
            later(notice, take)

    def cut_off(self, pod, seconds):
        """Its node answers nobody for that long."""
        pod.stalled_until = max(pod.stalled_until, now() + seconds)
        if pod.kernel:
            pod.kernel.cut_until = max(pod.kernel.cut_until, now() + seconds)

    def give_up(self, pod):
        """Its node is gone for good, and the Node has been deleted."""
        if pod.where in self.objects:
            pod.struck = True
            self._end(pod, conditions=[{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}])
            self.remove(pod.where)

    def signal(self, pod, number):
        if number != signal.SIGKILL:
            pod.kernel.interrupt()
        elif now() >= pod.stalled_until:
            pod.kernel.alive = False
            self._kubelet(pod, 0.1, self._stop, 0, "Completed")

    def _kubelet(self, pod, delay, step, *arguments):
        def act():
            if now() < pod.stalled_until:
                later(pod.stalled_until - now() + delay, act)
            else:
                step(pod, *arguments)

        later(delay, act)

    def _start(self, pod):
        if not pod.live or pod.deleted:
            return
        pod.kernel = FakeKernel(pod.name, self._on_cell)
        pod.kernel.on_exit = lambda: (setattr(pod, "struck", True), self._kubelet(pod, 29, self._stop, 0, "Completed"))
        pod.kernel.transfer_time = 0.05 if self.is_quick else self._random.choice([0.05, 0.05, 0.5, 3, 40])
        pod.kernel.on_restore = lambda variables: self.on_restore(pod, variables)
        running = [{"name": "kernel", "state": {"running": {}}}]
        item = self._set_status(pod, phase="Running", podIP=pod.name, containerStatuses=running)
        env = {entry["name"]: entry["value"] for entry in item["spec"]["containers"][0]["env"]}
        ports = {name: number for number, name in enumerate(KERNEL_PORTS, 1)}
        report = ports | {"comm_port": 1 if self._random.random() < 0.02 and not self.is_quick else 9, "key": "key"}
        self.callbacks[env["RESPONSE_ADDRESS"]](pod.kernel_id, report)

    def _stop(self, pod, code, reason):
        ended = [
            {"name": "kernel", "state": {"terminated": {"exitCode": code, "reason": reason, "finishedAt": _stamp()}}}
        ]
        self._end(pod, containerStatuses=ended)

    def _end(self, pod, **status):
        if pod.live:
            pod.live, pod.died = False, pod.died or now()
            self.live[pod.kernel_id].remove(pod)
            if pod.kernel:
                pod.kernel.alive = False
            self._set_status(pod, phase="Failed", **status)

    def _forget(self, pod):
        self._stop(pod, 137, "Error")
        if pod.where in self.objects:
            self.remove(pod.where)

    def _set_status(self, pod, **status):
        if item := self.objects.get(pod.where):
            return self.put(pod.where, item | {"status": item.get("status", {}) | status})
        return None


def _stamp(when=None):
    return datetime.fromtimestamp(when or now(), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
