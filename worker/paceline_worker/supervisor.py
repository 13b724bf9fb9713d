"""Runs a worker's part of one attempt: claims it, fetches its inputs, runs its workload, and records how it ended."""

import itertools
import logging
import pkgutil
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.cluster import Cluster
from paceline.errors import PacelineError
from paceline.formats.roles import BUILTINS
from paceline.logs import subject
from paceline.retries import retry
from paceline.spec import WorkloadSpec, parse_job
from paceline.store.attempts import Assignment, Claim, SupersededError
from paceline.store.records import AttemptWriter
from paceline.store.states import Directive, Outcome
from paceline.store.workers import WorkerInfo
from paceline_worker.devices import LOOPBACK, find_interface
from paceline_worker.disk import Disk
from paceline_worker.fetching import Fetcher
from paceline_worker.forkserver import ForkServer
from paceline_worker.health import DeviceHealth
from paceline_worker.monitor import TICK_SECONDS, Monitor
from paceline_worker.outbox import Outbox
from paceline_worker.status import MAX_MESSAGE, EndedEarlyError, ExitStatus, describe, storable
from paceline_worker.workload import Launch, LocalDataset, Rendezvous, Workload

log = logging.getLogger(__name__)

_UNRECORDED = ExitStatus(
    Outcome.FAILED, "The worker could not record how the attempt ended; its log says why.", "internal"
)


@dataclass(frozen=True)
class WorkerContext:
    """What the attempts on one worker share."""

    cluster: Cluster
    info: WorkerInfo
    server: ForkServer
    disk: Disk
    health: DeviceHealth
    advertise: str | None
    devices: Sequence[threading.Lock]
    """Held while ranks live. After a freeze, the database may give away a device whose old rank still does."""


class Supervisor:
    def __init__(self, context: WorkerContext, job_id: str, attempt: int) -> None:
        self._context = context
        self._claim = Claim(context.cluster.database, context.info.id, job_id, attempt)
        self._directive = Directive.RUN

    def tell(self, directive: Directive) -> None:
        """A directive stands until a harsher one comes."""
        if directive is not Directive.CLAIM:
            self._directive = max(self._directive, directive, key=list(Directive).index)

    def run(self, late: bool) -> None:
        """`late` says that the attempt came from a heartbeat's reply, and not from the broker."""
        claim, cluster = self._claim, self._context.cluster
        subject.set({"job": claim.job_id, "attempt": claim.attempt, "worker": self._context.info.name})
        with suppress(SupersededError):
            assignment = retry(claim.take)
            log.info("Took attempt %d of %s.", claim.attempt, claim.job_id)
            try:
                status = self._run_and_deliver(assignment, late)
            except Exception as error:
                status = _status_of(error)
            if status.outcome is Outcome.STOPPED:  # the cause is shown only where no user asked for the stop
                status = ExitStatus(Outcome.STOPPED, f'the worker "{self._context.info.name}" handed it back')
            self._end(status)
            log.info("Attempt %d of %s is over: %s.", claim.attempt, claim.job_id, status.outcome or "done")
            cluster.scheduler.wake()
            cluster.janitor.wake()

    def _end(self, status: ExitStatus) -> None:
        """The worker's lease keeps the job running and its devices held until this succeeds, so it never gives up."""
        for each in itertools.chain([status], itertools.repeat(_UNRECORDED)):
            try:
                message = each.message and storable(each.message[:MAX_MESSAGE])
                return retry(partial(self._claim.end, each.outcome, message, each.error_kind))
            except SupersededError:
                raise
            except Exception:
                log.exception("Could not record the end of the attempt, with %a", each)
                time.sleep(1)

    def _run_and_deliver(self, assignment: Assignment, late: bool) -> ExitStatus:
        claim, context, spec = self._claim, self._context, parse_job(assignment.spec)
        name = f"{claim.job_id}-{claim.attempt}-{context.info.id}"
        with (
            context.disk.scratch(name) as scratch,
            closing(Outbox(claim, context.cluster, spec.checkpoint.keep_last, assignment.room)) as self._outbox,
        ):
            if late:
                message = "The broker's message did not arrive, so the worker took the job from the database."
                self._outbox.record(AttemptWriter.event, "message_lost", message)
            try:
                status = self._run_workload(assignment, spec, scratch)
            except Exception as error:
                status = _status_of(error)
            while self._current_directive() is not Directive.DROP and not self._outbox.flush(TICK_SECONDS):
                pass
            failure = self._outbox.error
        if self._directive is Directive.DROP or isinstance(failure, SupersededError):
            retry(claim.abandon_objects)
            return ExitStatus(Outcome.STOPPED)
        return _status_of(failure) if failure else status

    def _current_directive(self) -> Directive:
        return Directive.DROP if self._outbox.error else self._directive

    def _check(self) -> None:
        """Before the workload starts there is nothing to save, so any directive ends the attempt."""
        if (directive := self._current_directive()) is not Directive.RUN:
            raise EndedEarlyError(None if directive is Directive.ABORT else Outcome.STOPPED)

    def _run_workload(self, assignment: Assignment, spec: WorkloadSpec, scratch: Path) -> ExitStatus:
        context, settings = self._context, self._context.cluster.settings
        if spec.factories() and not settings.allow_user_code:
            refusal = f'the worker "{context.info.name}" runs own code only with PACELINE_ALLOW_USER_CODE=true'
            return ExitStatus(Outcome.FAILED, refusal, "user_code")
        with ExitStack() as held:
            launch, listener = self._prepare(assignment, spec, scratch, held)
            for device in assignment.devices:
                while not context.devices[device].acquire(timeout=TICK_SECONDS):
                    self._check()
                held.callback(context.devices[device].release)
            self._check()
            workload: Workload = pkgutil.resolve_name(spec.runner)(launch, context.server)
            with closing(workload):
                workload.start(listener)
                if listener:
                    listener.close()
                used = sum(each.seconds for each in assignment.checkpoints if each.id == launch.rendezvous.checkpoint)
                monitor = Monitor(workload, spec, used, self._outbox, settings)
                status = monitor.run(self._current_directive)
            endings = {
                device: monitor.endings.get(rank)
                for rank, device in enumerate(assignment.devices, assignment.first_rank)
            }
            return context.health.review(status, endings)

    def _prepare(
        self, assignment: Assignment, spec: WorkloadSpec, scratch: Path, held: ExitStack
    ) -> tuple[Launch, socket.socket | None]:
        """Fetch the inputs, and agree with the attempt's other workers on a checkpoint and a place to meet."""
        context, settings = self._context, self._context.cluster.settings
        fetcher = Fetcher(context.cluster.storage, self._outbox, self._check)
        address, interface = find_interface(
            LOOPBACK if len(assignment.devices) == assignment.ranks else context.advertise
        )
        datasets = {role: self._dataset(name, fetcher, held) for role, name in spec.uploads().items()}
        listener, resume, warm_start = None, scratch / "resume", None
        if assignment.first_rank:
            rendezvous = self._follow(assignment, fetcher, resume)
        else:
            checkpoint = fetcher.newest_whole(assignment.checkpoints, resume)
            listener = held.enter_context(socket.create_server((address, 0), backlog=4096))
            port = listener.getsockname()[1]
            rendezvous = Rendezvous(host=address, port=port, checkpoint=checkpoint.id if checkpoint else None)
            self._outbox.record(AttemptWriter.publish, rendezvous.model_dump())
        if assignment.warm_start and not rendezvous.checkpoint:
            fetcher.warm_start(assignment.warm_start, warm_start := scratch / "warm-start")
        launch = Launch(
            spec=assignment.spec,
            datasets=datasets,
            scratch=scratch,
            checkpoints=scratch / "checkpoints",
            resume=resume if rendezvous.checkpoint else None,
            warm_start=warm_start,
            devices=dict(enumerate(map(context.health.name, assignment.devices), assignment.first_rank)),
            world_size=assignment.ranks,
            threads=assignment.threads,
            rendezvous=rendezvous,
            interface=interface,
            timeout_seconds=settings.stall_seconds + 5,  # so that the monitor, which knows more, speaks first
            limits=settings.limits,
        )
        return launch, listener

    def _dataset(self, reference: str, fetcher: Fetcher, held: ExitStack) -> LocalDataset:
        disk = self._context.disk
        if reference in BUILTINS:
            return LocalDataset(name=reference, cache=held.enter_context(disk.cached(reference.replace(":", "-"))))
        dataset = retry(partial(self._claim.dataset, reference), self._check)
        # With the count, as one file can be written to have the hash of several, and of another user's.
        folder = held.enter_context(disk.cached(f"{dataset.sha256}-{dataset.file_count}"))
        return LocalDataset(name=dataset.name, cache=folder, files=fetcher.dataset(dataset, folder))

    def _follow(self, assignment: Assignment, fetcher: Fetcher, folder: Path) -> Rendezvous:
        """Wait for rank 0's worker to say where to meet, and fetch the checkpoint that it chose."""
        while not (published := retry(self._claim.rendezvous, self._check)):
            self._check()
            time.sleep(TICK_SECONDS)
        rendezvous = Rendezvous(**published)
        for checkpoint in assignment.checkpoints:
            if checkpoint.id == rendezvous.checkpoint:
                fetcher.exactly(checkpoint, folder)
        return rendezvous


def _status_of(error: Exception) -> ExitStatus:
    if isinstance(error, EndedEarlyError):
        return error.status
    if isinstance(error, OSError | PacelineError):  # this machine's fault, so another attempt may do better
        return ExitStatus(Outcome.LOST, str(error))
    log.error("An attempt failed in the worker", exc_info=error)
    return ExitStatus(Outcome.FAILED, describe(error), "internal")
