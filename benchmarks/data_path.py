"""Messages on their way through the gateway: a trivial cell, a flood of outputs, a large output and a large request."""

from contextlib import closing
from dataclasses import dataclass
from statistics import median

from .clients import MARK, Client, OtherUser, other_user, start
from .meters import peak_bytes, reset_peak, resident_bytes, rest
from .sites import in_turns, site
from .tables import Figures, Table, at_most, exactly, median_at_most, share_of_stock

ROUND_TRIP = "A trivial cell's round trip (ms)"
FLOOD, LARGE, REQUEST = "Flood", "Large output", "Large request"
TIME = "{}: time (s)"
MISSING = "{}: outputs that did not arrive"
WAIT = "{}: another user's longest trivial cell (s)"
MEMORY = "{}: the gateway's peak growth (MiB)"
TIME_GROWTH = "{}: time, full size ÷ a tenth"
MEMORY_GROWTH = "{}: peak growth, full size ÷ a tenth"

# Smaller figures than these are mostly noise, so a tenth counts as at least this much.
LEAST_SECONDS, LEAST_MIB = 0.05, 4
LINEAR = median_at_most(12)

REQUEST_LISTS = 2_000_000  # 8 MB of empty lists, which are among the slowest JSON to parse

# `display()` costs the kernel more for each message than a fast gateway spends on it, and would hide the difference.
# So one cell builds and signs the messages, and the measured cell only sends them. The kernel's queue is made
# unlimited, since it would otherwise drop what a slow gateway has not read, and so shorten that gateway's time.
PREPARE = """
kernel = get_ipython().kernel
socket, session = kernel.iopub_thread.socket, kernel.session
contents = ({{"data": {{"text/plain": {mark!r}.ljust({size}, "x")}}, "metadata": {{}}}} for _ in range({count}))
messages = [session.serialize(session.msg("display_data", each, {parent!r}), b"display_data") for each in contents]

def publish():
    socket.sndhwm = 0
    for message in messages:
        socket.send_multipart(message, copy={size} < 65536)
"""
PUBLISH = "kernel.iopub_thread.schedule(publish)"


def run(rounds: int = 5, cells: int = 100, outputs: int = 10_000, megabytes: int = 50) -> Table:
    targets = {ROUND_TRIP: share_of_stock(0.25)}
    for load, share in {FLOOD: 0.1, LARGE: 0.5}.items():
        targets |= {
            TIME.format(load): share_of_stock(share),
            MISSING.format(load): exactly(0),
            WAIT.format(load): at_most(0.25),
            TIME_GROWTH.format(load): LINEAR,
            MEMORY_GROWTH.format(load): LINEAR,
        }
    targets[WAIT.format(REQUEST)] = at_most(0.25)
    table = Table(f"The data path: a flood of {outputs:,} outputs, and one of {megabytes} MB (rounds: {rounds})")
    table.add_rounds(in_turns(rounds, lambda side: _round(side, cells, outputs, megabytes * 10**6)), targets)
    table.notes.append(f"In the rows that divide, a tenth counts as at least {LEAST_SECONDS} s and {LEAST_MIB} MiB.")
    return table


def _round(side: str, cells: int, outputs: int, size: int) -> Figures:
    """Each round has a new gateway, since memory that an earlier round left it would hide its growth."""
    with site(side, manager=True) as where:
        spec = where.spec()
        with closing(Client(start(where, spec, 0))) as client, other_user(start(where, spec, 1)) as other:
            rest()
            figures = {ROUND_TRIP: 1000 * median(client.run("pass").seconds for _ in range(cells))}
            meter = Meter(client, other, where.gateway.pid)
            figures |= meter.compare(FLOOD, tenth=(outputs // 10, 40), full=(outputs, 40))
            figures |= meter.compare(LARGE, tenth=(1, size // 10), full=(1, size))
            figures[WAIT.format(REQUEST)] = meter.wait_during_large_request()
        where.clear()
    return figures


@dataclass(frozen=True)
class Cost:
    seconds: float
    missing: int
    other_user: float
    peak_bytes: int


@dataclass(frozen=True)
class Meter:
    client: Client
    other_user: OtherUser
    gateway_pid: int

    def compare(self, load: str, tenth: tuple[int, int], full: tuple[int, int]) -> Figures:
        """Each size is a number of outputs, and the characters in each."""
        before = resident_bytes(self.gateway_pid)
        small, large = self._cost(*tenth), self._cost(*full)
        small_mib, large_mib = (max(0, each.peak_bytes - before) / 2**20 for each in (small, large))
        return {
            TIME.format(load): large.seconds,
            MISSING.format(load): small.missing + large.missing,
            WAIT.format(load): max(small.other_user, large.other_user),
            MEMORY.format(load): large_mib,
            TIME.format(f"{load}, a tenth"): small.seconds,
            MEMORY.format(f"{load}, a tenth"): small_mib,
            TIME_GROWTH.format(load): large.seconds / max(small.seconds, LEAST_SECONDS),
            MEMORY_GROWTH.format(load): large_mib / max(small_mib, LEAST_MIB),
        }

    def wait_during_large_request(self) -> float:
        rest()
        return self.other_user.during(lambda: self.client.run("pass", padding=[[]] * REQUEST_LISTS))[1]

    def _cost(self, count: int, size: int) -> Cost:
        header = self.client.socket.header("execute_request")
        self.client.run(PREPARE.format(mark=MARK, size=size, count=count, parent=header))
        rest()
        reset_peak(self.gateway_pid)
        answer, longest = self.other_user.during(lambda: self.client.run(PUBLISH, header))
        peak = peak_bytes(self.gateway_pid)
        messages = map(self.client.socket.decode, answer.outputs)
        whole = {each["header"]["msg_id"] for each in messages if len(each["content"]["data"]["text/plain"]) == size}
        return Cost(answer.seconds, count - len(whole), longest, peak)
