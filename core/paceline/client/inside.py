"""The part of the client that looks inside a running job: its stacks, a command in it, and its ports."""

import io
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NoReturn

from paceline.client.transport import Json, Transport, json_body, route
from paceline.errors import PacelineError
from paceline.plane.tunnel import PATIENCE_SECONDS, Tunnel, TunnelStream, in_background

ANSWER_SECONDS = 60


@dataclass(frozen=True)
class ForwardedPort:
    port: int
    """On 127.0.0.1."""
    worker: str
    wait: Callable[[], NoReturn]
    """Blocks until the connection ends, and raises an error that says why."""


@dataclass(frozen=True)
class _OpenVisit:
    worker: str
    tunnel: Tunnel
    control: TunnelStream
    notes: Iterator[Json]

    def news(self) -> Iterator[Json]:
        """The worker's notes, up to the error with which they end."""
        try:
            for note in self.notes:
                if "error" in note:
                    raise PacelineError(note["error"])
                yield note
        except TimeoutError:
            raise PacelineError(f'the worker "{self.worker}" did not answer within {ANSWER_SECONDS} s') from None
        raise self.tunnel.error or PacelineError("the worker ended the connection")


class Inside:
    _api: Transport

    def stacks(self, job_id: str) -> list[Json]:
        """For each worker of a running job, its Python `processes`, with their `threads` and their `frames`."""
        return list(self._api.items(route("jobs", job_id, "stacks")))

    def exec(
        self,
        job_id: str,
        command: Sequence[str] = (),
        *,
        worker: str | None = None,
        stdin: bytes | IO[Any] = b"",
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
        terminal: bool = False,
    ) -> int:
        """Run a command, or else a shell, in a running job's folder, environment and sandbox. Returns its status.

        Its output goes to this process's, unless you give binary files. With `terminal`, it gets one like this
        process's own.
        """
        if isinstance(command, str):
            raise PacelineError('give the command as a list of words, such as ["sh", "-c", "ls | wc -l"]')
        shape = _shape() | {"term": os.environ.get("TERM") or "xterm"} if terminal else None
        with ExitStack() as stack:
            visit = stack.enter_context(self._visit(job_id, "exec", worker, command=list(command), terminal=shape))
            main, errors = visit.tunnel.open(), visit.tunnel.open()
            next(visit.news())
            if terminal:
                stack.enter_context(_raw_terminal())
                in_background(_follow_size, visit.control, shape)
            source = sys.stdin if terminal and not stdin else stdin
            in_background(main.fill_from, io.BytesIO(source).read if isinstance(source, bytes) else _reader(source))
            showing = in_background(_show_errors, errors, stderr or sys.stderr)
            main.empty_into(partial(_write, stdout or sys.stdout))
            showing.join()
            return int(next(visit.news())["status"])

    @contextmanager
    def forward(
        self,
        job_id: str,
        port: int,
        local_port: int = 0,
        *,
        worker: str | None = None,
        on_refusal: Callable[[str], object] = lambda reason: None,
    ) -> Iterator[ForwardedPort]:
        """Within the block, a port on 127.0.0.1 leads to a port of a running job. By default it is any free one.

        `on_refusal` is told why a connection did not get through, as when nothing listens there yet.
        """
        try:
            listener = socket.create_server(("127.0.0.1", local_port), backlog=1024)
        except (OSError, OverflowError) as error:
            raise PacelineError(f"cannot listen on 127.0.0.1:{local_port} ({error}); choose another port") from None
        with listener, self._visit(job_id, "forward", worker, port=port) as visit:
            next(visit.news())

            def follow() -> None:
                try:
                    for note in visit.news():
                        on_refusal(note["refusal"])
                except Exception as error:
                    visit.tunnel.end(error)

            def wait() -> NoReturn:
                following.join()
                raise visit.tunnel.error or AssertionError

            following = in_background(follow)
            in_background(_accept, listener, visit.tunnel)
            yield ForwardedPort(listener.getsockname()[1], visit.worker, wait)

    @contextmanager
    def _visit(self, job_id: str, kind: str, worker: str | None, **more: object) -> Iterator[_OpenVisit]:
        opened = self._api.call("POST", route("jobs", job_id, kind), **json_body({"worker": worker, **more}))
        path = route("jobs", job_id, "connections", opened["id"])

        def send(message: bytes) -> bool:
            headers = {"Content-Type": "application/octet-stream"}
            return bool(self._api.call("POST", f"{path}/send", content=message, headers=headers)["sent"])

        def receive() -> bytes:
            with self._api.open("POST", f"{path}/receive") as response:
                return response.read()

        control = (tunnel := Tunnel(send, receive)).open()
        try:
            yield _OpenVisit(opened["worker"], tunnel, control, control.notes(ANSWER_SECONDS))
        finally:
            tunnel.end(PacelineError("the connection is closed"))
            with suppress(PacelineError):  # then it lapses
                self._api.call("DELETE", path, timeout=5)


def _accept(listener: socket.socket, tunnel: Tunnel) -> None:
    with listener, suppress(OSError, PacelineError):
        listener.settimeout(PATIENCE_SECONDS)
        while not tunnel.error:
            with suppress(TimeoutError), ExitStack() as unless_taken:
                connection = unless_taken.enter_context(listener.accept()[0])
                in_background(tunnel.open().splice, connection)
                unless_taken.pop_all()


def _reader(file: IO[Any]) -> Callable[[int], bytes]:
    """A thread that was blocked in a read would take the input that comes after the command."""
    if isinstance(file, io.BytesIO):
        return file.read
    descriptor = file.fileno()

    def read(size: int) -> bytes:
        if os.name == "posix" and not select.select([descriptor], [], [], PATIENCE_SECONDS)[0]:
            raise TimeoutError
        return os.read(descriptor, size)

    return read


def _write(file: IO[Any], data: bytes) -> int:
    if isinstance(file := getattr(file, "buffer", file), io.TextIOBase):  # as a notebook's output is
        file.write(data.decode(errors="replace"))
        return len(data)
    written = file.write(data)
    file.flush()
    return written


def _show_errors(errors: TunnelStream, file: IO[Any]) -> None:
    with suppress(OSError):
        errors.empty_into(partial(_write, file))
    errors.close()


def _shape() -> Json:
    size = os.get_terminal_size(sys.stdout.fileno())
    return {"rows": size.lines, "columns": size.columns}


def _follow_size(control: TunnelStream, first: Json) -> None:
    """By looking, as only the main thread could handle SIGWINCH."""
    last = {name: first[name] for name in ("rows", "columns")}
    with suppress(OSError):
        while not control.is_over:
            time.sleep(PATIENCE_SECONDS / 2)
            if (shape := _shape()) != last:
                control.note(**(last := shape))


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key goes to the job's terminal, Ctrl-C too."""
    import termios
    import tty

    before = termios.tcgetattr(descriptor := sys.stdin.fileno())
    tty.setraw(descriptor, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(descriptor, termios.TCSADRAIN, before)
