"""A job of the keeper's, which reports what a save of only the files would keep. It reads none, and pauses nothing."""

from __future__ import annotations

import sys
from typing import Any

from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.saving import SavedFiles
from eg_proxies.in_kernel.reasons import Losses
from eg_proxies.in_kernel.watchdog import Watchdog


def main(seconds: float, image: str, room: int, why_full: str) -> dict[str, Any]:
    losses = Losses()
    files = SavedFiles(disk_of(int(sys.argv[-1])), image, Watchdog(seconds, seconds, 0, lambda: False), losses)
    files.fit(room, why_full)
    return {"count": 0, "size": 0, "files": files.report(), **losses.summary()}
