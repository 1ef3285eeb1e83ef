"""Most of these run on the real clock, because the fake's stream is read in a thread."""

import asyncio
import logging

import pytest
from tenacity import wait_fixed

from eg_proxies.kube import retries, watch
from eg_proxies.kube.api import ApiError
from eg_proxies.kube.paths import path
from eg_proxies.kube.pod_cache import PodCache
from eg_proxies.kube.watch import PodReflector

from ..builders import raw_pod, terminated
from ..fake_api import DOWN, eventually

UID = "uid-jo-1"
EVERYWHERE = path("pods")
FORBIDDEN = ApiError(403, "forbidden")


@pytest.fixture
async def feed(api, monkeypatch):
    monkeypatch.setattr(retries, "_backoff", wait_fixed(0.002))
    monkeypatch.setattr(watch, "SHORTEST_STREAM", 0)
    before = asyncio.all_tasks()
    feed = PodReflector(api, logging.getLogger("gateway"))
    yield feed
    feed.close()
    await eventually(lambda: len(asyncio.all_tasks()) == len(before))


def join(feed, api, kernel_id="k1", namespace="team", on_change=lambda: None):
    cache = PodCache(api, namespace, kernel_id, on_change)
    feed.add(cache)
    return cache


@pytest.fixture
async def cache(api, feed):
    """A kernel with one pod, and a stream that is open."""
    api.put_pod()
    cache = join(feed, api)
    await eventually(lambda: api.streams)
    return cache


def expire(api):
    api.send("ERROR", {"kind": "Status", "code": 410, "message": "too old resource version"})


async def test_one_list_and_one_stream_feed_every_kernel(api, feed, cache):
    other = join(feed, api, "k2")
    api.send("ADDED", api.put_pod(name="stranger", kernel_id="k3"))
    api.send("ADDED", api.put_pod(name="namesake", namespace="elsewhere"))
    api.send("ADDED", api.put_pod(name="sam-1", kernel_id="k2"))
    api.send("DELETED", api.remove_pod())
    await eventually(lambda: not cache.present())
    assert [pod.name for pod in (*cache.known(), *other.known())] == ["jo-1", "sam-1"]
    assert (api.calls, len(api.streams)) == ([("GET", EVERYWHERE)], 1)


async def test_a_stream_resumes_from_its_last_bookmark_without_a_list(api, cache):
    api.send("BOOKMARK", {"metadata": {"resourceVersion": "77"}})
    api.close()
    await eventually(lambda: len(api.streams) == 2)
    queries = [query for _, query, _ in api.streams]
    assert [(query["resourceVersion"], query["allowWatchBookmarks"]) for query in queries] == [
        ("1", "true"),
        ("77", "true"),
    ]
    assert len(api.calls) == 1


async def test_a_410_lists_again_and_finds_what_was_missed(api, feed, cache, caplog):
    api.remove_pod()
    api.put_pod(terminated(1), name="jo-2")
    expire(api)
    await eventually(lambda: cache.get(UID).gone and len(api.streams) == 2)
    assert [(pod.name, pod.main.exit_code) for pod in cache.present()] == [("jo-2", 1)]
    assert (feed.healthy, caplog.text) == (True, "")


async def test_updates_are_seen_after_etcd_is_restored_to_a_lower_revision(api, cache):
    api.send("MODIFIED", raw_pod(version=1000))
    await eventually(lambda: cache.get(UID).version == 1000)
    expire(api)
    await eventually(lambda: len(api.streams) == 2)
    api.send("MODIFIED", api.put_pod(terminated(137, "OOMKilled")))
    await eventually(lambda: cache.get(UID).main.exit_code == 137)


async def test_a_pod_that_a_list_lacks_is_not_gone_until_a_read_says_so(api, cache):
    api.remove_pod()
    api.refuse = lambda method, where: DOWN if where != EVERYWHERE else None
    expire(api)
    await eventually(lambda: api.calls.count(("GET", path("pods", "team"))) > 3)
    assert not cache.get(UID).gone
    api.refuse = lambda method, where: None
    await eventually(lambda: cache.get(UID).gone)


async def test_closing_ends_a_read_that_is_being_retried(api, feed, cache):
    api.remove_pod()
    api.refuse = lambda method, where: DOWN if where != EVERYWHERE else None
    expire(api)
    await eventually(lambda: ("GET", path("pods", "team")) in api.calls)
    feed.close()
    calls = len(api.calls)
    await asyncio.sleep(0.02)
    assert len(api.calls) == calls


@pytest.mark.parametrize("failing", [("GET", "WATCH"), ("WATCH",)])
async def test_an_outage_kills_no_kernel_and_is_logged_once(api, feed, cache, caplog, monkeypatch, failing):
    monkeypatch.setattr(watch, "SHORTEST_STREAM", 60)
    api.refuse = lambda method, where: DOWN if method in failing else None
    api.close()
    await eventually(lambda: len(api.calls) > 5)
    assert (feed.healthy, len(cache.present()), len(caplog.records)) == (False, 1, 1)

    def recover_at_a_list(method, where):
        """A stream that is already opening would miss the change, since the fake replays nothing."""
        if method == "WATCH":
            return DOWN
        monkeypatch.setattr(watch, "SHORTEST_STREAM", 0)
        api.refuse = lambda method, where: None
        return None

    api.put_pod(terminated(137, "OOMKilled"))
    api.refuse = recover_at_a_list
    await eventually(lambda: feed.healthy and cache.get(UID).main.exit_code == 137)


async def test_a_stream_that_closes_at_once_is_a_failure_and_not_a_busy_loop(api, feed, monkeypatch, caplog):
    monkeypatch.setattr(watch, "SHORTEST_STREAM", 60)
    api.stream = lambda *_, **__: iter(())
    join(feed, api)
    await eventually(lambda: not feed.healthy)
    assert "closed at once" in caplog.text


async def test_an_unreadable_list_or_event_is_retried(api, feed):
    api.put_pod()
    real, api._list = api._list, lambda *_: {"status": "a proxy's page"}
    cache = join(feed, api)
    await eventually(lambda: not feed.healthy)
    api._list = real
    await eventually(lambda: api.streams)
    api.streams[-1][2].put({"status": "a proxy's page"})
    await eventually(lambda: len(api.streams) == 2)
    assert cache.present()


async def test_one_kernels_error_does_not_stop_the_watch(api, feed, caplog):
    api.put_pod()
    api.put_pod(name="sam-1", kernel_id="k2")
    join(feed, api, on_change=lambda: 1 / 0)
    other = join(feed, api, "k2")
    await eventually(lambda: api.streams and other.present())
    assert "ZeroDivisionError" in caplog.text


async def test_without_cluster_rights_each_namespace_is_watched_while_it_has_kernels(api, feed):
    api.refuse = lambda method, where: FORBIDDEN if where == EVERYWHERE else None
    first, second = join(feed, api), join(feed, api, "k2")
    await eventually(lambda: api.streams)
    feed.remove(first)
    api.send("ADDED", raw_pod(kernel_id="k2"))
    await eventually(second.present)
    join(feed, api, "k3", "other")
    await eventually(lambda: len(api.streams) == 2)
    assert [where for where, *_ in api.streams] == [path("pods", "team"), path("pods", "other")]
    assert (feed.healthy, api.calls.count(("GET", EVERYWHERE))) == (True, 1)

    tasks = len(asyncio.all_tasks())
    feed.remove(second)
    await eventually(lambda: len(asyncio.all_tasks()) == tasks - 1)


@pytest.mark.parametrize(("refusals", "watched"), [(3, EVERYWHERE), (retries.MAX_REFUSALS, path("pods", "team"))])
async def test_a_restarting_servers_403s_are_not_taken_for_lost_rights(api, cache, refusals, watched):
    errors = iter([FORBIDDEN] * refusals)
    api.refuse = lambda method, where: next(errors, None)
    expire(api)
    await eventually(lambda: len(api.streams) == 2)
    assert api.streams[-1][0] == watched


@pytest.mark.looptime
@pytest.mark.logs_unexpected_error("watching")
async def test_a_watch_takes_its_time_from_the_loop_and_outlives_a_bug(api, caplog):
    opened = []

    async def events(where, query, silence):
        opened.append(asyncio.get_running_loop().time())
        if len(opened) == 1:
            raise ZeroDivisionError
        yield {"type": "ADDED", "object": raw_pod()}
        await asyncio.sleep(int(query["timeoutSeconds"]))

    api.events = events
    feed = PodReflector(api, logging.getLogger("gateway"))
    pods = join(feed, api)
    await asyncio.sleep(1)
    assert not feed.healthy
    await asyncio.sleep(60)
    feed.close()
    assert (feed.healthy, len(pods.present())) == (True, 1)
    assert opened == pytest.approx([0, 0.15, 30.15, 60.15])
    assert "eg-proxies met an unexpected error" in caplog.text
