"""The one line under each page's last cell that says when an idle kernel will sleep, or that it is not there."""

import uuid
from collections.abc import Callable

from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.model.types import Json


class Banner:
    """`last_cells` gives the header of each page's last cell."""

    def __init__(self, replies: SyntheticReplies, last_cells: Callable[[], list[Json]]) -> None:
        self._replies = replies
        self._last_cells = last_cells
        self._text = ""
        self._display_id = ""  # empty unless it is on the pages

    @property
    def is_shown(self) -> bool:
        return bool(self._display_id)

    def set_text(self, text: str) -> None:
        """If the banner is showing, this rewrites it, and an empty text removes it."""
        if text != self._text and self.is_shown:
            self._replies.display(self._display_id, text, {}, is_update=True)
            self._display_id = self._display_id if text else ""
        self._text = text

    def show(self) -> None:
        if self._text and not self.is_shown:
            self._display_id = uuid.uuid4().hex
            for cell in self._last_cells() or [{}]:  # with no cell, JupyterLab puts it in its log console
                self._replies.display(self._display_id, self._text, cell, is_update=False)
