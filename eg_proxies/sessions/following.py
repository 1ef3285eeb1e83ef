"""Brings a kernel up to date with what another replica has done to it."""

from collections.abc import Callable

from eg_proxies.gateway.manager_adapter import KernelManagerAdapter
from eg_proxies.kernel.current_pod import CurrentPod
from eg_proxies.messaging.notices import Notice
from eg_proxies.model.causes import Termination
from eg_proxies.model.types import Json
from eg_proxies.sessions.record import KernelRecord, read_stored


def follow(
    session: Json,
    stored: KernelRecord,
    seat: KernelManagerAdapter,
    tenure: CurrentPod,
    notice: Callable[[Termination], Notice],
) -> None:
    theirs, activity = read_stored(session["process_info"]), tenure.conversation.activity
    if theirs.generation <= stored.generation:
        activity.last_active = max(activity.last_active, theirs.last_active)
        return
    if tenure.let_go(notice(theirs.untold) if theirs.untold else None):
        theirs.untold = None
    vars(stored).update(vars(theirs))
    seat.address = session["connection_info"] | {"comm_port": session["process_info"]["comm_port"]}
    tenure.adopt()
