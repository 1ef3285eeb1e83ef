"""A notebook's side of a kernel websocket."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import websocket

from .kernel_socket import KernelSocket
from .kube import Json


def notices_in(messages: Iterable[Json]) -> list[str]:
    """The code of each notice that the gateway wrote among these messages, in order."""
    return [code for each in messages if (code := each["metadata"].get("eg_proxies", {}).get("notice"))]


@dataclass(frozen=True)
class Cell:
    """The messages that answer one request."""

    messages: list[Json]

    def _contents(self, *types: str) -> list[Json]:
        return [message["content"] for message in self.messages if message["header"]["msg_type"] in types]

    @property
    def text(self) -> str:
        """What it printed, then its displays as last updated and the value of its last expression, stripped."""
        printed = [each["text"] for each in self._contents("stream") if each["name"] == "stdout"]
        shown = {
            each.get("transient", {}).get("display_id", number): each["data"].get("text/plain", "")
            for number, each in enumerate(self._contents("execute_result", "display_data", "update_display_data"))
        }
        return "".join([*printed, *shown.values()]).strip()

    @property
    def stderr(self) -> str:
        return "".join(each["text"] for each in self._contents("stream") if each["name"] == "stderr")

    @property
    def errors(self) -> list[Json]:
        """Each has `ename`, `evalue` and `traceback`."""
        return self._contents("error")

    @property
    def notices(self) -> list[str]:
        """The codes of the gateway's notices, one for each message that carries one."""
        return notices_in(self.messages)

    @property
    def reply(self) -> Json | None:
        return next((each["content"] for each in self.messages if each["header"]["msg_type"].endswith("_reply")), None)

    @property
    def finished(self) -> bool:
        return self.reply is not None and any(each["execution_state"] == "idle" for each in self._contents("status"))


class Notebook:
    """Keeps in `messages` all that it receives, each with its `time.monotonic()` as `received`.

    A message's binary `buffers` are a list of bytes. With `v1`, it speaks the binary subprotocol.
    """

    def __init__(
        self, url: str, session_id: str | None = None, headers: dict[str, str] | None = None, *, v1: bool = False
    ) -> None:
        self.session_id = session_id or uuid.uuid4().hex
        self.messages: list[Json] = []
        self._url, self._headers, self._v1 = url, headers, v1
        # Indexes by the request's id, so that waiting through a flood of messages takes linear time.
        self._answers: defaultdict[str, list[Json]] = defaultdict(list)
        self._replied: set[str] = set()
        self._idle: set[str] = set()
        self._arrived = threading.Condition()
        self._connect()

    def _connect(self) -> None:
        self._socket = KernelSocket(self._url, self.session_id, self._headers, v1=self._v1)
        self.connected = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        try:
            with suppress(websocket.WebSocketException, OSError):
                while frame := self._socket.receive():
                    received = time.monotonic()
                    self._keep(self._socket.decode(frame) | {"received": received})
        finally:
            with self._arrived:
                self.connected = False
                self._arrived.notify_all()

    def _keep(self, message: Json) -> None:
        request, msg_type = message["parent_header"].get("msg_id"), message["header"]["msg_type"]
        with self._arrived:
            self.messages.append(message)
            self._answers[request].append(message)
            if msg_type.endswith("_reply"):
                self._replied.add(request)
            elif msg_type == "status" and message["content"]["execution_state"] == "idle":
                self._idle.add(request)
            self._arrived.notify_all()

    @property
    def notices(self) -> list[str]:
        """The codes of the gateway's notices so far, under any cell or none."""
        return notices_in(list(self.messages))

    def close(self) -> None:
        self._socket.hang_up()
        self._reader.join()
        self._socket.close()

    def reconnect(self) -> None:
        """Open a new websocket with the same session id."""
        self.close()
        self._connect()

    def __enter__(self) -> "Notebook":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(
        self,
        msg_type: str,
        content: Json | None = None,
        channel: str = "shell",
        parent: Json | None = None,
        buffers: Sequence[bytes] = (),
    ) -> str:
        """Send any message, and return its id. `parent` is the header of the message that it answers."""
        header = self._socket.header(msg_type)
        self._socket.send(header, content or {}, channel, parent, buffers)
        return str(header["msg_id"])

    def execute(self, code: str, **options: object) -> str:
        """Send a cell without waiting for it, and return its message id."""
        defaults = {"silent": False, "store_history": True, "allow_stdin": True, "stop_on_error": False}
        return self.send("execute_request", {"code": code, "user_expressions": {}, **defaults, **options})

    def cell(self, msg_id: str) -> Cell:
        """What has answered a request so far."""
        return Cell(list(self._answers.get(msg_id, ())))

    def result(self, msg_id: str, timeout: float = 60) -> Cell:
        """Wait for a request's reply and its idle status."""
        self._wait(lambda: msg_id in self._replied and msg_id in self._idle, timeout, f"the end of request {msg_id}")
        return self.cell(msg_id)

    def run(self, code: str, timeout: float = 60) -> Cell:
        return self.result(self.execute(code), timeout)

    def wait_for(
        self,
        msg_type: str,
        parent: str | None = None,
        where: Callable[[Json], object] = lambda content: True,
        since: int = 0,
        timeout: float = 60,
    ) -> Json:
        """The first such message in `messages[since:]` whose content passes `where`."""

        position = since

        def found() -> bool:
            nonlocal position
            while position < len(self.messages):
                each = self.messages[position]
                if (
                    each["header"]["msg_type"] == msg_type
                    and parent in (None, each["parent_header"].get("msg_id"))
                    and where(each["content"])
                ):
                    return True
                position += 1
            return False

        self._wait(found, timeout, f"a message of type {msg_type}")
        return self.messages[position]

    def wait_for_notice(self, code: str, parent: str | None = None, timeout: float = 60) -> None:
        """Wait for a notice with that code, under the request `parent` if one is given."""
        self._wait(lambda: code in (self.cell(parent) if parent else self).notices, timeout, f"the notice {code}")

    def _wait(self, condition: Callable[[], object], timeout: float, what: str) -> None:
        with self._arrived:
            self._arrived.wait_for(lambda: condition() or not self.connected, timeout)
            if condition():
                return
        last = "".join(f"\n  {each['header']['msg_type']} {each['content']!s:.300}" for each in self.messages[-8:])
        if self.connected:
            raise TimeoutError(f"Waited {timeout} s for {what}. The last messages:{last}")
        raise ConnectionError(f"The websocket closed before {what}. The last messages:{last}")
