"""What each open notebook or console has yet to be told. A page can show text only under a cell that it has run."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.causes import SLEEPS, Cause, Loss, Termination
from eg_proxies.model.types import Json

MAX_PAGES = 32
LONGEST_WIDGET_UPDATE = 2**12  # a larger one carries data, and is not worth parsing


@dataclass(slots=True)
class _Page:
    last_cell: Json | None = None  # its header
    untold: Termination | None = None


@dataclass(slots=True)
class _Shown:
    """The notices under a cell that is still running, and that may call `clear_output`."""

    notices: list[Notice] = field(default_factory=list)
    erased: int = 0  # how many of them, from the first
    delayed_clear: Message | None = None
    widget: str = ""  # the comm of the Output widget that takes the cell's outputs and clears for now

    def follow_widget(self, update: Message) -> None:
        """Inside `with output:`, an Output widget's `msg_id` is the cell's id. Outside it is empty."""
        match update.content:
            case {"comm_id": str(comm), "data": {"state": {"msg_id": cell_id}}} if self.widget in ("", comm):
                self.widget = comm if cell_id == update.parent_id else ""


class Pages:
    """`describe` words a termination at the moment when it is shown."""

    def __init__(self, replies: SyntheticReplies, describe: Callable[[Termination], Notice]) -> None:
        self._replies = replies
        self._describe = describe
        self._pages: OrderedDict[str, _Page] = OrderedDict()
        self._shown: dict[str, _Shown] = {}  # by the cell's id
        self.untold: Termination | None = None  # what no page has heard yet, so that a new page is told too
        self.greeting: Notice | None = None  # what is amiss with the present pod, for the first cell that it runs

    def see(self, message: Message) -> None:
        page = self._pages.setdefault(message.page, _Page())
        self._pages.move_to_end(message.page)
        if len(self._pages) > MAX_PAGES:
            self._pages.popitem(last=False)
        if message.is_visible_cell:
            page.last_cell = message.header

    def last_cells(self) -> list[Json]:
        return [page.last_cell for page in self._pages.values() if page.last_cell]

    # Why the last pod ended

    def announce(self, termination: Termination) -> None:
        """Each page is told at its own next cell."""
        self.untold = _more_telling(self.untold, termination)

    def announce_to_open_pages(self, termination: Termination) -> None:
        """For what a page that opens later has no need to hear."""
        for page in self._pages.values():
            page.untold = _more_telling(page.untold, termination)

    def mark_told(self, name: str | None, loss: Loss = Loss.ALL) -> None:
        """That page, or one on another replica, has heard of such a loss. The other open pages still have to."""
        if self.untold:
            self.announce_to_open_pages(self.untold)
            self.untold = None
        if name and (page := self._pages.get(name)) and page.untold and page.untold.loss <= loss:
            page.untold = None

    def forget_untold(self) -> None:
        self.untold = None
        for page in self._pages.values():
            page.untold = None

    def tell_untold(self, cell: Message) -> None:
        self.mark_told(None)
        if (page := self._pages.get(cell.page)) and page.untold:
            notice, page.untold = self._describe(page.untold), None
            self.tell(notice, cell)
        if self.greeting:
            self.tell(self.greeting, cell)
            self.greeting = None

    # Notices under a cell that has not ended

    def tell(self, notice: Notice, cell: Message) -> None:
        self._replies.tell(notice, cell.header)
        self._shown.setdefault(cell.id, _Shown()).notices.append(notice)
        if len(self._shown) > MAX_PAGES:
            del self._shown[next(iter(self._shown))]

    def relay(self, output: Message) -> None:
        """Broadcast a kernel's iopub message. A notice that its cell has erased is shown again as the cell ends."""
        broadcast = self._replies.clients.broadcast
        if shown := self._shown.get(output.parent_id):
            if output.kind == "comm_msg" and output.size <= LONGEST_WIDGET_UPDATE:
                shown.follow_widget(output)
            clears = output.kind == "clear_output" and not shown.widget
            # A clear that waits takes effect at the next output, which must be the cell's own and not the notice.
            delayed, shown.delayed_clear = shown.delayed_clear, None
            if output.execution_state == "idle":
                del self._shown[output.parent_id]
                for notice in shown.notices[: shown.erased]:
                    self._replies.tell(notice, output.parent)
            elif delayed or (clears and not output.field("wait")):
                shown.erased = len(shown.notices)
            if delayed:
                broadcast(delayed)
            if clears and output.field("wait"):
                shown.delayed_clear = output
                return
        broadcast(output)


def _more_telling(earlier: Termination | None, later: Termination) -> Termination:
    """A page that never heard of a death lost its variables then, whatever a later sleep kept or lost."""
    if earlier and (earlier.loss > later.loss or (earlier.loss is Loss.ALL and later.cause in SLEEPS)):
        is_unread = later.cause is Cause.OPERATOR and later.message not in earlier.message
        return replace(earlier, message=f"{earlier.message}\n{later.message}") if is_unread else earlier
    return later
