"""Jobs to look into, and ways of looking."""

import io
import os
import pty
import select
import socket
import subprocess
import termios
from contextlib import contextmanager, suppress

import psutil

from tests.e2e.commands import await_line, python
from tests.harness.compose import program
from tests.harness.processes import clean_environment, is_alive, until

WAITING = """
def wait_for_ever():
    sys.stdout.write("waiting\\n")
    time.sleep(600)

wait_for_ever()
"""
ECHOING = """
import socket, threading

def echo(connection):
    with connection:
        while data := connection.recv(1 << 16):
            connection.sendall(data)
        connection.sendall(b"bye")

with socket.create_server((os.environ.get("HOST", "127.0.0.1"), 0), backlog=200) as server:
    print("waiting", server.getsockname()[1], os.environ["PACELINE_CONTROL"].split(":")[1], flush=True)
    while True:
        threading.Thread(target=echo, args=[server.accept()[0]]).start()
"""
"""It prints its own port, and its coordinator's."""


def started(client, spec=None, source=WAITING, **more):
    """The job's id, and the numbers that it has printed."""
    job_id = client.submit(spec or python(source, **more))["id"]
    return job_id, *map(int, await_line(client, job_id, "waiting").split()[1:])


def shell(client, job_id, line, **options):
    """The status, the output and the errors of a line."""
    out, errors = io.BytesIO(), io.BytesIO()
    status = client.exec(job_id, ["sh", "-c", line], stdout=out, stderr=errors, **options)
    return status, out.getvalue().decode(), errors.getvalue().decode()


def echoed(port, data):
    """Up to a window of bytes."""
    with socket.create_connection(("127.0.0.1", port), 60) as connection, connection.makefile("rb") as answer:
        with suppress(OSError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return answer.read()
        return b""


def running(process, word):
    """The processes below one of the tests' that have this word in their command lines."""
    found = []
    for each in process.descendants():
        with suppress(psutil.Error):
            found += [each] if word in each.cmdline() and is_alive(each) else []
    return found


def through_the_proxy(far, token=None):
    settings = {"PACELINE_URL": far.nginx.url, "PACELINE_TOKEN": token or far.token, "TERM": "vt100"}
    return clean_environment(SSL_CERT_FILE=far.nginx.authority, **settings)


@contextmanager
def command(environment, *arguments, **options):
    with subprocess.Popen([program("paceline"), *map(str, arguments)], env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Screen:
    """A terminal, with a user who types and reads."""

    def __init__(self, rows, columns):
        self.master, self.slave = pty.openpty()
        self.resize(rows, columns)
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.text = ""

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def shows(self, text):
        while select.select([self.master], [], [], 0)[0]:
            self.text += os.read(self.master, 4096).decode()
        return text in self.text

    def await_(self, text):
        until(lambda: self.shows(text), what=text)

    def close(self):
        os.close(self.master)
        os.close(self.slave)
