"""The real client against a TLS server on loopback, found through the in-cluster variables and files."""

import asyncio
import json
import os
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from kubernetes.config import incluster_config

from eg_proxies.kube.api import Api, ApiError, Timeouts
from eg_proxies.kube.objects import create_once
from eg_proxies.kube.paths import path
from eg_proxies.kube.retries import persistently

from ..fake_api import eventually

POD = {"kind": "Pod", "metadata": {"name": "jo-1"}, "spec": {"cpu": 1, "unknownField": "é"}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.server.requests.append(
            SimpleNamespace(
                method=self.command,
                path=url.path,
                query=dict(parse_qsl(url.query)),
                body=json.loads(body or "null"),
                token=self.headers["Authorization"].split()[1],
                port=self.client_address[1],
            )
        )
        self.server.replies.pop(0)(self)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


def reply(body, status=200, headers=()):
    def send(handler):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        handler.send_response(status)
        for header in (("Content-Length", len(data)), *headers):
            handler.send_header(*header)
        handler.end_headers()
        handler.wfile.write(data)

    return send


def hang_up(handler):
    handler.close_connection = True


def silence(handler):
    handler.server.over.wait()
    hang_up(handler)


def chunks(*parts, then=hang_up):
    """An empty part ends the stream properly."""

    def send(handler):
        handler.send_response(200)
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        for part in parts:
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        then(handler)

    return send


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "server.pem"
    options = (
        "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    )
    command = ["openssl", "req", *options.split(), "-out", file, "-keyout", file.with_suffix(".key")]
    subprocess.run(command, check=True, capture_output=True)
    return file


@pytest.fixture
def server(certificate, tmp_path, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.replies, server.over, server.token = [], [], threading.Event(), tmp_path / "token"
        server.token.write_text("first")
        monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(server.token))
        monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(certificate))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def api(server):
    api = Api()
    yield api
    api.close()


def test_outside_a_cluster_it_says_so(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ApiError, match="no in-cluster credentials"):
        Api()


def test_a_name_stays_one_part_of_a_path():
    assert path("pods", "a/b", "c?d") == "/api/v1/namespaces/a%2Fb/pods/c%3Fd"
    assert path("persistentvolumes", "team", "v") == "/api/v1/persistentvolumes/v"


async def test_a_manifest_goes_as_it_is_and_the_connection_is_kept(api, server):
    server.replies += [reply(POD, 201), reply({"message": "not found"}, 404), reply(POD)]
    assert await api.create("/pods", POD) == POD
    assert await api.get("/pods/other") is None
    assert await api.get("/pods/jo-1") == POD
    assert server.requests[0].body == POD
    assert len({request.port for request in server.requests}) == 1


@pytest.mark.parametrize("status", [404, 409])
async def test_a_delete_names_its_uid_and_finds_it_already_gone(api, server, status):
    server.replies.append(reply({"message": "no"}, status))
    assert await api.delete("/pods/jo-1", "uid-1", 1) is None
    assert server.requests[0].body.items() >= {"preconditions": {"uid": "uid-1"}, "gracePeriodSeconds": 1}.items()


async def test_a_list_follows_its_pages(api, server):
    server.replies += [reply({"metadata": {"continue": "a+b="}, "items": [1]}), reply({"metadata": {}, "items": [2]})]
    assert await api.items("/pods", "kernel_id=k1") == [1, 2]
    assert server.requests[1].query.items() >= {"labelSelector": "kernel_id=k1", "continue": "a+b="}.items()


@pytest.mark.parametrize(
    ("answer", "status", "passing", "retry_after", "words"),
    [
        (reply({"message": "slow down"}, 429, [("Retry-After", "7")]), 429, True, 7, "slow down"),
        (reply(b"<html>", 503, [("Retry-After", "Fri, 31 Dec 1999 23:59:59 GMT")]), 503, True, 0, "HTTP 503"),
        (reply({"message": "etcdserver: request is too large"}, 500), 500, False, 0, "too large"),
        (reply({"message": "trying to send message larger than max (3 vs. 2)"}, 500), 500, False, 0, "larger"),
        (reply({"message": "etcdserver: leader changed"}, 500), 500, True, 0, "leader"),
        (reply({"message": "forbidden"}, 403), 403, False, 0, "forbidden"),
        (reply(b"", 302, [("Location", "/elsewhere")]), 302, False, 0, "HTTP 302"),
        (reply(b"<html>"), 0, True, 0, "no reply from https://127.0.0.1"),
        (hang_up, 0, True, 0, "no reply"),
        (chunks(b'{"kind"'), 0, True, 0, "no reply"),
    ],
)
async def test_every_failure_is_an_api_error_after_one_request(
    api, server, answer, status, passing, retry_after, words
):
    server.replies.append(answer)
    with pytest.raises(ApiError, match=words) as caught:
        await api.get("/pods/jo-1")
    assert (caught.value.status, caught.value.retryable, caught.value.retry_after) == (status, passing, retry_after)
    assert len(server.requests) == 1


async def test_a_hung_server_times_out_while_the_loop_runs_on(api, server, monkeypatch):
    monkeypatch.setattr("eg_proxies.kube.api.MAX_TIMEOUT", 0.3)
    server.replies.append(silence)
    call = asyncio.ensure_future(api.create("/pods", POD))
    await asyncio.sleep(0)
    assert not call.done()
    with pytest.raises(ApiError, match="Timeout"):
        await call


async def test_a_retry_waits_longer_than_the_call_that_timed_out(api, server):
    def slow(handler):
        time.sleep(1)
        reply(POD)(handler)

    api.timeouts = Timeouts(time.monotonic, first=0.1)
    server.replies += [slow] * 10
    assert await persistently()(api.delete, "/api/v1/namespaces/team/pods/jo-1", "uid-1") == POD
    assert (len(server.requests) > 1, api.slack() >= 3) == (True, True)


async def test_a_call_that_hangs_holds_only_a_daemon_thread(api, server):
    server.replies.append(silence)
    before, call = set(threading.enumerate()), asyncio.ensure_future(api.get("/pods/jo-1"))
    await eventually(lambda: server.requests)
    assert [thread.daemon for thread in set(threading.enumerate()) - before if "eg-proxies" in thread.name] == [True]
    call.cancel()


async def test_a_rotated_token_is_used_from_the_first_401(api, server):
    server.token.write_text("second")
    server.replies += [reply({"message": "Unauthorized"}, 401), reply(POD)]
    assert await persistently()(api.get, "/pods/jo-1") == POD
    assert [request.token for request in server.requests] == ["first", "second"]


async def test_a_create_whose_reply_is_lost_finds_its_own_object(api, server):
    server.replies += [hang_up, reply({"message": "already exists"}, 409), reply(POD)]
    assert await persistently()(create_once, api, "team", POD) == POD
    assert [request.method for request in server.requests] == ["POST", "POST", "GET"]


def test_a_streams_lines_may_be_cut_anywhere(api, server):
    server.replies.append(chunks(b'{"a": "\xc3', b'\xa9"}\n{"b": 2}\n\n{"c"', b": 3}\n", b""))
    assert list(api.stream("/pods", {}, silence=20)) == [{"a": "é"}, {"b": 2}, {"c": 3}]


@pytest.mark.parametrize(("ending", "seconds"), [(silence, 1), (hang_up, 20)])
def test_a_stream_yields_each_line_at_once_and_fails_when_it_dies(api, server, ending, seconds):
    server.replies.append(chunks(b'{"a": 1}\n', then=ending))
    stream = api.stream("/pods", {}, silence=seconds)
    assert next(stream) == {"a": 1}
    with pytest.raises(ApiError, match="no reply"):
        next(stream)


def watch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "eg-proxies-watch"}


async def test_events_come_in_order_until_the_stream_ends(api, server):
    server.replies.append(chunks(b'{"a": 1}\n{"b": 2}\n', b""))
    assert [event async for event in api.events("/pods", {}, silence=20)] == [{"a": 1}, {"b": 2}]


async def test_events_raise_the_streams_error_after_its_last_line(api, server):
    server.replies.append(chunks(b'{"a": 1}\n'))
    events = api.events("/pods", {}, silence=20)
    assert await anext(events) == {"a": 1}
    with pytest.raises(ApiError, match="no reply"):
        await anext(events)


async def test_abandoned_events_end_their_daemon_thread_at_the_next_line(api, server):
    closed = threading.Event()

    def one_more_line(handler):
        closed.wait(20)
        handler.wfile.write(b"3\r\n{}\n\r\n")
        silence(handler)

    server.replies.append(chunks(b"{}\n", then=one_more_line))
    before = watch_threads()
    events = api.events("/pods", {}, silence=60)
    await anext(events)
    [thread] = watch_threads() - before
    await events.aclose()
    closed.set()
    await asyncio.to_thread(thread.join, 20)
    assert (thread.daemon, thread.is_alive()) == (True, False)
