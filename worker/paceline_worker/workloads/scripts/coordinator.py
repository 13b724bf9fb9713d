"""Where a script's ranks and its workers' agents agree: when to save, when to stop, and how the attempt ended."""

import asyncio
import hmac
import itertools
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from paceline.spec import ScriptSpec
from paceline.states import Outcome
from paceline_worker.messages import Ended, RankChannel
from paceline_worker.workload import Launch, Resumed
from paceline_worker.workloads.scripts import command, wire
from paceline_worker.workloads.scripts.reports import Report, Reports, Warn
from paceline_worker.workloads.scripts.restarts import RestartWatch
from paceline_worker.workloads.scripts.scoring import Scorer
from paceline_worker.workloads.scripts.wire import Note

TICK_SECONDS = 0.25
QUIET_SECONDS = 2.0
"""A folder in which nothing has changed for so long is taken to be whole."""
STRAGGLER_SECONDS = 30.0
"""How long a save waits, with nothing being written, for a rank that called `save` before."""
CAUSE_SECONDS = 10.0
"""How long a node that lost touch with another waits to hear why."""


@dataclass
class _Question:
    """Polled by every rank. The answer turns true at a call that no rank has made yet, so all agree on it."""

    calls: dict[int, int] = field(default_factory=dict)
    true_at: list[int] = field(default_factory=list)

    def turn_true(self) -> None:
        self.true_at.append(max(self.calls.values(), default=0) + 1)


@dataclass
class _Save:
    ranks: set[int]
    world_size: int
    step: int | None
    done: asyncio.Event = field(default_factory=asyncio.Event)
    joined: asyncio.Event = field(default_factory=asyncio.Event)


class Coordinator:
    def __init__(self, spec: ScriptSpec, launch: Launch, channel: RankChannel, warn: Warn) -> None:
        self._launch, self._channel, self._warn = launch, channel, warn
        self._scorer, self._prints_metrics = Scorer(spec, launch.resumed), bool(spec.metrics)
        resumed = launch.resumed if command.has_checkpoint(launch) else Resumed()
        self._restarts = RestartWatch(resumed, bool(spec.resume_command))
        self._period = spec.checkpoint.every_seconds or math.inf
        self._reports = Reports(channel, launch.resumed.step, warn, spec.metrics)
        self._agents: dict[int, asyncio.StreamWriter] = {}
        self._replies: dict[int, asyncio.Queue[Note]] = {node: asyncio.Queue() for node in range(launch.nodes)}
        self._asking = asyncio.Lock()
        self._gathered, self._exited = asyncio.Event(), asyncio.Event()
        self._scripts = Counter[int]()
        """Open connections, by rank."""
        self._questions = {"stop": _Question(), "save": _Question()}
        self._pending: _Save | None = None
        self._savers: set[int] = set()
        self._explicit = bool(launch.resumed.details.get("explicit"))
        """Whether the script says when its folder is whole. Then no other state of it is stored."""
        self._has_library = False
        self._serials = itertools.count(1)
        self._saved_at = time.monotonic()
        self._stop: Ended | None = None
        self._failure: Ended | None = None
        self._exits: set[int] = set()

    async def run(self) -> None:
        await self._gathered.wait()
        self._scorer.start()
        self._broadcast("start")
        timer = asyncio.create_task(self._keep_time())
        await self._exited.wait()
        for _ in range(200):  # its last reports may still be on their way
            if self._scripts:
                await asyncio.sleep(0.01)
        async with self._asking:
            timer.cancel()
        self._reports.flush(at_any_rate=True)
        for reply in await self._store("final", None):
            if reply.get("fault"):
                self._fail(Ended(**reply["fault"]))
        ended = self._stop or self._failure or Ended(outcome=Outcome.FINISHED)
        self._broadcast("end", ended=ended.model_dump())

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, TimeoutError, asyncio.CancelledError):
            token, who = (await asyncio.wait_for(reader.readline(), 60)).split()
            if hmac.compare_digest(token, self._launch.rendezvous.token.encode()):
                await (
                    self._serve_script(reader, writer)
                    if who == b"script"
                    else self._serve_agent(int(who), reader, writer)
                )
        writer.close()

    async def _serve_agent(self, node: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if node in self._agents or node not in self._replies:
            return
        self._agents[node] = writer
        if len(self._agents) == self._launch.nodes:
            self._gathered.set()
        async for note in wire.notes(reader):
            match note["op"]:
                case "reply":
                    self._replies[node].put_nowait(note)
                case "report":
                    self._take(Report.model_validate(note))
                case "logged":
                    self._take_logged(Report.model_validate(note), note["leader"])
                case "stop":
                    self._ask_to_stop(Ended(**note["ended"]))
                case "exited":
                    self._note_exit(node, Ended(**note["ended"]))
        writer.close()
        self._replies[node].put_nowait({})
        self._note_exit(node, Ended(outcome=Outcome.CUT_OFF, message=f"it lost touch with the worker of node {node}"))
        self._broadcast("kill")

    async def _serve_script(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._has_library:
            self._has_library = True
            self._broadcast("library")
        rank = None
        try:
            async for note in wire.notes(reader):
                if rank is None and "rank" in note:
                    self._scripts[rank := note["rank"]] += 1
                try:
                    if note["op"] in ("poll", "save"):
                        answer = self._poll(note) if note["op"] == "poll" else await self._save(note, reader)
                        writer.write(b"1" if answer else b"0")
                    else:
                        self._take(Report.model_validate(note))
                except ValueError:
                    rules = "whole steps from 0, names of up to 200 characters, and up to 1 MiB in all"
                    self._warn("report", f"A report was dropped. job.report takes {rules}.")
        finally:
            if rank is not None:
                self._scripts -= Counter([rank])

    def _take(self, report: Report) -> None:
        if point := self._reports.add(report):
            self._scorer.note(point, has_own_step=report.step is not None)
        self._count(*(("epoch", report.epoch) if report.step is None else ("step", report.step)))

    def _take_logged(self, report: Report, leader: str | None) -> None:
        if point := self._reports.add_logged(report, leader):
            self._scorer.note_logged(point, report.ages)
            if self._reports.follows_events and leader in point.values:
                self._count("step", point.step)

    def _count(self, unit: str, count: int | None) -> None:
        if count is not None and (event := self._restarts.note(unit, count)):
            self._channel.send(event)

    def _poll(self, note: Note) -> bool:
        question, call = self._questions[note["question"]], note["call"]
        question.calls[note["rank"]] = call
        if note["question"] == "stop":
            if self._stop and not question.true_at:  # no rank had polled when the request came
                question.true_at.append(call)
                self._broadcast("stop", politely=True)
            return bool(question.true_at) and call >= question.true_at[0]
        if time.monotonic() > self._saved_at + self._period:
            self._saved_at = time.monotonic()
            question.turn_true()
            del question.true_at[:-100]
        return call in question.true_at

    async def _save(self, note: Note, caller: asyncio.StreamReader) -> bool:
        """The calls of several ranks are one save. The first caller carries it out, once the others have come."""
        rank, step = note["rank"], note["step"] if isinstance(note["step"], int) and 0 <= note["step"] < 2**62 else None
        self._explicit = True
        self._scorer.note_training(note.get("training"))
        if save := self._pending:
            save.ranks.add(rank)
            save.joined.set()
            await save.done.wait()
            return True
        self._pending = save = _Save({rank}, note["world_size"], step)
        try:
            await self._gather(save, first_time=rank not in self._savers)
            self._pending = None
            if not (caller.at_eof() or self._failure):  # else the script has died, perhaps with another rank writing
                self._savers |= save.ranks
                await self._store("save", save.step)
        finally:
            save.done.set()
        return True

    async def _gather(self, save: _Save, first_time: bool) -> None:
        """Nothing says which ranks will call, so wait for those that have before, and at first for any that writes."""
        began = time.monotonic()
        while missing := (set(range(save.world_size)) if first_time else self._savers) - save.ranks:
            alive = not first_time and any(self._scripts[rank] for rank in missing)
            patience = STRAGGLER_SECONDS if alive else QUIET_SECONDS
            waited = time.monotonic() - began
            if waited > patience and (waited > 20 * STRAGGLER_SECONDS or await self._is_quiet(patience, writers=False)):
                self._savers -= missing
                return
            save.joined.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(save.joined.wait(), TICK_SECONDS)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._reports.flush()
            if self._stop and self._questions["stop"].true_at and not self._scripts:
                await asyncio.sleep(QUIET_SECONDS)
                self._broadcast("stop", politely=False)  # or a shell would go on to its next program
            overdue = time.monotonic() - self._saved_at - self._period
            if overdue < 0 or self._explicit or self._stop or self._failure:
                continue
            if await self._is_quiet(min(QUIET_SECONDS, self._period / 2)) and not self._explicit:
                await self._store("quiet", None)
            elif overdue > max(self._period, 60):
                remedy = "Call job.save() when it is whole, or keep files that stay open outside it."
                self._warn("quiet", f"The output folder is always being written, so it cannot be stored. {remedy}")

    async def _is_quiet(self, seconds: float, writers: bool = True) -> bool:
        return all(reply.get("still", 0) >= seconds for reply in await self._ask_agents("still", writers=writers))

    async def _store(self, occasion: str, step: int | None) -> list[Note]:
        # An agent sends the metrics that have been printed or logged so far before it answers.
        await self._ask_agents("events")
        ages = await self._ask_agents("still", writers=False) if self._prints_metrics or not self._explicit else []
        if step is not None:
            self._reports.stop_following_events()
            self._reports.advance(step)
        self._reports.flush()
        progress = self._reports.progress
        if self._explicit:
            values = self._scorer.at_save(progress.step)
        else:
            values = self._scorer.at_write(min((each.get("still", 0) for each in ages), default=0), occasion == "final")
        metrics, improved, watch = self._scorer.fields(self._reports.latest, values)
        fields = {"step": progress.step, "epoch": progress.epoch or None, "metrics": metrics, "improved": improved}
        details = {"watch": watch, "counts": self._restarts.counts, "occasion": occasion}
        replies = await self._ask_agents(
            "store", occasion=occasion, explicit=self._explicit, checkpoint=fields, details=details
        )
        if all(reply.get("stored") for reply in replies):
            self._saved_at = time.monotonic()
        return replies

    async def _ask_agents(self, operation: str, **fields: object) -> list[Note]:
        async with self._asking:
            asked = [node for node, writer in self._agents.items() if not writer.is_closing()]
            self._broadcast(operation, serial=next(self._serials), **fields)
            return [await self._replies[node].get() for node in asked]

    def _broadcast(self, operation: str, **fields: object) -> None:
        for writer in self._agents.values():
            wire.send(writer, operation, **fields)

    def _ask_to_stop(self, ended: Ended) -> None:
        if not (self._stop or self._failure or self._exited.is_set()):
            self._stop, question = ended, self._questions["stop"]
            question.calls = {rank: call for rank, call in question.calls.items() if self._scripts[rank]}
            if question.calls:
                question.turn_true()
            self._broadcast("stop", politely=bool(question.calls))

    def _note_exit(self, node: int, ended: Ended) -> None:
        if ended.outcome not in (None, Outcome.FINISHED) and not self._stop:
            self._fail(ended)
            delay = CAUSE_SECONDS if ended.outcome is Outcome.CUT_OFF else 0
            asyncio.get_running_loop().call_later(delay, self._broadcast, "kill")
        self._exits.add(node)
        if len(self._exits) == self._launch.nodes:
            self._exited.set()

    def _fail(self, ended: Ended) -> None:
        """The first failure is the cause of the others, unless it only lost touch with one of them."""
        if not self._failure or self._failure.outcome is Outcome.CUT_OFF:
            self._failure = ended
