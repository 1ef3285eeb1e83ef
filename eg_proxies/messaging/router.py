"""Carries messages between a kernel's notebooks and whichever pod it has, or answers for it when it has none.

Every user's messages pass through here on one event loop. So each message takes constant work, every queue has a
bound, and a long queue is worked off in slices.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from logging import Logger

from eg_proxies.config.settings import MessageLimits
from eg_proxies.messaging import notices
from eg_proxies.messaging.activity import Activity
from eg_proxies.messaging.banner import Banner
from eg_proxies.messaging.command_queue import CommandQueue
from eg_proxies.messaging.connection import KernelConnection
from eg_proxies.messaging.debugger import DebugSession
from eg_proxies.messaging.message import Message
from eg_proxies.messaging.notices import Notice
from eg_proxies.messaging.outbox import Client
from eg_proxies.messaging.pages import Pages
from eg_proxies.messaging.podless_replies import reply_content
from eg_proxies.messaging.progress_line import ProgressLine
from eg_proxies.messaging.prompt import Prompt
from eg_proxies.messaging.requests import HeldRequests, Request, SentRequests, needs_pod
from eg_proxies.messaging.synthetic_replies import SyntheticReplies
from eg_proxies.messaging.wire import MAX_PARTS
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.tasks import log_unexpected
from eg_proxies.model.types import Clock, Json

SLICE = 100  # messages in one turn of the event loop
MAX_SUBSHELLS = 1000

_SHUT_DOWN = Notice("This kernel was shut down. Start a new one.", "KernelStopped")


class Mode(Enum):
    """What happens to a notebook's message. The kernel derives it from its state."""

    FORWARD = "the pod gets it"
    HOLD = "it waits for the pod that is on its way"
    ANSWER = "the gateway answers it, unless it needs a pod"
    REJECT = "the gateway answers it, since there will be no more pods"


class MessageRouter:
    """`on_change` is called when something may have changed that the kernel's state or its deadline depends on."""

    def __init__(
        self,
        log: Logger,
        clock: Clock,
        limits: MessageLimits,
        buffers_offline: bool,
        describe: Callable[[Termination], Notice],
        on_change: Callable[[], None],
        help_message: str = "",
    ) -> None:
        self._log = log
        self._limits = limits
        self._on_change = on_change
        self.replies = SyntheticReplies(clock, limits, buffers_offline, help_message)
        self.clients = self.replies.clients
        self.pages = Pages(self.replies, describe)
        self.banner = Banner(self.replies, self.pages.last_cells)
        self.progress = ProgressLine(self.replies)
        self.activity = Activity(clock)
        self.debugger = DebugSession()
        self.kernel_info: Json = {}
        self.commands = CommandQueue()
        self._mode = Mode.HOLD
        self._refusal: Notice | None = None  # the answer to every cell that is not held
        self._held = HeldRequests()
        self._releasing = False
        # These last as long as one pod.
        self._connection: KernelConnection | None = None
        self.sent = SentRequests(limits.max_waiting_messages)
        self._prompt = Prompt(self.replies, self.sent, self.activity)
        self._subshells: set[str] = set()
        self._exit_request: Request | None = None

    @property
    def busy(self) -> bool:
        return self.wants_pod or (self.is_running_code and not self._prompt.is_open)

    @property
    def is_running_code(self) -> bool:
        """In the pod, for any replica. A cell that waits on `input()` counts."""
        return bool(self.activity.presumed_busy or self.activity.running or self.sent.cells)

    @property
    def command_is_due(self) -> bool:
        return self.commands.next is not None and not (self.holds_cell or self.is_running_code)

    @property
    def asked_to_exit(self) -> bool:
        return self._exit_request is not None

    @property
    def exiting_cell(self) -> Message | None:
        """The cell that asked to exit, until it goes idle. Its reply can overtake a large output."""
        request = self._exit_request
        return request.message if request and request.message.is_cell and not request.went_idle else None

    @property
    def wants_pod(self) -> bool:
        return bool(self._held.needing_pod)

    @property
    def holds_cell(self) -> bool:
        return bool(self._held.cells)

    @property
    def holds_visible_cell(self) -> bool:
        return bool(self._held.visible_cells)

    @property
    def has_visible_cell(self) -> bool:
        """Held, or sent to the pod."""
        return bool(self.holds_visible_cell or self.sent.first_visible_cell() or self.commands.running)

    def waiting_cells(self, *, with_sent: bool) -> list[Message]:
        """The first of each page. With `with_sent`, the cell that the pod is running counts too."""
        running = self.commands.running or (self.sent.first_visible_cell() if with_sent else None)
        cells = [*self._held.first_visible_cells(), *([running.message] if running else [])]
        return list({cell.page: cell for cell in cells}.values())

    # What websockets call

    def join(self, client: Client) -> None:
        self.clients.join(client)
        if self.busy:  # its kernel_info request will wait for the cell
            self.replies.status("busy")
        self._on_change()

    def leave(self, client: Client) -> None:
        self.clients.leave(client)
        self._on_change()

    def receive(self, client: Client, message: Message) -> None:
        request = Request(client.key, message)
        by_person = self.activity.from_notebook(message)
        self._prompt.from_notebook(message)
        self.pages.see(message)
        if self._mode is Mode.ANSWER and by_person and not message.is_cell:
            self.banner.show()  # or a widget that does nothing would get no explanation
        if not self._has_room(message):
            self._refuse(request, notices.TOO_MUCH_WAITING)
        elif message.is_cell and (self.commands or message.command) and self._mode is not Mode.REJECT:
            self.commands.append(request)
        elif self._mode is Mode.HOLD or self._releasing or (self._waits_for_wake and needs_pod(message)):
            self._held.append(request)
            if message.is_cell and self._held.cells == 1 and self._connection is None:
                self.replies.status("busy", message.header)
        else:
            self._dispatch(request)
        self._on_change()

    # What the kernel calls

    def set_mode(self, mode: Mode, refusal: Notice | None = None) -> None:
        if (mode, refusal) != (self._mode, self._refusal):
            self._mode, self._refusal = mode, refusal
            self._hold_and_release(self.commands.clear() if mode is Mode.REJECT else [])

    def begin_command(self) -> Message:
        command = self.commands.begin().message
        self.replies.status("busy", command.header)
        return command

    def end_command(self, answer: Notice) -> None:
        command = self.commands.running
        assert command
        self.progress.remove()
        self.activity.touch()
        if not answer.error:
            self.replies.finish_cell(command, answer.text)
        else:
            self.replies.end_cell(command, answer)
            self._end(self.commands.clear() if command.message.stops_on_error else [], None, None)
        self._hold_and_release(self.commands.finish())

    def attach(self, connection: KernelConnection) -> None:
        """Relay what the pod says. Nothing is sent to it until the mode is FORWARD."""
        self._connection = connection
        self.replies.session = connection.session or self.replies.session
        connection.on_message = self._from_kernel

    def detach(self, termination: Termination | None, notice: Notice | None) -> None:
        """The pod is no more. `notice` ends the cell that was running, and every other page is told later."""
        if self._connection:
            self._connection.transport.drain()
            self._connection.close()
        running, unfinished = self.sent.first_visible_cell(), self.sent.unfinished()
        if (exiting := self.exiting_cell) and exiting.is_visible_cell:
            self.replies.tell(notices.OUTPUT_CUT_SHORT, exiting.header)
        self.close_prompt()
        if self.sent.cells:  # a command ends with the cells before it
            unfinished += self.commands.clear()
        self._connection, self.sent = None, SentRequests(self._limits.max_waiting_messages)
        self._prompt = Prompt(self.replies, self.sent, self.activity)
        self._subshells, self._exit_request = set(), None
        self.activity.reset()
        if termination and termination.cause is Cause.RESTARTED:
            self.forget_last_pod()
        elif termination:
            self.pages.announce(termination)
        self._end(unfinished, running, notice)

    def forget_last_pod(self) -> None:
        """After the restart button, nobody needs telling, and a page sets its debugger up again by itself."""
        self.pages.forget_untold()
        self.debugger.forget()
        self.replies.execution_count = 0

    def close_prompt(self) -> None:
        if self._prompt.is_open:
            running = self.sent.first_visible_cell()
            self._prompt.close(running.message.header if running else {})

    def fail_held_cells(self, notice: Notice) -> None:
        first, behind = self._held.first_visible_cell(), self.commands.clear() if self.holds_cell else []
        self._end(self._held.remove_those_needing_pod() + behind, first, notice)

    def interrupt(self) -> None:
        """End the cells that wait in the gateway. A command that has begun stops where it can."""
        self.fail_held_cells(notices.INTERRUPTED)
        first = None if self.is_running_code else self.commands.next
        self._end(self.commands.clear(), first, notices.INTERRUPTED)
        self.commands.is_interrupted = self.commands.running is not None

    def tell_running_cell(self, notice: Notice) -> bool:
        if cell := self.sent.first_visible_cell():
            self.pages.tell(notice, cell.message)
        return cell is not None

    # From the notebooks

    @property
    def _waits_for_wake(self) -> bool:
        return self._mode is Mode.ANSWER and not self._refusal

    def _has_room(self, message: Message) -> bool:
        """Cells that the pod has yet to run count only against further cells, so that an `input_reply` gets through."""
        transport = self._connection and self._connection.transport
        unsent, size = (transport.unsent_count, transport.unsent_size) if transport else (0, 0)
        count = len(self._held) + max(unsent, (self.sent.cells + len(self.commands)) * message.is_cell)
        size += self._held.size + self.commands.size * message.is_cell
        return not (0 < self._limits.max_waiting_messages <= count or 0 < self._limits.max_waiting_size <= size)

    def _refuse(self, request: Request, notice: Notice) -> None:
        if request.message.is_cell:
            self.replies.end_cell(request, notice)
        else:
            self.replies.tell(Notice(notice.text), request.message.header)
            self._answer(request, asleep=False)

    def _hold_and_release(self, cells: list[Request]) -> None:
        for cell in cells:
            self._held.append(cell)
        if not self._releasing:
            self._release()

    def _release(self) -> None:
        for _ in range(SLICE):
            self._releasing = bool(self._held) and self._mode is not Mode.HOLD
            if not self._releasing or (self._waits_for_wake and self.wants_pod):
                self._releasing = False
                return
            self._dispatch(self._held.pop())
        asyncio.get_running_loop().call_soon(self._release_more)

    def _release_more(self) -> None:
        self._release()
        self._on_change()

    def _dispatch(self, request: Request) -> None:
        """It never raises, or the requests that are held behind this one would wait for good."""
        try:
            self.progress.remove()
            self._forward_or_answer(request)
        except Exception as error:  # such as having no file left for a socket
            log_unexpected(self._log, "passing on a notebook's message", error)
            with suppress(Exception):  # answering may be the very thing that failed
                self._refuse(request, notices.NOT_SENT)

    def _forward_or_answer(self, request: Request) -> None:
        message = request.message
        if message.kind == "debug_request":
            message = self.debugger.from_notebook(message)
        if message.is_cell and self._refusal:
            self.replies.end_cell(request, self._refusal)
        elif self._mode is Mode.FORWARD and self._connection:
            if message.is_visible_cell:
                self.pages.tell_untold(message)
            if "subshell_id" in message.header and str(message.header["subshell_id"]) not in self._subshells:
                # A page keeps the subshells of an earlier pod, and this one would refuse their messages.
                message = message.with_header({k: v for k, v in message.header.items() if k != "subshell_id"})
            self._connection.transport.send(message)
            self.sent.add(request.sender, message)
        elif message.is_cell:
            self.replies.end_cell(request, _SHUT_DOWN)
        else:
            self._answer(request, asleep=self._mode is Mode.ANSWER)

    def _answer(self, request: Request, *, asleep: bool) -> None:
        if request.message.kind == "debug_request":
            self.replies.answer(request, self.debugger.podless_reply(request.message))
        else:
            self.replies.answer(request, reply_content(request.message, self.kernel_info, asleep=asleep))

    def _end(self, requests: list[Request], first: Request | None, notice: Notice | None) -> None:
        """Answer requests that no pod will. The notice goes under `first`, and counts as seen if its page is open."""
        self.progress.remove()
        if first:
            self.replies.end_cell(first, notice)
            if notice and notice is not notices.INTERRUPTED and first.sender in self.clients:
                self.pages.mark_told(first.message.page, notice.loss)
        _in_slices(
            partial(self.replies.end_cell, request, None)
            if request.message.is_cell
            else partial(self._answer, request, asleep=False)
            for request in requests
            if request is not first
        )

    # From the pod

    def _from_kernel(self, message: Message) -> None:
        if len(message.frames) > MAX_PARTS:
            self.replies.tell(notices.too_many_parts(MAX_PARTS), message.parent)
            return
        before = self.busy, self.command_is_due, self._exit_request
        self.replies.session = message.page
        self.activity.from_kernel(message)
        self._prompt.from_kernel(message)
        if message.kind in ("debug_reply", "debug_event"):
            message = self.debugger.from_kernel(message)
        if message.channel == "iopub":
            self._relay_output(message)
        elif request := self.sent.get(message.parent):
            self._relay_reply(request, message)
        if (self.busy, self.command_is_due, self._exit_request) != before or self.banner.is_shown:
            self._on_change()

    def _relay_output(self, message: Message) -> None:
        if 0 < self._limits.max_output_size < message.size:
            self.replies.tell(notices.output_too_large(message.size, self._limits.max_output_size), message.parent)
            return
        self._prompt.keep_output(message)
        self.pages.relay(message)
        if message.execution_state == "idle":
            if request := self.sent.get(message.parent):
                self.sent.went_idle(request)
            elif self.activity.presumed_busy:
                self.replies.replace_lost_reply(message.parent)

    def _relay_reply(self, request: Request, reply: Message) -> None:
        if reply.channel != "stdin":
            self.sent.replied(request)
            if _asks_exit(reply):
                self._exit_request = self._exit_request or request
        if reply.kind == "execute_reply" and isinstance(count := reply.field("execution_count"), int):
            self.replies.execution_count = count
        if reply.kind == "create_subshell_reply" and len(self._subshells) < MAX_SUBSHELLS:
            self._subshells.add(str(reply.field("subshell_id"))[:100])
        self.clients.send(request.sender, reply)
        if self.commands.next and request.message.stops_on_error and reply.field("status") == "error":
            self._end(self.commands.clear(), None, None)  # as the kernel aborts the cells that it has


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
