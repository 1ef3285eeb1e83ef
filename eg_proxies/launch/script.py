"""A kernelspec's own launch script."""

import asyncio
import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT

from eg_proxies.config.variables import quotable
from eg_proxies.launch.failures import rejected
from eg_proxies.model.errors import Failure, Refusal
from eg_proxies.model.tasks import is_set_within

OUTPUT_KEPT = 16_384
# How the Python and the Java clients of Kubernetes print the API server's refusal.
_PYTHON_REFUSAL = re.compile(r'"message":\s*"((?:[^"\\]|\\.)*)".*?"code":\s*(4\d\d)')
# For any 403, Java's first blames the gateway's own service account.
_JAVA_REFUSAL = re.compile(
    r"Message: (?:Forbidden!.*? revoked\. (.*)\.$|(.*?)\. Received status: .*?code=(4\d\d))", re.M
)


class Script(asyncio.SubprocessProtocol):
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._command = command
        self._env = env
        self._output = b""
        self._transport: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._silent = asyncio.Event()

    @property
    def running(self) -> bool:
        return self._transport is not None and not self._exited.is_set()

    async def run(self) -> None:
        """Run it, and raise a Refusal unless it succeeds. If this is cancelled, the script runs on until `kill`."""
        try:
            self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                *self._command,
                env=self._env,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise Refusal(
                f"Launch script {self._command[0]} cannot be run: {error.strerror}.", 500, Failure.SCRIPT
            ) from None
        await self._exited.wait()
        if code := self._transport.get_returncode():
            await is_set_within(self._silent, 0.5)  # a child may hold its output open
            raise self._failure(code)

    async def kill(self) -> None:
        if self._transport:
            if self.running:
                with suppress(ProcessLookupError):
                    os.killpg(self._transport.get_pid(), signal.SIGKILL)
                await self._exited.wait()
            self._transport.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output = (self._output + data)[-OUTPUT_KEPT:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._silent.set()

    def process_exited(self) -> None:
        self._exited.set()

    def _failure(self, code: int) -> Refusal:
        output = self._output.decode(errors="replace")
        if match := _PYTHON_REFUSAL.search(output):
            return rejected(match[1].replace('\\"', '"'), int(match[2]))
        if match := _JAVA_REFUSAL.search(output):
            return rejected(match[1] or match[2], int(match[3] or 403))
        lines = [line for line in output.splitlines() if line.strip() and not line[0].isspace()]
        # Java ends with its shutdown hooks' log lines, long after the exception.
        errors = [line for line in lines if re.match(r"Exception|Error|ERROR", line)]
        line = quotable((errors or lines or [""])[-1], self._env)
        return Refusal(f"Launch script exited with code {code}{': ' if line else '.'}{line}", 500, Failure.SCRIPT)
