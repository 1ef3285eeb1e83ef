"""An event loop whose clock jumps to the next timer, so that an hour takes no longer than the work in it."""

import asyncio

EPOCH = 1_735_787_045.0  # 2025-01-02T03:04:05Z


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._turns = 0
        self._clock_resolution = 1e-6
        self._selector = self

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "Nothing is left that could ever happen"
        self._turns = 0 if timeout else self._turns + 1
        assert self._turns < 20_000, f"The loop spins, and no time passes: {list(self._ready)}"
        self._now += timeout
        return []

    async def run_in_executor(self, executor, call, *arguments):
        return call(*arguments)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def now():
    return EPOCH + asyncio.get_running_loop().time()


def later(seconds, callback, *arguments):
    return asyncio.get_running_loop().call_later(seconds, callback, *arguments)
