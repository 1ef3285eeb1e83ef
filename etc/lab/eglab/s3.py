"""A real S3 server, SeaweedFS, with one bucket that needs a key."""

import json
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from obstore.exceptions import BaseError
from obstore.store import S3Store

from .paths import SEAWEEDFS, STATE
from .ports import free_port
from .waiting import until

BUCKET, KEY, SECRET = "saves", "lab", "lab-secret"
_PARTS = ("master", "volume", "filer", "s3")


class S3:
    """`env` is what a gateway needs in order to use it."""

    def __init__(self, process: "subprocess.Popen[bytes]", port: int) -> None:
        self._process = process
        url = f"http://127.0.0.1:{port}"
        self.env = {
            "EG_PROXIES_SAVE_LOCATION": f"s3://{BUCKET}/gateway",
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.bucket = S3Store(
            BUCKET,
            endpoint=url,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def names(self) -> list[str]:
        return [item["path"] for item in self.bucket.list().collect()]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """It takes connections, and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@contextmanager
def s3_server() -> Iterator[S3]:
    ports = {f"{part}.port{kind}": free_port() for part in _PARTS for kind in ("", ".grpc")}
    with tempfile.TemporaryDirectory(prefix="s3-", dir=STATE) as folder:
        account = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [account]}))
        command = [
            *(str(SEAWEEDFS / "bin/weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-master.peers=none", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                server = S3(process, ports["s3.port"])
                until(lambda: _is_ready(server, ports), 120, "the S3 server", every=0.3)
                yield server
            finally:
                process.kill()


def _is_ready(server: S3, ports: dict[str, int]) -> bool:
    """A bucket is a folder of the filer's."""
    with suppress(requests.RequestException, BaseError, FileNotFoundError), requests.Session() as session:
        session.trust_env = False
        session.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}/", timeout=5)
        # An upload makes it grow its volumes, 15 s after its start. Until then it holds most parts, but not all.
        server.bucket.put("ready", bytes(15 * 2**20), chunk_size=5 * 2**20)
        server.bucket.delete("ready")
        topology = session.get(f"http://127.0.0.1:{ports['master.port']}/dir/status", timeout=5).json()["Topology"]
        return any(len(layout["writables"] or ()) > 1 for layout in topology["Layouts"] or ())
    return False
