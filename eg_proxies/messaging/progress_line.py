"""The one line under a waiting cell that says what it waits for. It is rewritten in place, and removed at the end."""

import uuid

from eg_proxies.messaging.message import Message
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Json


class ProgressLine:
    def __init__(self, replies: SyntheticReplies) -> None:
        self._replies = replies
        self._text = ""
        self._shown: dict[str, tuple[Json, str]] = {}  # by the cell's id: its header, and the line's display id

    def show(self, text: str, cells: list[Message]) -> None:
        """Under those cells, and no others."""
        wanted = {cell.id: cell.header for cell in cells}
        for cell_id, (header, display_id) in list(self._shown.items()):
            if cell_id not in wanted:
                del self._shown[cell_id]
                self._replies.display(display_id, "", header, is_update=True)
            elif text != self._text:
                self._replies.display(display_id, text, header, is_update=True)
        for cell_id, header in wanted.items():
            if cell_id not in self._shown:
                self._shown[cell_id] = header, uuid.uuid4().hex
                self._replies.display(self._shown[cell_id][1], text, header, is_update=False)
        self._text = text

    def remove(self) -> None:
        if self._shown:
            self.show("", [])
