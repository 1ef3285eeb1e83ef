"""An API server in memory. It uses no threads until something watches, so it can run on a virtual clock."""

import asyncio
import copy
import queue

from eg_proxies.kube.api import Api, ApiError
from eg_proxies.kube.paths import path

from .builders import WHEN, raw_pod

DOWN = ApiError(0, "no reply")


async def eventually(condition):
    """Polls in the caller's own task, so a condition may count tasks."""
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(0.002)
    raise AssertionError("The condition did not hold within 20 s")


def is_selected(item, selector):
    labels = item["metadata"].get("labels", {})

    def holds(term):
        name, equals, value = term.partition("=")
        if name.startswith("!"):
            return name[1:] not in labels
        if name.endswith("!"):
            return labels.get(name[:-1]) != value
        return labels.get(name) == value if equals else name in labels

    return all(map(holds, filter(None, selector.split(","))))


class FakeApi(Api):
    """It has no kubelet: a pod that is deleted gracefully stays until the test removes it."""

    def __init__(self):
        self.objects = {}  # by path
        self.calls = []
        self.graces = []
        self.streams = []  # (path, query, queue of events)
        self.refuse = lambda method, where: None  # the ApiError to raise instead of acting
        self.lost_replies = 0
        self.latency = 0
        self._version = 0

    def put(self, where, item):
        self._version += 1
        item = self.objects[where] = copy.deepcopy(item)
        item["metadata"].setdefault("uid", f"uid-{self._version}")
        item["metadata"]["resourceVersion"] = str(self._version)
        return copy.deepcopy(item)

    def put_pod(self, *arguments, **keywords):
        pod = raw_pod(*arguments, **keywords)
        return self.put(path("pods", pod["metadata"]["namespace"], pod["metadata"]["name"]), pod)

    def remove_pod(self, name="jo-1"):
        return self.objects.pop(path("pods", "team", name))

    def stream(self, where, query, silence):
        if error := self.refuse("WATCH", where):
            raise error
        events = queue.SimpleQueue()
        self.streams.append((where, query, events))
        yield from iter(events.get, None)

    def send(self, kind, item):
        self.streams[-1][2].put({"type": kind, "object": item})

    def close(self):
        for *_, events in self.streams:
            events.put(None)

    async def _call(self, method, where, query=None, body=None, accept=""):
        self.calls.append((method, where))
        if error := self.refuse(method, where):
            raise error
        if method == "POST":
            reply = self._create(where, body)
        elif query:
            reply = self._list(where, query["labelSelector"])
        elif where not in self.objects:
            raise ApiError(404, "not found")
        else:
            reply = self._delete(where, body) if method == "DELETE" else self.objects[where]
        reply = copy.deepcopy(reply)
        await asyncio.sleep(self.latency)
        if self.lost_replies:
            self.lost_replies -= 1
            raise DOWN
        return reply

    def _create(self, where, body):
        where += "/" + body["metadata"]["name"]
        if where in self.objects:
            raise ApiError(409, "already exists")
        return self.put(where, body)

    def _list(self, where, selector):
        inside = "/pods/" if where == path("pods") else where + "/"
        items = [item for key, item in self.objects.items() if inside in key and is_selected(item, selector)]
        return {"metadata": {"resourceVersion": str(self._version)}, "items": items}

    def _delete(self, where, options):
        item = self.objects[where]
        if options["preconditions"]["uid"] != item["metadata"]["uid"]:
            raise ApiError(409, "precondition failed")
        self.graces.append(options["gracePeriodSeconds"])
        if options["gracePeriodSeconds"] or item["metadata"].get("finalizers"):
            item["metadata"]["deletionTimestamp"] = WHEN
            return self.put(where, item)
        return self.objects.pop(where)
