"""Carries a debug session from one pod to the next.

No message makes JupyterLab show its debugger as off, short of a false "restarting". So the next pod is told what the
last one was, and breakpoints still stop there.
"""

from collections import OrderedDict

from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import Message
from eg_proxies.model.types import Json

MAX_SOURCES = 64
LONGEST_REQUEST = 2**16

_SET_UP = ("initialize", "attach", "setExceptionBreakpoints")
_NO_SESSION: Json = {
    "hashMethod": "Murmur2",
    "hashSeed": 0,
    "tmpFilePrefix": "",
    "tmpFileSuffix": "",
    "richRendering": False,
    "exceptionPaths": [],
}


class DebugSession:
    def __init__(self) -> None:
        self._set_up: dict[str, Json] = {}  # the last request with each of those commands
        self._dumping: Message | None = None
        self._last_source: tuple[str, Json] = ("", {})  # a cell's path in the pod, and the request that wrote it
        self._breakpoints: OrderedDict[str, tuple[Json, Json]] = OrderedDict()  # by path: that request, and theirs
        self._info = _NO_SESSION

    @property
    def started(self) -> bool:
        return "attach" in self._set_up

    def forget(self) -> None:
        self._set_up.clear()
        self._breakpoints.clear()

    def from_notebook(self, request: Message) -> None:
        command = request.field("command")
        if request.size > LONGEST_REQUEST:
            return
        if command in _SET_UP:
            self._set_up[command] = request.content
        elif command == "dumpCell":
            self._dumping = request
        elif command == "setBreakpoints":
            path = str(_inside(request.content, "arguments", "source").get("path"))
            source, _ = self._breakpoints.pop(path, ({}, {}))
            if _inside(request.content, "arguments").get("breakpoints"):
                self._breakpoints[path] = dict([self._last_source]).get(path, source), request.content
            if len(self._breakpoints) > MAX_SOURCES:
                self._breakpoints.popitem(last=False)
        elif command == "disconnect":
            self.forget()

    def from_kernel(self, reply: Message) -> None:
        body = _inside(reply.content, "body")
        if self._dumping and reply.parent_id == self._dumping.id:
            self._last_source = str(body.get("sourcePath")), self._dumping.content
        elif reply.field("command") == "debugInfo" and body:
            self._info = body

    def podless_reply(self, request: Message) -> Json:
        command = request.field("command")
        reply = {"type": "response", "seq": 0, "request_seq": request.field("seq"), "command": command}
        breakpoints = [
            {"source": path, "breakpoints": content["arguments"]["breakpoints"]}
            for path, (_, content) in self._breakpoints.items()
        ]
        bodies: dict[str, Json] = {
            "debugInfo": self._info | {"isStarted": self.started, "breakpoints": breakpoints, "stoppedThreads": []},
            "inspectVariables": {"variables": []},
            "modules": {"modules": [], "totalModules": 0},
            "disconnect": {},
        }
        if (body := bodies.get(str(command))) is None:
            return reply | {"success": False, "message": "The kernel has no pod. Run a cell first.", "body": {}}
        return reply | {"success": True, "body": body}

    async def replay(self, connection: KernelConnection) -> None:
        async def ask(content: Json) -> Json:
            return _inside((await connection.ask("control", "debug_request", content)).content, "body")

        set_up = dict(self._set_up)
        for command in filter(set_up.__contains__, _SET_UP):
            await ask(set_up[command])
        for source, content in list(self._breakpoints.values()):
            arguments = content["arguments"]
            if source:  # its path holds the kernel's process id, which may have changed
                arguments = arguments | {"source": {"path": (await ask(source)).get("sourcePath")}}
            await ask(content | {"arguments": arguments})
        await ask({"type": "request", "seq": 0, "command": "configurationDone", "arguments": {}})


def _inside(content: Json, *keys: str) -> Json:
    """The object at that path, or an empty one. A client or a kernel may send any JSON."""
    for key in keys:
        found = content.get(key)
        content = found if isinstance(found, dict) else {}
    return content
