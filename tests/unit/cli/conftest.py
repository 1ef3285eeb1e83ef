import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Canned(BaseHTTPRequestHandler):
    """A GET gets the server's `body`. A POST gets what `posts` has for the kernel, or else a success."""

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        self.reply(self.server.status, self.server.body)

    def do_POST(self):
        self.server.posted.append(self.path)
        self.reply(*self.server.posts.get(self.path.split("/")[-2], (200, {"detail": "Done."})))

    def reply(self, status, body):
        self.send_response(status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Canned) as server:
        server.status, server.body, server.asked, server.posts, server.posted = 200, [], [], {}, []
        server.headers = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
