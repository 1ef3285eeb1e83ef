"""`%kernel` cells, which the gateway answers itself, and the cells that wait their turn behind one.

Other messages pass them, or a cell before the command could never get its `input_reply`.
"""

from collections import deque

from eg_proxies.messaging.requests import Request


class CommandQueue:
    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()  # the first is a command, unless one is running
        self.size = 0
        self.running: Request | None = None
        self.is_interrupted = False  # of the one that is running

    def __len__(self) -> int:
        return len(self._waiting) + (self.running is not None)

    def append(self, cell: Request) -> None:
        self._waiting.append(cell)
        self.size += cell.message.size

    def begin(self) -> Request:
        self.running = self._pop()
        return self.running

    def finish(self) -> list[Request]:
        """Returns the cells up to the next command."""
        self.running, self.is_interrupted, cells = None, False, []
        while self._waiting and not self._waiting[0].message.command:
            cells.append(self._pop())
        return cells

    def clear(self) -> list[Request]:
        """Returns all that wait."""
        return [self._pop() for _ in range(len(self._waiting))]

    @property
    def next(self) -> Request | None:
        return self._waiting[0] if self._waiting and not self.running else None

    def _pop(self) -> Request:
        cell = self._waiting.popleft()
        self.size -= cell.message.size
        return cell
