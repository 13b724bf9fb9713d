"""Serves the API from a thread, which leaves signals to the caller."""

import gc
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from paceline.errors import PacelineError

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and the URL at which this machine reaches it. Port 0 is any free port."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise PacelineError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    # Accepted sockets inherit this. Without it an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    local = _EVERY_ADDRESS.get(host, host)
    return listener, f"http://{f'[{local}]' if ':' in local else local}:{listener.getsockname()[1]}"


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="api", daemon=True)
    gc.freeze()  # else a long answer sets off collections that walk every imported module
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise PacelineError("the API could not start")
        time.sleep(0.005)
    try:
        yield
    finally:
        app.state.closing.set()
        server.should_exit = True
        thread.join()
