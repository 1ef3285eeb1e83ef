"""An image registry on the node's loopback, which can be slow, and can want a password."""

import base64
import hashlib
import io
import json
import re
import subprocess
import tarfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import images
from .kube import Json
from .ports import free_port

_OCI = "application/vnd.oci.image."
_STEPS = 64


class Registry(ThreadingHTTPServer):
    """Any image under `host` that `image` did not name does not exist."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.host = f"localhost:{self.server_port}"
        self.hurry = threading.Event()  # set it to let every pull finish at once
        self.fail_with: int | None = None  # an HTTP status for every request
        self.password = ""  # of the user `lab`
        self.blobs: dict[str, tuple[bytes, float]] = {}
        self.manifests: dict[str, str] = {}
        with tarfile.open(images.archive("kernel-py")) as tar:
            layer, config = tar.extractfile("layer.tar"), tar.extractfile("config.json")
            assert layer and config
            self._base, self._config = self._store("layer.v1.tar", layer.read()), json.load(config)

    def image(self, seconds: float, name: str | None = None) -> str:
        """Publish the Python kernel image plus a new layer that takes `seconds` to download."""
        name = name or f"slow-{uuid.uuid4().hex[:8]}"
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as tar:
            tar.addfile(tarfile.TarInfo(uuid.uuid4().hex))
        layers = [self._base, self._store("layer.v1.tar", layer.getvalue(), seconds)]
        return self._publish(name, self._config, layers)

    def copy(self, image: str) -> str:
        """Publish an image that the node holds. The node must still ask this registry for it under its new name."""
        exported = subprocess.check_output(["ctr", "images", "export", "-", image])
        with tarfile.open(fileobj=io.BytesIO(exported)) as tar:
            files = {each.name: file.read() for each in tar if (file := tar.extractfile(each))}
        [manifest] = json.loads(files["manifest.json"])
        layers = [self._store("layer.v1.tar", files[layer]) for layer in manifest["Layers"]]
        return self._publish(f"copy-{uuid.uuid4().hex[:8]}", json.loads(files[manifest["Config"]]), layers)

    def _publish(self, name: str, config: Json, layers: list[Json]) -> str:
        config = config | {"rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]}}
        manifest = {"schemaVersion": 2, "config": self._store("config.v1+json", json.dumps(config).encode())}
        stored = self._store("manifest.v1+json", json.dumps(manifest | {"layers": layers}).encode())
        self.manifests[name] = stored["digest"]
        return f"{self.host}/{name}:1"

    def pull_secret(self, name: str, namespace: str) -> Json:
        """The manifest of one that holds the present password."""
        logins = {"auths": {self.host: {"username": "lab", "password": self.password}}}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": namespace},
            "type": "kubernetes.io/dockerconfigjson",
            "data": {".dockerconfigjson": base64.b64encode(json.dumps(logins).encode()).decode()},
        }

    def _store(self, kind: str, content: bytes, seconds: float = 0) -> Json:
        digest = "sha256:" + hashlib.sha256(content).hexdigest()
        self.blobs[digest] = content, seconds
        return {"mediaType": _OCI + kind, "digest": digest, "size": len(content)}


class _Handler(BaseHTTPRequestHandler):
    server: Registry

    def do_HEAD(self) -> tuple[bytes, float] | None:
        login = "Basic " + base64.b64encode(f"lab:{self.server.password}".encode()).decode()
        if self.server.password and self.headers["Authorization"] != login:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="lab"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None
        tagged = re.fullmatch(r"/v2/(.+)/manifests/1", self.path)
        digest = self.server.manifests.get(tagged[1], "") if tagged else self.path.rpartition("/")[2]
        if self.server.fail_with or digest not in self.server.blobs:
            self.send_error(self.server.fail_with or 404)
            return None
        is_manifest = "/manifests/" in self.path
        self.send_response(200)
        self.send_header("Content-Type", _OCI + "manifest.v1+json" if is_manifest else "application/octet-stream")
        self.send_header("Docker-Content-Digest", digest)
        self.send_header("Content-Length", str(len(self.server.blobs[digest][0])))
        self.end_headers()
        return self.server.blobs[digest]

    def do_GET(self) -> None:
        if blob := self.do_HEAD():
            content, seconds = blob
            step = len(content) // _STEPS + 1
            with suppress(ConnectionError):
                for start in range(0, len(content), step):
                    self.server.hurry.wait(seconds / _STEPS)
                    self.wfile.write(content[start : start + step])

    def log_message(self, format: str, *args: object) -> None:
        """Keep the output of tests and benchmarks clean."""


@contextmanager
def slow_registry() -> Iterator[Registry]:
    with Registry() as registry:
        threading.Thread(target=registry.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield registry
        finally:
            # The kubelet pulls one image at a time, so a pull left running would hold up the next user.
            registry.hurry.set()
            registry.shutdown()
