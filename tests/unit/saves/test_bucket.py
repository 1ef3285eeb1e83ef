"""What the bucket's store asks of a server on loopback. tests/cluster/test_save_stores.py has a real one."""

import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from eg_proxies.saves.bucket import MAX_PART, MAX_PARTS, MIN_PART, BucketStore, part_size
from eg_proxies.saves.store import SaveError, StoreFailure

from ..builders import GIB, MIB


class Uploads(BaseHTTPRequestHandler):
    """Takes multipart uploads, and notes each request's method and size."""

    def answer(self):
        size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.server.agent = self.headers["User-Agent"]
        self.server.seen.append((self.command, size))
        self.server.is_answering.wait()
        body = b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>"
        self.send_response(200)
        self.send_header("ETag", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as made:
        made.seen, made.is_answering = [], threading.Event()
        made.is_answering.set()
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{made.server_port}", "AWS_USER_AGENT": "the site's"}
        with patch.dict(os.environ, env | {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}, clear=True):
            yield made
        made.is_answering.set()
        made.shutdown()


async def chunks(count, then=None):
    for _ in range(count):
        yield bytes(MIB)
    if then:
        await then()


async def until_seen(server, method):
    while method not in dict(server.seen):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def test_an_http_endpoint_needs_no_other_variable_and_a_large_save_gets_larger_parts(server):
    await BucketStore("s3://bucket").put("lab/one.save", chunks(20), 8 * MIB * MAX_PARTS)
    assert sorted(size // MIB for method, size in server.seen if method == "PUT") == [4, 8, 8]
    assert server.agent == "the site's"


def test_parts_are_as_small_as_the_save_allows():
    assert (part_size(0), part_size(48 * GIB), part_size(2**60)) == (MIN_PART, MIN_PART, MAX_PART)
    assert 0 <= part_size(100 * GIB) * MAX_PARTS - 100 * GIB < MAX_PARTS


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_cancelled_upload_ends_at_once_and_its_parts_are_removed(server, is_frozen):
    store, source = BucketStore("s3://bucket"), chunks(100 if is_frozen else 12, asyncio.Event().wait)
    upload = asyncio.ensure_future(store.put("lab/one.save", source, 0))
    await until_seen(server, "PUT")
    if is_frozen:
        server.is_answering.clear()
    upload.cancel()
    await asyncio.wait([upload])
    server.is_answering.set()
    await until_seen(server, "DELETE")
    assert (upload.cancelled(), [method for method, _ in server.seen].count("POST")) == (True, 1)


async def test_a_cancelled_upload_has_stopped_reading_when_it_ends(server):
    is_reading = asyncio.Event()

    async def stall():
        is_reading.set()
        try:
            await asyncio.Event().wait()
        finally:
            is_reading.clear()

    upload = asyncio.ensure_future(BucketStore("s3://bucket").put("lab/one.save", chunks(6, stall), 0))
    await is_reading.wait()
    upload.cancel()
    with pytest.raises(asyncio.CancelledError):
        await upload
    assert not is_reading.is_set()
    await until_seen(server, "DELETE")


async def test_the_kernels_fault_is_not_blamed_on_the_store(server):
    async def fail():
        raise SaveError("the kernel stopped answering")

    with pytest.raises(SaveError, match="the kernel stopped answering"):
        await BucketStore("s3://bucket").put("lab/one.save", chunks(12, fail), 0)
    assert "DELETE" in dict(server.seen)


@pytest.mark.parametrize(
    ("location", "env", "words"),
    [
        ("s3://bucket", {"AWS_ALLOW_HTTP": "false"}, "http:// endpoint is forbidden by AWS_ALLOW_HTTP"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}, "must begin with"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "https://127.0.0.1:{port}"}, "InvalidContentType"),
        ("az://container", {}, "AZURE_STORAGE_ACCOUNT_NAME"),
    ],
)
async def test_a_mistake_in_the_variables_is_named(server, monkeypatch, location, env, words):
    monkeypatch.setattr("eg_proxies.saves.bucket._RETRIES", {"max_retries": 0})
    os.environ.update({name: value.format(port=server.server_port) for name, value in env.items()})
    with pytest.raises(StoreFailure) as raised:
        await BucketStore(location).sizes("lab")
    assert words in raised.value.detail
