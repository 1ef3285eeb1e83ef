"""The pod's preStop hook. It tells the gateway that the pod is being stopped.

When a node shuts down, as a spot node does, the API server hears nothing until the pod's containers have ended.
So this sends the kernel a request with a known id. The kernel repeats that id in a status, which every gateway reads.
"""

import hmac
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import zmq

STOPPING_ID = "eg-proxies-probe-pod-is-stopping"
KEEPER = b"eg-proxies-keeper"  # this file runs by itself, so it cannot import that name
NOTHING_TO_SAVE = 3  # the exit status in a pod that is still starting, which no gateway would let go


def _has_keeper() -> bool:
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if KEEPER in file.read_bytes().split(b"\0"):
                return True
    return False


def main() -> None:
    if not _has_keeper():
        time.sleep(0.5)  # in which the kernel replaces one that was killed
        if not _has_keeper():
            sys.exit(NOTHING_TO_SAVE)
    # R has its file in a folder of its own, and IRkernel sends no status for a request on the control channel.
    folder, port = ("Rtmp*/", "shell_port") if os.environ["KERNEL_LANGUAGE"].lower() == "r" else ("", "control_port")
    files = Path(tempfile.gettempdir()).glob(f"{folder}kernel-{os.environ['KERNEL_ID']}_*.json")
    file = max(files, key=os.path.getmtime)
    address = json.loads(file.read_bytes())
    header = {"msg_id": STOPPING_ID, "msg_type": "kernel_info_request", "session": "", "version": "5.3"}
    parts = [json.dumps(header).encode(), b"{}", b"{}", b"{}"]
    signature = hmac.new(address["key"].encode(), b"".join(parts), "sha256").hexdigest().encode()
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 1000
        socket.connect(f"tcp://127.0.0.1:{address[port]}")
        socket.send_multipart([b"<IDS|MSG>", signature, *parts])


if __name__ == "__main__":
    main()
