"""A receiver of notifications on loopback, which can be down."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness.processes import free_port


class Webhook:
    def __init__(self):
        self.port = free_port()
        self.url = f"json://127.0.0.1:{self.port}/hook"
        self.received = []

    @contextmanager
    def up(self, status=200):
        received = self.received

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                received.extend([body] if status == 200 else [])
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", self.port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
