"""`paceline run`: submit, watch and download, through a service of its own if there is no other."""

import os
import shlex
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

import paceline
from paceline.errors import ConflictError, PacelineError
from paceline.home import Home
from paceline.names import is_sweep_id
from paceline.states import State
from paceline_cli import job_options as options
from paceline_cli.commands.client import Out, fetch_artifacts, fetch_checkpoint
from paceline_cli.display import AsJson, Force, Json, TransferLine, print_json, say, saying_warnings
from paceline_cli.embedded import embedded_service
from paceline_cli.following import follow
from paceline_cli.sweep_display import follow_sweep, say_result

if TYPE_CHECKING:
    from paceline.settings import Settings
    from paceline.spec import WorkloadSpec


def run(
    target: options.Target,
    assignments: options.Assignments = None,
    devices: options.Devices = None,
    inputs: options.Inputs = None,
    image: options.Image = None,
    image_secret: options.ImageSecret = None,
    packages: options.Packages = None,
    variables: options.Variables = None,
    secrets: options.SecretNames = None,
    out: Out = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Submit a spec or a command, watch it, and download its checkpoint. Starts a service if none is running."""
    from paceline.client import UnreachableError
    from paceline.formats.files.local import LocalSpec
    from paceline.settings import Settings

    settings = Settings.load()
    spec, overrides = options.spec_and_overrides(
        target, assignments, devices, inputs, packages, variables, secrets, image, image_secret
    )
    checked = (local := LocalSpec(spec, overrides)).check()  # a wrong spec is refused before any service starts
    if out:  # it is only tried: made now, it would be sent as an empty folder of the code
        tempfile.TemporaryFile(dir=next(each for each in (out, *out.parents) if each.exists())).close()
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    key = str(uuid.uuid4())
    while True:
        try:
            with _service(settings, checked, local.is_sweep) as (client, embedded):
                with saying_warnings():
                    job = client.submit(spec, idempotency_key=key, overrides=overrides)
                raise typer.Exit(_train(client, embedded, job, checked.resources.model_dump(), out, force, as_json))
        except UnreachableError:
            # Another `run` may have lent its service, and ended. The same key finds the job again.
            if settings.url or Home(settings.home).service_url():
                raise


def _train(
    client: "paceline.Client", embedded: bool, job: Json, resources: Json, out: Path | None, force: bool, as_json: bool
) -> int:
    from paceline.client import ApiError
    from paceline.formats.files.replacing import WouldReplaceError

    say(f"{job['id']}  {job['name']}", style="bold")
    if embedded and not _fits(resources, worker := client.workers()[0]):
        client.cancel(job["id"])
        raise PacelineError(
            f"resources: this machine offers {worker['devices']} {worker['accelerator']} devices, which is not "
            "what the job needs. Change the spec, or start `paceline up` with --devices or --accelerator."
        )
    try:
        job = (follow_sweep if is_sweep_id(job["id"]) else follow)(client, job["id"])
    except KeyboardInterrupt:
        if embedded:
            with suppress(ApiError):  # it may just have ended
                client.pause(job["id"])
                if is_sweep_id(job["id"]):  # its jobs are paused by this process, a moment later
                    client.wait(job["id"], 5)
            say(f"Pausing. To go on, run `paceline up`, and then `paceline resume {job['id']}`.")
        else:
            say(f"The job goes on. Follow it with `paceline watch {job['id']}`, or cancel it.")
        return 130
    if is_sweep_id(job["id"]):
        say_result(job)
    try:
        paths = _fetch_results(client, job, out, force) if job["state"] == State.SUCCEEDED else []
    except WouldReplaceError as error:
        command = f"paceline {'artifacts' if _only_surveys(job) else 'download'} {job['id']}"
        again = f"{command} --out {shlex.quote(str(out))} --force" if out else f"{command} --force"
        remedy = f"{'start `paceline up`, and ' * embedded}run `{command} --out FOLDER`, or `{again}`"
        raise PacelineError(f"{error}\nThe job succeeded, and its results are stored. To get them, {remedy}.") from None
    if as_json:
        print_json(job)
    elif paths:
        print(*paths, sep="\n")
    return int(job["state"] != State.SUCCEEDED)


def _fetch_results(client: "paceline.Client", job: Json, out: Path | None, force: bool) -> list[str]:
    """Their paths. `job` gets what was fetched."""
    if _only_surveys(job):
        job["artifacts"] = fetch_artifacts(client, job["id"], out, [], force)
        return [each["path"] for each in job["artifacts"]]
    if not client.checkpoints(job.get("best_job") or job["id"]):  # a script may have none
        return []
    job["checkpoint"] = fetch_checkpoint(client, job["id"], out, "best", force)
    return [job["checkpoint"]["folder"]]


def _only_surveys(job: Json) -> bool:
    return bool((job["spec"].get("survey") or {}).get("only"))


def _fits(resources: Json, worker: Json) -> bool:
    """No other worker will ever join this process's service, so a job that does not fit would wait for ever."""
    return bool(
        resources.get("min_devices", resources["devices"]) <= worker["devices"]
        and resources["accelerator"] in ("auto", worker["accelerator"])
    )


@contextmanager
def _service(settings: "Settings", spec: "WorkloadSpec", is_sweep: bool) -> Iterator[tuple["paceline.Client", bool]]:
    """A client, and whether the service behind it is this process's own."""
    with ExitStack() as stack:
        embedded = False
        if spec.factories() and "allow_user_code" not in settings.model_fields_set:
            # This service would run the user's own code on the user's own machine, as a shell would.
            exported = [name for name in os.environ if not name.startswith("PACELINE_")]
            settings = settings.model_copy(update={"allow_user_code": True, "rank_env": exported})
        if "default_limits" not in settings.model_fields_set and not is_sweep:  # no other job needs the machine
            settings = settings.model_copy(update={"default_limits": False})
        slots = spec.resources.devices if spec.kind == "script" and not is_sweep else None  # it gets all the cores
        while not (settings.url or Home(settings.home).service_url()):
            try:
                stack.enter_context(embedded_service(settings, "127.0.0.1", 0, threading.Event(), cpu_slots=slots))
                embedded = True
            except ConflictError:  # another service is starting, or stopping
                time.sleep(0.1)
        client = paceline.Client(patience=120 if settings.url else 5, progress=TransferLine())
        yield stack.enter_context(client), embedded
