"""Serves the visits to one attempt on this worker, each in threads of its own."""

import io
import json
import logging
import os
import select
import socket
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from paceline.errors import PacelineError
from paceline.plane.interface import Json, SupersededError, Ticket
from paceline.plane.tunnel import PATIENCE_SECONDS, Tunnel, TunnelStream, in_background
from paceline.plane.visits import MAX_MESSAGE_BYTES, ExecVisit, ForwardVisit, StacksVisit, TerminalShape, WorkerStacks
from paceline_worker.context import WorkerContext
from paceline_worker.limits.tree import Tree
from paceline_worker.runtime.image import VARIABLES
from paceline_worker.runtime.view import in_memory
from paceline_worker.visits.stacks import stacks_of
from paceline_worker.workload import UserEnvironment, Workload

log = logging.getLogger(__name__)

_ENDED = "the job's processes have ended, or are being stopped"


class Reception:
    def __init__(self, context: WorkerContext, ticket: Ticket) -> None:
        self._context, self._plane, self._ticket = context, context.plane, ticket
        self._workload: Workload | None = None
        self._absence = "the job has not started its processes yet; try again when it has"
        self._lines: set[socket.socket] = set()
        """To the porters."""
        self._count = 0
        self._lock, self._dumping = threading.Lock(), threading.Lock()

    def expect(self, count: int) -> None:
        """So many visits have been opened since the attempt began."""
        for number in range(self._count + 1, count + 1):
            in_background(self._serve, number)
        self._count = max(self._count, count)

    @contextmanager
    def open(self, workload: Workload) -> Iterator[None]:
        self._workload = workload
        try:
            yield
        finally:
            with self._lock:
                self._workload, self._absence = None, _ENDED
                for line in self._lines:
                    line.shutdown(socket.SHUT_RDWR)

    def _serve(self, number: int) -> None:
        send = partial(self._plane.tell, self._ticket, number)
        receive = partial(self._plane.listen, self._ticket, number)
        try:
            visit = self._plane.visit(self._ticket, number)
            if isinstance(visit, StacksVisit):
                return self._send_stacks(send)
            control = (tunnel := Tunnel(send, receive)).accept()
        except (PacelineError, SupersededError) as error:
            return log.info("A visit to %s came to nothing: %s", self._ticket.job_id, error)
        try:
            with self._porter(control) as porter:
                if isinstance(visit, ExecVisit):
                    _exec(visit, porter, tunnel, control)
                else:
                    _forward(visit, porter, tunnel, control)
        except (PacelineError, SupersededError, OSError) as error:
            control.note(error=str(error))
        finally:
            with suppress(PacelineError, SupersededError):
                control.close()
                while True:  # the client is not to wait for a stream that nobody has taken
                    tunnel.accept().close()

    def _send_stacks(self, send: Callable[[bytes], bool]) -> None:
        with self._dumping:
            stacks = stacks_of(workload) if (workload := self._workload) else WorkerStacks(error=self._absence)
        answer = stacks.model_dump_json().encode() + b"\n"
        for at in range(0, len(answer), MAX_MESSAGE_BYTES):
            while not send(answer[at : at + MAX_MESSAGE_BYTES]):
                pass

    @contextmanager
    def _porter(self, control: TunnelStream) -> Iterator["_PorterLine"]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, ExitStack() as stack:
            with theirs, self._lock:
                if not (workload := self._workload):
                    raise PacelineError(self._absence)
                self._check_allowed(workload)
                workload.start_porter(theirs.fileno())
                self._lines.add(ours)
            stack.callback(self._forget, ours)
            yield _PorterLine(ours, workload, control)

    def _forget(self, line: socket.socket) -> None:
        with self._lock:
            self._lines.remove(line)

    def _check_allowed(self, workload: Workload) -> None:
        context = self._context
        if refusal := context.policy.refusal(workload.launch.nodes):
            raise PacelineError(f'the worker "{context.info.name}" {refusal}')
        if context.policy.is_sandboxed and not workload.launch.user.runtime.sandbox:
            raise PacelineError("a job with no code of its own runs outside the sandbox, where no user's command may")


class _PorterLine:
    """A porter is among the job's processes, so nothing that it says or hands over is trusted."""

    def __init__(self, line: socket.socket, workload: Workload, control: TunnelStream) -> None:
        self.workload, self._line, self._control, self._tree = workload, line, control, Tree()
        line.settimeout(PATIENCE_SECONDS)

    def ask(self, request: Json) -> None:
        pids = None  # in a sandbox, it sees no other processes
        if not self.workload.launch.user.runtime.sandbox:
            self._tree.refresh(self.workload.roots())
            pids = [each.pid for each in self._tree.users]
        descriptor = in_memory(json.dumps(request | {"pids": pids}).encode())
        try:
            socket.send_fds(self._line, [b"?"], [descriptor])
        except OSError:
            raise PacelineError(_ENDED) from None
        finally:
            os.close(descriptor)

    def answer(self) -> tuple[Json, list[int]]:
        while not self._control.is_over:
            with suppress(TimeoutError):
                try:
                    text, descriptors, _, _ = socket.recv_fds(self._line, 1 << 16, 3)
                    return dict(json.loads(text)), descriptors
                except (ValueError, TypeError, ConnectionError):
                    break
        raise PacelineError(_ENDED)


def _exec(visit: ExecVisit, porter: _PorterLine, tunnel: Tunnel, control: TunnelStream) -> None:
    main, errors = tunnel.accept(), tunnel.accept()
    with closing(main), closing(errors), ExitStack() as opened:
        place = {"folder": str(porter.workload.folder), "image": _image(porter.workload.launch.user)}
        porter.ask(visit.model_dump(include={"command", "terminal"}) | place)
        answer, descriptors = porter.answer()
        if visit.terminal and descriptors:
            descriptors += [os.dup(descriptors[0]), os.dup(descriptors[0])]
        pipes = [opened.enter_context(_JobPipe(each)) for each in descriptors]
        if len(pipes) != 3:
            raise PacelineError(str(answer.get("error", _ENDED)))
        control.note(ready=True)
        opened.pop_all()  # each now belongs to its thread
        in_background(_feed, main, pipes[0])
        readers = [in_background(_show, main, pipes[1])]
        if visit.terminal:
            in_background(_resize, control, pipes[2])
        else:
            readers.append(in_background(_show, errors, pipes[2]))
        answer = porter.answer()[0]
        for each in readers:
            each.join()
        control.note(**answer)


def _image(user: UserEnvironment) -> Json | None:
    """The variables stand in for those that a process has overwritten, as one that sets its title does."""
    image = user.runtime.image
    return {"mark": VARIABLES, "variables": user.variables | image.variables | user.secrets} if image else None


class _JobPipe(io.FileIO):
    """Of a pipe or a terminal. It waits as a socket with a timeout does."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+")
        os.set_blocking(descriptor, False)

    def _await(self, event: int) -> None:
        (polling := select.poll()).register(self, event)
        if not polling.poll(PATIENCE_SECONDS * 1000):
            raise TimeoutError

    def recv(self, size: int) -> bytes:
        self._await(select.POLLIN)
        if (data := self.read(size)) is None:
            raise TimeoutError
        return data

    def send(self, data: bytes) -> int:
        self._await(select.POLLOUT)
        if not (written := self.write(data)):
            raise TimeoutError
        return written


def _feed(stream: TunnelStream, pipe: _JobPipe) -> None:
    with pipe, suppress(OSError):
        stream.empty_into(pipe.send)


def _show(stream: TunnelStream, pipe: _JobPipe) -> None:
    with pipe:
        stream.fill_from(pipe.recv)


def _resize(control: TunnelStream, terminal: _JobPipe) -> None:
    with terminal, suppress(ValueError, termios.error):
        for shape in map(TerminalShape.model_validate, control.notes()):
            termios.tcsetwinsize(terminal, (shape.rows, shape.columns))


def _forward(visit: ForwardVisit, porter: _PorterLine, tunnel: Tunnel, control: TunnelStream) -> None:
    control.note(ready=True)
    while True:
        with ExitStack() as unless_taken:
            stream = unless_taken.enter_context(closing(tunnel.accept()))
            porter.ask({"port": visit.port})
            answer, descriptors = porter.answer()
            with ExitStack() as opened:
                for descriptor in descriptors:
                    opened.callback(os.close, descriptor)
                if descriptors:
                    in_background(stream.splice, socket.socket(fileno=os.dup(descriptors[0])))
                    unless_taken.pop_all()
                else:
                    control.note(refusal=str(answer.get("error")))
