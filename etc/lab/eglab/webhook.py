"""A real admission webhook, on the node's loopback."""

import base64
import json
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import kube
from .ports import free_port
from .waiting import until


@contextmanager
def holding_deletes(namespace: str, seconds: float) -> Iterator[None]:
    """Each DELETE of a pod in that namespace is allowed, after that long. The kubelet's own are held too."""
    probed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            probed.set()
            time.sleep(0 if request["dryRun"] else seconds)
            with suppress(OSError):  # the API server hangs up when its own client has
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(review | {"response": {"uid": request["uid"], "allowed": True}}).encode())

        def log_message(self, *_: object) -> None:
            pass

    def is_in_force() -> bool:
        pod = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "probe", "image": "probe"}]}}
        kube.request("POST", kube.path("pods", None, namespace), json=pod, params={"dryRun": "All"})
        return probed.is_set()

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(kube.CERTIFICATE, kube.KEY)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        kube.create(_configuration(namespace, server.server_port))
        try:
            until(is_in_force, what="the webhook to be in force")
            yield
        finally:
            kube.delete("validatingwebhookconfigurations", namespace)
            server.shutdown()


def _configuration(namespace: str, port: int) -> kube.Json:
    def webhook(name: str, operation: str, condition: str) -> kube.Json:
        return {
            "name": f"{name}.lab.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "matchConditions": [{"name": name, "expression": condition}],
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["pods"]}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{port}/",
                "caBundle": base64.b64encode(kube.CERTIFICATE.read_bytes()).decode(),
            },
        }

    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [webhook("hold", "DELETE", "true"), webhook("probe", "CREATE", "request.dryRun")],
    }
