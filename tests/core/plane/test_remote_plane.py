import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline import __version__
from paceline.client.transport import Transport
from paceline.errors import OutageError
from paceline.plane.interface import Ticket
from paceline.plane.remote import RemotePlane
from paceline.plane.wire import VERSION_HEADER

SLOW_ANSWER = b"   1234\n"


class Proxy(BaseHTTPRequestHandler):
    """As nginx does by default, it passes on whatever came from the API as if that were all."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header(VERSION_HEADER, __version__)
        self.end_headers()
        self.wfile.write(self.server.answer)


def test_a_slow_answer_that_is_cut_anywhere_is_an_outage_and_no_result():
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        plane = RemotePlane(Transport(f"http://127.0.0.1:{proxy.server_port}", "token", patience=0))
        ticket = Ticket.new("worker-1", "job-1", 1)
        for length in range(len(SLOW_ANSWER)):
            proxy.answer = SLOW_ANSWER[:length]
            with pytest.raises(OutageError):
                plane.size(ticket, None, "key")
        proxy.answer = SLOW_ANSWER
        assert plane.size(ticket, None, "key") == 1234
        proxy.shutdown()


class Store(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200 if self.headers["Authorization"] == "Bearer token" else 401)
        for name, value in self.server.said.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"block")


def test_a_block_that_is_cut_or_is_not_the_apis_is_an_outage():
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as api:
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        plane = RemotePlane(Transport(f"http://127.0.0.1:{api.server_port}", "token", patience=0))
        read = partial(plane.read, Ticket.new("worker-1", "job-1", 1), None, "key", 0, 5)
        for api.said in ({"Content-Length": 5}, {"Content-Length": 6, VERSION_HEADER: __version__}):
            with pytest.raises(OutageError):
                read()
        api.said = {"Content-Length": 5, VERSION_HEADER: __version__}
        assert read() == b"block"
        api.shutdown()
