"""Runs a worker's part of one attempt: claims it, fetches its inputs, runs its workload, and records how it ended."""

import itertools
import logging
import pkgutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from paceline.errors import NO_ROOM, PacelineError, storable
from paceline.logs import subject
from paceline.plane.interface import PREFETCH, Assignment, SupersededError, Ticket
from paceline.plane.records import READY, Meeting, SystemSample
from paceline.plane.room import remedy
from paceline.retries import retry
from paceline.spec import WorkloadSpec, parse_job
from paceline.states import Directive, Outcome
from paceline_worker.attempt.monitor import TICK_SECONDS, Monitor
from paceline_worker.attempt.outbox import Outbox
from paceline_worker.attempt.preparation import Preparation
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.context import WorkerContext
from paceline_worker.limits.allowance import JobAllowance
from paceline_worker.limits.enclosure import Enclosure
from paceline_worker.limits.watchdog import Watchdog, give_back_room
from paceline_worker.status import MAX_MESSAGE, EndedEarlyError, ExitStatus, describe
from paceline_worker.system.gpus import IdleWatch
from paceline_worker.system.sampling import SystemSampler
from paceline_worker.visits.reception import Reception
from paceline_worker.workload import Workload

log = logging.getLogger(__name__)

_UNRECORDED = ExitStatus(
    Outcome.FAILED, "The worker could not record how the attempt ended; its log says why.", "internal"
)


class Supervisor:
    def __init__(self, context: WorkerContext, job_id: str, attempt: int) -> None:
        self._context = context
        self._plane, self._ticket = context.plane, Ticket.new(context.info.id, job_id, attempt)
        self._directive, self._offered_at = Directive.RUN, time.monotonic()
        self._is_prefetch = attempt == PREFETCH
        self.reception = Reception(context, self._ticket)

    def tell(self, directive: Directive) -> None:
        """A directive stands until a harsher one comes."""
        if directive is not Directive.CLAIM:
            self._directive = max(self._directive, directive, key=list(Directive).index)

    def run(self, late: bool) -> None:
        """`late` says that the attempt came from a heartbeat's reply, and not from the broker."""
        ticket = self._ticket
        subject.set({"job": ticket.job_id, "attempt": ticket.attempt, "worker": self._context.info.name})
        with suppress(SupersededError):
            assignment = retry(partial(self._plane.claim, ticket))
            task = "the prefetch" if self._is_prefetch else f"attempt {ticket.attempt}"
            log.info("Took %s of %s.", task, ticket.job_id)
            try:
                status = self._run_and_deliver(assignment, late)
            except Exception as error:
                status = _status_of(error)
            if status.outcome is Outcome.STOPPED:  # the cause is shown only where no user asked for the stop
                status = ExitStatus(Outcome.STOPPED, f'the worker "{self._context.info.name}" handed it back')
            self._end(status)
            log.info("%s of %s is over: %s.", task.capitalize(), ticket.job_id, status.outcome or "done")

    def _end(self, status: ExitStatus) -> None:
        """The worker's lease keeps the job running and its devices held until this succeeds, so it never gives up."""
        for each in itertools.chain([status], itertools.repeat(_UNRECORDED)):
            try:
                message = each.message and storable(each.message[:MAX_MESSAGE])
                return retry(partial(self._plane.end, self._ticket, each.outcome, message, each.error_kind))
            except SupersededError:
                raise
            except Exception:
                log.exception("Could not record the end of the attempt, with %a", each)
                time.sleep(1)

    def _run_and_deliver(self, assignment: Assignment, late: bool) -> ExitStatus:
        ticket, context = self._ticket, self._context
        asked, longest = assignment.spec.get("grace_seconds", 0), context.settings.longest_grace
        if asked > longest:
            assignment = replace(assignment, spec=assignment.spec | {"grace_seconds": longest})
        spec = parse_job(assignment.spec)
        with (
            context.disk.scratch(None if self._is_prefetch else ticket.job_id) as scratch,
            closing(Outbox(self._plane, ticket, spec.checkpoint.keep_last, assignment)) as self._outbox,
        ):
            if asked > longest and not assignment.node:
                limit = "as PACELINE_MAX_GRACE_SECONDS allows no more"
                message = f"It gets {longest:g} of its {asked:g} grace_seconds, {limit}."
                self._outbox.event("warning", message)
            if late and not self._is_prefetch:
                message = "The broker's message did not arrive, so the worker took the job from the database."
                self._outbox.event("message_lost", message)
            try:
                status = self._run_workload(assignment, spec, scratch)
            except Exception as error:
                status = _status_of(error)
            give_back_room(context.disk, scratch)
            while self._current_directive() is not Directive.DROP and not self._outbox.flush(TICK_SECONDS):
                pass
            failure = self._outbox.error
        if self._directive is Directive.DROP or isinstance(failure, SupersededError):
            retry(partial(self._plane.abandon, ticket))
            return ExitStatus(Outcome.STOPPED)
        return _status_of(failure) if failure else status

    def _current_directive(self) -> Directive:
        return Directive.DROP if self._outbox.error else self._directive

    def _check(self) -> None:
        """Before the workload starts there is nothing to save, so any directive ends the attempt."""
        if (directive := self._current_directive()) is not Directive.RUN:
            raise EndedEarlyError(None if directive is Directive.ABORT else Outcome.STOPPED)

    def _run_workload(self, assignment: Assignment, spec: WorkloadSpec, scratch: Path) -> ExitStatus:
        context = self._context
        if spec.factories() and (refusal := context.policy.refusal(assignment.nodes)):
            return ExitStatus(Outcome.FAILED, f'the worker "{context.info.name}" {refusal}', "user_code")
        with ExitStack() as held:
            enclosure = self._enclose(assignment, spec, scratch, held)
            scope = AttemptScope(context, self._ticket, assignment, spec, self._outbox, self._check, held, enclosure)
            preparation = Preparation(scope)
            if self._is_prefetch:
                preparation.prefetch()
                return ExitStatus(Outcome.FINISHED)
            try:
                launch = preparation.launch()
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                return self._out_of_room(spec, scratch, str(error))
            for device in assignment.devices:
                while not context.devices[device].acquire(timeout=TICK_SECONDS):
                    self._check()
                held.callback(context.devices[device].release)
            if assignment.nodes > 1:
                self._await_other_workers(assignment)
            self._check()
            launch.user.runtime = enclosure.around(launch.user.runtime, scratch / "tmp")
            workload: Workload = pkgutil.resolve_name(spec.runner)(launch, context.server)
            with closing(workload), _watching(enclosure, workload, spec) as watchdog:
                preparation.inputs.server.is_in_use = True
                workload.start(preparation.listener)
                if preparation.listener:
                    preparation.listener.close()
                monitor = Monitor(workload, spec, self._outbox, context.settings, preparation.inputs.server)
                with self.reception.open(workload), self._sampling(assignment, workload, watchdog):
                    status = monitor.run(self._current_directive)
                if watchdog:
                    watchdog.has_failed = status.outcome not in (None, Outcome.FINISHED, Outcome.STOPPED)
            if status.outcome is Outcome.UNFIT:
                return self._out_of_room(spec, scratch, status.message)
            if status.outcome is Outcome.FINISHED:
                preparation.inputs.check_unchanged()
            if context.leaving.is_set() and _could_be_sigterm(status):
                return ExitStatus(Outcome.STOPPED)
            speakers = itertools.cycle(workload.ranks)  # one process may speak for all of the devices
            endings = {device: monitor.endings.get(next(speakers)) for device in assignment.devices}
            return context.health.review(status, endings)

    @contextmanager
    def _sampling(self, assignment: Assignment, workload: Workload, watchdog: Watchdog | None) -> Iterator[None]:
        context = self._context
        gpus = set(map(context.health.gpu, assignment.devices))
        idleness = IdleWatch(gpus, context.info.name)

        def send(sample: SystemSample) -> None:
            for record in filter(None, [sample, idleness.note(sample)]):
                self._outbox.record(record)

        with (
            context.meter.of_job(workload.roots, watchdog, workload.launch.scratch, workload.caches(), gpus) as read,
            SystemSampler(read, send, self._offered_at).running(),
        ):
            yield

    def _enclose(self, assignment: Assignment, spec: WorkloadSpec, scratch: Path, held: ExitStack) -> Enclosure:
        """A built-in trainer is held only to the amounts that its spec names."""
        context = self._context
        by_default = context.settings.default_limits and bool(spec.factories())
        allowance = JobAllowance.of(
            spec.resources, context.info, len(assignment.devices), context.disk.room, by_default
        )
        return Enclosure(
            allowance, held.enter_context(context.cgroups.holding(asdict(allowance))), context.disk, scratch
        )

    def _out_of_room(self, spec: WorkloadSpec, scratch: Path, cause: str | None) -> ExitStatus:
        """The disk filled before the first step. It would again, unless another job has a part of it."""
        full = f'the disk of the worker "{self._context.info.name}" is too small for its data ({cause})'
        if self._context.disk.is_shared(scratch):
            return ExitStatus(Outcome.LOST, f"{full}, while other jobs use it")
        return ExitStatus(Outcome.UNFIT, f"{full}. {remedy(spec)}")

    def _await_other_workers(self, assignment: Assignment) -> None:
        """Ranks that started now would seem to stall for as long as another worker downloads or installs."""
        self._outbox.record(Meeting(node=assignment.node))
        told = partial(self._plane.rendezvous, self._ticket)
        while len((retry(told, self._check) or {}).get(READY, [])) < assignment.nodes:
            self._check()
            time.sleep(TICK_SECONDS)


def _watching(enclosure: Enclosure, workload: Workload, spec: WorkloadSpec) -> AbstractContextManager[Watchdog | None]:
    if not (spec.factories() or enclosure.allowance.named):
        return nullcontext()
    return enclosure.watching(workload.roots, workload.launch.user.runtime.view.writable, workload.caches())


def _could_be_sigterm(status: ExitStatus) -> bool:
    """Slurm and systemd signal all of a worker's processes at once. A fault of the job's own will show again."""
    return status.outcome in (Outcome.LOST, Outcome.CUT_OFF) or status.error_kind == "user_code"


def _status_of(error: Exception) -> ExitStatus:
    if isinstance(error, EndedEarlyError):
        return error.status
    if isinstance(error, SupersededError):
        return ExitStatus(Outcome.STOPPED)
    if isinstance(error, OSError | PacelineError):  # this machine's fault, so another attempt may do better
        return ExitStatus(Outcome.LOST, str(error))
    log.error("An attempt failed in the worker", exc_info=error)
    return ExitStatus(Outcome.FAILED, describe(error), "internal")
