"""A TLS proxy on loopback in front of the real API server, so that one gateway can meet faults that others do not."""

import http.client
import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from . import kube
from .ports import free_port

RETRY_AFTER = 2


class Fault(Enum):
    THROTTLE = "answer 429, with Retry-After"
    FAIL = "answer 503"
    FORBID = "answer 403"
    DROP = "close the connection, and pass nothing on"
    LOSE_REPLY = "pass the request on, and close the connection"
    EXPIRE = "ask for a version that the API server has long forgotten"


_STATUSES = {Fault.THROTTLE: 429, Fault.FAIL: 503, Fault.FORBID: 403}


@dataclass
class Call:
    method: str
    path: str
    query: dict[str, str]
    at: float = field(default_factory=time.monotonic)
    status: int = 0  # the API server's own, which for a watch may come as an event
    fault: Fault | None = None

    @property
    def is_watch(self) -> bool:
        return "watch" in self.query

    def asks(self, method: str, resource: str) -> bool:
        return self.method == method and resource in self.path.split("/")[-2:] and not self.is_watch


@dataclass
class _Rule:
    fault: Fault
    when: Callable[[Call], bool]
    times: float
    hits: list[Call] = field(default_factory=list)


class ApiProxy(ThreadingHTTPServer):
    """Give its `port` to a Gateway as `api_port`."""

    request_queue_size = 128

    def __init__(self) -> None:
        self.port = free_port()
        super().__init__(("127.0.0.1", self.port), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(kube.CERTIFICATE, kube.KEY)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.upstream = ssl.create_default_context(cafile=kube.CERTIFICATE)
        self.calls: list[Call] = []
        self.held: list[str] = []  # the method of each request that came during a pause
        self.flowing = threading.Event()
        self.flowing.set()
        self.watches: set[_Handler] = set()
        self.deaf = False
        self.latency = 0.0  # how long each request is held before it is passed on
        self._rules: list[_Rule] = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()

    def handle_error(self, *_: object) -> None:
        """Gateways hang up, and are killed."""

    def inject(self, fault: Fault, when: Callable[[Call], bool] = lambda _: True, times: float = 1) -> list[Call]:
        """Returns a list that fills with the calls that met the fault."""
        self._rules.append(rule := _Rule(fault, when, times))
        return rule.hits

    def heal(self) -> None:
        self._rules = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """As with a stopped process, requests are accepted, and take effect afterwards even if nobody waits."""
        self.flowing.clear()
        try:
            yield
        finally:
            self.flowing.set()

    @contextmanager
    def losing_events(self) -> Iterator[None]:
        """Watches report nothing meanwhile, and then end as they would at their timeout."""
        self.deaf = True
        try:
            yield
        finally:
            for handler in list(self.watches):
                handler.end_watch()
            self.deaf = False

    def judge(self, call: Call) -> None:
        with self._lock:
            self.calls.append(call)
            if rule := next((each for each in self._rules if len(each.hits) < each.times and each.when(call)), None):
                call.fault = rule.fault
                rule.hits.append(call)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ApiProxy

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        call = Call(self.command, url.path, dict(parse_qsl(url.query)))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.server.flowing.is_set():
            self.server.held.append(call.method)
        self.server.flowing.wait()
        time.sleep(self.server.latency)
        self.server.judge(call)
        self.close_connection = call.is_watch or call.fault in (Fault.DROP, Fault.LOSE_REPLY)
        if call.fault in _STATUSES:
            self._reply(_STATUSES[call.fault], b'{"message": "the lab turned this call away"}')
        elif call.fault is not Fault.DROP:
            self._forward(call, body)

    do_POST = do_PATCH = do_DELETE = do_GET

    def end_watch(self) -> None:
        self.server.watches.discard(self)
        with suppress(OSError, ValueError):
            self.wfile.write(b"0\r\n\r\n")

    def _forward(self, call: Call, body: bytes) -> None:
        query = call.query | ({"resourceVersion": "1"} if call.fault is Fault.EXPIRE else {})
        with closing(http.client.HTTPSConnection(kube.API_HOST, context=self.server.upstream)) as upstream:
            upstream.request(call.method, f"{call.path}?{urlencode(query)}", body, dict(self.headers))
            response = upstream.getresponse()
            call.status = response.status
            if call.is_watch and response.status == 200:
                self._stream(call, response)
            elif call.fault is not Fault.LOSE_REPLY:
                self._reply(response.status, response.read())

    def _reply(self, status: int, body: bytes) -> None:
        self.server.flowing.wait()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", str(RETRY_AFTER))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, call: Call, response: http.client.HTTPResponse) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.watches.add(self)
        try:
            for line in response:
                self.server.flowing.wait()
                if self not in self.server.watches:
                    return
                if (event := json.loads(line))["type"] == "ERROR":
                    call.status = event["object"]["code"]
                if not self.server.deaf:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        finally:
            if self in self.server.watches:
                self.end_watch()
