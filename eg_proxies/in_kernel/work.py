"""Tells whether anything in the kernel's container is at work, from two readings of the counters in /proc.

It runs as a job of the keeper, so it serves any language, and works while the kernel holds its interpreter's lock.
The counters are cumulative. So nothing between two readings is missed, not even a process that has come and gone.

A thread that polls and a job that computes in bursts may use the same share of a core. They differ in how much they do
each time that they wake. So each wake has an allowance, and only what a thread computes beyond that counts as work.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from eg_proxies.in_kernel import proc

KEEPER = "eg-proxies-keeper"  # in the command line of our own process, whose descendants are ours too
WAKE_ALLOWANCE = 0.002  # seconds
WORK_SHARE = 0.003  # of a core, beyond the allowances. An idle Spark driver has a fifth of that.
BUSY_SHARE = 0.2  # of a core, which is work however often it wakes
LEAST_CPU = 0.05  # seconds. The counters move in steps of 0.01.
DATA_RATE, LEAST_DATA = 100_000, 500_000  # bytes a second, and bytes
MAX_COUNTERS = 300  # of each kind in a reading, which keeps the largest
MAX_WORDS, MAX_COMMAND = 3, 50

_TICK = proc.TICK / proc.SECOND
_PLAIN_WORD = re.compile(r"-m|[\w./][\w./+-]*")


class Process(NamedTuple):
    pid: int
    parent: int
    started: int  # in ticks since the boot
    cpu: int  # ticks, with those of its threads and children that have ended
    words: list[str]  # of its command line

    @property
    def name(self) -> str:
        """Its command, up to the first word that could hold a password. Notebooks and operators are shown it."""
        program, *arguments = self.words[:MAX_WORDS]
        shown = [Path(program.partition(" ")[0]).name]
        for word in arguments:
            if not _PLAIN_WORD.fullmatch(word):
                break
            shown.append(Path(word).name)
        return f"process {' '.join(shown)[:MAX_COMMAND]}"


def processes() -> list[Process]:
    """The container's living processes, without ours. A pod's other containers may show in the same /proc."""
    group, found = _read("self/cgroup"), {}
    for pid in proc.numbers_in():
        with suppress(OSError):
            stat, words = proc.Stat(pid), _read(f"{pid}/cmdline").split("\0")
            if _read(f"{pid}/cgroup") == group:
                cpu = stat.cpu + stat.cpu_of_ended_children
                found[pid] = Process(pid, stat.parent, stat.started, cpu, words if stat.state != "Z" else [""])
    return [each for each in found.values() if not any(KEEPER in one.words for one in lineage(each, found))]


def lineage(process: Process, by_pid: dict[int, Process]) -> Iterator[Process]:
    """That process, and then its ancestors."""
    for _ in by_pid:  # numbers that are used again in the middle of a reading could make a circle
        yield process
        if process.parent not in by_pid:
            return
        process = by_pid[process.parent]


def main(before: str) -> dict[str, str]:
    """Return the counters, for the next call's `before`, and a clause that says what has worked since those."""
    found = processes()
    now = _reading(found)
    work = _work(json.loads(before), now, {each.pid: each for each in found}) if before else ""
    return {"counters": json.dumps(now, separators=(",", ":")), "work": work}


def _reading(found: list[Process]) -> dict[str, Any]:
    threads, moved = {}, {}
    for each in found:
        for thread in proc.numbers_in(f"{each.pid}/task"):
            with suppress(OSError):
                if (stat := proc.Stat(path := f"{each.pid}/task/{thread}")).cpu:
                    wakes = _field(f"{path}/status", "voluntary_ctxt_switches")  # 0 if it has just ended
                    threads[f"{each.pid} {thread} {stat.started}"] = [stat.cpu, wakes]
        moved[str(each.pid)] = _field(f"{each.pid}/io", "rchar", "wchar")
    return {
        "time": time.monotonic(),
        "cpu": sum(each.cpu for each in found),
        "threads": dict(sorted(threads.items(), key=lambda item: item[1])[-MAX_COUNTERS:]),
        "moved": sum(moved.values()),
        "movers": dict(Counter(moved).most_common(MAX_COUNTERS)),
        "network": _network_bytes(),
    }


def _work(before: dict[str, Any], now: dict[str, Any], by_pid: dict[int, Process]) -> str:
    seconds, cpu = now["time"] - before["time"], (now["cpu"] - before["cpu"]) * _TICK
    used: Counter[int] = Counter()
    living = allowed = 0.0
    for key, (ticks, wakes) in now["threads"].items():
        ticks_before, wakes_before = before["threads"].get(key, (0, 0))
        used[int(key.split()[0])] += ticks - ticks_before
        living += (spent := (ticks - ticks_before) * _TICK)
        allowed += min(spent, max(wakes - wakes_before, 0) * WAKE_ALLOWANCE)
    cpu = max(cpu, living)  # a child that nobody waits for takes its count with it
    if cpu - allowed >= max(LEAST_CPU, WORK_SHARE * seconds) or cpu >= max(LEAST_CPU, BUSY_SHARE * seconds):
        return f"{_who(used if 2 * living >= cpu else Counter(), by_pid)} was computing"
    enough = max(LEAST_DATA, DATA_RATE * seconds)
    if now["moved"] - before["moved"] >= enough:
        moved = Counter({int(pid): count - before["movers"].get(pid, 0) for pid, count in now["movers"].items()})
        return f"{_who(moved, by_pid)} was moving data"
    return "a background job was moving data" if now["network"] - before["network"] >= enough else ""


def _who(amounts: Counter[int], by_pid: dict[int, Process]) -> str:
    process = by_pid[amounts.most_common(1)[0][0]] if amounts else None
    if not (process and process.words[0]):
        return "a background job"
    is_kernel = str(process.pid) == sys.argv[-1]  # as the keeper tells each of its jobs
    is_fork = process.parent in by_pid and by_pid[process.parent].words == process.words
    return "a thread of the kernel" if is_kernel else "a forked process" if is_fork else process.name


def _network_bytes() -> int:
    """What sockets have moved, which no process's own counters include. The pod's own traffic does not count."""
    with suppress(ValueError, IndexError):
        rows = (line.replace(":", " ").split() for line in _read("net/dev").splitlines()[2:])
        return sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo")
    return 0


def _field(path: str, *names: str) -> int:
    """The sum of those fields. A sandbox's /proc may lack them."""
    return sum(map(int, re.findall(rf"^(?:{'|'.join(names)}):\s*(\d+)", _read(path), re.MULTILINE)))


def _read(path: str) -> str:
    return proc.read(path).decode(errors="replace")
