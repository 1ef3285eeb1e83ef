import asyncio
import signal
import threading

import pytest

from eg_proxies.gateway.sigterm import handle_sigterm_on_loop


class App:
    def __init__(self):
        self.stopped = asyncio.Event()

    def stop(self, number, frame):
        self.stopped.set()


@pytest.fixture
async def app():
    app = App()
    before = signal.signal(signal.SIGTERM, app.stop)
    yield app
    asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


async def test_the_handler_runs_after_the_code_that_the_signal_interrupted(app):
    handle_sigterm_on_loop(app)
    signal.raise_signal(signal.SIGTERM)
    assert not app.stopped.is_set()
    await asyncio.wait_for(app.stopped.wait(), 30)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python reports the full socket
async def test_the_signal_is_not_lost_in_a_burst_of_calls_from_threads(app):
    handle_sigterm_on_loop(app)
    for _ in range(10_000):
        asyncio.get_running_loop().call_soon_threadsafe(int)
    signal.raise_signal(signal.SIGTERM)
    await asyncio.wait_for(app.stopped.wait(), 30)


async def test_a_signal_that_reaches_another_thread_wakes_an_idle_loop(app):
    handle_sigterm_on_loop(app)
    gave_up = asyncio.ensure_future(asyncio.sleep(30))
    threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
    await app.stopped.wait()
    await asyncio.sleep(0)
    assert gave_up.cancel()


async def test_another_programs_handler_is_left_alone(app):
    handle_sigterm_on_loop(App())
    assert signal.getsignal(signal.SIGTERM) == app.stop
