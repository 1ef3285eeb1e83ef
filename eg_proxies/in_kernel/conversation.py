"""The steps of a save that are the same for every language. It needs no IPython."""

from __future__ import annotations

import time
from itertools import accumulate
from typing import Any, Callable, Iterable

from eg_proxies.in_kernel import frames
from eg_proxies.in_kernel.frames import KILL_WAIT, Channel, encode
from eg_proxies.in_kernel.reasons import Losses, NotWhole, why_not_saved

PART_OVERHEAD = 96  # bytes for a part's frames


def save_and_report(channel: Channel, losses: Losses, is_trial: bool, save: Callable[[], dict[str, Any]]) -> None:
    """`save` returns what was kept. Once that is stored, this waits for the kernel to be killed."""
    try:
        try:
            kept = save()
        except MemoryError as error:  # between two values. A higher limit may mend that too.
            losses.add(["the variables"], why_not_saved(error, None, None), error)
            raise
    except NotWhole:
        channel.send(encode(frames.REPORT, {"count": 0, "size": 0, **losses.summary()}))
        return
    channel.send(encode(frames.REPORT, {**kept, **losses.summary()}))
    # A cell that ran between the save and the end of the pod would be lost without a word.
    if not is_trial and channel.read_json()[0] == frames.KEEP_WAITING:
        time.sleep(KILL_WAIT)


def kept_for_variables(sizes: Iterable[int], room: int) -> int:
    """If not everything fits, the smallest variables get up to half of the room before the files get any."""
    return max((total for total in accumulate(sorted(sizes)) if total <= room // 2), default=0)
