"""The gateway, with a log that sends it SIGTERM in the middle of writing the first line that holds `sigterm-now`."""

import io
import signal
import sys

from enterprise_gateway.enterprisegatewayapp import launch_instance


class InterruptedFile(io.FileIO):
    signalled = False

    def write(self, data):
        written = super().write(data)
        if b"sigterm-now" in bytes(data) and not self.signalled:
            self.signalled = True
            signal.raise_signal(signal.SIGTERM)
        return written


sys.stderr = io.TextIOWrapper(io.BufferedWriter(InterruptedFile(2, "w", closefd=False)), line_buffering=True)
launch_instance()
