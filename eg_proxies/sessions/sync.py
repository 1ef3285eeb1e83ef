"""Keeps one kernel's stored session up to date, and notices what other replicas have done to it.

- All writes happen in the background, so a store that stalls holds up no cell.
- A write never replaces a record that another replica stored and this one has not followed yet. The record changes
  in a turn (`turns.py`). Usage changes at any time, so where the store has no atomic update, it takes the lock too.
- A kernel in which nothing changes costs the store nothing. One poll for the whole gateway finds the sessions that
  other replicas have changed, and a gateway that has no replicas needs none, since each turn reads afresh.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from logging import Logger

from eg_proxies.kube.api import ApiError
from eg_proxies.messaging.inherited import MAX_CELLS, UnansweredCell
from eg_proxies.model.memory import MemorySample, latest_of
from eg_proxies.model.news import Heard
from eg_proxies.model.tasks import Tasks
from eg_proxies.model.types import Clock
from eg_proxies.sessions.lock import KernelLock, NoLock
from eg_proxies.sessions.record import (
    IN_TRANSITION,
    PODLESS,
    KernelRecord,
    NotAsleep,
    Presence,
    State,
    StoredSession,
    StoreError,
)
from eg_proxies.sessions.store import SessionStore

SAVE_DELAY = 1.0  # how stale the stored idle clock may be, and the pause after a failure
READ_EVERY = 15.0  # for what leaves no trace on a pod: another replica's notebooks, or its DELETE of a sleeping kernel
LOCKED_SAVE_DELAY = 15.0  # how stale the stored idle clock may be where each write costs a ConfigMap
PRESENCE_LASTS = 60.0  # how long a killed replica's notebooks count as open
ASLEEP_PRESENCE_LASTS = 600.0  # the same on a sleeping kernel, where they decide nothing, and renewals would add up


@dataclass(frozen=True, slots=True)
class LiveState:
    """What changes while the record stays the same. Each replica's is merged into the session."""

    last_active: float
    busy: bool | None  # None while it is not known
    connections: int
    forget_at: float | None
    memory: MemorySample | None = None
    heard: Heard = field(default_factory=Heard)
    not_asleep: NotAsleep | None = None
    unanswered: tuple[UnansweredCell, ...] = ()  # the cells that this gateway leaves to the next
    answered: frozenset[str] = frozenset()  # the ids of those that an earlier one left to this


@dataclass(frozen=True, slots=True)
class _Write:
    """One write, as a value that the store's thread can apply to whatever it finds."""

    gateway: str
    now: float
    record: KernelRecord
    usage: LiveState
    followed: int  # the newest generation that the record takes into account
    changed: bool
    may_create: bool

    def apply(self, found: StoredSession | None) -> StoredSession | None:
        if (found and found.record.state is State.ENDED) or not (found or self.may_create):
            return None
        new = found or StoredSession(KernelRecord())
        # A DELETE does not wait long for the lock, and must win all the same.
        if not is_ahead(new, self.followed, self.gateway) or self.record.state is State.ENDED:
            new = self._with_record(new)
        usage = self.usage
        cells = {cell.id: cell for cell in (*new.unanswered, *usage.unanswered)}
        new = replace(
            new,
            last_active=max(new.last_active, usage.last_active),
            presence=self._presence(new),
            memory=latest_of(new.record.pod_name, new.memory, usage.memory),
            heard=new.heard.merged(usage.heard),
            not_asleep=max(filter(None, (new.not_asleep, usage.not_asleep)), key=lambda each: each.at, default=None),
            unanswered=tuple(cell for name, cell in cells.items() if name not in usage.answered)[-MAX_CELLS:],
        )
        return None if new == found else new

    def _with_record(self, stored: StoredSession) -> StoredSession:
        usage, generation = self.usage, max(stored.generation, self.followed)
        busy = stored.busy if usage.busy is None or stored.last_active > usage.last_active else usage.busy
        same = replace(stored, record=self.record, generation=generation, busy=busy, forget_at=usage.forget_at)
        if self.changed and stored.record != self.record:
            return replace(same, generation=generation + 1, writer=self.gateway)
        return same

    def _presence(self, stored: StoredSession) -> dict[str, Presence]:
        presence = {name: each for name, each in stored.presence.items() if each.until > self.now}
        own, count = presence.pop(self.gateway, None), self.usage.connections
        if count:
            fresh = own and own.count == count and not _is_fading(own, self.now)
            lasts = ASLEEP_PRESENCE_LASTS if stored.record.state is State.SUSPENDED else PRESENCE_LASTS
            presence[self.gateway] = own if own and fresh else Presence(count, self.now + lasts)
        return presence


def _is_fading(presence: Presence, now: float) -> bool:
    return presence.until - now <= PRESENCE_LASTS / 2


def is_ahead(stored: StoredSession, followed: int, gateway: str) -> bool:
    return stored.generation > followed and stored.writer != gateway


async def poll_sessions(store: SessionStore, loaded: Callable[[], Mapping[str, "SessionSync"]]) -> None:
    """List the store every READ_EVERY, and have each loaded kernel whose session has changed read it."""

    async def poll(before: Mapping[str, object]) -> dict[str, object]:
        """Its variables end with it, so that no ended kernel stays in memory between two polls."""
        versions = await store.versions() if loaded() else {}
        seen: dict[str, object] = {}
        for kernel_id, session in loaded().items():
            seen[kernel_id] = versions.get(kernel_id)
            session.polled(has_changed=kernel_id not in before or before[kernel_id] != seen[kernel_id])
        return seen

    last: dict[str, object] = {}
    while True:
        await asyncio.sleep(READ_EVERY)
        with suppress(StoreError):
            last = await poll(last)


class SessionSync:
    """One kernel's session. Without a store it does nothing. `on_change` is called after each look at the store."""

    def __init__(
        self,
        log: Logger,
        clock: Clock,
        tasks: Tasks,
        store: SessionStore | None,
        gateway: str,
        kernel_id: str,
        usage: Callable[[], LiveState],
        on_change: Callable[[], None],
    ) -> None:
        self._log = log
        self._clock = clock
        self._tasks = tasks
        self._store = store
        self._gateway = gateway
        self._kernel_id = kernel_id
        self._usage = usage
        self._on_change = on_change
        self._record = KernelRecord()
        self._followed = 0
        self._task: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._written: LiveState | None = None
        self._trouble = ""
        self._is_put_off = False  # the last write, for lack of the lock
        self._flushes = self._flushed = 0  # how many were asked for, and how many have been written
        self.lock: KernelLock | None = None  # which the kernel's `Turns` supplies
        self.saved = asyncio.Event()  # the store has the record, or has one that takes its place
        self.saved.set()
        self.latest: StoredSession | None = None  # as last seen. None until the session has been stored.
        self.ended_elsewhere = False

    @property
    def is_open(self) -> bool:
        """True from the kernel's first success, or its revival, if there is a store."""
        return self._task is not None

    @property
    def outlasts_gateway(self) -> bool:
        return bool(self.is_open and self._store and self._store.is_lasting)

    @property
    def is_behind(self) -> bool:
        return self.latest is not None and self.lags(self.latest)

    def lags(self, stored: StoredSession) -> bool:
        return is_ahead(stored, self._followed, self._gateway)

    @property
    def is_left_in_transition(self) -> bool:
        """True if another gateway stored a record that is half way to or from a pod."""
        return bool(self.latest and self.latest.record.state in IN_TRANSITION and self.latest.writer != self._gateway)

    @property
    def connections_elsewhere(self) -> int:
        presence, now = self.latest.presence if self.latest else {}, self._clock()
        return sum(each.count for name, each in presence.items() if name != self._gateway and each.until > now)

    def open(self) -> None:
        if self._store and self._task is None:
            self._task = self._tasks.spawn(self._run())
            if self.latest is None:
                self.save(self._record)

    def follow(self, stored: StoredSession) -> None:
        """Note that the kernel has taken that record as its own."""
        self.latest, self._record, self._followed = stored, stored.record, stored.generation
        self.saved.set()

    def save(self, record: KernelRecord) -> None:
        self._record = record
        if self.is_open:
            self.saved.clear()
            self._wanted.set()

    def check_usage(self) -> None:
        """Store the usage if it has changed: at once for a notebook that opens or closes, and otherwise soon."""
        if not self.is_open or (usage := self._usage()) == self._written:
            return
        written = self._written
        if written is None or usage.connections != written.connections:
            self._wanted.set()
        elif self._is_guarded and replace(usage, last_active=written.last_active, memory=written.memory) == written:
            self._sync_within(max(SAVE_DELAY, written.last_active + LOCKED_SAVE_DELAY - self._clock()))
        else:
            self._sync_within(SAVE_DELAY)

    def flush(self) -> None:
        """Write the session soon even if our part of it is the same, since the gateway's part has changed."""
        self._flushes += 1
        self._wanted.set()

    def polled(self, *, has_changed: bool) -> None:
        """Read the session if it has changed, and renew the presence of this replica's notebooks if that is due."""
        own = self.latest.presence.get(self._gateway) if self.latest else None
        if has_changed or (own and _is_fading(own, self._clock())):
            self._wanted.set()

    async def is_taken(self) -> bool:
        """Before a first start: whether the store has another kernel of this id. Raises StoreError."""
        return bool(self._store and await self._store.read(self._kernel_id))

    async def read(self) -> bool:
        """Look at the store now, and return whether it holds the session. Raises StoreError."""
        found = await self._store.read(self._kernel_id) if self._store else None
        self._note(found)
        return found is not None

    async def until_read_elsewhere(self) -> None:
        """Wait until a replica with open notebooks has read that the session has ended, and so has deleted it."""
        ends = self._clock() + READ_EVERY + SAVE_DELAY
        with suppress(StoreError):
            while self.connections_elsewhere and self._clock() < ends and await self.read():  # noqa: ASYNC110
                await asyncio.sleep(SAVE_DELAY / 4)

    def store_again(self) -> None:
        """Create the session again, after the store has lost it."""
        self.latest = None
        self.save(self._record)

    async def close(self, unanswered: Sequence[UnansweredCell] = ()) -> None:
        """Leave the session for another gateway, with the latest usage and the cells that it is to answer."""
        self._stop()
        await self._sync(unanswered)
        while self._trouble or self._is_put_off:  # until the gateway exits
            await asyncio.sleep(SAVE_DELAY)
            await self._sync(unanswered)
        self._stop()

    async def delete(self) -> None:
        self._stop()
        while self._store and self.is_open:
            try:
                return await self._store.delete(self._kernel_id)
            except StoreError as error:
                self._warn(error)
                await asyncio.sleep(SAVE_DELAY)
        return None

    @property
    def _is_guarded(self) -> bool:
        return self.lock is not None and self.lock.guards_writes

    def _sync_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() <= loop.time() + seconds:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self._wanted.set)

    def _stop(self) -> None:
        for each in (self._task, self._timer):
            if each:
                each.cancel()

    async def _run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            await self._sync()
            self._on_change()
            if self._trouble:
                await asyncio.sleep(SAVE_DELAY)
                self._wanted.set()

    async def _sync(self, unanswered: Sequence[UnansweredCell] = ()) -> None:
        record, changed, is_new = self._record, not self.saved.is_set(), self.latest is None
        self._written, self._is_put_off = self._usage(), False
        usage = replace(self._written, unanswered=tuple(unanswered))
        write = _Write(self._gateway, self._clock(), record, usage, self._followed, changed, may_create=is_new)
        try:
            stored = await self._write(write)
        except StoreError as error:
            self._warn(error)
            return
        self._trouble = ""
        self._note(stored)
        if stored is None and self.latest is not None:  # while a pod runs, a session that is missing may just be lost
            self.ended_elsewhere |= changed or record.state in PODLESS
        if self._record is record and (stored or self.latest):
            self.saved.set()

    async def _write(self, write: _Write) -> StoredSession | None:
        """Apply the write, and return what is stored. One of usage alone is put off while it cannot have the lock."""
        assert self._store
        flushes = self._flushes
        guard: AbstractAsyncContextManager[None] = nullcontext()
        if self.lock and self._is_guarded and not write.changed:
            stored = await self._store.read(self._kernel_id)
            if not (stored and (flushes > self._flushed or write.apply(stored))):
                return stored
            guard = self.lock.for_write()
        try:
            async with guard:
                stored = await self._store.update(self._kernel_id, write.apply)
            self._flushed = flushes
        except (ApiError, NoLock, asyncio.TimeoutError) as error:
            self._is_put_off = True
            self._sync_within(READ_EVERY if isinstance(error, NoLock) else SAVE_DELAY)
        return stored

    def _note(self, stored: StoredSession | None) -> None:
        if stored is None:
            return
        self.ended_elsewhere |= stored.record.state is State.ENDED and stored.writer != self._gateway
        if self.latest is None or stored.generation >= self.latest.generation:
            self.latest = stored
        if stored.writer == self._gateway:
            self._followed = max(self._followed, stored.generation)
        for name, presence in stored.presence.items():
            if name != self._gateway and (left := presence.until - self._clock()) > 0:
                self._sync_within(left + SAVE_DELAY)  # by when a killed replica's notebooks have stopped counting

    def _warn(self, error: StoreError) -> None:
        if str(error) != self._trouble:
            self._log.warning("eg-proxies could not save kernel %s, and keeps trying: %s.", self._kernel_id, error)
        self._trouble = str(error)
