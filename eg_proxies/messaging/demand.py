"""What a kernel's notebooks want of it just now."""

from eg_proxies.messaging.activity import Activity, Prompt
from eg_proxies.messaging.inherited import InheritedCells
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.requests import CommandQueue, HeldRequests, Request, SentRequests
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Clock


class Traffic:
    """The requests that are under way. Only this package sees it, and everything else reads its `Demand`."""

    def __init__(self, clock: Clock, replies: SyntheticReplies, max_waiting: int) -> None:
        self.replies = replies
        self._max_waiting = max_waiting
        self.activity = Activity(clock)
        self.held = HeldRequests()
        self.commands = CommandQueue()
        self.inherited = InheritedCells(clock, replies)
        self.forget_pod()

    def forget_pod(self) -> None:
        self.activity.reset()
        self.sent = SentRequests(self._max_waiting)
        self.prompt = Prompt(self.replies, self.sent, self.activity)
        self.subshells: set[str] = set()
        self.exit_request: Request | None = None


class Demand:
    """A read-only view of a router, which is always up to date."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    # Who is there

    @property
    def connections(self) -> int:
        return len(self._traffic.replies.clients)

    @property
    def may_have_editor(self) -> bool:
        return self._traffic.replies.clients.may_be_editor

    @property
    def alone_since(self) -> float | None:
        """None while a websocket is open."""
        return self._traffic.replies.clients.alone_since

    @property
    def last_active(self) -> float:
        return self._traffic.activity.last_active

    @property
    def requests(self) -> int:
        """How many a person has sent so far."""
        return self._traffic.activity.requests

    # What the pod is doing

    @property
    def busy(self) -> bool:
        return self.wants_pod or (self.is_running_code and not self.awaits_input)

    @property
    def is_running_code(self) -> bool:
        """In the pod, for any replica. A cell that waits on `input()` counts."""
        traffic = self._traffic
        activity = traffic.activity
        return bool(activity.presumed_busy or activity.running or traffic.sent.cells or traffic.inherited.running)

    @property
    def is_known(self) -> bool:
        """False until a pod that another gateway started has answered. It counts as busy until then."""
        return not self._traffic.activity.presumed_busy

    @property
    def awaits_input(self) -> bool:
        return self._traffic.prompt.is_open

    @property
    def has_sent_cell(self) -> bool:
        return bool(self._traffic.sent.cells)

    @property
    def asked_to_exit(self) -> bool:
        return self._traffic.exit_request is not None

    @property
    def exiting_cell(self) -> Message | None:
        """The cell that asked to exit, until it goes idle. Its reply can overtake a large output."""
        request = self._traffic.exit_request
        return request.message if request and request.message.is_cell and not request.went_idle else None

    # What waits in the gateway

    @property
    def wants_pod(self) -> bool:
        return bool(self._traffic.held.needing_pod)

    @property
    def holds_cell(self) -> bool:
        return bool(self._traffic.held.cells)

    @property
    def has_visible_cell(self) -> bool:
        """Held, sent to the pod, or run by the gateway."""
        traffic = self._traffic
        return bool(traffic.held.visible_cells or traffic.sent.first_visible_cell() or traffic.commands.running)

    @property
    def has_commands(self) -> bool:
        return bool(self._traffic.commands)

    @property
    def command_is_due(self) -> bool:
        return self._traffic.commands.next is not None and not (self.holds_cell or self.is_running_code)

    @property
    def command_is_early(self) -> bool:
        """Whether one has come behind a running cell, and `take_early_command` has yet to return it."""
        return self._traffic.commands.early is not None

    @property
    def command_is_running(self) -> bool:
        return self._traffic.commands.running is not None

    @property
    def command_is_interrupted(self) -> bool:
        return self._traffic.commands.is_interrupted
