"""A stand-in for the Hugging Face Hub on loopback, with the two routes that a download uses."""

import hashlib
import json
import math
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.tokens, self.requests = {}, {}, []
        self.is_down = False
        self.limited_seconds, self.limited_until = 0, 0.0
        """With the first, the next request begins a spell of status 429."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, model, files, token=None):
        """Make these files the model's `main`, and return their commit. With `token`, the model is gated."""
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.models.setdefault(model, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        self.tokens[model] = token
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        found = info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        model, revision, name = found.groups() if found else (None,) * 3
        if hub.is_down:
            return self.answer(503)
        if hub.limited_seconds:
            hub.limited_seconds, hub.limited_until = 0, time.monotonic() + hub.limited_seconds
        if (left := hub.limited_until - time.monotonic()) > 0:
            return self.answer(429, more={"RateLimit": f'"api";r=0;t={math.ceil(left)}'})
        if model not in hub.models:
            return self.answer(401, code="RepoNotFound")
        if (revision := revision or "main") not in hub.models[model]:
            return self.answer(404, code="RevisionNotFound")
        commit, files = hub.models[model][revision]
        if info:
            listing = {"id": model, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, json.dumps(listing).encode())
        if hub.tokens[model] and self.headers["Authorization"] != f"Bearer {hub.tokens[model]}":
            return self.answer(401, code="GatedRepo")
        return self.answer(200, files[name], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", commit="", more=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (headers | {"X-Error-Code": code, "X-Repo-Commit": commit} | (more or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass
