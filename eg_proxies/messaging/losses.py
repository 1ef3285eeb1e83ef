"""Finds the messages that a kernel sent and the gateway never got, and makes up for them.

A kernel's iopub socket drops messages once about 1,000 wait for one subscriber, and a connection that breaks takes
along what was on its way. Nothing in the protocol reports either. This module guarantees that every request still gets
its reply and its `idle` status, and that a cell whose output was lost gets a line that says so.

It acts only on evidence:

- A shell handles requests in order, and iopub keeps that order. So once the `idle` of a later probe has come, an
  earlier request's never will. The same holds for replies.
- Python kernels number their messages, but a gap alone proves nothing: replies use numbers too, threads send out of
  order, and some messages are never sent. A gap counts only if the kernel's queue was long at that moment.

The kernel's queue is left bounded. Without a bound, one subscriber that stopped reading would fill the kernel's memory.
"""

import asyncio
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from eg_proxies.messaging import output_notices
from eg_proxies.messaging.message import PROBE_PREFIX, Message
from eg_proxies.model.notice import Notice
from eg_proxies.model.types import Json

CHECK_EVERY = 1.0  # and only while the kernel is in use
MAX_OPEN = 10_000  # a kernel ignores some requests for good, so the oldest are forgotten
MAX_INNOCENT_GAP = 3  # such as a reply, a prompt and a result that came to nothing
MAX_SILENT_PROBES = 3
# ZMQ drops only while at least 500 messages wait. Three marks this far apart look back between 256 and 384.
MARK_EVERY = 128

_RUNS_CODE = ("execute_request", "comm_open", "comm_msg", "comm_close")


class Sockets(Protocol):
    def send(self, message: Message) -> None: ...
    def reopen(self, channel: str) -> None:
        """Replace that channel's connection, and call `broke`."""

    def watch(self, *, on: bool) -> None:
        """Whether to look out for connections that break, which costs memory that an idle kernel should not."""


@dataclass(slots=True)
class _Request:
    header: Json
    channel: str
    awaits_reply: bool = False
    awaits_idle: bool = True
    begun: bool = False
    replied: bool = False
    aborted: bool = False
    told: bool = False
    overdue: bool = False  # its idle status was missing at a check
    probe: int = 0  # the number of the first probe whose idle status would prove that its own is lost
    reply_probe: int = 0  # the same for its reply

    @property
    def shell(self) -> str:
        """Its subshell, or nothing for the main one."""
        return str(self.header.get("subshell_id") or "")


class _Numbering:
    """Reads the numbers and dates in iopub's headers, for signs that the kernel's queue has overflowed."""

    def __init__(self) -> None:
        self._time = asyncio.get_event_loop().time
        self._count = 0
        self._marks = (-math.inf,) * 3  # when earlier messages arrived
        self._least_delay = math.inf  # from a date to its arrival, which includes the difference between the clocks
        self._series, self._highest = "", 0
        self._newest: Json = {}
        self.missing = 0

    def is_behind(self) -> bool:
        """Whether hundreds of earlier messages had yet to arrive when the kernel made the newest."""
        return self._marks[0] - self._least_delay > _made_at(self._newest)

    def follow(self, message: Message) -> bool:
        """Take in a message, and return whether others are missing just before it."""
        self._count += 1
        if not self._count % MARK_EVERY:
            self._marks = (*self._marks[1:], self._time())
        series, _, digits = message.id.rpartition("_")
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else self._highest + 1
        if message.kind == "status":
            self._least_delay = min(self._least_delay, self._time() - _made_at(message.header))
            if series != self._series:
                self._series, self._highest = series, number - 1
        if series != self._series:  # as from a forked process
            return False
        if number <= self._highest:
            self.missing = max(0, self.missing - 1)
            return False
        skipped = number - self._highest - 1 - MAX_INNOCENT_GAP
        if is_gap := skipped > 0 and self.is_behind():
            self.missing += skipped
        self._highest, self._newest = number, message.header
        return is_gap


class LossWatch:
    """Follows what passes through `sockets`, and gives `deliver` its own messages in the kernel's name."""

    def __init__(self, sockets: Sockets, deliver: Callable[[Message], None], max_frame: int) -> None:
        self._sockets = sockets
        self._deliver = deliver
        self._max_frame = max_frame
        self._numbering = _Numbering()
        self._open: dict[tuple[str, str], _Request] = {}
        self._session = ""  # the kernel's
        self._writer: Json | None = None  # the request that is running, or whose output came last
        self._suspects: dict[tuple[str, str], Json] = {}  # the requests on either side of a gap
        self._gap_is_fresh = False  # so that a slow thread may yet fill it
        self._cause: Notice | None = None  # of the losses that there may have been since the kernel was last quiet
        self._broken: list[Json] = []  # the requests to tell, once iopub shows that the kernel is still alive
        self._probe_prefix = f"{PROBE_PREFIX}{uuid.uuid4().hex[:8]}-"
        self._probes = 0
        self._probing: dict[str, int] = {}  # each shell's unanswered probe
        self._silent_probes: int | None = 0  # None once iopub has delivered since the kernel was last quiet
        self._was_used = False
        self._timer: asyncio.TimerHandle | None = None

    def sent(self, message: Message) -> None:
        is_probe = message.id.startswith(PROBE_PREFIX)
        if message.channel != "stdin" and message.kind.endswith("_request"):
            awaits_idle = message.channel == "shell" and not is_probe
            self._remember(_Request(message.header, message.channel, awaits_reply=True, awaits_idle=awaits_idle))
        if not is_probe:
            self._in_use()

    def received(self, message: Message) -> None:
        """Call this before the message is passed on, since a line has to come before its cell's `idle`."""
        self._session = message.page
        if message.channel == "iopub":
            self._published(message)
        elif message.channel != "stdin":
            self._replied(message)

    def broke(self, channel: str) -> None:
        """That channel has a new connection, and whatever was on its way over the old one is lost."""
        self._cause, self._silent_probes = self._breakage, None
        self._in_use()
        if channel == "iopub":
            self._broken = [self._writer] if self._writer else []
            return
        if channel == "shell":
            self._probing.clear()
        waiting = [each for each in self._open.values() if each.awaits_reply and each.channel == channel]
        probes = {shell: self._probe(channel, shell) for shell in sorted({each.shell for each in waiting})}
        for request in waiting:
            request.reply_probe = probes[request.shell]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    @property
    def _breakage(self) -> Notice:
        return output_notices.connection_broke(self._max_frame)

    def _published(self, message: Message) -> None:
        is_status = message.kind == "status"
        if self._timer:
            self._silent_probes = None
        while self._broken:
            self._tell(self._breakage, self._broken.pop())
        if is_status and self._numbering.is_behind():
            self._cause = output_notices.OVERRUN
        is_probe = message.parent_id.startswith(PROBE_PREFIX)
        is_work = not is_status or (not is_probe and message.parent.get("msg_type") in _RUNS_CODE)
        if self._numbering.follow(message):
            self._cause, self._gap_is_fresh = output_notices.OVERRUN, True
            after = message.parent if is_work and message.execution_state != "busy" else None
            self._suspects |= {_key(each): each for each in (self._writer, after) if each}
        if is_work:
            self._writer = None if message.execution_state == "idle" else message.parent
            self._in_use()
        if not is_status:
            return
        request = self._open.get(key := _key(message.parent))
        if message.execution_state == "busy" and (request or is_work):
            (request or self._remember(_Request(message.parent, "shell"))).begun = True
        elif message.execution_state == "idle":
            if key in self._suspects or (is_probe and self._suspects and not self._gap_is_fresh):
                self._judge_gaps()
            if request:
                request.awaits_idle = False
                self._forget_if_finished(request)
            self._close_those_before(message)

    def _replied(self, reply: Message) -> None:
        if request := self._open.get(_key(reply.parent)):
            request.awaits_reply, request.replied, request.begun = False, True, True
            self._forget_if_finished(request)
            if request.awaits_idle:
                request.aborted = reply.kind == "execute_reply" and reply.field("status") in ("abort", "aborted")
                self._in_use()
        if not (probe := self._probe_number(reply)):
            return
        shell = str(reply.parent.get("subshell_id") or "")
        if self._probing.get(shell) == probe:
            del self._probing[shell]
        for lost in [each for each in self._open.values() if each.awaits_reply and each.reply_probe == probe]:
            lost.awaits_reply, lost.replied, lost.begun, lost.told = False, True, True, True
            self._forget_if_finished(lost)
            self._in_use()
            kind = str(lost.header.get("msg_type")).removesuffix("_request") + "_reply"
            for message in output_notices.failed_reply(self._breakage, lost.channel, kind, lost.header, self._session):
                self._deliver(message)

    def _close_those_before(self, idle: Message) -> None:
        if not (probe := self._probe_number(idle)):
            return
        shell = str(idle.parent.get("subshell_id") or "")
        for request in list(self._open.values()):
            if request.awaits_idle and request.shell == shell and 0 < request.probe <= probe:
                if self._cause and not request.aborted and request.header.get("msg_type") in _RUNS_CODE:
                    self._tell(self._cause, request.header)
                self._suspects.pop(_key(request.header), None)
                request.awaits_idle = False
                self._forget_if_finished(request)
                if self._writer and _key(self._writer) == _key(request.header):
                    self._writer = None
                self._deliver(Message.make("iopub", "status", {"execution_state": "idle"}, request.header, idle.page))

    def _judge_gaps(self) -> None:
        suspects, self._suspects = self._suspects, {}
        missing, self._numbering.missing = self._numbering.missing, 0
        for header in suspects.values() if missing else ():
            self._tell(output_notices.OVERRUN, header)

    def _tell(self, notice: Notice, header: Json) -> None:
        """Put a line under that request, unless it is still open and has one."""
        request = self._open.get(_key(header)) or _Request(header, "shell")
        if not request.told:
            request.told = True
            self._deliver(Message.line(notice, header, self._session))

    def _in_use(self) -> None:
        self._was_used = True
        if self._timer is None:
            self._timer = asyncio.get_event_loop().call_later(CHECK_EVERY, self._check)
            self._sockets.watch(on=True)

    def _check(self) -> None:
        running = [request for request in self._open.values() if request.begun and request.awaits_idle]
        if not (running or self._was_used or self._suspects):
            self._timer, self._cause, self._silent_probes = None, None, 0
            self._sockets.watch(on=False)
            return
        self._timer, self._was_used = asyncio.get_event_loop().call_later(CHECK_EVERY, self._check), False
        if self._numbering.is_behind():
            self._cause = output_notices.OVERRUN
        if not self._gap_is_fresh:
            self._judge_gaps()
        self._gap_is_fresh = False
        # A widget's message, or another replica's cell, has no reply to show that it has ended.
        ended = [each for each in running if each.replied or (self._cause and not each.awaits_reply)]
        self._probe_behind([request for request in ended if request.overdue])
        for request in ended:
            request.overdue = True

    def _probe_behind(self, overdue: list[_Request]) -> None:
        for shell in sorted({request.shell for request in overdue} - set(self._probing)):
            self._probing[shell] = self._probe("shell", shell)
            for request in overdue:
                if request.shell == shell and not request.probe:
                    request.probe = self._probing[shell]
            if self._silent_probes is not None:
                self._silent_probes += 1
        if (self._silent_probes or 0) > MAX_SILENT_PROBES:  # iopub broke while it was not watched
            self._sockets.reopen("iopub")

    def _probe(self, channel: str, shell: str) -> int:
        self._probes += 1
        probe = Message.make(channel, "kernel_info_request", {})
        header = probe.header | {"msg_id": f"{self._probe_prefix}{self._probes}"}
        self._sockets.send(probe.with_header(header | {"subshell_id": shell} if shell else header))
        return self._probes

    def _probe_number(self, answer: Message) -> int:
        """The number of the probe that this answers, or 0 if it is none of this watch's."""
        _, ours, number = answer.parent_id.partition(self._probe_prefix)
        return int(number) if ours and number.isdecimal() else 0

    def _remember(self, request: _Request) -> _Request:
        if len(self._open) >= MAX_OPEN:
            del self._open[next(iter(self._open))]
        return self._open.setdefault(_key(request.header), request)

    def _forget_if_finished(self, request: _Request) -> None:
        if not (request.awaits_reply or request.awaits_idle):
            self._open.pop(_key(request.header), None)


def _key(header: Json) -> tuple[str, str]:
    return str(header.get("session") or ""), str(header.get("msg_id", ""))


def _made_at(header: Json) -> float:
    """A header's date in seconds, or NaN if it has none, which compares false with anything."""
    try:
        return datetime.fromisoformat(str(header.get("date")).replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        return math.nan
