"""Writes a job's metrics, many rows at a time."""

from collections.abc import Sequence

from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import Session

from paceline.plane.records import MetricsReport, row_bytes
from paceline_control.store.models import Job, Json, Metrics


def write(session: Session, job: Job, reports: Sequence[MetricsReport]) -> list[Json]:
    """Returns the row as each report left it.

    Values join those that were reported for their step before. Those that end an epoch replace them, and also the
    values of a part of that epoch.
    """
    ours = Metrics.job_id == job.id
    epochs = {each.epoch for each in reports if each.ends_epoch}
    touched = Metrics.step.in_({each.step for each in reports}) | Metrics.number.in_(epochs)
    last = session.scalar(select(func.max(Metrics.change)).where(ours, Metrics.attempt == job.attempt)) or 0
    taken = session.execute(delete(Metrics).where(ours, touched).returning(*Metrics.__table__.c))
    rows: dict[int, Json] = {each["step"]: dict(each) for each in taken.mappings()}
    steps = {row["number"]: step for step, row in rows.items()}
    refund, written = sum(row_bytes(row["values"]) for row in rows.values()), []
    for change, report in enumerate(reports, last + 1):
        row: Json = {"job_id": job.id, "attempt": job.attempt, "change": change, "number": report.step + 1}
        row |= {"step": report.step, "epoch": report.epoch, "seconds": report.seconds, "values": report.values}
        earlier = rows.get(report.step)
        if report.ends_epoch:
            if (part := rows.get(steps.get(report.epoch, -1))) and part["number"] == report.epoch:
                del rows[part["step"]]
            row["number"], steps[report.epoch] = report.epoch, report.step
            if earlier and earlier["values"] == report.values:  # followers are not sent an exact replay again
                row |= {"attempt": earlier["attempt"], "change": earlier["change"]}
        elif earlier:
            row["values"] = earlier["values"] | report.values
            row["seconds"] += earlier["seconds"] if earlier["attempt"] == job.attempt else 0
            row["epoch"] = earlier["epoch"] if report.epoch is None else report.epoch
        job.metrics = report.values if report.ends_epoch else job.metrics | report.values
        rows[report.step] = row
        written.append(row)
    session.execute(insert(Metrics).execution_options(render_nulls=True), list(rows.values()))
    # Rows from before migration 0003 were never charged.
    job.stored_bytes = max(0, job.stored_bytes - refund) + sum(row_bytes(row["values"]) for row in rows.values())
    return written
