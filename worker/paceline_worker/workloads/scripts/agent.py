"""One worker's part of a script job: it runs the command, reads its output, stops it, and copies its output folder."""

import asyncio
import math
import socket
import subprocess
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from paceline.errors import PacelineError
from paceline.spec import ScriptSpec
from paceline.states import Outcome
from paceline_worker import messages
from paceline_worker.lines import MAX_LINE_CHARACTERS, LineSplitter, LineThinner, Masker
from paceline_worker.messages import Ended
from paceline_worker.processes import Rank
from paceline_worker.status import describe
from paceline_worker.workloads.scripts import command, endings, keeper, wire
from paceline_worker.workloads.scripts.coordinator import QUIET_SECONDS, Coordinator
from paceline_worker.workloads.scripts.outputs.places import Places
from paceline_worker.workloads.scripts.outputs.saving import LULL_SECONDS, Saver
from paceline_worker.workloads.scripts.reports import LineMatcher, Report
from paceline_worker.workloads.scripts.tensorboard.following import EventFollower
from paceline_worker.workloads.scripts.wire import Note

TICK_SECONDS = 0.05
LOOK_SECONDS = 0.5
"""How often the script's files are looked at, unless that would take a fiftieth of the time."""
EVENTS_SECONDS = 1.0
KEEPER_SECONDS = 10
"""For killing the command. After that the keeper is killed, and the agent does it."""
MAX_WAITING_PARTS = 3
"""On several workers no save can be skipped, as the others need its parts. So a script waits for a slow store."""


def run(rank: Rank) -> Ended:
    keeper.adopt_orphans()
    try:
        return asyncio.run(Agent(rank).run())
    except ExceptionGroup as errors:
        traceback.print_exception(errors)
        if isinstance(error := errors.exceptions[0], OSError):  # this machine's fault, such as a full disk
            return Ended(outcome=Outcome.LOST, message=str(error))
        return Ended(outcome=Outcome.FAILED, error_kind="internal", message=describe(error))
    finally:
        keeper.kill_descendants()


class Agent:
    _coordinator: asyncio.StreamWriter
    _events: EventFollower

    def __init__(self, rank: Rank) -> None:
        self._rank, self._launch, self._send = rank, rank.launch, rank.channel.send
        self._spec = ScriptSpec.model_validate(rank.launch.spec)
        self._saver = Saver(self._spec, rank.launch, self._warn)
        self._mask = Masker(rank.launch.user.secrets.values())
        self._matcher = LineMatcher(self._spec.metrics, rank.number, self._warn)
        self._splitter, self._last_lines = LineSplitter(), deque[str](maxlen=200)
        self._thinner = LineThinner()
        self._warned: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._began = math.inf
        self._stopping = self._is_told = False
        self._fault: Ended | None = None
        self._signalled = False
        self._settled, self._reading_events = asyncio.Event(), asyncio.Lock()

    async def run(self) -> Ended:
        async with asyncio.TaskGroup() as self._tasks:
            ended = await self._follow_coordinator()
            self._kill()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return ended

    async def _follow_coordinator(self) -> Ended:
        launch, meeting = self._launch, self._launch.rendezvous
        if self._rank.listener is not None:
            coordinator = Coordinator(self._spec, launch, self._rank.channel, self._warn)
            listener = socket.socket(fileno=self._rank.listener)
            listener.set_inheritable(False)
            await asyncio.start_server(coordinator.serve, sock=listener, limit=wire.MAX_LINE_BYTES, backlog=4096)
            self._tasks.create_task(coordinator.run())
        self._tasks.create_task(self._keep_time())
        try:
            await asyncio.to_thread(self._saver.restore)
            reader, self._coordinator = await asyncio.open_connection(
                meeting.host, meeting.port, limit=wire.MAX_LINE_BYTES
            )
        except (PacelineError, FileExistsError, NotADirectoryError) as error:
            return Ended(outcome=Outcome.FAILED, error_kind="user_code", message=f"output: {error}")
        except OSError as error:
            return Ended(
                outcome=Outcome.CUT_OFF if isinstance(error, ConnectionError) else Outcome.LOST, message=str(error)
            )
        wire.give_up_after(self._coordinator, launch.timeout_seconds)
        self._coordinator.write(f"{meeting.token} {launch.node}\n".encode())
        async for note in wire.notes(reader):
            match note["op"]:
                case "start":
                    self._start()
                case "library":
                    self._saver.has_library = True
                case "stop":
                    self._tasks.create_task(self._stop(note["politely"]))
                case "kill":
                    self._kill()
                case "events" | "still" | "store":
                    self._tasks.create_task(self._answer(note))
                case "end":
                    return Ended(**note["ended"])
        return Ended(outcome=Outcome.CUT_OFF, message="it lost touch with the worker of node 0")

    def _start(self) -> None:
        self._began = time.monotonic()
        self._events = self._event_follower()
        assert self._rank.door is not None
        self._process = command.start(self._spec, self._launch, self._rank.door)
        self._send(
            messages.Started(progress=messages.ProgressReport(step=self._launch.resumed.step), subject="The script")
        )
        self._tasks.create_task(self._see_out(self._process))
        self._tasks.create_task(self._watch_writers())
        self._tasks.create_task(self._watch_output())
        self._tasks.create_task(self._watch_events())

    def _event_follower(self) -> EventFollower:
        launch, places = self._launch, Places(self._spec, self._launch)
        folders = [places.tree, places.output, *(launch.scratch / name for name in ("tmp", "tmpdir", "home"))]
        earlier = launch.resumed.details.get("curves", {})
        return EventFollower(folders, places.inputs, earlier, self._mask, self._warn)

    async def _see_out(self, process: "subprocess.Popen[bytes]") -> None:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), process.stdout)
        reading = self._tasks.create_task(self._read(reader))
        code = await asyncio.to_thread(process.wait)
        await asyncio.to_thread(keeper.kill_descendants)  # there are some only if the keeper itself was killed
        await reading
        self._log_held()
        ended = endings.ending_of(code, list(self._last_lines), self._launch.node, self._launch.nodes)
        if self._rank.channel.stop_requested:  # as when a service manager has signalled every process at once
            wire.send(self._coordinator, "stop", ended=Ended(outcome=Outcome.STOPPED).model_dump())
        elif ended.outcome is Outcome.FINISHED and not self._stopping:
            self._review()
        has_failed = ended.outcome is Outcome.FAILED and not (self._stopping or self._signalled)
        with self._copying():
            await asyncio.to_thread(self._saver.settle, code, list(self._last_lines), has_failed)
        await self._pass_events_on(partial(self._events.catch_up, is_last=True))
        self._settled.set()
        ended = self._fault or (Ended(outcome=None) if self._signalled else ended)
        wire.send(self._coordinator, "exited", ended=ended.model_dump())

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(1 << 16):
            self._take_lines(self._splitter.feed(data))
            await asyncio.sleep(0)  # a flood of output must not hold up the coordinator
        self._take_lines(self._splitter.feed(b""))

    def _take_lines(self, lines: list[str]) -> None:
        lines = [self._mask(line)[:MAX_LINE_CHARACTERS] for line in lines]
        self._last_lines.extend(lines)
        self._saver.note_lines(lines)
        self._log(lines)
        for report in self._matcher.reports(lines) if lines else ():
            wire.send(self._coordinator, "report", **report.model_dump())

    def _log(self, lines: list[str]) -> None:
        if passed := self._thinner.feed(lines):
            self._send(messages.Output(lines=passed))

    def _log_held(self) -> None:
        for batch in self._thinner.held():
            self._send(messages.Output(lines=batch))

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._send(messages.EventReport(kind="warning", message=message))

    @property
    def _seconds(self) -> float:
        return self._launch.resumed.seconds + max(0.0, time.monotonic() - self._began)

    async def _keep_time(self) -> None:
        limit, alive_at, asked = self._spec.time_limit_seconds or math.inf, 0.0, False
        while True:
            if time.monotonic() > alive_at + 0.5:  # a script that prints nothing is not taken for a hang
                alive_at = time.monotonic()
                self._send(messages.Alive())
                self._log([self._mask(line)[:MAX_LINE_CHARACTERS] for line in self._splitter.unfinished()])
                self._log_held()
                if self._process and self._launch.node:
                    wire.send(self._coordinator, "ping")
            if self._process and not asked and (self._rank.channel.stop_requested or self._seconds > limit):
                ended, asked = Ended(outcome=Outcome.STOPPED), True
                if not self._rank.channel.stop_requested:
                    message = f"It reached its limit of {limit:g} s. Resume it with a larger `time_limit_seconds`."
                    ended = Ended(outcome=Outcome.FAILED, error_kind="time_limit", message=message)
                wire.send(self._coordinator, "stop", ended=ended.model_dump())
            await asyncio.sleep(TICK_SECONDS)

    async def _watch_writers(self) -> None:
        while self._is_running:
            await asyncio.to_thread(self._saver.look)
            await asyncio.sleep(LOOK_SECONDS)

    async def _watch_output(self) -> None:
        def watch() -> float:
            began = time.thread_time()
            with suppress(OSError):  # a full disk is reported by the next save
                self._saver.watch()
            return time.thread_time() - began

        while self._is_running:
            await asyncio.sleep(max(LOOK_SECONDS, 50 * await asyncio.to_thread(watch)))

    async def _watch_events(self) -> None:
        while self._is_running:
            await asyncio.sleep(EVENTS_SECONDS)
            await self._pass_events_on(self._events.look)

    async def _pass_events_on(self, read: Callable[[], list[Report]]) -> None:
        async with self._reading_events:
            for report in await asyncio.to_thread(read):
                fields = report.model_dump() | {"rank": self._launch.node, "leader": self._events.names.leader}
                wire.send(self._coordinator, "logged", **fields)

    @property
    def _is_running(self) -> bool:
        return bool(self._process and self._process.returncode is None)

    def _give_up(self, fault: Ended) -> None:
        self._fault = self._fault or fault
        if self._stopping:  # the job is paused all the same, so its error would not say this
            self._warn("fault", str(fault.message))
        self._close_keeper()

    async def _stop(self, politely: bool) -> None:
        grace, first = self._spec.grace_seconds, not self._stopping
        deadline, self._stopping, self._is_told = time.monotonic() + grace, True, politely
        if not politely and not self._signalled:
            # SIGTERM ends most scripts on the spot, so it waits a little for a moment when nothing is being written.
            latest = time.monotonic() + min(QUIET_SECONDS, grace / 4)
            while self._is_running and time.monotonic() < latest:
                if await asyncio.to_thread(self._saver.still_seconds) >= LULL_SECONDS:
                    break
                await asyncio.sleep(TICK_SECONDS)
            while self._is_running and time.monotonic() < deadline - grace * 0.75 and self._saver.is_in_mid_write():
                await asyncio.sleep(TICK_SECONDS / 10)
            if not self._is_told:  # it may have made its first call of `should_stop` meanwhile
                self._signal(b"stop")
        if first:
            await asyncio.sleep(deadline - time.monotonic())
            if self._is_running:
                message = f"The script did not exit within its grace of {grace:g} s, so it was killed."
                self._send(messages.EventReport(kind="killed", message=message))
                self._kill()

    def _kill(self) -> None:
        self._signal(b"")

    def _signal(self, word: bytes) -> None:
        if self._is_running and self._process and self._process.stdin and not self._process.stdin.closed:
            self._signalled = True
            self._saver.note_signal()
            with suppress(OSError):
                if word:
                    self._process.stdin.write(word)
            if not word:
                self._close_keeper()

    def _close_keeper(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            asyncio.get_running_loop().call_later(KEEPER_SECONDS, self._process.kill)

    async def _answer(self, note: Note) -> None:
        if self._process and not self._is_running:
            await self._settled.wait()
        if note["op"] == "events":
            await self._pass_events_on(self._events.catch_up)
            wire.send(self._coordinator, "reply")
            return
        if note["op"] == "still":
            wire.send(
                self._coordinator, "reply", still=await asyncio.to_thread(self._saver.still_seconds, note["writers"])
            )
            return
        stored = False
        with self._copying():
            stored = await self._store(note)
        wire.send(self._coordinator, "reply", stored=stored, fault=self._fault and self._fault.model_dump())

    @contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._give_up(Ended(outcome=Outcome.LOST, message=f"the worker could not copy the output folder: {error}"))

    async def _store(self, note: Note) -> bool:
        launch = self._launch
        if self._events.names.leader:
            note["details"]["curves"] = self._events.names.state
        while launch.nodes > 1 and len(list(launch.checkpoints.iterdir())) >= MAX_WAITING_PARTS:
            await asyncio.sleep(TICK_SECONDS)
        if self._fault or not (report := await asyncio.to_thread(self._saver.report, note, self._seconds)):
            return False
        await asyncio.to_thread(self._send, report)
        if note["occasion"] == "final" and (excess := self._saver.excess) and excess.is_fatal:
            self._fault = Ended(outcome=Outcome.FAILED, error_kind="user_code", message=excess.message)
        return True

    def _review(self) -> None:
        """After a success, say what the user would otherwise miss."""
        for name in sorted(self._matcher.unmatched - self._warned) if self._launch.node == 0 else ():
            self._warn(name, f"No line of the output matched the expression for {name}.")
