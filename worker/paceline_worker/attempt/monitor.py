"""Follows a workload until its ranks have exited: passes on their reports, and kills them when they overstay."""

import math
import signal
import time
from collections.abc import Callable

from paceline.plane.records import Found
from paceline.settings import Settings
from paceline.spec import SpecError, WorkloadSpec
from paceline.spec.decisions import Decisions
from paceline.states import Directive, Outcome
from paceline_worker import messages
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.attempt.trackers import TrackerWatch
from paceline_worker.inputs.serving import DataServer
from paceline_worker.lines import MAX_LINE_CHARACTERS, Masker
from paceline_worker.status import EndedEarlyError, ExitStatus
from paceline_worker.visits.stacks import stacks_of
from paceline_worker.workload import Workload

TICK_SECONDS = 0.05
PEER_SECONDS = 1.0
"""Once a rank has failed, the others have this long to finish a checkpoint and to say what they saw."""
MAX_GRACES = 10
"""A job that must stop and still makes progress, as in a long validation, gets so many grace periods."""
_PASSED_ON = (
    messages.Started,
    messages.ProgressReport,
    messages.MetricsReport,
    messages.SummaryReport,
    messages.ArtifactReport,
)


class Monitor:
    def __init__(
        self, workload: Workload, spec: WorkloadSpec, outbox: Outbox, settings: Settings, data: DataServer
    ) -> None:
        self.endings: dict[int, messages.Ended] = {}
        """Each rank's own account of how it ended."""
        self._workload = workload
        self._spec = spec
        self._outbox = outbox
        self._settings = settings
        self._data = data
        self._seconds_left = (spec.time_limit_seconds or math.inf) - workload.launch.resumed.seconds
        self._grace = settings.grace_seconds + spec.stop_seconds
        self._mask = Masker(workload.launch.user.secrets.values())
        self._status, self._trackers = ExitStatus(), TrackerWatch()
        self._living = set(workload.ranks)
        self._compiling: dict[int, bool] = {}
        self._started = self._killed = False
        self._asked_at = self._limit_at = self._kill_at = math.inf
        self._heard_at = self._waited_at = time.monotonic()
        self._is_overdue = False

    def run(self, directive: Callable[[], Directive]) -> ExitStatus:
        while self._living:
            for rank, message in self._workload.messages(TICK_SECONDS):
                self._receive(rank, message)
            self._obey(directive())
            self._check_clocks()
            if time.monotonic() >= self._kill_at and not self._killed:
                self._killed = True
                self._log_stacks_if_hung()
                self._workload.kill()
        return self._status

    def _obey(self, directive: Directive) -> None:
        can_stop = self._started and not any(self._compiling.values())
        if directive is Directive.ABORT:
            self._conclude(ExitStatus(), PEER_SECONDS)
        elif directive is Directive.DROP or (directive is Directive.STOP and not can_stop):
            self._conclude(ExitStatus(Outcome.STOPPED), 0)
        elif directive is Directive.STOP and self._asked_at == math.inf:
            self._asked_at = time.monotonic()
            self._workload.ask_to_stop()

    def _check_clocks(self) -> None:
        if not self._living or self._kill_at < math.inf:
            return
        grace, stall = self._grace, self._settings.stall_seconds
        if self._overstayed(self._limit_at):
            limit = f"It did not stop at its limit of {self._spec.time_limit_seconds:g} s, so it was killed."
            advice = "Its last checkpoint stands. Look in the log for a step that never returns."
            self._conclude(ExitStatus(Outcome.FAILED, f"{limit} {advice}", "time_limit"), 0)
        elif self._overstayed(self._asked_at):
            message = f"It was killed, as it did not stop within its grace of {grace:g} s. Its last checkpoint stands."
            self._outbox.event("killed", message)
            self._conclude(ExitStatus(Outcome.STOPPED), 0)
        elif self._has_stalled(stall):
            self._conclude(ExitStatus(Outcome.LOST, f"its ranks made no progress for {stall:g} s"), 0)
        self._is_overdue = self._kill_at < math.inf

    def _log_stacks_if_hung(self) -> None:
        """Another worker may have been first to give up, and the rank that holds up the others may well be here."""
        is_quiet = time.monotonic() - max(self._heard_at, self._waited_at) > self._settings.stall_seconds / 2
        if not (self._is_overdue or (is_quiet and self._status.outcome is None)):
            return
        stacks, first = stacks_of(self._workload), min(self._workload.ranks)
        if stacks.error:
            self._outbox.log(first, [f"Of the stacks before the kill: {stacks.error}."])
        for process in stacks.processes:
            rank = process.rank if process.rank in self._workload.ranks else None
            # Not its command line: members read the log, and it may be a visitor's.
            lines = [f"Before the kill, the stack of process {process.title}:", *process.lines()]
            self._outbox.log(first if rank is None else rank, lines)

    def _has_stalled(self, seconds: float) -> bool:
        """To wait for streamed data is not to hang."""
        is_quiet = time.monotonic() - max(self._heard_at, self._waited_at) > seconds
        if self._data.is_awaited(seconds) or (is_quiet and self._data.was_awaited_elsewhere()):
            self._waited_at, is_quiet = time.monotonic(), False
        return is_quiet

    def _overstayed(self, since: float) -> bool:
        grace, clock = self._grace, time.monotonic()
        if clock > since + MAX_GRACES * grace:
            return True
        return clock > max(since, self._heard_at) + grace and not self._is_saving(grace)

    def _is_saving(self, seconds: float) -> bool:
        """A rank sends nothing while it writes a checkpoint, which for a large one takes long."""
        try:
            paths = self._workload.launch.checkpoints.rglob("*")
            return any(path.stat().st_mtime > time.time() - seconds for path in paths)
        except FileNotFoundError:  # renamed or removed just now
            return True

    def _conclude(self, status: ExitStatus, kill_in: float) -> None:
        self._status = self._status.worse(status)
        self._kill_at = min(self._kill_at, time.monotonic() + kill_in)

    def _receive(self, rank: int, message: messages.Message) -> None:
        if isinstance(message, messages.Output):  # not a sign of progress: a rank that hangs may well keep printing
            self._outbox.log(rank, lines := [self._mask(line)[:MAX_LINE_CHARACTERS] for line in message.lines])
            for run in self._trackers.runs(lines):
                self._outbox.record(run)
            return
        self._heard_at = time.monotonic()
        match message:
            case messages.Started() if not self._started:
                self._started, self._limit_at = True, self._heard_at + self._seconds_left
            case messages.Compiling():
                self._compiling[rank] = message.is_busy
            case messages.StepReport() if self._workload.launch.kernels:
                self._outbox.compiled_step(message.name, self._workload.launch.kernels)
            case messages.Ended(outcome=outcome):
                if outcome is Outcome.UNFIT and self._started:  # its data did fit, and room may be made for its files
                    outcome = Outcome.LOST
                self.endings[rank] = message
                if outcome is not Outcome.FINISHED or rank == 0:  # only rank 0 knows that the results are written
                    orderly = outcome in (None, Outcome.FINISHED, Outcome.STOPPED)
                    status = ExitStatus(outcome, message.message and self._mask(message.message), message.error_kind)
                    self._conclude(status, math.inf if orderly else PEER_SECONDS)
            case messages.Exited():
                self._living.discard(rank)
                if rank not in self.endings and not self._killed:
                    self._conclude(self._death(rank, message.code), PEER_SECONDS)
        is_shard = isinstance(message, messages.CheckpointReport) and message.shard
        if rank == 0 or is_shard or isinstance(message, messages.EventReport):  # otherwise rank 0 speaks for the job
            self._record(message)

    def _record(self, message: messages.Message) -> None:
        match message:
            case messages.EventReport():
                self._outbox.event(message.kind, self._mask(message.message), message.step)
            case messages.DatasetReport():
                self._outbox.record(Found(field=self._spec.field_of(message.role), contents=message.contents))
            case messages.DecisionsReport():
                self._outbox.record(messages.DecisionsReport(decided=self._taken_up(message.decided)))
            case messages.CheckpointReport():
                self._outbox.checkpoint(message, below=self._workload.launch.checkpoints)
            case _ if isinstance(message, _PASSED_ON):
                self._outbox.record(message)

    def _taken_up(self, sent: Decisions) -> Decisions:
        """Own code can send these too. The control plane would refuse them as well, but could not mask the reason."""
        try:
            self._spec = self._spec.given_decisions(sent)
        except SpecError as error:
            raise EndedEarlyError(
                Outcome.FAILED, self._mask(f"its decisions are refused: {error}"), "user_code"
            ) from None
        return {path: each.model_copy(update={"reason": self._mask(each.reason)}) for path, each in sent.items()}

    def _death(self, rank: int, code: int | None) -> ExitStatus:
        if code is None:
            return ExitStatus(Outcome.LOST, "the worker's fork server died")
        if code == -signal.SIGKILL:
            cause = f"rank {rank} was killed, as happens when memory runs out"
            return ExitStatus(Outcome.KILLED, f"{cause} (if that repeats, {self._spec.memory_advice()})")
        how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return ExitStatus(Outcome.LOST, f"rank {rank} {how}")
