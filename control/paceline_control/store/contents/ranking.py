"""Ranks a script's checkpoints. A trainer ranks its own, but a script may report a score after it has saved."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.plane.retention import best_of
from paceline.spec.script import is_as_good
from paceline_control.store.contents import checkpoints
from paceline_control.store.models import Checkpoint, Job, Json, Metrics, new_id
from paceline_control.store.queue import lifecycle
from paceline_control.store.registry import holds


def rank(session: Session, job: Job, new: Checkpoint) -> None:
    """For a checkpoint that is about to be listed."""
    if not (watch := new.details.get("watch")):
        return
    row = session.get(Metrics, (job.id, new.step))
    if new.details["explicit"] and row and row.attempt == new.attempt:  # it may have come during the upload
        new.metrics = new.metrics | row.values
    if (best := _judge(session, job, new)) and new.details["occasion"] == "final" and not new.improved:
        _add_results(session, job, best, new, watch["metric"])


def _add_results(session: Session, job: Job, best: Checkpoint, final: Checkpoint, metric: str) -> None:
    """What a script writes once it has trained, such as an export or a report, belongs in the usual download."""
    known = checkpoints.of_job(session, job.id)[-1].files.keys() | best.files.keys()
    message = f"The best checkpoint is from step {best.step}, with {metric} {best.metrics[metric]:g}."
    if results := {name: file for name, file in final.files.items() if name not in known}:
        job.stored_bytes -= checkpoints.stored_bytes(checkpoints.of_job(session, job.id))
        if holds.held(session, [best.id]):  # a model's version stays as it is, and a copy becomes the best
            columns = {each.key: getattr(best, each.key) for each in Checkpoint.__table__.columns}
            session.add(best := Checkpoint(**columns | {"number": None}))
        best.id, best.files = new_id("ckpt"), dict(sorted((best.files | results).items()))  # an id stands for its files
        job.stored_bytes += checkpoints.stored_bytes(checkpoints.of_job(session, job.id))
        largest = max(results, key=lambda name: results[name]["size"])
        message += f" It also has the new files that the script wrote at its end, such as {largest}."
    lifecycle.add_event(session, job, "best", f"{message} `--checkpoint latest` downloads the last state.")


def score(session: Session, job: Job, values: Mapping[int, Json]) -> None:
    """Give the values of each step to the last checkpoint that this attempt has saved there, if there is one."""
    saved = (Checkpoint.job_id == job.id, Checkpoint.step.in_(values), Checkpoint.attempt == job.attempt)
    latest = {each.step: each for each in session.scalars(select(Checkpoint).where(*saved).order_by(Checkpoint.number))}
    for found in latest.values():
        if "watch" in found.details and found.details["explicit"]:
            found.metrics = found.metrics | values[found.step]
            _judge(session, job, found)
            job.best_metrics = (best_of(checkpoints.of_job(session, job.id)) or found).metrics


def _judge(session: Session, job: Job, new: Checkpoint) -> Checkpoint | None:
    """Say whether it has improved on the best of the others, and return that one."""
    metric, mode = new.details["watch"]["metric"], new.details["watch"]["mode"]
    others = [each for each in checkpoints.of_job(session, job.id) if each is not new and each.improved]
    best = others[-1] if others else None
    # A script's later training, such as its next fold, is not compared with the earlier ones, whose files it has too.
    if best and (best.details["watch"]["training"] != new.details["watch"]["training"] or _has_no_model(best, new)):
        for each in others:
            each.improved, best = False, None
    new.improved = is_as_good(new.metrics.get(metric), best.metrics.get(metric) if best else None, mode)
    return best


def _has_no_model(earlier: Checkpoint, new: Checkpoint) -> bool:
    """A script that writes its model only at its end has had its plots and settings stored until then."""
    largest = max(file["size"] for file in earlier.files.values())
    fresh = (file["size"] for name, file in new.files.items() if name not in earlier.files)
    return not earlier.details["explicit"] and max(fresh, default=0) > 2 * largest
