"""A worker: it holds a lease, takes the attempts that it is offered, and hands them back when it is told to stop."""

import logging
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from paceline.errors import ConflictError, OutageError, PacelineError
from paceline.home import Home
from paceline.periodic import Periodic
from paceline.plane.interface import ControlPlane
from paceline.plane.records import SystemSample
from paceline.retries import retry, unless_set
from paceline.settings import Settings
from paceline.states import Directive
from paceline_worker.attempt.supervisor import Supervisor
from paceline_worker.context import WorkerContext
from paceline_worker.devices import Options, describe_worker, find_interface
from paceline_worker.disk import Disk
from paceline_worker.health import DeviceHealth
from paceline_worker.images.toolbox import Toolbox
from paceline_worker.limits.cgroups import Cgroups
from paceline_worker.purging import purge
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.runtime.policy import CodePolicy
from paceline_worker.system.gpus import GpuReader
from paceline_worker.system.meter import WorkerMeter
from paceline_worker.system.sampling import SystemSampler

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
TIDY_SECONDS = 60.0
DELETIONS_SECONDS = 3.0


class WorkerProcess:
    def __init__(
        self,
        plane: ControlPlane,
        settings: Settings,
        server: ForkServer,
        options: Options,
        stop: threading.Event,
        polls: bool = False,
    ) -> None:
        """The worker sets `stop` itself if another one takes its name, or its token is revoked.

        With `polls` there is no broker: each heartbeat waits for news, and the next follows at once.
        """
        try:
            address, _ = find_interface(options.advertise)
        except PacelineError:
            if options.advertise:
                raise
            address = None  # only a job that spans workers needs one
        Home(settings.home).create()
        tools = Toolbox(settings, policy := CodePolicy(settings))
        if tools.fault and settings.allow_user_code:  # asked now, while the fork server is still starting
            log.info("This worker will run no image, as %s.", tools.fault)
        self.info = describe_worker(options, server.hardware(), settings.lease_seconds)
        # A pilot never comes back, and the next one on its machine must not inherit its drain.
        identity = self.info.id if options.pool else options.name or f"{socket.gethostname()}:{settings.home}"
        self.replaced: ConflictError | None = None
        disk = Disk(settings.home, settings.cache_bytes)
        disk.tidy()
        locks = [threading.Lock() for _ in range(self.info.devices)]
        retest_seconds = settings.device_check_seconds
        shared = self.info.devices > len(server.hardware().gpus)
        health = DeviceHealth(self.info.accelerator, server.environment, retest_seconds, self._publish_faults, shared)
        if policy.fault:
            log.error("This worker will run no user code, as %s.", policy.fault)
        # One that has the servers' addresses fails a job that its setting forbids, as that is to match the API's.
        runs_own_code = not policy.fault and (not polls or bool(settings.allow_user_code))
        self.info = replace(self.info, address=address, sandbox_fault=policy.fault)
        self.info = replace(
            self.info, identity=identity, runs_own_code=runs_own_code, runs_images=not tools.fault, disk_bytes=disk.room
        )
        cgroups = Cgroups.find().prepared() if settings.cgroups else Cgroups()
        gpus = GpuReader(server.hardware().uuids[: self.info.devices] if self.info.accelerator == "cuda" else [])
        meter, self._samples = WorkerMeter(os.getpid(), disk.home, gpus), deque[SystemSample](maxlen=1)
        self._sampler = SystemSampler(meter.read, self._samples.append, time.monotonic())
        self._context = WorkerContext(
            plane,
            settings,
            self.info,
            server,
            disk,
            health,
            policy,
            tools,
            cgroups,
            meter,
            options.advertise,
            locks,
            stop,
        )
        self._plane = plane
        self._stop = stop
        self._polls = polls
        self._lifetime = options.lifetime
        self._busy_at = time.monotonic()
        self._draining = False
        self._lock = threading.Lock()
        self._attempts: dict[tuple[str, int], Supervisor] = {}
        self._heartbeat = Periodic("heartbeat", self._beat, 0 if polls else HEARTBEAT_SECONDS)
        self._tidying = Periodic("disk tidier", self._tidy, TIDY_SECONDS)
        self._deletions = 0.0
        self._watching = Periodic("watch on deleted datasets", self._watch_deletions, DELETIONS_SECONDS)
        self._retesting = Periodic("device tester", health.retest, retest_seconds / 4)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Work for the length of the block. On leaving it, jobs checkpoint and go back to the queue."""
        retry(lambda: self._plane.register(self.info), unless_set(self._stop))
        info, self._busy_at = self.info, time.monotonic()
        log.info('The worker "%s" offers %d %s devices: %s.', info.name, info.devices, info.accelerator, info.platform)
        with self._tidying, self._watching, self._retesting, self._sampler.running():
            may_leave = partial(self._plane.leave_if_idle, info.id)
            with self._heartbeat, self._lifetime.watched(self._idle_seconds, may_leave, self._stop):
                try:
                    yield
                finally:
                    self._drain()
            with suppress(OutageError, ConflictError):
                self._plane.retire(info.id)

    def _idle_seconds(self) -> float:
        with self._lock:
            return 0.0 if self._attempts else time.monotonic() - self._busy_at

    def _tidy(self) -> None:
        (disk := self._context.disk).tidy()
        purge(disk, self._plane)
        if not math.isclose(disk.room, self.info.disk_bytes or 0, rel_tol=0.01):
            self._plane.set_room(self.info.id, disk.room)
            self.info = replace(self.info, disk_bytes=disk.room)

    def _watch_deletions(self) -> None:
        if (deletions := self._plane.deletions()) != self._deletions or self._context.disk.has_grown:
            self._deletions = deletions
            self._tidying.wake()

    def _publish_faults(self, reasons: dict[int, str]) -> None:
        retry(lambda: self._plane.set_faulty(self.info.id, reasons))

    def take(self, job_id: str, attempt: int, late: bool = False) -> None:
        """Claim an attempt and run it, in a thread of its own."""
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
                    self._busy_at = time.monotonic()
                self._tidying.wake()

        threading.Thread(target=supervise, name=f"{job_id}-{attempt}", daemon=True).start()

    def _beat(self) -> None:
        # Listed before the database is asked: an attempt that begins meanwhile may be missing from the reply.
        with self._lock:
            attempts = dict(self._attempts)
        try:
            orders = self._plane.heartbeat(self.info, self._draining, self._samples.pop() if self._samples else None)
        except ConflictError as error:
            self.replaced, orders = error, []
            self._stop.set()
            self._pause()
        except Exception:
            self._pause()
            raise
        directives = {(order.job_id, order.attempt): order.directive for order in orders}
        for key, supervisor in attempts.items():
            supervisor.tell(directives.get(key, Directive.DROP))
        for order in orders:
            if visited := attempts.get((order.job_id, order.attempt)):
                visited.reception.expect(order.visits)
        for key, directive in directives.items():
            if directive is Directive.CLAIM:
                self.take(*key, late=not self._polls)

    def _pause(self) -> None:
        time.sleep(HEARTBEAT_SECONDS if self._polls else 0)

    def _drain(self) -> None:
        deadline = time.monotonic() + self._lifetime.drain_seconds
        with self._lock:
            self._draining = True
            attempts = list(self._attempts.values())
        # Said first, or the jobs handed back would be placed here again.
        with suppress(OutageError, ConflictError):
            self._plane.heartbeat(self.info, draining=True)
        if attempts:
            log.info("Saving %d running jobs, to hand them back.", len(attempts))
        for supervisor in attempts:
            supervisor.tell(Directive.STOP)
        while self._attempts and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._attempts:
            late = ", ".join(job_id for job_id, _ in self._attempts.copy())
            log.warning("Gave up on %s, which will go on from an earlier checkpoint. Raise --drain-seconds.", late)
