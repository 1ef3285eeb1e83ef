"""What the gateway answers for a kernel that has no pod, so that opening its notebook does not wake it."""

from eg_proxies.messaging.message import Message
from eg_proxies.model.types import Json

_ANY_KERNEL: Json = {
    "protocol_version": "5.3",
    "implementation": "unknown",
    "implementation_version": "",
    "language_info": {"name": "unknown"},
    "banner": "",
}
_NO_DEBUG_SESSION: Json = {
    "isStarted": False,
    "hashMethod": "Murmur2",
    "hashSeed": 0,
    "tmpFilePrefix": "",
    "tmpFileSuffix": "",
    "breakpoints": [],
    "stoppedThreads": [],
    "richRendering": False,
    "exceptionPaths": [],
}


def reply_kind(request: Message) -> str:
    return request.kind.removesuffix("_request") + "_reply"


def reply_content(request: Message, kernel_info: Json) -> Json:
    if request.kind == "debug_request":
        command = request.field("command")
        reply = {"type": "response", "seq": 0, "request_seq": request.field("seq"), "command": command}
        if command == "debugInfo":
            return reply | {"success": True, "body": _NO_DEBUG_SESSION}
        return reply | {"success": False, "message": "The kernel is suspended. Run a cell first.", "body": {}}
    cursor = request.field("cursor_pos") or 0
    known: dict[str, Json] = {
        "kernel_info_request": kernel_info or _ANY_KERNEL,
        "comm_info_request": {"comms": {}},
        "history_request": {"history": []},
        "complete_request": {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}},
        "inspect_request": {"found": False, "data": {}, "metadata": {}},
        "is_complete_request": {"status": "unknown"},
        "interrupt_request": {},
        "shutdown_request": {"restart": bool(request.field("restart"))},
    }
    unknown = {"status": "error", "ename": "KernelSuspended", "evalue": "The kernel has no pod.", "traceback": []}
    return {"status": "ok"} | known.get(request.kind, unknown)
