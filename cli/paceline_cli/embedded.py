"""The embedded service: the API and a worker in one process."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from paceline.cluster import Cluster
from paceline.home import Home
from paceline.settings import Settings
from paceline_api.app import create_app
from paceline_api.server import listen, serving
from paceline_migrations import upgrade
from paceline_worker.devices import Options
from paceline_worker.forkserver import ForkServer
from paceline_worker.worker import Worker


@contextmanager
def embedded_service(
    settings: Settings, host: str, port: int, options: Options, stop: threading.Event
) -> Iterator[str]:
    """Yields the URL once a job could start."""
    home = Home(settings.home)
    with ExitStack() as stack:
        stack.enter_context(home.hold())
        listener, url = listen(host, port)
        stack.enter_context(listener)
        server = stack.enter_context(ForkServer())  # first, so that it warms up meanwhile
        token = home.keep_token(settings.token.get_secret_value() if settings.token else None)
        cluster = Cluster(settings, timers=True)
        upgrade(cluster.database)
        app = create_app(cluster, token)
        # The same name at each start retires a predecessor that was killed, so its jobs need not await its lease.
        worker = Worker(cluster, server, replace(options, name=home.worker_name()), stop)
        stack.enter_context(worker.running())
        stack.enter_context(cluster)
        stack.enter_context(serving(app, listener))
        home.announce(url)
        yield url
