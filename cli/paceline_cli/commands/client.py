"""The commands that talk to a running service."""

import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import paceline
from paceline.formats.tables.spreadsheet import metrics_csv
from paceline.names import MODEL_PREFIX, is_dataset_id, is_model_reference, is_sweep_id, split_model_reference
from paceline.states import AT_REST, State
from paceline_cli import display, following
from paceline_cli import job_options as options
from paceline_cli.commands.system import system_rows
from paceline_cli.display import (
    AsJson,
    Force,
    Json,
    TransferLine,
    local_time,
    plain,
    print_job,
    print_json,
    print_table,
    say,
)
from paceline_cli.sweep_display import confirm_loss_of_winner, follow_sweep, print_sweep, progress
from paceline_cli.tensorboard import write_run

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or a sweep's.")]
Out = Annotated[Path | None, typer.Option(help="The folder for the checkpoint.", show_default="checkpoints/ID")]

Project = Annotated[str | None, typer.Option(help="The project to share it in.")]
InProject = Annotated[str | None, typer.Option(help="Only those in this project.")]
InState = Annotated[State | None, typer.Option(help="Only those in this state.", case_sensitive=False)]
Owned = Annotated[str | None, typer.Option(help="Only this user's.")]
Tagged = Annotated[list[str] | None, typer.Option(help="Only those with this tag. Repeatable.")]
Search = Annotated[str | None, typer.Option(metavar="TEXT", help="Only those with this in their name or id.")]

STOP_SECONDS = 30


def show_job(job: Json, as_json: bool) -> None:
    (print_json if as_json else print_sweep if is_sweep_id(job["id"]) else print_job)(job)


def submit(
    target: options.Target,
    assignments: options.Assignments = None,
    devices: options.Devices = None,
    inputs: options.Inputs = None,
    image: options.Image = None,
    image_secret: options.ImageSecret = None,
    packages: options.Packages = None,
    variables: options.Variables = None,
    secrets: options.SecretNames = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the spec as it would be stored.")] = False,
    as_json: AsJson = False,
) -> None:
    """Queue a job, a sweep or a file of several, and print each id. Local data and code are uploaded first."""
    spec, overrides = options.spec_and_overrides(
        target, assignments, devices, inputs, packages, variables, secrets, image, image_secret
    )
    client = paceline.Client(progress=TransferLine())
    with display.saying_warnings():
        job = (client.dry_run if dry_run else client.submit)(spec, overrides=overrides)
    named = job.get("jobs", {"": job})
    if as_json or dry_run:
        print_json(job)
    else:
        print(*(f"{each['id']}  {name}".rstrip() for name, each in named.items()), sep="\n")
    if not dry_run and (failed := next((each for each in named.values() if each["state"] == State.FAILED), None)):
        say(f"Failed ({failed['error']['kind']}): {failed['error']['message']}", style="red")
        raise typer.Exit(1)


def check(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.")],
    assignments: options.Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Check a spec against the data, your limits and the workers. Exits 1 if it would be refused, wait or fail.

    For a pretrained model, it estimates each device's memory, and names the cheapest change that fits.
    """
    from paceline.spec.overrides import parse_overrides

    with display.saying_warnings():
        checked = paceline.Client(progress=TransferLine()).check(spec, overrides=parse_overrides(assignments or []))
    memory = checked.get("memory") or {}
    ready = "It would start." if memory.get("advice") else "It is ready to run."
    lines = [*(checked["warnings"] or [ready]), *_of_memory(checked)]
    lines += [f"{name}: {line}" for name, each in (checked.get("jobs") or {}).items() for line in _of_memory(each)]
    print_json(checked) if as_json else print(*map(plain, lines), sep="\n")
    raise typer.Exit(int(bool(checked["warnings"])))


def _of_memory(checked: Json) -> Iterator[str]:
    return filter(None, map((checked.get("memory") or {}).get, ("summary", "advice")))


def upload(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The files of one dataset.")],
    name: Annotated[str | None, typer.Option(help="What specs call it.", show_default="from the files")] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Store files as a dataset."""
    show_dataset(paceline.Client(progress=TransferLine()).upload(files, name, project=project), as_json)


def register(
    source: Annotated[
        str,
        typer.Argument(help="A folder on the servers, or an s3:// prefix. It may end in a pattern, such as train-*."),
    ],
    name: Annotated[str, typer.Option(help="What specs call it.")],
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Make a dataset of files where they lie. The operator must have allowed the place."""
    show_dataset(paceline.Client().register(source, name, project=project), as_json)


def show_dataset(dataset: Json, as_json: bool) -> None:
    if dataset["problem"]:
        say(f"warning: only your own code can read this: {dataset['problem']}", style="yellow")
    if as_json:
        print_json(dataset)
        return
    arrays = [f"{key} {tuple(each['shape'])} {each['dtype']}" for key, each in (dataset["arrays"] or {}).items()]
    fields = [
        (key, dataset.get(key))
        for key in ("id", "name", "version", "project", "source", "file_count", "size", "sha256", "form")
    ]
    fields += [("arrays", ", ".join(arrays)), ("columns", ", ".join(dataset["columns"] or []))]
    print_table(None, [field for field in fields if field[1]])


def datasets(project: InProject = None, as_json: AsJson = False) -> None:
    """List datasets, newest first."""
    found = paceline.Client().datasets(project=project)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            d["id"],
            d["name"],
            d["version"],
            d["owner"],
            display.byte_size(d["size"]),
            local_time(d["created_at"]),
            d.get("project"),
        )
        for d in found
    ]
    print_table(("id", "name", "version", "owner", "size", "created", "project"), rows)


def jobs(
    state: InState = None,
    kind: Annotated[str | None, typer.Option(help="Only jobs of this kind, such as supervised.")] = None,
    name: Annotated[str | None, typer.Option(help="Only jobs with this name.")] = None,
    owner: Owned = None,
    sweep: Annotated[str | None, typer.Option(help="Only this sweep's jobs.")] = None,
    project: InProject = None,
    tag: Tagged = None,
    search: Search = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    found = paceline.Client().jobs(
        state=state,
        kind=kind,
        name=name,
        owner=owner,
        sweep=sweep,
        project=project,
        tag=tag,
        search=search,
        limit=limit,
    )
    if as_json:
        print_json(found)
        return
    rows = [
        (
            *map(job.get, ("id", "name", "owner", "state")),
            ", ".join(filter(None, [job["reason"] or display.position(job), job.get("warnings") and "with warnings"])),
            local_time(job["created_at"]),
            job.get("project"),
            ", ".join(job.get("tags", ())),
        )
        for job in found
    ]
    print_table(("id", "name", "owner", "state", "progress", "created", "project", "tags"), rows)


def sweeps(
    state: InState = None,
    owner: Owned = None,
    project: InProject = None,
    tag: Tagged = None,
    search: Search = None,
    as_json: AsJson = False,
) -> None:
    """List sweeps, newest first."""
    found = paceline.Client().sweeps(state=state, owner=owner, project=project, tag=tag, search=search)
    rows = [
        (*map(each.get, ("id", "name", "owner", "state")), each["reason"] or progress(each), each["best_value"])
        for each in found
    ]
    print_json(found) if as_json else print_table(("id", "name", "owner", "state", "progress", "best"), rows)


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, or a sweep with its trials."""
    job = (client := paceline.Client()).job(job_id)
    if as_json or is_sweep_id(job["id"]):
        show_job(job, as_json)
    else:
        print_job(job, system_rows(job, client.system(job["id"])))


def watch(job_id: JobId, as_json: AsJson = False) -> None:
    """Follow a job until it ends or pauses. Exits 0 only if it succeeded."""
    job = (follow_sweep if is_sweep_id(job_id) else following.follow)(paceline.Client(), job_id)
    show_job(job, as_json)
    raise typer.Exit(int(job["state"] != State.SUCCEEDED))


def metrics(
    job_id: JobId,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    tensorboard: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a TensorBoard run there.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's metrics, a row for each epoch, or each step that it reported."""
    client = paceline.Client()
    items = client.metrics(job_id)
    if tensorboard:
        write_run(tensorboard, client.job(job_id), items)
        say(f"Wrote {len(items)} rows of metrics. To see them: tensorboard --logdir {shlex.quote(str(tensorboard))}")
    if as_json:
        print_json(items)
    elif csv:
        print(*map(plain, metrics_csv(items).split("\r\n")), sep="\r\n", end="")
    elif not tensorboard:
        names = sorted({name for item in items for name in item["values"]})
        keys: tuple[str, ...] = ("epoch", "step", "seconds")
        keys = keys[1:] if items and all(item["epoch"] is None for item in items) else keys
        rows = [(*map(item.get, keys), *map(item["values"].get, names)) for item in items]
        print_table((*keys, *(name.replace("/", "/\n", 1) for name in names)), rows)


def events(job_id: JobId, as_json: AsJson = False) -> None:
    """Show what happened to a job, and why."""
    found = paceline.Client().events(job_id)
    if as_json:
        print_json(found)
    else:
        print_table(("time", "step", "event"), [(local_time(e["time"]), e["step"], e["message"]) for e in found])


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends or pauses.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a job's ranks printed. With --follow, --json prints an object a line."""
    client = paceline.Client()
    if as_json and not follow:
        print_json(client.logs(job_id))
        return
    for line in _lines_to_come(client, job_id) if follow else client.logs(job_id):
        text = f"[attempt {line['attempt']}, rank {line['rank']}] {plain(line['line'])}"
        print(json.dumps(line) if as_json else text, flush=follow)


def _lines_to_come(client: "paceline.Client", job_id: str) -> Iterator[Json]:
    for name, data in client.stream(job_id, "log", "state"):
        if name == "log":
            yield data
        elif data["state"] in AT_REST:
            return


def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """End a job. Its checkpoints stay."""
    client = paceline.Client()
    show_job(client.wait(client.cancel(job_id)["id"], STOP_SECONDS), as_json)


def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Checkpoint a job and free its devices."""
    client = paceline.Client()
    show_job(client.wait(client.pause(job_id)["id"], STOP_SECONDS), as_json)


def resume(
    job_id: JobId,
    devices: Annotated[int | None, typer.Option(help="Go on with this many devices.")] = None,
    min_devices: Annotated[int | None, typer.Option(help="Let it shrink to this many, and grow again.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="A new limit, such as 64GB.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="A new limit on what it writes.")] = None,
    processes: Annotated[int | None, typer.Option(help="A new limit on its processes and threads.")] = None,
    epochs: Annotated[float | None, typer.Option(help="A new total of epochs.")] = None,
    chunk_size: Annotated[int | None, typer.Option(help="Rows that a device works on at once.")] = None,
    time_limit_seconds: Annotated[float | None, typer.Option(help="A new total of training time.")] = None,
    code: Annotated[str | None, typer.Option(metavar="PATH", help="Go on with mended code, such as `.`")] = None,
    as_json: AsJson = False,
) -> None:
    """Take up a paused or ended job from its latest checkpoint, or from step 0 if it has none."""
    client = paceline.Client(progress=TransferLine())
    with display.saying_warnings():
        job = client.resume(
            job_id,
            devices=devices,
            epochs=epochs,
            chunk_size=chunk_size,
            time_limit_seconds=time_limit_seconds,
            code=code,
            min_devices=min_devices,
            memory=memory,
            disk=disk,
            processes=processes,
        )
    if not is_sweep_id(job_id) and not client.checkpoints(job_id):
        say("It has no checkpoint, so it starts from step 0.", style="yellow")
    show_job(job, as_json)


def delete(
    target: Annotated[str, typer.Argument(metavar="ID", help="A job's id, or a dataset's.")], as_json: AsJson = False
) -> None:
    """Remove an ended job, with its metrics, logs and checkpoints; or a dataset."""
    client = paceline.Client()
    if target.startswith("job-") and sys.stdin.isatty():
        confirm_loss_of_winner(client, target)
    client.delete_dataset(target) if is_dataset_id(target) else client.delete(target)
    if as_json:
        print_json({"id": target, "deleted": True})


def download(
    job_id: Annotated[
        str, typer.Argument(metavar="ID", help="The id of a job, a sweep or a dataset, or model:NAME@ALIAS.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The folder to put it in.", show_default="checkpoints/ID or datasets/ID")
    ] = None,
    checkpoint: Annotated[str, typer.Option(help="best, latest or a checkpoint's id.")] = "best",
    base: Annotated[bool, typer.Option(help="Also fetch the frozen weights of its pretrained model, once.")] = True,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fetch a checkpoint, a dataset or a code folder, and check each file's SHA-256."""
    client = paceline.Client(progress=TransferLine())
    if is_dataset_id(job_id):
        folder = out or Path("datasets", job_id)
        fetched: Json = client.download(job_id, folder, force=force) | {"folder": str(folder)}
        say(f"Downloaded {fetched['name']}:  {display.byte_size(fetched['size'])}", style="green")
    else:
        fetched = fetch_checkpoint(client, job_id, out, checkpoint, force, base)
    print_json(fetched) if as_json else print(fetched["folder"])


def artifacts(
    job_id: JobId,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default="all")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to put them in.", show_default="artifacts/ID")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fetch a job's plots and their data, and print their paths."""
    fetched = fetch_artifacts(paceline.Client(), job_id, out, names or [], force)
    if as_json:
        print_json(fetched)
    else:
        print(*(each["path"] for each in fetched), sep="\n") if fetched else say("The job has no artifacts yet.")


def fetch_artifacts(
    client: "paceline.Client", job_id: str, out: Path | None, names: list[str], force: bool
) -> list[Json]:
    from paceline.formats.files.replacing import staged

    folder = out or Path("artifacts", client.job(job_id)["id"])
    listed = {each["name"]: each for each in client.artifacts(job_id)}
    with staged(folder, force) as draft:
        for name in names or listed:
            (draft / Path(name).name).write_bytes(client.artifact(job_id, name))
    return [listed.get(name, {"name": name}) | {"path": str(folder / Path(name).name)} for name in names or listed]


def fetch_checkpoint(
    client: "paceline.Client", job_id: str, out: Path | None, which: str, force: bool, base: bool = True
) -> Json:
    import yaml

    from paceline.formats.files.replacing import WouldReplaceError, staged

    if is_model_reference(job_id):  # by its number, as an alias moves
        version = client.version(*split_model_reference(job_id))
        name = f"{version['model']}@{version['version']}"
        job_id, out = MODEL_PREFIX + name, out or Path("checkpoints", name)
    folder = out or Path("checkpoints", client.job(job_id)["id"])
    found = client.download(job_id, folder, which, base=base, force=force)
    epoch = "" if found["epoch"] is None else f"epoch {found['epoch']}, "
    about = display.scores(found["metrics"]) or display.byte_size(found["size"])
    say(f"Downloaded {epoch}step {found['step']}:  {about}", style="green")
    if withheld := found.get("withheld"):
        say(f"Not downloaded, as they may hold a secret of the job's owner: {', '.join(withheld)}", style="yellow")
    if is_sweep_id(job_id):
        spec = client.job(winner := client.sweep(job_id)["best_job"])["spec"]
        path = folder / ("winner.spec.yaml" if "spec.yaml" in found["files"] else "spec.yaml")
        try:
            with staged(folder, force) as draft:
                (draft / path.name).write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), "utf-8")
            say(f"The winner's spec is in {path}.")
        except WouldReplaceError:
            say(f"{path} stays as it is. `paceline spec {winner}` prints the winner's spec.", style="yellow")
    return found | {"folder": str(folder)}
