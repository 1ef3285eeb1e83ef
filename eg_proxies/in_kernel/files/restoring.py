"""Restores the files' part of a save into the running kernel."""

from __future__ import annotations

import os
from typing import Any

from eg_proxies.in_kernel.files.disk import disk_of
from eg_proxies.in_kernel.files.imports import refresh_imports
from eg_proxies.in_kernel.files.unpacking import Unpacker
from eg_proxies.in_kernel.parts import FrameReader
from eg_proxies.in_kernel.reasons import Losses


def restore_files(header: dict[str, Any], reader: FrameReader, image: str, losses: Losses, is_late: bool) -> Unpacker:
    """`image` is the id of the new pod's, or empty."""
    is_same_image = bool(image) and header["image"] == image
    files = Unpacker(disk_of(os.getpid()), losses, is_same_image=is_same_image, is_late=is_late)
    files.unpack(reader)
    refresh_imports(files.written, files.removed, None if is_late else losses)
    return files
