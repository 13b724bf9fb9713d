"""A worker: it holds a lease, takes attempts from Celery, and hands them back when it is told to stop."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from celery.worker import WorkController

from paceline.errors import ConflictError
from paceline.home import Home
from paceline.periodic import Periodic
from paceline.states import Directive
from paceline_control.broker import TASK, queue_of
from paceline_control.retries import retry, unless_set
from paceline_control.services import Services
from paceline_control.store.database import DatabaseDownError
from paceline_worker.attempt.supervisor import Supervisor
from paceline_worker.context import WorkerContext
from paceline_worker.devices import Options, describe_worker, find_interface
from paceline_worker.disk import Disk
from paceline_worker.health import DeviceHealth
from paceline_worker.purging import purge
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.runtime.sandbox import Sandbox

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
TIDY_SECONDS = 60.0
DELETIONS_SECONDS = 3.0
DRAIN_SECONDS = 120.0
"""How long a worker that is shutting down waits for its checkpoints to be stored."""
CONSUMER_SECONDS = 3.0


class WorkerProcess:
    def __init__(self, services: Services, server: ForkServer, options: Options, stop: threading.Event) -> None:
        """The worker sets `stop` itself if another one takes its name."""
        if options.advertise:
            find_interface(options.advertise)
        settings = services.settings
        self.info = describe_worker(options, server.hardware(), settings.lease_seconds)
        self.info = replace(self.info, identity=options.name or f"{socket.gethostname()}:{settings.home}")
        self.replaced: ConflictError | None = None
        Home(settings.home).create()
        disk = Disk(settings.home, settings.cache_bytes)
        locks = [threading.Lock() for _ in range(self.info.devices)]
        retest_seconds = settings.device_check_seconds
        shared = self.info.devices > len(server.hardware().gpus)
        health = DeviceHealth(self.info.accelerator, server.environment, retest_seconds, self._publish_faults, shared)
        sandbox = Sandbox(settings) if settings.allow_user_code == "sandboxed" else None
        if sandbox and sandbox.fault:
            log.error("This worker will run no user code, as %s.", sandbox.fault)
        self._context = WorkerContext(services, self.info, server, disk, health, sandbox, options.advertise, locks)
        self._services = services
        self._stop = stop
        self._draining = False
        self._lock = threading.Lock()
        self._attempts: dict[tuple[str, int], Supervisor] = {}
        self._heartbeat = Periodic("heartbeat", self._beat, HEARTBEAT_SECONDS)
        self._tidying = Periodic("disk tidier", self._tidy, TIDY_SECONDS)
        self._deletions = 0.0
        self._watching = Periodic("watch on deleted datasets", self._watch_deletions, DELETIONS_SECONDS)
        self._retesting = Periodic("device tester", health.retest, retest_seconds / 4)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Work for the length of the block. On leaving it, jobs checkpoint and go back to the queue."""
        self._consume()
        retry(lambda: self._services.workers.register(self.info), unless_set(self._stop))
        info = self.info
        log.info('The worker "%s" offers %d %s devices: %s.', info.name, info.devices, info.accelerator, info.platform)
        self._services.scheduler.wake()
        with self._tidying, self._watching, self._retesting:
            with self._heartbeat:
                try:
                    yield
                finally:
                    self._drain()
            with suppress(DatabaseDownError):
                self._services.workers.retire(info.id)

    def _tidy(self) -> None:
        self._context.disk.tidy()
        purge(self._context.disk, self._services.datasets)

    def _watch_deletions(self) -> None:
        if (deletions := self._services.datasets.deletions()) != self._deletions:
            self._deletions = deletions
            self._tidying.wake()

    def _publish_faults(self, reasons: dict[int, str]) -> None:
        retry(lambda: self._services.workers.set_faulty(self.info.id, reasons))
        self._services.scheduler.wake()

    def _consume(self) -> None:
        app = self._services.broker.app

        @app.task(name=TASK, shared=False)
        def run_attempt(job_id: str, attempt: int) -> None:
            self._take(job_id, attempt, late=False)

        ready = threading.Event()
        # The task only starts a supervisor, so no message stays unacknowledged while a job trains.
        controller = WorkController(
            app=app,
            hostname=self.info.id,
            pool_cls="solo",
            queues=[queue_of(self.info.id)],
            ready_callback=lambda _: ready.set(),
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )

        def consume() -> None:
            app.set_current()  # Celery looks a task up in its thread's current app
            controller.start()

        threading.Thread(target=consume, name="celery", daemon=True).start()
        ready.wait(CONSUMER_SECONDS)

    def _take(self, job_id: str, attempt: int, late: bool) -> None:
        key = (job_id, attempt)
        with self._lock:
            if key in self._attempts:
                return
            supervisor = self._attempts[key] = Supervisor(self._context, job_id, attempt)
            if self._draining:
                supervisor.tell(Directive.STOP)

        def supervise() -> None:
            try:
                supervisor.run(late)
            finally:
                with self._lock:
                    del self._attempts[key]
                self._tidying.wake()

        threading.Thread(target=supervise, name=f"{job_id}-{attempt}", daemon=True).start()

    def _beat(self) -> None:
        # Listed before the database is asked: an attempt that begins meanwhile may be missing from the reply.
        with self._lock:
            attempts = dict(self._attempts)
        try:
            directives = self._services.workers.renew(self.info, draining=self._draining)
        except ConflictError as error:
            self.replaced, directives = error, {}
            self._stop.set()
        for key, supervisor in attempts.items():
            supervisor.tell(directives.get(key, Directive.DROP))
        for key, directive in directives.items():
            if directive is Directive.CLAIM:
                self._take(*key, late=True)

    def _drain(self) -> None:
        with self._lock:
            self._draining = True
            attempts = list(self._attempts.values())
        # Said first, or the jobs handed back would be placed here again.
        with suppress(DatabaseDownError, ConflictError):
            self._services.workers.renew(self.info, draining=True)
        if attempts:
            log.info("Saving %d running jobs, to hand them back.", len(attempts))
        for supervisor in attempts:
            supervisor.tell(Directive.STOP)
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._attempts and time.monotonic() < deadline:
            time.sleep(0.02)
