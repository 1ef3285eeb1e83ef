"""What a kernel's pages have to be told, and how far each has heard.

The kernel's record holds a short numbered list of news, to which only the replica whose turn it is adds. Each page has
a cursor into that list, which any replica may move forward. So a page hears of a loss once, whichever gateway it is on,
and however many pods have come and gone since its last cell.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.variables import Variables

MAX_NEWS = 8
MAX_PAGES = 32


class Loss(IntEnum):
    """How much of a kernel's state went with its pod."""

    NONE = 0
    SOME = 1
    ALL = 2


def loss_of(variables: Variables | None) -> Loss:
    if variables is None or variables.failure or variables.only_files:
        return Loss.ALL
    is_less = variables.left_out or variables.ended or variables.shortfall or variables.cell_was_interrupted
    return Loss.SOME if is_less else Loss.NONE


@dataclass(frozen=True, slots=True)
class News:
    """A pod that has ended, a restore, a launch that has failed, or a restart that was refused."""

    termination: Termination
    variables: Variables | None = None  # None if there was no attempt to save them
    stops_cell: bool = False  # work was lost, so a page that has not heard of it must not run its next cell
    memory_limit: int | None = None  # of that pod
    number: int = 0
    lost_files: bool = False  # some or all, of a kernel that keeps its files. A restart does not make that moot.
    was_refused: bool = False  # it is of a restart that has not happened

    @property
    def is_worth_telling(self) -> bool:
        """A restart that has done what was asked is not."""
        has_remarks = bool(self.variables and self.variables.remarks)
        return self.termination.cause is not Cause.RESTARTED or self.lost_files or self.was_refused or has_remarks

    @property
    def weight(self) -> tuple[bool, Loss, bool]:
        """How much it matters that a page hears of it."""
        cause = self.termination.cause
        loss = Loss.NONE if cause is Cause.LAUNCH_FAILED and not self.stops_cell else loss_of(self.variables)
        return self.stops_cell, loss, cause is Cause.OPERATOR


def latest_number(news: Sequence[News]) -> int:
    return news[-1].number if news else 0


def with_news(news: tuple[News, ...], item: News) -> tuple[News, ...]:
    """Add an item. After a restart, nobody needs to hear of what came before, but for the loss of files."""
    item = replace(item, number=latest_number(news) + 1)
    items = [*news, item]
    if item.termination.cause is Cause.RESTARTED and not item.was_refused:
        items = [*(_as_of_restart(each) for each in news if each.lost_files), item]
    if len(items) > MAX_NEWS:
        # Whoever has yet to hear of an item also hears of the later ones, so one of those may stand in for it.
        covered = [
            each
            for at, each in enumerate(items)
            if any(later.weight >= each.weight and later.lost_files >= each.lost_files for later in items[at + 1 :])
        ]
        items.remove(min(covered or items[:-1], key=lambda each: each.weight))
    return tuple(items)


def _as_of_restart(item: News) -> News:
    return replace(item, termination=replace(item.termination, cause=Cause.RESTARTED), stops_cell=False)


@dataclass(frozen=True, slots=True)
class Heard:
    """The number of the last news that each page has heard. A page that is new begins at `by_any`."""

    by_any: int = 0
    by_page: Mapping[str, int] = field(default_factory=dict)

    def by(self, page: str) -> int:
        return self.by_page.get(page, self.by_any)

    def merged(self, other: "Heard") -> "Heard":
        """Keep the pages that have heard the most. The order of merging makes no difference, so replicas agree."""
        names = {*self.by_page, *other.by_page}
        cursors = sorted((max(self.by_page.get(name, 0), other.by_page.get(name, 0)), name) for name in names)
        return Heard(max(self.by_any, other.by_any), {name: number for number, name in cursors[-MAX_PAGES:]})
