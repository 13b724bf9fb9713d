"""`paceline run`: submit, watch and download, through a service of its own if there is no other."""

import os
import shlex
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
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
    """Submit a spec or a command, watch it, and download its checkpoint. Starts a service if none is running.

    Of a file of several jobs, it watches all, and downloads the last.
    """
    from paceline.client import UnreachableError
    from paceline.formats.files.local_chain import LocalChain, local_spec
    from paceline.settings import Settings

    settings = Settings.load()
    spec, overrides = options.spec_and_overrides(
        target, assignments, devices, inputs, packages, variables, secrets, image, image_secret
    )
    local = local_spec(spec, overrides)  # a wrong spec is refused before any service starts
    checked = (
        dict(zip(local.members, local.check(), strict=True)) if isinstance(local, LocalChain) else {"": local.check()}
    )
    has_sweep = any(each.is_sweep for each in (local.members.values() if isinstance(local, LocalChain) else [local]))
    if out:  # it is only tried: made now, it would be sent as an empty folder of the code
        tempfile.TemporaryFile(dir=next(each for each in (out, *out.parents) if each.exists())).close()
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    key = str(uuid.uuid4())
    while True:
        try:
            with _service(settings, list(checked.values()), has_sweep) as (client, embedded):
                with saying_warnings():
                    submitted = client.submit(spec, idempotency_key=key, overrides=overrides)
                jobs = submitted["jobs"] if isinstance(local, LocalChain) else {"": submitted}
                if embedded:
                    _check_fit(client, jobs, checked)
                if not (ended := _follow_all(client, embedded, jobs)):
                    raise typer.Exit(130)
                _deliver(client, embedded, ended, submitted["id"], out, force, as_json)
                raise typer.Exit(int(any(each["state"] != State.SUCCEEDED for each in ended.values())))
        except UnreachableError:
            # Another `run` may have lent its service, and ended. The same key finds the job again.
            if settings.url or Home(settings.home).service_url():
                raise


def _check_fit(client: "paceline.Client", jobs: dict[str, Json], specs: dict[str, "WorkloadSpec"]) -> None:
    """`jobs` are by their names in a chain, or else one job under the empty name."""
    worker = client.workers()[0]
    for name in (name for name, spec in specs.items() if not _fits(spec.resources.model_dump(), worker)):
        _stop_each(client.cancel, jobs)
        raise PacelineError(
            f"{name and f'jobs.{name}.'}resources: this machine offers {worker['devices']} {worker['accelerator']} "
            "devices, which is not what the job needs. Change the spec, or start `paceline up` with --devices or "
            "--accelerator."
        )


def _stop_each(stop: Callable[[str], Json], jobs: dict[str, Json]) -> list[str]:
    """Children first, and not those that have ended. Returns their ids, parents first."""
    from paceline.client import ApiError

    stopped = []
    for job in reversed(jobs.values()):
        with suppress(ApiError):
            stopped.append(stop(job["id"])["id"])
    return stopped[::-1]


def _follow_all(client: "paceline.Client", embedded: bool, jobs: dict[str, Json]) -> dict[str, Json] | None:
    """Each in turn, until it ends or pauses. None after Ctrl-C."""
    ended: dict[str, Json] = {}
    try:
        for name, job in jobs.items():
            say(f"{job['id']}  {job['name']}", style="bold")
            ended[name] = (follow_sweep if is_sweep_id(job["id"]) else follow)(client, job["id"])
            if is_sweep_id(job["id"]):
                say_result(ended[name])
            if ended[name]["state"] == State.PAUSED:  # its children would wait for ever
                return jobs | ended
    except KeyboardInterrupt:
        if not embedded:
            going = "The job goes on. Follow it" if len(jobs) == 1 else "The jobs go on. Follow the last"
            say(f"{going} with `paceline watch {[*jobs.values()][-1]['id']}`, or cancel it.")
            return None
        paused = _stop_each(client.pause, jobs)
        for sweep_id in filter(is_sweep_id, paused):  # its jobs are paused by this process, a moment later
            client.wait(sweep_id, 5)
        resumes = "; ".join(f"paceline resume {each}" for each in paused)
        say(f"Pausing. To go on, run `paceline up`, and then `{resumes}`." if paused else "It has just ended.")
        return None
    return ended


def _deliver(
    client: "paceline.Client",
    embedded: bool,
    jobs: dict[str, Json],
    last: str,
    out: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    from paceline.formats.files.replacing import WouldReplaceError

    job = next(each for each in jobs.values() if each["id"] == last)
    for name, each in jobs.items() if len(jobs) > 1 else ():
        say(f"{each['id']}  {name}  {each['state']}", style="green" if each["state"] == State.SUCCEEDED else "red")
    try:
        paths = _fetch_results(client, job, out, force) if job["state"] == State.SUCCEEDED else []
    except WouldReplaceError as error:
        command = f"paceline {'artifacts' if _only_surveys(job) else 'download'} {job['id']}"
        again = f"{command} --out {shlex.quote(str(out))} --force" if out else f"{command} --force"
        remedy = f"{'start `paceline up`, and ' * embedded}run `{command} --out FOLDER`, or `{again}`"
        raise PacelineError(f"{error}\nThe job succeeded, and its results are stored. To get them, {remedy}.") from None
    if as_json:
        print_json(job if "" in jobs else {"id": last, "jobs": jobs})
    elif paths:
        print(*paths, sep="\n")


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
def _service(
    settings: "Settings", specs: list["WorkloadSpec"], has_sweep: bool
) -> Iterator[tuple["paceline.Client", bool]]:
    """A client, and whether the service behind it is this process's own."""
    with ExitStack() as stack:
        embedded = False
        if any(spec.factories() for spec in specs) and "allow_user_code" not in settings.model_fields_set:
            # This service would run the user's own code on the user's own machine, as a shell would.
            exported = [name for name in os.environ if not name.startswith("PACELINE_")]
            settings = settings.model_copy(update={"allow_user_code": True, "rank_env": exported})
        if "default_limits" not in settings.model_fields_set and not has_sweep:  # no other job needs the machine
            settings = settings.model_copy(update={"default_limits": False})
        has_script = any(spec.kind == "script" for spec in specs) and not has_sweep  # it gets all the cores
        slots = max(spec.resources.devices for spec in specs) if has_script else None
        while not (settings.url or Home(settings.home).service_url()):
            try:
                stack.enter_context(embedded_service(settings, "127.0.0.1", 0, threading.Event(), cpu_slots=slots))
                embedded = True
            except ConflictError:  # another service is starting, or stopping
                time.sleep(0.1)
        client = paceline.Client(patience=120 if settings.url else 5, progress=TransferLine())
        yield stack.enter_context(client), embedded
