"""Streams an R kernel's variables and settings to the gateway, or only reports what would be saved.

Each is tried out first, so that nothing is sent of one that fails. `values.R` says how they are divided into parts.
"""

from __future__ import annotations

import resource
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Iterator

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.conversation import PART_OVERHEAD, kept_for_variables, save_and_report
from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.saving import SavedFiles
from eg_proxies.in_kernel.frames import Channel
from eg_proxies.in_kernel.parts import FrameWriter
from eg_proxies.in_kernel.r.link import Link, RError
from eg_proxies.in_kernel.reasons import LeftOut, Losses, NoRoom, why_not_saved
from eg_proxies.in_kernel.session import connected
from eg_proxies.in_kernel.watchdog import LEAST_HEADROOM, RESERVE, Watchdog
from eg_proxies.in_kernel.work_ended import child_processes

MAX_LISTED_USERS = 10_000
S4_PREFIX = ".__"  # of the names under which R keeps classes and methods, which nobody would count as variables


@dataclass(eq=False)
class Item:
    """A variable with all its names, or a setting."""

    number: int  # by which R knows it
    header: dict[str, Any]
    is_early: bool  # variables may need it in order to load
    size: int = 0  # without what it shares with an earlier item
    is_kept: bool = True
    needs: list[int] = field(default_factory=list)  # the shared parts

    @property
    def labels(self) -> list[str]:
        return self.header.get("names") or [self.header["label"]]

    @property
    def turn(self) -> tuple[int, int]:
        """The smallest variables come first, in case time runs out."""
        return (1, self.size) if "names" in self.header else (0 if self.is_early else 2, 0)


class Survey:
    def __init__(self, link: Link, watchdog: Watchdog, losses: Losses) -> None:
        self._link = link
        self._watchdog = watchdog
        self._losses = losses
        self._users: dict[int, list[Item]] = {}  # of each shared part
        self._items = list(self._list())
        for item in self.kept:
            self._run([item], partial(self._try_out, item))
        for part, numbers in enumerate(link.ask("divide", *(item.number for item in self.kept)), 1):
            self._users[part] = [self._items[number - 1] for number in numbers]
            for item in self._users[part]:
                item.needs.append(part)

    @property
    def kept(self) -> list[Item]:
        return [item for item in self._items if item.is_kept]

    @property
    def size(self) -> int:
        return sum(item.size for item in self.kept)

    @property
    def overhead(self) -> int:
        return PART_OVERHEAD * (len(self._items) + len(self._users))

    @property
    def count(self) -> int:
        return sum(count_of(item.header) for item in self.kept)

    def fit(self, room: int, why: str) -> None:
        """Leave out the largest until the rest take no more than that."""
        excess = self.size - room
        for item in sorted(self.kept, key=lambda item: -item.size):
            if excess > 0:
                excess -= item.size
                self._leave_out([item], NoRoom(why))

    def write(self, writer: FrameWriter) -> None:
        for item in sorted(self.kept, key=lambda item: item.turn):
            for part in item.needs:
                if item.is_kept and (users := self._users.pop(part, None)):
                    listed = {"users": [each.number for each in users]} if len(users) <= MAX_LISTED_USERS else {}
                    self._write_part(writer, {"shared": str(part), **listed}, users, "write_shared", part)
            if item.is_kept:
                self._write_part(writer, item.header, [item], "write_item", item.number)

    def _write_part(self, writer: FrameWriter, header: dict[str, Any], users: list[Item], *command: object) -> None:
        try:
            writer.begin(header)
        except NoRoom as error:
            self._leave_out(users, error)
        else:
            is_whole = self._run(users, partial(self._link.ask, *command, into=writer))
            writer.mark(frames.DONE if is_whole else frames.ABORT)

    def _list(self) -> Iterator[Item]:
        columns = self._link.ask("begin_save", self._link.path_for_saved)
        names = iter(columns.pop("names"))
        for number, values in enumerate(zip(*columns.values()), 1):
            row = dict(zip(columns, values))
            if row["counts"]:
                header = {"names": [next(names) for _ in range(row["counts"])]}
            else:
                header = {key: row[key] for key in ("item", "label", "can_wait")}
            item = Item(number, {**header, "part": number}, bool(row["is_early"]))
            if row["error"]:
                self._leave_out([item], LeftOut(row["error"]))
            yield item

    def _try_out(self, item: Item) -> None:
        """A value with a dead pointer is kept, as `saveRDS` would: a fitted model may well work without it."""
        if self._link.ask("try_out", item.number, into=_Counter(item, self._watchdog)):
            self._losses.add(item.labels, "kept without its external pointers", LeftOut())

    def _run(self, users: list[Item], work: Any) -> bool:
        if error := self._link.attempt(self._watchdog, work):
            self._leave_out(users, error)
        return error is None

    def _leave_out(self, items: list[Item], error: BaseException) -> None:
        why = f"saving it failed: {error}" if isinstance(error, RError) else why_not_saved(error, None, None)
        labels = [label for item in items if item.is_kept for label in item.labels]
        for item in items:
            item.is_kept = False
        self._losses.add(labels, why, error)


class _Counter:
    def __init__(self, item: Item, watchdog: Watchdog) -> None:
        self._item = item
        self._watchdog = watchdog

    def write(self, data: memoryview) -> None:
        with self._watchdog.moving_bytes():
            self._item.size += len(data)


def count_of(header: dict[str, Any]) -> int:
    """How many variables that part holds."""
    return sum(not name.startswith(S4_PREFIX) for name in header.get("names", ()))


@contextmanager
def _refusing_allocations(kernel: int, memory_limit: int) -> Iterator[None]:
    """R knows nothing of its pod's limit. Refused memory, it collects its garbage, and then raises an error."""
    before = soft, hard = resource.prlimit(kernel, resource.RLIMIT_DATA)
    if memory_limit and soft == resource.RLIM_INFINITY:
        pages = map(int, Path(f"/proc/{kernel}/statm").read_bytes().split())
        _, resident, files, _, _, reserved, _ = (count * resource.getpagesize() for count in pages)
        room = max(memory_limit - 2 * RESERVE - (resident - files), 2 * LEAST_HEADROOM)
        resource.prlimit(kernel, resource.RLIMIT_DATA, (reserved + room, hard))
    try:
        yield
    finally:
        resource.prlimit(kernel, resource.RLIMIT_DATA, before)


def save(
    link: Link, token: str, seconds: float, memory_limit: int, is_trial: bool, must_be_whole: bool, image: str | None
) -> None:
    with connected(token, seconds) as channel:
        watchdog = Watchdog(seconds, seconds, 0, channel.is_closed)  # none of the notebook's code runs, so none hangs
        losses = Losses(must_be_whole=must_be_whole)
        with watchdog.running(), _refusing_allocations(link.kernel, memory_limit):
            save_and_report(channel, losses, is_trial, partial(_save, link, channel, watchdog, losses, is_trial, image))


def _save(
    link: Link, channel: Channel, watchdog: Watchdog, losses: Losses, is_trial: bool, image: str | None
) -> dict[str, Any]:
    if not is_trial:
        link.ask("flush")
    disk = None if image is None else disk_of(link.kernel, with_memory=True)
    find_files = partial(SavedFiles, disk, image or "", watchdog, losses)
    files, survey, devices = find_files(), Survey(link, watchdog, losses), link.ask("devices")
    ended = sorted({*child_processes(link.kernel), *(f"graphics device {Path(each).name}" for each in devices)})
    expected = files.stored_size + survey.size + survey.overhead
    writer = FrameWriter(channel, watchdog, expected, earns_time=losses.must_be_whole)
    _fit(files, survey, writer)
    if devices and not is_trial:
        # A plot's file is whole only once closed. That cannot be undone, so it waits until the store has given room.
        link.ask("close_devices")
        _fit(files := find_files(), survey, writer)
    if not is_trial:
        files.write(writer, rest=survey.size)
        survey.write(writer)
        writer.mark(frames.END, {**losses.summary(), "files": files.closing(), "ended": ended})
    return {"count": survey.count, "size": survey.size, "files": files.report(), "ended": ended}


def _fit(files: SavedFiles, survey: Survey, writer: FrameWriter) -> None:
    for_variables = kept_for_variables((item.size for item in survey.kept), writer.room)
    files.fit(writer.room - survey.overhead - for_variables, writer.why_full)
    survey.fit(writer.room - survey.overhead - files.stored_size, writer.why_full)
