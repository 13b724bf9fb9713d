"""Runs a worker's share of one attempt, from the claim to the verdict."""

import logging
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.cluster import Cluster
from paceline.errors import PacelineError
from paceline.formats.roles import BUILTINS
from paceline.logs import subject
from paceline.patience import patiently
from paceline.store.attempts import Assignment, Claim, Ledger, SupersededError
from paceline.store.states import Order, Outcome
from paceline.store.workers import Offer
from paceline_worker.devices import LOOPBACK, find_interface
from paceline_worker.disk import Disk
from paceline_worker.fetching import Fetcher
from paceline_worker.forkserver import ForkServer
from paceline_worker.outbox import Outbox
from paceline_worker.processes import Processes
from paceline_worker.protocol import Briefing, LocalDataset, Rendezvous
from paceline_worker.verdict import MAX_MESSAGE, EndedEarlyError, Verdict
from paceline_worker.watch import TICK_SECONDS, Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """What the attempts on one worker share."""

    cluster: Cluster
    offer: Offer
    server: ForkServer
    disk: Disk
    advertise: str | None
    devices: Sequence[threading.Lock]
    """Held while ranks live. After a freeze, the database may give away a device whose old rank still does."""


class Supervisor:
    def __init__(self, machine: Machine, job_id: str, attempt: int) -> None:
        self._machine = machine
        self._claim = Claim(machine.cluster.database, machine.offer.id, job_id, attempt)
        self._order = Order.RUN

    def tell(self, order: Order) -> None:
        """An order stands until a harsher one comes."""
        if order is not Order.CLAIM:
            self._order = max(self._order, order, key=list(Order).index)

    def run(self, late: bool) -> None:
        """`late` says that the attempt came from a heartbeat's reply, and not from the broker."""
        claim, cluster = self._claim, self._machine.cluster
        subject.set({"job": claim.job_id, "attempt": claim.attempt, "worker": self._machine.offer.name})
        with suppress(SupersededError):
            share = patiently(claim.take)
            log.info("Took attempt %d of %s.", claim.attempt, claim.job_id)
            self._outbox = Outbox(claim, cluster.storage, share.spec.checkpoint.keep_last)
            if late:
                message = "The broker's message did not arrive, so the worker took the job from the database."
                self._outbox.record(Ledger.event, "message_lost", message)
            verdict = self._judge(share)
            if isinstance(self._outbox.error, SupersededError):
                patiently(claim.abandon_objects)
            elif self._outbox.error:
                verdict = _verdict_on(self._outbox.error)
            if verdict.outcome is Outcome.STOPPED:  # the cause is shown only where no user asked for the stop
                verdict = Verdict(Outcome.STOPPED, f'the worker "{self._machine.offer.name}" handed it back')
            patiently(partial(claim.end, verdict.outcome, verdict.message, verdict.error_kind))
            log.info("Attempt %d of %s is over: %s.", claim.attempt, claim.job_id, verdict.outcome or "done")
            cluster.scheduler.wake()
            cluster.janitor.wake()

    def _judge(self, share: Assignment) -> Verdict:
        with ExitStack() as held:
            try:
                name = f"{self._claim.job_id}-{self._claim.attempt}-{self._machine.offer.id}"
                verdict = self._train(share, held.enter_context(self._machine.disk.scratch(name)))
            except Exception as error:
                verdict = _verdict_on(error)
            while self._current_order() is not Order.DROP and not self._outbox.wait_until_empty(TICK_SECONDS):
                pass
            self._outbox.close()
        if self._order is Order.DROP:
            patiently(self._claim.abandon_objects)
            return Verdict(Outcome.STOPPED)
        return verdict

    def _current_order(self) -> Order:
        return Order.DROP if self._outbox.error else self._order

    def _check(self) -> None:
        """Before the ranks start there is nothing to save, so any order ends the share."""
        if (order := self._current_order()) is not Order.RUN:
            raise EndedEarlyError(Verdict(None if order is Order.ABORT else Outcome.STOPPED))

    def _train(self, share: Assignment, scratch: Path) -> Verdict:
        machine = self._machine
        if share.spec.factories() and not machine.cluster.settings.allow_user_code:
            refusal = f'the worker "{machine.offer.name}" runs own code only with PACELINE_ALLOW_USER_CODE=true'
            return Verdict(Outcome.FAILED, refusal, "user_code")
        fetcher = Fetcher(machine.cluster.storage, self._outbox, self._check)
        stall_seconds = machine.cluster.settings.stall_seconds
        address, interface = find_interface(LOOPBACK if len(share.devices) == share.ranks else machine.advertise)
        with ExitStack() as held:
            datasets = {role: self._dataset(share, name, fetcher, held) for role, name in share.spec.uploads().items()}
            listener = None
            if share.first_rank:
                rendezvous = self._follow(share, fetcher, scratch / "resume")
            else:
                checkpoint = fetcher.newest_whole(share.checkpoints, scratch / "resume")
                listener = held.enter_context(socket.create_server((address, 0), backlog=4096))
                port = listener.getsockname()[1]
                rendezvous = Rendezvous(host=address, port=port, checkpoint=checkpoint.id if checkpoint else None)
                self._outbox.record(Ledger.publish, rendezvous.model_dump())
            warm_start = None
            if share.warm_start and not rendezvous.checkpoint:
                fetcher.warm_start(share.warm_start, warm_start := scratch / "warm-start")
            for device in share.devices:
                while not machine.devices[device].acquire(timeout=TICK_SECONDS):
                    self._check()
                held.callback(machine.devices[device].release)

            processes = held.enter_context(Processes(machine.server))
            for rank, device in enumerate(share.devices, start=share.first_rank):
                self._check()
                briefing = Briefing(
                    spec=share.spec,
                    datasets=datasets,
                    folder=scratch / "checkpoints",
                    resume=scratch / "resume" if rendezvous.checkpoint else None,
                    warm_start=warm_start,
                    rank=rank,
                    ranks=share.ranks,
                    device=f"cuda:{device}" if machine.offer.accelerator == "cuda" else "cpu",
                    threads=share.threads,
                    rendezvous=rendezvous,
                    interface=interface,
                    limits=machine.cluster.settings.limits,
                    timeout_seconds=stall_seconds + 5,  # so that the watch, which knows more, speaks first
                )
                processes.start(briefing, scratch, listener if rank == 0 and share.ranks > 1 else None)
            if listener:
                listener.close()
            return Watch(processes, self._outbox, scratch / "checkpoints", stall_seconds).run(self._current_order)

    def _dataset(self, share: Assignment, reference: str, fetcher: Fetcher, held: ExitStack) -> LocalDataset:
        disk = self._machine.disk
        if reference in BUILTINS:
            return LocalDataset(name=reference, cache=held.enter_context(disk.cached(reference.replace(":", "-"))))
        dataset = share.datasets[reference]
        # With the count, as one file can be written to have the hash of several, and of another user's.
        folder = held.enter_context(disk.cached(f"{dataset.sha256}-{dataset.file_count}"))
        return LocalDataset(name=dataset.name, cache=folder, files=fetcher.dataset(dataset, folder))

    def _follow(self, share: Assignment, fetcher: Fetcher, folder: Path) -> Rendezvous:
        """Wait for rank 0's worker to say where to meet, and fetch the checkpoint that it chose."""
        while not (published := patiently(self._claim.rendezvous, self._check)):
            self._check()
            time.sleep(TICK_SECONDS)
        rendezvous = Rendezvous(**published)
        for checkpoint in share.checkpoints:
            if checkpoint.id == rendezvous.checkpoint:
                fetcher.exactly(checkpoint, folder)
        return rendezvous


def _verdict_on(error: Exception) -> Verdict:
    if isinstance(error, EndedEarlyError):
        return error.verdict
    if isinstance(error, OSError | PacelineError):  # this machine's fault, so another attempt may do better
        return Verdict(Outcome.LOST, str(error)[:MAX_MESSAGE])
    log.error("An attempt failed in the worker", exc_info=error)
    return Verdict(Outcome.FAILED, f"{type(error).__name__}: {error}"[:MAX_MESSAGE], "internal")
