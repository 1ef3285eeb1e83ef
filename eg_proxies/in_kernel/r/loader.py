"""The program that R starts. It prints the paths of two pipes, and leaves a child that runs what R writes to one.

R can open neither a pair of pipes nor a local socket by itself, but it can open another process's pipe as a file.
"""

import json
import os
import sys

if __name__ == "__main__":
    os.closerange(3, 2**16)  # the notebook's files
    (requests, to_helper), (from_helper, commands) = os.pipe(), os.pipe()
    if helper := os.fork():
        os.write(1, f"/proc/{helper}/fd/{to_helper}\n/proc/{helper}/fd/{from_helper}\n".encode())
        os._exit(0)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(requests, 0)
    sys.argv.append(str(commands))
    program = json.loads(sys.stdin.buffer.readline())
    os.write(commands, b"\0")  # R says no more until then, so nothing is left in the buffer
    exec(program, {})
