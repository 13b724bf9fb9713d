"""`paceline run`: submit, watch and download, through a service of its own if there is no other."""

import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import typer

from paceline.client import ApiError, Client, UnreachableError
from paceline.errors import ConflictError, PacelineError
from paceline.formats.local import LocalSpec
from paceline.home import Home
from paceline.settings import Settings
from paceline.spec.overrides import parse_overrides
from paceline.store.states import State
from paceline_cli.client_commands import Assignments, Out, SpecFile, fetch_artifacts, fetch_checkpoint
from paceline_cli.display import AsJson, Json, print_json, say
from paceline_cli.embedded import embedded_service
from paceline_cli.following import follow


def run(spec: SpecFile, assignments: Assignments = None, out: Out = None, as_json: AsJson = False) -> None:
    """Submit a job, watch it, and download its best checkpoint. Starts a service if none is running."""
    settings = Settings.load()
    overrides = parse_overrides(assignments or [])
    LocalSpec(spec, overrides).check()  # a wrong spec is refused before any service starts
    if out:
        out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    key = str(uuid.uuid4())
    while True:
        try:
            with _service(settings) as (client, embedded):
                job = client.submit(spec, idempotency_key=key, overrides=overrides)
                raise typer.Exit(_train(client, embedded, job, out, as_json))
        except UnreachableError:
            # Another `run` may have lent its service, and ended. The same key finds the job again.
            if settings.url or Home(settings.home).service_url():
                raise


def _train(client: Client, embedded: bool, job: Json, out: Path | None, as_json: bool) -> int:
    say(f"{job['id']}  {job['name']}", style="bold")
    if embedded and not _fits(job["spec"]["resources"], worker := client.workers()[0]):
        client.cancel(job["id"])
        raise PacelineError(
            f"resources: this machine offers {worker['devices']} {worker['accelerator']} devices, which is not "
            "what the job needs. Change the spec, or start `paceline up` with --devices or --accelerator."
        )
    try:
        job = follow(client, job["id"])
    except KeyboardInterrupt:
        if embedded:
            with suppress(ApiError):  # it may just have ended
                client.pause(job["id"])
            say(f"Pausing. To go on, run `paceline up`, and then `paceline resume {job['id']}`.")
        else:
            say(f"The job goes on. Follow it with `paceline watch {job['id']}`, or cancel it.")
        return 130
    paths = []
    if job["state"] == State.SUCCEEDED and (job["spec"].get("survey") or {}).get("only"):
        job["artifacts"] = fetch_artifacts(client, job["id"], out, [])
        paths = [each["path"] for each in job["artifacts"]]
    elif job["state"] == State.SUCCEEDED and client.checkpoints(job["id"]):  # not every workload saves one
        job["checkpoint"] = fetch_checkpoint(client, job["id"], out, "best")
        paths = [job["checkpoint"]["folder"]]
    if as_json:
        print_json(job)
    elif paths:
        print(*paths, sep="\n")
    return int(job["state"] != State.SUCCEEDED)


def _fits(resources: Json, worker: Json) -> bool:
    """No other worker will ever join this process's service, so a job that does not fit would wait for ever."""
    return bool(
        resources["devices"] <= worker["devices"] and resources["accelerator"] in ("auto", worker["accelerator"])
    )


@contextmanager
def _service(settings: Settings) -> Iterator[tuple[Client, bool]]:
    """A client, and whether the service behind it is this process's own."""
    with ExitStack() as stack:
        embedded = False
        while not (settings.url or Home(settings.home).service_url()):
            try:
                stack.enter_context(embedded_service(settings, "127.0.0.1", 0, threading.Event()))
                embedded = True
            except ConflictError:  # another service is starting, or stopping
                time.sleep(0.1)
        yield stack.enter_context(Client() if settings.url else Client(patience=5)), embedded
