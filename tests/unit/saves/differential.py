"""Runs a notebook in a kernel that sleeps and in one that does not, and says how the two differ.

The cases are in `cases/*.txt`. What comes before a file's first case is run at the top of each of them. These lines
are markers, and all others are code:

    # preload: a, b.c   Modules that are imported before the kernels are forked, to save time.
    ## a title          Begins a case.
    # cell              Begins another cell. A cell shows the value of each expression at its top level.
    # raises            Begins a cell that must end with an error.
    # sleep             One of the two kernels sleeps here. All that is shown from the first sleep on is compared.
    # named: x (a sock  The case does not come back true, and a line of what the user is told begins like this.
    # fresh             Nothing is preloaded for this case, so the wake must import whatever it needs.
    # every Python      It relies on what differs between versions, so it runs on the oldest and the newest too.

Files are no part of these saves. A kernel finds its working folder and `$TMPDIR` as the one before it left them.
"""

import asyncio
import os
import re
import shutil
import signal
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from eglab.paths import SCIENCE

from .shells import Shell

SLEEP = "sleep"

_MARKER = re.compile(r"^# (cell$|raises$|sleep$|fresh$|every Python$|named: |preload: )(.*)\n?", re.MULTILINE)


@dataclass
class Case:
    title: str
    steps: list = field(default_factory=list)  # each is a kind, which is a marker's name, and its code
    named: list = field(default_factory=list)
    preload: tuple = ()
    is_for_every_python: bool = False


def parse(text, prefix=""):
    top, *titles_and_bodies = re.split(r"^## (.*)\n", text, flags=re.MULTILINE)
    titles, bodies = titles_and_bodies[::2], titles_and_bodies[1::2]
    return [_case(prefix + title, f"{top}\n# cell\n{body}") for title, body in zip(titles, bodies, strict=True)]


def _case(title, text):
    first, *rest = _MARKER.split(text)
    case = Case(title, [["cell", first]])
    for marker, argument, code in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if marker == "every Python":
            case.is_for_every_python = True
        elif marker == "named: ":
            case.named.append(argument)
        elif marker in ("preload: ", "fresh"):
            case.preload = tuple(argument.replace(",", " ").split())
        else:
            case.steps += [[SLEEP, ""], ["cell", ""]] if marker == SLEEP else [[marker, ""]]
        case.steps[-1][1] += code
    case.steps = [(kind, code) for kind, code in case.steps if kind == SLEEP or code.strip()]
    return case


def all_cases():
    files = sorted(Path(__file__).with_name("cases").glob("*.txt"))
    return [case for file in files for case in parse(file.read_text(), f"{file.stem}: ")]


class Kernels:
    """Forks kernels from two processes, so that one that wakes has other addresses and hashes than one that slept."""

    def __init__(self, folder, python=SCIENCE):
        self._folder = folder
        self._python = python / "bin/python"
        self._preload = None
        self._parents = []

    async def close(self):
        for parent in self._parents:
            parent.kill()
            await parent.wait()
        self._parents.clear()

    async def prepare(self, preload):
        """Empty the kernels' folders, and have those modules imported."""
        for name in ("work", "tmp", "saves"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
            (self._folder / name).mkdir()
        if preload != self._preload:
            await self.close()
            self._preload, self._parents = preload, [await self._start(preload, seed) for seed in "12"]

    async def _start(self, preload, hash_seed):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "PYTHONHASHSEED": hash_seed,
            "IPYTHONDIR": str(self._folder / ".ipython"),
            "TMPDIR": str(self._folder / "tmp"),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # as ipykernel sets it
            "OPENBLAS_NUM_THREADS": "1",
        }
        script, pipe = Path(__file__).with_name("kernel_forks.py"), asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(
            self._python, "-s", script, *preload, stdin=pipe, stdout=pipe, cwd=self._folder, env=env, limit=2**26
        )

    @asynccontextmanager
    async def kernel(self, number):
        """Yield the kernel that follows that many sleeps. It is killed at the end, as a pod's is."""
        parent = self._parents[number % 2]
        parent.stdin.write(b"\n")
        pid = int(await parent.stdout.readline())
        made = Shell(parent, self._folder)
        try:
            yield made
        finally:
            made.serving.cancel()
            await asyncio.wait([made.serving])
            if not made.has_died:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                while (await parent.stdout.readline()).strip():
                    pass


@dataclass
class Run:
    shown: list = field(default_factory=list)  # from the first sleep on
    wrong: list = field(default_factory=list)  # the cells that failed and should not have, or the reverse
    left_out: list = field(default_factory=list)
    remarks: list = field(default_factory=list)
    foretold: list = field(default_factory=list)  # what `%kernel` said would be left out


async def _run(kernels, case, sleeps):
    await kernels.prepare(case.preload)
    run, steps, save, number = Run(), list(case.steps), None, 0
    is_compared = False
    while steps or save:
        async with kernels.kernel(number) as kernel:
            if save:
                told, save = await kernel.restore(save), None
                assert not told.failure, told.failure
                run.left_out += told.left_out
                run.remarks += told.remarks
            while steps and not save:
                kind, code = steps.pop(0)
                if kind != SLEEP:
                    reply = await kernel.connection.ask("shell", "execute_request", {"code": code})
                    if (reply.field("status") == "ok") == (kind == "raises"):
                        run.wrong.append(f"{reply.field('error')} in:\n{code}")
                    run.shown += [_in_words(*each) for each in reply.content.get("shown", ()) if is_compared]
                elif (is_compared := True) and sleeps:
                    run.foretold += (await kernel.trial()).left_out
                    save, saved = await kernel.save()
                    assert save, saved
                    run.remarks += saved.ended
        number += 1
    return run


def _in_words(kind, content):
    """An address or a display's random id is no part of a value."""
    return re.sub(r"0x[0-9a-f]{6,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "...", f"{kind}: {content}")


async def faults(kernels, case):
    """List what is wrong. It is empty if the case comes back true, or is named just as it says."""
    awake = await _run(kernels, case, sleeps=False)
    if awake.wrong or not awake.shown:
        return [f"The case is broken, even with no sleep: {each}" for each in awake.wrong or ["it shows nothing"]]
    slept = await _run(kernels, case, sleeps=True)
    losses = [f"{name} ({why})" for name, why in slept.left_out]
    told = losses + slept.remarks
    found = [f"Not expected to be named: {line}" for line in losses if not line.startswith(tuple(case.named))]
    found += [f"Not named: {text}, in {told}" for text in case.named if not any(x.startswith(text) for x in told)]
    if dict(slept.foretold).keys() != dict(slept.left_out).keys():
        found.append(f"%kernel named {slept.foretold}, and the wake {slept.left_out}")
    if not case.named and awake.shown != slept.shown:
        pairs = zip([*awake.shown, "nothing"], [*slept.shown, "nothing"], strict=False)
        found += [f"Awake it shows {one[:500]}\n  and after a sleep {two[:500]}" for one, two in pairs if one != two]
    return found
