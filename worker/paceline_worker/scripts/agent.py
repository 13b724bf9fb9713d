"""One worker's part of a script job: it runs the command, reads its output, stops it, and copies its output folder."""

import asyncio
import math
import os
import shutil
import socket
import subprocess
import time
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path

from paceline.spec import ScriptSpec
from paceline.store.states import Outcome
from paceline_worker import messages
from paceline_worker.lines import MAX_LINE_CHARACTERS, MAX_LOG_BYTES, MAX_LOG_LINES, LineSplitter, Masker
from paceline_worker.messages import Ended
from paceline_worker.processes import Rank
from paceline_worker.scripts import command, endings, keeper, wire
from paceline_worker.scripts.hub import QUIET_SECONDS, Hub
from paceline_worker.scripts.output import OutputError, OutputFolder, Scan, Stamp
from paceline_worker.scripts.reports import LineMatcher
from paceline_worker.scripts.wire import Note
from paceline_worker.status import describe

TICK_SECONDS = 0.05
LOOK_SECONDS = 1.0
"""How often the output folder is measured, unless it has so many files that this would take a hundredth of the time."""
LULL_SECONDS = 0.5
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
    _hub: asyncio.StreamWriter

    def __init__(self, rank: Rank) -> None:
        self._rank, self._launch, self._send = rank, rank.launch, rank.channel.send
        self._spec = ScriptSpec.model_validate(rank.launch.spec)
        self._output = OutputFolder(command.output_folder(self._spec, rank.launch), rank.launch)
        self._mask = Masker(rank.launch.user.secrets.values())
        self._matcher = LineMatcher(self._spec.metrics, rank.number, self._warn)
        self._splitter, self._last_lines = LineSplitter(), deque[str](maxlen=200)
        self._log_lines, self._log_bytes = MAX_LOG_LINES, MAX_LOG_BYTES
        self._warned: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._began = math.inf
        self._began_ns = 0
        self._stopping = False
        self._fault: Ended | None = None
        self._signalled = False
        self._in_mid_write: dict[str, Stamp] | None = None
        """The folder's files at the moment of a signal that came while one of them was being written."""
        self._writing: list[str] = []

    async def run(self) -> Ended:
        async with asyncio.TaskGroup() as self._tasks:
            ended = await self._follow_hub()
            self._kill()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return ended

    async def _follow_hub(self) -> Ended:
        launch, meeting = self._launch, self._launch.rendezvous
        if self._rank.listener is not None:
            hub = Hub(self._spec, launch, self._rank.channel, self._warn)
            listener = socket.socket(fileno=self._rank.listener)
            listener.set_inheritable(False)
            await asyncio.start_server(hub.serve, sock=listener, limit=wire.MAX_LINE_BYTES, backlog=4096)
            self._tasks.create_task(hub.run())
        self._tasks.create_task(self._keep_time())
        try:
            await asyncio.to_thread(self._output.restore)
            reader, self._hub = await asyncio.open_connection(meeting.host, meeting.port, limit=wire.MAX_LINE_BYTES)
        except (OutputError, FileExistsError, NotADirectoryError) as error:
            return Ended(outcome=Outcome.FAILED, error_kind="user_code", message=f"output: {error}")
        except OSError as error:
            return Ended(
                outcome=Outcome.CUT_OFF if isinstance(error, ConnectionError) else Outcome.LOST, message=str(error)
            )
        wire.give_up_after(self._hub, launch.timeout_seconds)
        self._hub.write(f"{meeting.token} {launch.node}\n".encode())
        async for note in wire.notes(reader):
            match note["op"]:
                case "start":
                    self._start()
                case "stop":
                    self._tasks.create_task(self._stop(note["politely"]))
                case "kill":
                    self._kill()
                case "still" | "store":
                    self._tasks.create_task(self._answer(note))
                case "end":
                    return Ended(**note["ended"])
        return Ended(outcome=Outcome.CUT_OFF, message="it lost touch with the worker of node 0")

    def _start(self) -> None:
        self._began, self._began_ns = time.monotonic(), time.time_ns()
        self._process = command.start(self._spec, self._launch)
        self._send(
            messages.Started(progress=messages.ProgressReport(step=self._launch.resumed.step), subject="The script")
        )
        self._tasks.create_task(self._see_out(self._process))
        self._tasks.create_task(self._watch_output())

    async def _see_out(self, process: "subprocess.Popen[bytes]") -> None:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), process.stdout)
        reading = self._tasks.create_task(self._read(reader))
        code = await asyncio.to_thread(process.wait)
        await asyncio.to_thread(keeper.kill_descendants)  # there are some only if the keeper itself was killed
        await reading
        ended = endings.ending_of(code, list(self._last_lines), self._launch.node, self._launch.nodes)
        if self._rank.channel.stop_requested:  # as when a service manager has signalled every process at once
            wire.send(self._hub, "stop", ended=Ended(outcome=Outcome.STOPPED).model_dump())
        elif ended.outcome is Outcome.FINISHED and not self._stopping:
            self._review()
        ended = self._fault or (Ended(outcome=None) if self._signalled else ended)
        wire.send(self._hub, "exited", ended=ended.model_dump())

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(1 << 16):
            self._take_lines(self._splitter.feed(data))
            await asyncio.sleep(0)  # a flood of output must not hold up the hub
        self._take_lines(self._splitter.feed(b""))

    def _take_lines(self, lines: list[str]) -> None:
        lines = [self._mask(line)[:MAX_LINE_CHARACTERS] for line in lines]
        self._last_lines.extend(lines)
        self._log(lines)
        for report in self._matcher.reports(lines) if lines else ():
            wire.send(self._hub, "report", **report.model_dump())

    def _log(self, lines: list[str]) -> None:
        if lines and min(self._log_lines, self._log_bytes) >= 0:  # past these, the worker would only drop them
            self._log_lines, self._log_bytes = self._log_lines - len(lines), self._log_bytes - sum(map(len, lines))
            self._send(messages.Output(lines=lines))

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
                if self._process and self._launch.node:
                    wire.send(self._hub, "ping")
            if self._process and not asked and (self._rank.channel.stop_requested or self._seconds > limit):
                ended, asked = Ended(outcome=Outcome.STOPPED), True
                if not self._rank.channel.stop_requested:
                    message = f"It reached its limit of {limit:g} s. Resume it with a larger `time_limit_seconds`."
                    ended = Ended(outcome=Outcome.FAILED, error_kind="time_limit", message=message)
                wire.send(self._hub, "stop", ended=ended.model_dump())
            await asyncio.sleep(TICK_SECONDS)

    async def _watch_output(self) -> None:
        while self._is_running:
            began = time.thread_time()
            with suppress(OutputError, OSError):
                self._writing = self._output.being_written() if self._scan().files else []
            await asyncio.sleep(max(LOOK_SECONDS, 100 * (time.thread_time() - began)))

    @property
    def _is_running(self) -> bool:
        return bool(self._process and self._process.returncode is None)

    def _scan(self) -> Scan:
        try:
            return self._output.scan()
        except OutputError as error:
            self._give_up(Ended(outcome=Outcome.FAILED, error_kind="user_code", message=str(error)))
            raise

    def _give_up(self, fault: Ended) -> None:
        self._fault = self._fault or fault
        if self._stopping:  # the job is paused all the same, so its error would not say this
            self._warn("fault", str(fault.message))
        self._close_keeper()

    async def _stop(self, politely: bool) -> None:
        grace, first = self._spec.grace_seconds, not self._stopping
        deadline, self._stopping = time.monotonic() + grace, True
        if not politely and not self._signalled:
            # SIGTERM ends most scripts on the spot, so it waits a little for a moment when nothing is being written.
            latest = time.monotonic() + min(QUIET_SECONDS, grace / 4)
            while self._is_running and time.monotonic() < latest and self._still_seconds() < LULL_SECONDS:
                await asyncio.sleep(TICK_SECONDS)
            while self._is_running and time.monotonic() < deadline - grace * 0.75 and self._output.being_written():
                await asyncio.sleep(TICK_SECONDS / 10)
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
            self._signalled, self._in_mid_write = True, None
            with suppress(OutputError, OSError):
                self._in_mid_write = self._output.scan().without_logs() if self._output.being_written() else None
                if word:
                    self._process.stdin.write(word)
            if not word:
                self._close_keeper()

    def _close_keeper(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            asyncio.get_running_loop().call_later(KEEPER_SECONDS, self._process.kill)

    def _still_seconds(self, writers: bool = True) -> float:
        with suppress(OutputError):
            return 0.0 if writers and self._output.being_written() else self._scan().still_seconds()
        return 0.0

    async def _answer(self, note: Note) -> None:
        if note["op"] == "still":
            wire.send(self._hub, "reply", still=self._still_seconds(note["writers"]))
            return
        stored = False
        try:
            stored = await self._store(note)
        except OutputError:
            pass
        except OSError as error:
            self._give_up(Ended(outcome=Outcome.LOST, message=f"the worker could not copy the output folder: {error}"))
        wire.send(self._hub, "reply", stored=stored, fault=self._fault and self._fault.model_dump())

    async def _store(self, note: Note) -> bool:
        launch = self._launch
        while launch.nodes > 1 and len(list(launch.checkpoints.iterdir())) >= MAX_WAITING_PARTS:
            await asyncio.sleep(TICK_SECONDS)
        scan = self._scan()
        if self._fault or (not self._is_running and not self._was_left_whole(scan, note["explicit"])):
            return False
        snapshot = await asyncio.to_thread(self._output.snapshot, scan, note["serial"])
        if note["occasion"] == "quiet" and self._scan().without_logs() != scan.without_logs():
            shutil.rmtree(snapshot.folder)
            return False
        if scan.left_out:
            kinds = "links that lead out of it, special files, and names with a backslash or a control character"
            self._warn("left out", f"{scan.left_out[0]} is not stored. The output folder is stored without {kinds}.")
        report = messages.CheckpointReport(
            folder=snapshot.folder,
            files=snapshot.files,
            seconds=self._seconds,
            details=snapshot.details | {"explicit": note["explicit"]},
            part=messages.PartOfCheckpoint(serial=note["serial"], untouched=snapshot.untouched),
            **note["checkpoint"],
        )
        self._send(report)
        return True

    def _was_left_whole(self, scan: Scan, explicit: bool) -> bool:
        """Whether the command, which has exited, cannot have been cut off in the middle of writing."""
        code = self._process.returncode if self._process else 0
        if (code == 0 and not self._signalled) or explicit:
            return code == 0 and not self._signalled
        if self._signalled:  # a handler that wrote more and then exited has finished the work
            handled = code != 128 + 9 and scan.without_logs() != self._in_mid_write
            whole = self._in_mid_write is None or handled
        elif code > 128 or endings.was_killed(code, self._last_lines):
            whole = not self._writing and scan.still_seconds() > LOOK_SECONDS
        else:
            whole = True
        if not whole:
            self._warn("torn", "The script ended while it wrote its output folder, so the last checkpoint stands.")
        return whole

    def _review(self) -> None:
        """After a success, say what the user would otherwise miss."""
        for name in sorted(self._matcher.unmatched - self._warned) if self._launch.node == 0 else ():
            self._warn(name, f"No line of the output matched the expression for {name}.")
        if stray := _written_since(self._launch.scratch / "work", self._began_ns, self._output.path):
            advice = "Write to $PACELINE_OUTPUT, or name the script's own folder as `output`."
            self._warn("stray", f"It wrote {stray} outside its output folder, which is not stored. {advice}")


def _written_since(folder: Path, since_ns: int, left_out: Path) -> str | None:
    """The largest of the first few files that were written there."""
    sizes: dict[str, int] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and Path(parent, name) != left_out]
        for path in (Path(parent, name) for name in names if len(sizes) < 1000):
            if (status := path.lstat()).st_ctime_ns > since_ns:
                sizes[str(path.relative_to(folder))] = status.st_size
    return max(sizes, key=sizes.__getitem__, default=None)
