"""The commands that run the service's processes."""

import logging
import resource
import shlex
import signal
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from paceline.errors import PacelineError
from paceline.home import Home
from paceline.logs import start_logging
from paceline.starting import importing
from paceline_cli.display import say
from paceline_cli.embedded import embedded_service

if TYPE_CHECKING:
    from paceline.settings import Settings
    from paceline_control.services import Services

log = logging.getLogger(__name__)

DEFAULT_PORT = 8470


class Accelerator(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65_535, help="The port to listen on; 0 is any free one.")]
Devices = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="How many devices to offer.", show_default="the GPUs, or 2 CPU slots"),
]
Kind = Annotated[Accelerator, typer.Option(help="Which kind of device to offer.", case_sensitive=False)]
Label = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label that jobs can require.")]
MAX_SECONDS = 10**9


def _seconds(name: str, help: str) -> Any:
    return typer.Option(name, min=1, max=MAX_SECONDS, metavar="SECONDS", help=help)


def up(
    home: Annotated[Path | None, typer.Option(help="Where everything is kept.", show_default="~/.paceline")] = None,
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    devices: Devices = None,
    accelerator: Kind = Accelerator.AUTO,
    label: Label = None,
) -> None:
    """Run the API and a worker, on SQLite and a local folder."""
    from paceline.settings import Settings
    from paceline.spec.resources import parse_labels

    stop = begin(settings := Settings.load(home))
    with embedded_service(settings, host, port, stop, devices, accelerator, labels=parse_labels(label)) as url:
        _welcome(url, Home(settings.home))
        _serve_until(stop)


def _welcome(url: str, home: Home) -> None:
    from paceline.settings import Settings

    # Not Rich's idea of a terminal, which FORCE_COLOR extends to a log file.
    tell = say if sys.stderr.isatty() else log.info
    tell(f"Paceline is up. Its dashboard is at {url}, and its API is described at {url}/docs")
    if sys.stderr.isatty():
        say(f"To sign in, open {url}/#token={quote(home.token() or '', safe='')}", style="bold")
    tell(f"The token to sign in with is in {home.token_file}. Ctrl-C saves running jobs for the next start.")
    if home.path != Settings.load().home:
        tell(f"For the other commands to find it: export PACELINE_HOME={shlex.quote(str(home.path))}")


def migrate(
    accept_missing: Annotated[
        bool, typer.Option("--accept-missing-objects", help="Take a restored backup although it lacks objects.")
    ] = False,
) -> None:
    """Create the database's tables or bring them up to date, check a restored backup, and set the key for secrets."""
    with importing():
        from paceline.settings import Settings
        from paceline_control.services import Services
        from paceline_control.store.database import SCHEMA_REVISION
        from paceline_migrations import upgrade

    services = Services(Settings.load(), timers=False)
    upgrade(services.database)
    services.take_over(accept_missing=accept_missing)
    say(f"The database's schema is at {SCHEMA_REVISION}.")
    if fault := services.cipher.fault():
        say(f"Some secrets cannot be used: {fault}.")


def api(host: Host = "127.0.0.1", port: Port = DEFAULT_PORT) -> None:
    """Run one replica of a cluster's API."""
    with importing():
        from paceline.settings import Settings
        from paceline_api.app import create_app
        from paceline_api.server import listen, serving

    stop = begin(settings := Settings.load())
    if not settings.token or not (token := settings.token.get_secret_value().strip()):
        raise PacelineError("set PACELINE_TOKEN to a long random secret; there is no default")
    listener, url = listen(host, port)
    with (
        listener,
        _join(settings, stop, timers=True) as services,
        services.notifying(url),
        services.keeping_a_reserve(),
        serving(create_app(services, token), listener),
    ):
        log.info("The API and the dashboard are at %s", url)
        _serve_until(stop)


def worker(
    context: typer.Context,
    name: Annotated[str | None, typer.Option(help="Unique in the cluster.", show_default="host and a suffix")] = None,
    devices: Devices = None,
    accelerator: Kind = Accelerator.AUTO,
    advertise: Annotated[
        str | None,
        typer.Option(
            envvar="PACELINE_ADVERTISE",
            help="This machine's address, as other workers reach it.",
            show_default="its name's",
        ),
    ] = None,
    temporary: Annotated[
        bool, typer.Option("--temporary-home", help="Work in a new folder in TMPDIR, and remove it at the end.")
    ] = False,
    label: Label = None,
    idle: Annotated[float | None, _seconds("--exit-when-idle", "Exit after so long with no job.")] = None,
    retire: Annotated[float | None, _seconds("--retire-after", "Hand the jobs back and exit after so long.")] = None,
    drain: Annotated[float, _seconds("--drain-seconds", "How long jobs then get to store a checkpoint.")] = 120,
    pool: Annotated[str | None, typer.Option(help="Set by the pool that starts the worker.")] = None,
    pilot: Annotated[str | None, typer.Option(help="That pool's id for it.")] = None,
) -> None:
    """Run a worker, which joins by PACELINE_URL and PACELINE_WORKER_TOKEN, or else by the servers' addresses.

    On SIGTERM it checkpoints its jobs and hands them back.
    """
    from paceline.settings import Settings
    from paceline.spec.resources import parse_labels
    from paceline_worker.joining import hide_token, join, own_address
    from paceline_worker.lifetime import Lifetime
    from paceline_worker.runtime.forkserver import ForkServer
    from paceline_worker.temporary_home import temporary_home

    if bool(pool) != bool(pilot):
        raise PacelineError("--pool and --pilot go together")
    labels, lifetime = parse_labels(label), Lifetime(idle, retire, drain)
    stop = begin(settings := Settings.load(context.with_resource(temporary_home()) if temporary else None))
    if settings.worker_token:
        hide_token()
    with ForkServer(settings.rank_env) as server, ExitStack() as stack:
        with importing():
            from paceline_worker.devices import Options
            from paceline_worker.worker import WorkerProcess

        options = Options(
            name, devices, accelerator, advertise, labels=labels, pool=pool, pilot=pilot, lifetime=lifetime
        )
        if settings.worker_token or not (settings.database_url or "broker_url" in settings.model_fields_set):
            plane, settings = join(settings)
            options = replace(options, advertise=advertise or own_address(str(settings.url)))
            this = WorkerProcess(plane, settings, server, options, stop, polls=True)
        else:
            with importing():
                from paceline_control.plane import StorePlane

            services = stack.enter_context(_join(settings, stop, timers=False))
            this = WorkerProcess(StorePlane(services), settings, server, options, stop)
            services.broker.consume(this.info.id, this.take)
        with this.running():
            _serve_until(stop)
    if this.replaced:
        raise this.replaced


def _join(settings: "Settings", stop: threading.Event, timers: bool) -> "Services":
    from paceline.retries import retry, unless_set
    from paceline.settings import MEMORY_BROKER
    from paceline_control.services import Services

    if settings.broker_url.get_secret_value().startswith(MEMORY_BROKER):
        raise PacelineError("set PACELINE_BROKER_URL, such as redis://host:6379/0; memory:// is only for `paceline up`")
    services = Services(settings, timers=timers)
    retry(services.check_taken_over, unless_set(stop))
    if fault := retry(services.cipher.fault, unless_set(stop)):
        log.warning("Some secrets cannot be used: %s.", fault)
    return services


def begin(settings: "Settings") -> threading.Event:
    """Start the log. The first SIGINT or SIGTERM sets the event, and a second SIGINT ends the process."""
    start_logging(as_json=settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty()))
    # Each open stream is a file, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # From a thread: the code that this handler interrupts may hold the event's lock.
        threading.Thread(target=stop.set).start()

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    return stop


def _serve_until(stop: threading.Event) -> None:
    # Python runs a signal's handler in this thread, but does not wake it if Linux gave the signal to another.
    while not stop.wait(0.2):
        pass
