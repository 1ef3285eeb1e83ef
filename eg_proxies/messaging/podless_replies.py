"""What the gateway answers for a kernel that has no pod, so that opening its notebook does not wake it."""

import uuid

from eg_proxies.messaging import notices
from eg_proxies.messaging.message import Message
from eg_proxies.model.types import Json

_ANY_KERNEL: Json = {
    "protocol_version": "5.3",
    "implementation": "unknown",
    "implementation_version": "",
    "language_info": {"name": "unknown"},
    "banner": "",
}


def reply_kind(request: Message) -> str:
    return request.kind.removesuffix("_request") + "_reply"


def reply_content(request: Message, kernel_info: Json, *, asleep: bool) -> Json:
    """Without `asleep`, the request was lost with its pod, or there was no room for it."""
    cursor = request.field("cursor_pos") or 0
    known: dict[str, Json] = {
        "kernel_info_request": kernel_info or _ANY_KERNEL,
        "comm_info_request": {"comms": {}},
        "history_request": {"history": []},
        "complete_request": {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}},
        "inspect_request": {"found": asleep, "data": {"text/plain": notices.ASLEEP} if asleep else {}, "metadata": {}},
        "is_complete_request": {"status": "unknown"},
        "interrupt_request": {},
        "shutdown_request": {"restart": bool(request.field("restart"))},
        "create_subshell_request": {"subshell_id": str(uuid.uuid4())},  # the next pod's main shell serves it
        "delete_subshell_request": {},
        "list_subshell_request": {"subshell_id": []},
    }
    name, why = (
        ("KernelSuspended", "The kernel has no pod.") if asleep else ("KernelBusy", "The kernel did not get it.")
    )
    return {"status": "ok"} | known.get(
        request.kind, {"status": "error", "ename": name, "evalue": why, "traceback": []}
    )
