"""Follows a job in the terminal: a progress bar, and metrics and events as they happen."""

from rich.progress import BarColumn, Progress, TextColumn

import paceline
from paceline.states import AT_REST, WARNINGS
from paceline_cli.display import Json, TransferLine, notes, pace, plain, position, preparing, say, scores, true_epoch

REFRESH_SECONDS = 0.4
_QUIET = ("submitted", "started", "succeeded")
_STYLES = {"failed": "red"} | dict.fromkeys(("retrying", "storage_outage", *WARNINGS), "yellow")


def follow(client: "paceline.Client", job_id: str) -> Json:
    """Show the job until it ends or pauses, and return it."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    last_event = last_line = cursor = 0
    tell = TransferLine()
    with Progress(*columns, console=notes, transient=True, disable=not notes.is_terminal) as bar:
        task = bar.add_task("", total=None, detail="")
        while True:
            job = client.wait(job_id, REFRESH_SECONDS)
            is_script = job.get("kind") == "script"  # which prints its own metrics
            for line in client.logs(job_id, last_line) if is_script else ():
                last_line = line["number"]
                say(f"[rank {line['rank']}] {line['line']}" if line["rank"] else line["line"])
            events, metrics = client.events(job_id, last_event), [] if is_script else client.metrics(job_id, cursor)
            last_event = events[-1]["number"] if events else last_event
            if metrics:
                cursor = metrics[-1]["epoch"] if "epochs" in job["spec"] else metrics[-1]["step"] + 1
            _print_in_order(job, events, metrics)
            if job["state"] in AT_REST:
                return job
            progress = job["progress"]
            detail = plain(job["reason"] or ", ".join(filter(None, [position(job), pace(job)])))
            done, total = progress["step"], progress["total_steps"]
            if work := preparing(job):
                done, total = work["done_bytes"], work["total_bytes"]
                if not notes.is_terminal:
                    tell(f"{work['activity'].capitalize()} {work['field']}", done, total)
            bar.update(task, description=job["state"], total=total, completed=done, detail=detail)


def _print_in_order(job: Json, events: list[Json], metrics: list[Json]) -> None:
    pending = metrics[::-1]
    for event in [*events, None]:
        while pending and (event is None or pending[-1]["step"] <= event["step"]):
            item = pending.pop()
            place = f"step {item['step']}" if item["epoch"] is None else f"epoch {true_epoch(job, item['epoch'])}"
            say(f"{place}  {scores(item['values'])}")
        if event and event["kind"] not in _QUIET:
            say(event["message"], style=_STYLES.get(event["kind"], "dim"))
