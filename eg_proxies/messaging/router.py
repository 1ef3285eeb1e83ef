"""Carries messages between a kernel's notebooks and whichever pod it has, or answers for it when it has none.

It guarantees that every cell gets one reply, from the pod or from the gateway, and that no cell runs before its page
has heard of a loss. It decides nothing about pods. The kernel reads its `demand`, and tells it the mode and the news.

Every user's messages pass through here on one event loop. So each message takes constant work, every queue has a
bound, and a long queue is worked off in slices.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from logging import Logger

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging import notices
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.control import KernelControl
from eg_proxies.messaging.debugger import DebugSession
from eg_proxies.messaging.demand import Demand, Traffic
from eg_proxies.messaging.inherited import MAX_CELLS, UnansweredCell
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Outlook
from eg_proxies.messaging.outbox import Client
from eg_proxies.messaging.pages import Pages
from eg_proxies.messaging.requests import Request, needs_pod
from eg_proxies.messaging.synthetic_replies import StatusLine, SyntheticReplies, reply_content
from eg_proxies.messaging.widgets import Widgets
from eg_proxies.model.causes import Cause
from eg_proxies.model.changes import Changes
from eg_proxies.model.news import Heard, News
from eg_proxies.model.notice import Notice
from eg_proxies.model.tasks import Tasks, log_unexpected
from eg_proxies.model.types import Clock, Json

SLICE = 100  # messages in one turn of the event loop
MAX_SUBSHELLS = 1000
# A cell that a loss stops is answered once no other has come for a moment, so that the rest of a Run All stops with it.
BURST_GAP, MAX_BURST = 0.25, 2.0

Describe = Callable[[Sequence[News], Outlook], Notice]  # words news at the moment when it is shown


class Mode(Enum):
    """What happens to a notebook's message. The kernel derives it from its state."""

    FORWARD = "the pod gets it"
    HOLD = "it waits for the pod that is on its way"
    ANSWER = "the gateway answers it, unless it needs a pod"
    REJECT = "the gateway answers it, since it will get no more pods here"


class MessageRouter:
    """`on_change` is called when its `demand` may have changed. `changes` is notified of each message as well."""

    def __init__(
        self,
        log: Logger,
        clock: Clock,
        tasks: Tasks,
        limits: MessageLimits,
        describe: Describe,
        on_change: Callable[[], None],
        *,
        buffers_offline: bool = True,
        help_message: str = "",
    ) -> None:
        self._log = log
        self._clock = clock
        self._tasks = tasks
        self._limits = limits
        self._describe = describe
        self._on_change = on_change
        self._replies = replies = SyntheticReplies(clock, limits, buffers_offline, help_message)
        self._traffic = Traffic(clock, replies, limits.max_waiting_messages)
        self._held, self._commands = self._traffic.held, self._traffic.commands
        self._pages = Pages(replies)
        self._widgets = Widgets(tasks, replies, self._pages)
        self._debugger = DebugSession()
        self._banner, self._progress = StatusLine(replies), StatusLine(replies)
        self._banner_notice: Notice | None = None
        self._greeting: Notice | None = None  # for the next cell that the present pod runs
        self._mode = Mode.HOLD
        self._refusal: Notice | None = None  # the answer to every cell that is not held
        self._releasing = False
        self._has_presumed_aloud = False  # a page was told "busy" of a pod that had only not answered yet
        self._last_cell_at = self._stopping_since = 0.0
        self._control: KernelControl | None = None
        self._kernel_info: Json = {}
        self.demand = Demand(self._traffic)
        self.changes = Changes()

    # What websockets call

    def has_room_for(self, key: str) -> bool:
        return self._replies.clients.has_room_for(key)

    def join(self, client: Client) -> None:
        self._replies.clients.join(client)
        self._traffic.inherited.join(client.key)
        if self.demand.busy:  # its kernel_info request will wait for the cell
            self._replies.status("busy")
            self._has_presumed_aloud |= self._traffic.activity.presumed_busy
        self._on_change()

    def leave(self, client: Client) -> None:
        self._replies.clients.leave(client)
        self._on_change()

    def receive(self, client: Client, message: Message) -> None:
        request, traffic = Request(client.key, message), self._traffic
        by_person = traffic.activity.from_notebook(message)
        traffic.prompt.from_notebook(message)
        self._pages.see(message)
        self._replies.clients.see(client.key, message)
        if message.is_cell:
            self._last_cell_at = self._clock()
        elif self._mode is Mode.ANSWER and by_person:
            self.show_banner(self._banner_notice, unasked=True)  # or a widget that does nothing would be a riddle
        if not self._has_room(message):
            self._refuse(request, notices.TOO_MUCH_WAITING)
        elif message.is_cell and (self._commands or message.commands) and self._mode is not Mode.REJECT:
            self._commands.append(request)
            if message.commands and self.demand.is_running_code:
                self._commands.early = request
        elif self._mode is Mode.HOLD or self._releasing or (self._waits_for_wake and needs_pod(message)):
            self._held.append(request)
            if message.is_cell and self._held.cells == 1 and self._control is None:
                self._replies.begin_cell(request)
        elif self._is_stopped(message):
            self._hold_and_release([request])
        else:
            self._dispatch(request)
        self._on_change()

    # What the kernel reads, to store it

    @property
    def heard(self) -> Heard:
        return self._pages.heard

    @property
    def kernel_info(self) -> Json:
        return (self._control and self._control.kernel_info) or self._kernel_info

    @property
    def answered_cells(self) -> frozenset[str]:
        """The ids of those that an earlier gateway has left, and that have had their reply."""
        return self._traffic.inherited.answered

    # What the kernel tells it of its state

    def update(self, mode: Mode, news: tuple[News, ...], refusal: Notice | None = None) -> None:
        """`refusal` is the answer to each cell, and REJECT needs one."""
        self._pages.news = news
        if (mode, refusal) != (self._mode, self._refusal):
            self._mode, self._refusal = mode, refusal
            self._hold_and_release(self._commands.clear() if mode is Mode.REJECT else [])

    def follow(self, heard: Heard, unanswered: Sequence[UnansweredCell]) -> None:
        """Take in what other gateways have stored: what their pages have heard, and the cells that they have left."""
        self._pages.heard = self._pages.heard.merged(heard)
        self._traffic.inherited.inherit(unanswered)
        if self._control is None:
            self._traffic.inherited.end_all(notices.OUTCOME_UNKNOWN)

    def note_work(self) -> None:
        """Count it as activity that a thread or a process is at work, though no message shows it."""
        self._traffic.activity.touch()

    def take_over(self, kernel_info: Json, last_active: float) -> None:
        """Begin where another gateway's pod, or its sleep, has left off."""
        self._kernel_info, self._traffic.activity.last_active = kernel_info, last_active

    def attach(self, connection: KernelConnection, kernel_info: Json, greeting: Notice | None = None) -> KernelControl:
        """Relay what the pod says. Nothing is sent to it until the mode is FORWARD."""
        self._kernel_info, self._greeting = kernel_info, greeting
        self._replies.session = connection.session or self._replies.session
        connection.on_message = self._from_kernel
        self._control = KernelControl(
            self._clock, self._tasks, self._traffic, self._debugger, connection, self.changes, self._control_changed
        )
        return self._control

    def _control_changed(self) -> None:
        """A Jupyter server that reconnects by itself sends nothing that would make the kernel publish its status."""
        if self._has_presumed_aloud and not self._traffic.activity.presumed_busy:
            self._has_presumed_aloud = False
            if not self.demand.busy:
                self._replies.status("idle")
        self._on_change()

    def detach(self, news: tuple[News, ...], outlook: Outlook) -> None:
        """The pod is no more. The cell that was running ends with the news, and other pages hear at their next."""
        traffic, cause = self._traffic, news[-1].termination.cause if news else None
        self._disconnect()
        self._pages.news = news
        running, unfinished = traffic.sent.first_visible_cell(), traffic.sent.unfinished()
        if (exiting := self.demand.exiting_cell) and exiting.is_visible_cell:
            self._replies.tell(notices.OUTPUT_CUT_SHORT, exiting.header)
        self.close_prompt()
        if traffic.sent.cells:  # a command ends with the cells before it
            unfinished += self._commands.clear()
        traffic.forget_pod()
        self._widgets.pod_ended()
        if traffic.inherited.running:
            is_told = cause not in (None, Cause.RESTARTED)
            traffic.inherited.end_all(self._describe(news[-1:], outlook) if is_told else notices.RESTARTED)
        # JupyterLab has dropped the cell that a restart ends, so the news waits for its next.
        notice = self._take_news(running, outlook) if running and cause is not Cause.RESTARTED else None
        if running and not notice and any(each.termination.cause is Cause.RESTARTED for each in news):
            self._replies.tell(notices.RESTARTED, running.message.header)
        if running and notice and notice.error and running.message.stops_on_error:  # its page counts as told now
            unfinished += self._held.remove(lambda each: each.is_cell and each.page == running.message.page)
        self._end(unfinished, running, notice)

    def hand_over(self) -> list[UnansweredCell]:
        """Let go of a pod that runs on, and return its cells, which the next gateway is to answer."""
        self.fail_waiting(notices.GATEWAY_RESTARTING)
        self._disconnect()
        cells = (each for each in self._traffic.sent.unfinished() if each.message.is_cell)
        return [UnansweredCell.of(each) for each in cells if not (each.replied and each.went_idle)][:MAX_CELLS]

    async def flush(self) -> None:
        await self._replies.clients.flushed()

    def announce(self, execution_state: str) -> None:
        """After "restarting" a page sets its debugger up again by itself."""
        if execution_state == "restarting":
            self._debugger.forget()
        self._replies.status(execution_state)

    def begin_anew(self) -> None:
        """For the restart button."""
        self._debugger.forget()
        self._replies.execution_count = 0

    # Ending cells that wait in the gateway

    def fail_held_cells(self, failure: Notice) -> None:
        """No pod is coming for them. The first also hears its page's news."""
        first, behind = self._held.first_visible_cell(), self._commands.clear() if self._held.cells else []
        news = self._take_news(first, Outlook.UNSAID) if first else None
        self._end(self._held.remove(needs_pod) + behind, first, notices.joined(news, failure) if news else failure)

    def fail_waiting(self, notice: Notice | None) -> None:
        """End every cell that has not begun. With no notice, all are aborted."""
        first = self._held.first_visible_cell() or (None if self.demand.is_running_code else self._commands.next)
        self._end(self._held.remove(needs_pod) + self._commands.clear(), first, notice)

    def interrupt(self) -> None:
        """End the cells that wait. A command that has begun stops where it can."""
        self.fail_waiting(notices.INTERRUPTED)
        self._commands.is_interrupted = self._commands.running is not None

    def close_prompt(self) -> None:
        if self._traffic.prompt.is_open:
            running = self._traffic.sent.first_visible_cell()
            self._traffic.prompt.close(running.message.header if running else {})

    # Running a `%kernel` cell

    def begin_command(self) -> Message:
        self._replies.begin_cell(command := self._commands.begin())
        return command.message

    def take_early_command(self) -> Message | None:
        """It stays in the queue, and is run in its turn as any other."""
        early, self._commands.early = self._commands.early, None
        return early.message if early else None

    def answer_command(self, answer: Notice, cell: Message) -> None:
        self._progress.remove()
        self._replies.print(answer, cell)

    def tell_command_news(self, outlook: Outlook, *, is_shown: bool = False) -> None:
        """Show the command's page its news, unless the last `is_shown` by its answer. A loss still stops a cell."""
        assert self._commands.running
        cell = self._commands.running.message
        if unheard := self._pages.unheard(cell):
            if not is_shown:
                self._replies.tell(replace(self._describe(unheard, outlook), error=""), cell.header)
            if not any(each.stops_cell for each in (unheard[:-1] if is_shown else unheard)):
                self._pages.mark_told(cell)

    def end_command(self, failure: Notice | None) -> None:
        """Unless it has failed, the rest of its cell goes to the pod."""
        command = self._commands.running
        assert command
        self._progress.remove()
        self._traffic.activity.touch()
        rest = None if failure else command.message.without_commands()
        if failure:
            self._replies.end_cell(command, failure)
            self._end(self._commands.clear() if command.message.stops_on_error else [], None, None)
        elif rest is None:
            self._replies.finish_cell(command)
        self._hold_and_release([*([replace(command, message=rest)] if rest else []), *self._commands.finish()])

    # Showing notices

    def tell_running_cell(self, notice: Notice) -> bool:
        """Show it under the running cell, and return whether there is one. A cell is not shown it twice."""
        if cell := self._traffic.sent.first_visible_cell():
            self._pages.tell(notice, cell.message)
        return cell is not None

    def tell_next_cell(self, notice: Notice) -> None:
        self._greeting = notice

    def show_banner(self, notice: Notice | None, *, unasked: bool) -> None:
        """Set the line under each page's last cell. Unless it is `unasked`, it appears only when a person acts."""
        self._banner_notice = notice
        # With no cell it goes out with no parent, which only a client that reads every message will see.
        if cells := self._banner.cells or (self._pages.last_cells() or [{}] if notice and unasked else []):
            self._banner.show(notice, cells)

    def show_progress(self, notice: Notice | None, *, under_sent: bool = False) -> None:
        """Set the line under each page's first waiting cell. With `under_sent`, the one that the pod has counts too."""
        running = self._commands.running or (self._traffic.sent.first_visible_cell() if under_sent else None)
        cells = [*self._held.first_visible_cells(), *([running.message] if running else [])] if notice else []
        self._progress.show(notice, list({cell.page: cell.header for cell in cells}.values()))

    # From the notebooks

    @property
    def _waits_for_wake(self) -> bool:
        return self._mode is Mode.ANSWER and not self._refusal

    def _has_room(self, message: Message) -> bool:
        """Cells that the pod has yet to run count only against further cells, so that an `input_reply` gets through."""
        transport = self._control and self._control.connection.transport
        unsent, size = (transport.unsent_count, transport.unsent_size) if transport else (0, 0)
        cells = self._traffic.sent.cells + len(self._commands) if message.is_cell else 0
        count = len(self._held) + max(unsent, cells)
        size += self._held.size + (self._commands.size if message.is_cell else 0)
        return not (0 < self._limits.max_waiting_messages <= count or 0 < self._limits.max_waiting_size <= size)

    def _is_stopped(self, message: Message) -> bool:
        """Whether it would run in a kernel that has lost work, of which its page has not heard."""
        is_forwarded = self._mode is Mode.FORWARD and not self._refusal
        return is_forwarded and any(each.stops_cell for each in self._pages.unheard(message))

    def _refuse(self, request: Request, notice: Notice) -> None:
        if request.message.is_cell:
            self._replies.end_cell(request, notice)
        else:
            self._replies.tell(replace(notice, error=""), request.message.header)
            self._answer(request, asleep=False)

    def _hold_and_release(self, cells: list[Request]) -> None:
        for cell in cells:
            self._held.append(cell)
        if not self._releasing:
            self._release()

    def _release(self) -> None:
        delay = 0.0
        for _ in range(SLICE):
            self._releasing = bool(self._held) and self._mode is not Mode.HOLD
            if not self._releasing or (self._waits_for_wake and self.demand.wants_pod):
                self._releasing, self._stopping_since = False, 0
                return
            if not self._is_stopped(self._held.first.message):
                self._dispatch(self._held.pop())
                continue
            self._stopping_since = self._stopping_since or self._clock()
            if (delay := min(self._last_cell_at + BURST_GAP, self._stopping_since + MAX_BURST) - self._clock()) > 0.001:
                break
            self._stop_cell(self._held.pop())
        asyncio.get_running_loop().call_later(max(0, delay), self._release_more)

    def _release_more(self) -> None:
        self._release()
        self._on_change()

    def _stop_cell(self, cell: Request) -> None:
        """The cells that its page has sent behind it are aborted, as after any error."""
        self._stopping_since, behind = 0, []
        if cell.message.stops_on_error:
            behind = self._held.remove(lambda each: each.is_cell and each.page == cell.message.page)
            behind += [] if self._commands.running else self._commands.clear()
        loss = self._take_news(cell, Outlook.RESTARTED)
        assert loss
        self._replies.begin_cell(cell)
        self._end(behind, cell, notices.cell_not_run(loss))

    def _dispatch(self, request: Request) -> None:
        """It never raises, or the requests that are held behind this one would wait for good."""
        try:
            self._progress.remove()
            self._forward_or_answer(request)
        except Exception as error:  # such as having no file left for a socket
            log_unexpected(self._log, "passing on a notebook's message", error)
            with suppress(Exception):  # answering may be the very thing that failed
                self._refuse(request, notices.NOT_SENT)

    def _forward_or_answer(self, request: Request) -> None:
        message = request.message
        if message.kind == "debug_request":
            message = self._debugger.from_notebook(message)
        if message.is_cell and self._refusal:
            self._replies.end_cell(request, self._refusal)
            if self._refusal is not notices.GATEWAY_RESTARTING and message.is_visible_cell:
                self._pages.mark_told(message)
        elif self._mode is Mode.FORWARD and self._control:
            if news := self._take_news(request, Outlook.RESTARTED):
                self._pages.tell(replace(news, error=""), message)
            if self._greeting and message.is_visible_cell:
                self._pages.tell(self._greeting, message)
                self._greeting = None if message.is_persons_cell else self._greeting
            if "subshell_id" in message.header and str(message.header["subshell_id"]) not in self._traffic.subshells:
                # A page keeps the subshells of an earlier pod, and this one would refuse their messages.
                message = message.with_header({k: v for k, v in message.header.items() if k != "subshell_id"})
            self._widgets.from_notebook(message, self._control.connection)
            self._control.connection.transport.send(message)
            self._traffic.sent.add(replace(request, message=message) if message is not request.message else request)
        elif message.is_cell:
            self._replies.end_cell(request, notices.NOT_SENT)
        else:
            if asleep := self._mode is Mode.ANSWER:
                self._widgets.from_notebook(message, None)
            self._answer(request, asleep=asleep)

    def _take_news(self, cell: Request, outlook: Outlook) -> Notice | None:
        """What that cell's page has not heard, which counts as told from now on."""
        if not (unheard := self._pages.unheard(cell.message)):
            return None
        if cell.sender in self._replies.clients or outlook is Outlook.RESTARTED:
            self._pages.mark_told(cell.message)
        return self._describe(unheard, outlook)

    def _answer(self, request: Request, *, asleep: bool) -> None:
        if request.message.kind == "debug_request":
            self._replies.answer(request, self._debugger.podless_reply(request.message))
        else:
            self._replies.answer(request, reply_content(request.message, self.kernel_info, asleep=asleep))

    def _end(self, requests: list[Request], first: Request | None, notice: Notice | None) -> None:
        """Answer requests that no pod will. The notice goes under `first`, and the other cells are aborted."""
        self._progress.remove()
        if first:
            self._replies.end_cell(first, notice)
        _in_slices(
            partial(self._replies.end_cell, request, None)
            if request.message.is_cell
            else partial(self._answer, request, asleep=False)
            for request in requests
            if request is not first
        )

    # From the pod

    def _disconnect(self) -> None:
        if control := self._control:
            control.connection.transport.drain()
            self._kernel_info, self._control, self._greeting = self.kernel_info, None, None
            control.close()

    def _from_kernel(self, message: Message) -> None:
        demand, traffic = self.demand, self._traffic
        before = demand.busy, demand.is_running_code, demand.exiting_cell
        self._replies.session = message.page
        traffic.activity.from_kernel(message)
        traffic.prompt.from_kernel(message)
        if message.kind in ("debug_reply", "debug_event"):
            message = self._debugger.from_kernel(message)
        had_exited = demand.asked_to_exit
        if message.channel == "iopub":
            self._relay_output(message)
        elif request := traffic.sent.get(message.parent):
            self._relay_reply(request, message)
        is_changed = (demand.busy, demand.is_running_code, demand.exiting_cell) != before
        if is_changed or demand.asked_to_exit != had_exited or self._banner.cells:
            self._on_change()
        self.changes.notify()

    def _relay_output(self, message: Message) -> None:
        traffic, state = self._traffic, message.execution_state
        traffic.prompt.keep_output(message)
        self._widgets.from_kernel(message)
        if message.kind not in ("status", "execute_input", "error"):
            self._pages.relay(message)
            return
        request = traffic.sent.get(message.parent)
        if request and request.went_busy and state == "busy":
            self._replies.status("busy")  # its cell has had one, but the kernel may have shown as idle since
            return
        self._pages.relay(message)
        if request and state == "idle":
            traffic.sent.went_idle(request)
        elif request is None and message.parent.get("msg_type") == "execute_request":
            traffic.inherited.follow(message, is_owed=traffic.activity.presumed_busy)

    def _relay_reply(self, request: Request, reply: Message) -> None:
        traffic = self._traffic
        if reply.channel != "stdin":
            traffic.sent.replied(request)
            if _asks_exit(reply):
                traffic.exit_request = traffic.exit_request or request
        if reply.kind == "execute_reply" and isinstance(count := reply.field("execution_count"), int):
            self._replies.execution_count = count
        if reply.kind == "create_subshell_reply" and len(traffic.subshells) < MAX_SUBSHELLS:
            traffic.subshells.add(str(reply.field("subshell_id"))[:100])
        self._replies.clients.send(request.sender, reply)
        if self._commands.next and request.message.stops_on_error and reply.field("status") == "error":
            self._end(self._commands.clear(), None, None)  # as the kernel aborts the cells that it has


def _asks_exit(reply: Message) -> bool:
    """EG's launchers keep such a kernel's process alive for half a minute, during which it answers nothing."""
    payload = reply.field("payload") if reply.kind == "execute_reply" else None
    items = [item for item in payload if isinstance(item, dict)] if isinstance(payload, list) else []
    return reply.kind == "shutdown_reply" or any(
        item.get("source") == "ask_exit" and not item.get("keepkernel") for item in items
    )


def _in_slices(steps: Iterable[Callable[[], None]]) -> None:
    waiting = deque(steps)

    def run() -> None:
        for _ in range(min(SLICE, len(waiting))):
            waiting.popleft()()
        if waiting:
            asyncio.get_running_loop().call_soon(run)

    run()
