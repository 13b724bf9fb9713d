"""The embedded service: the API and a worker in one process."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from paceline.home import Home
from paceline.starting import importing

if TYPE_CHECKING:
    from paceline.settings import Settings

log = logging.getLogger(__name__)


@contextmanager
def embedded_service(
    settings: "Settings",
    host: str,
    port: int,
    stop: threading.Event,
    devices: int | None = None,
    accelerator: str = "auto",
    cpu_slots: int | None = None,
    gpu_slots: int = 1,
    labels: dict[str, str] | None = None,
) -> Iterator[str]:
    """Yields the URL once a job could start."""
    from paceline_worker.runtime.forkserver import ForkServer

    home = Home(settings.home)
    with ExitStack() as stack:
        stack.enter_context(home.hold())
        server = stack.enter_context(ForkServer(settings.rank_env))
        # Imported only now, while the fork server imports torch on another core.
        with importing():
            from paceline_api.app import create_app
            from paceline_api.server import listen, serving
            from paceline_control.plane import StorePlane
            from paceline_control.services import Services
            from paceline_migrations import upgrade
            from paceline_worker.devices import Options
            from paceline_worker.worker import WorkerProcess

        listener, url = listen(host, port)
        stack.enter_context(listener)
        services = Services(settings, timers=True)
        upgrade(services.database)
        services.take_over(embedded=True)
        stack.enter_context(services.keeping_a_reserve())
        if fault := services.cipher.fault():
            log.warning("Some secrets cannot be used: %s.", fault)
        app = create_app(services, home.keep_token(settings.token.get_secret_value() if settings.token else None))
        # The same name at each start retires a predecessor that was killed, so its jobs need not await its lease.
        options = Options(
            home.worker_name(), devices, accelerator, cpu_slots=cpu_slots, gpu_slots=gpu_slots, labels=labels or {}
        )
        worker = WorkerProcess(StorePlane(services), settings, server, options, stop)
        services.broker.consume(worker.info.id, worker.take)
        stack.enter_context(services.notifying(url))
        stack.enter_context(worker.running())
        stack.enter_context(services)
        stack.enter_context(serving(app, listener))
        home.announce(url)
        yield url
