"""What each open notebook or console has yet to be told. A page can show text only under a cell that it has run."""

from collections import OrderedDict
from dataclasses import dataclass, field

from eg_proxies.messaging.message import Message
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.news import MAX_PAGES, Heard, News, latest_number
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Json

MAX_WIDGET_UPDATE = 2**12  # a larger one carries data, and is not worth parsing
MAX_PAGE_NAME = 100


@dataclass(slots=True)
class _Page:
    heard: int  # its cursor, which `Heard` may have dropped for those of pages that have closed since
    glimpsed: int  # the last news that was shown where a person may not have read it
    last_cell: Json | None = None  # its header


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
    def __init__(self, replies: SyntheticReplies) -> None:
        self._replies = replies
        self._pages: OrderedDict[str, _Page] = OrderedDict()
        self._shown: dict[str, _Shown] = {}  # by the cell's id
        self._glimpsed = 0  # by any page
        self.news: tuple[News, ...] = ()
        self.heard = Heard()

    def see(self, message: Message) -> None:
        page = self._pages.get(name := _page_of(message))
        # Some programs make up a session for each hidden request, which would crowd out the cursors of real pages.
        is_passing = page is None and message.is_cell and not message.is_persons_cell
        if page is None:
            page = self._pages[name] = _Page(self.heard.by(name), self._glimpsed)
        if not is_passing and name not in self.heard.by_page:
            self.heard = self.heard.merged(Heard(0, {name: page.heard}))
        self._pages.move_to_end(name)
        if len(self._pages) > MAX_PAGES:
            self._pages.popitem(last=False)
        if message.is_persons_cell or (message.is_visible_cell and not page.last_cell):
            page.last_cell = message.header

    def last_cells(self) -> list[Json]:
        return [page.last_cell for page in self._pages.values() if page.last_cell]

    # News

    def unheard(self, cell: Message) -> list[News]:
        """What is to be told under that cell."""
        if not (self.news and cell.is_visible_cell):
            return []
        page = self._pages.get(name := _page_of(cell))
        last = max(page.heard, self.heard.by_page.get(name, 0)) if page else self.heard.by(name)
        if page and not cell.is_persons_cell:
            last = max(last, page.glimpsed)
        return [each for each in self.news if each.number > last and each.is_worth_telling]

    def mark_told(self, cell: Message) -> None:
        """Some programs send only hidden requests, so those are told too. A person's next cell is told again."""
        name, number = _page_of(cell), latest_number(self.news)
        page = self._pages.get(name)
        if cell.is_persons_cell:
            self.heard = self.heard.merged(Heard(number, {name: number}))
            if page:
                page.heard = number
        elif page:
            page.glimpsed = self._glimpsed = number

    # Notices under a cell that has not ended

    def tell(self, notice: Notice, cell: Message) -> None:
        if notice in (shown := self._shown.setdefault(cell.id, _Shown())).notices:
            return
        self._replies.tell(notice, cell.header)
        shown.notices.append(notice)
        if len(self._shown) > MAX_PAGES:
            del self._shown[next(iter(self._shown))]

    def relay(self, output: Message) -> None:
        """Broadcast a kernel's iopub message. A notice that its cell has erased is shown again as the cell ends."""
        broadcast = self._replies.clients.broadcast
        if shown := self._shown.get(output.parent_id):
            if output.kind == "comm_msg" and output.size <= MAX_WIDGET_UPDATE:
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


def _page_of(message: Message) -> str:
    return message.page[:MAX_PAGE_NAME]
