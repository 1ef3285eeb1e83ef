"""Carries a debug session from one pod to the next.

No message makes JupyterLab show its debugger as off, short of a false "restarting". So the next pod is told what the
last one was, and breakpoints still stop there. A cell's path holds the kernel's process id, so the paths of a later
pod are translated to those that the page already knows.
"""

from collections import OrderedDict

from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.message import LONGEST_READ, Message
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
        self._folders: tuple[str, str] | None = None  # of cells' paths: the page's, and the pod's if that differs

    @property
    def started(self) -> bool:
        return "attach" in self._set_up

    def forget(self) -> None:
        self._set_up.clear()
        self._breakpoints.clear()
        self._folders = None

    def from_notebook(self, request: Message) -> Message:
        """Takes note of it, and returns it as the pod is to get it."""
        if request.size <= LONGEST_REQUEST:
            self._note(request)
        return _replaced(request, *self._folders) if self._folders else request

    def _note(self, request: Message) -> None:
        command = request.field("command")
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
            self._set_up.clear()
            self._breakpoints.clear()

    def from_kernel(self, reply: Message) -> Message:
        """Takes note of a reply or an event, and returns it as the page is to get it."""
        reply = _replaced(reply, *reversed(self._folders)) if self._folders else reply
        body = _inside(reply.content, "body")
        if self._dumping and reply.parent_id == self._dumping.id:
            self._last_source = str(body.get("sourcePath")), self._dumping.content
        elif reply.field("command") == "debugInfo" and body:
            self._info = body
        return reply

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
            request = Message.make("control", "debug_request", {"type": "request", "seq": 0, "arguments": {}} | content)
            request = _replaced(request, *self._folders) if self._folders else request
            return _inside((await connection.ask("control", "debug_request", request.content)).content, "body")

        pages, pods = self._info.get("tmpFilePrefix"), (await ask({"command": "debugInfo"})).get("tmpFilePrefix")
        self._folders = (str(pages), str(pods)) if pages and pods and pages != pods else None
        steps = [self._set_up[command] for command in _SET_UP if command in self._set_up]
        steps += [step for pair in self._breakpoints.values() for step in pair if step]
        for step in [*steps, {"command": "configurationDone"}]:
            await ask(step)


def _replaced(message: Message, old: str, new: str) -> Message:
    if message.size > LONGEST_READ:
        return message
    content = bytes(message.frames[3]).replace(old.encode(), new.encode())
    return Message(message.channel, [*message.frames[:3], content], message.header, message.parent)


def _inside(content: Json, *keys: str) -> Json:
    """The object at that path, or an empty one. A client or a kernel may send any JSON."""
    for key in keys:
        found = content.get(key)
        content = found if isinstance(found, dict) else {}
    return content
