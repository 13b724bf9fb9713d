"""What a notification says. It is written in the transaction of the change that it tells of, and sent later."""

from sqlalchemy.orm import Session

from paceline.states import State
from paceline_control.store.database import now
from paceline_control.store.models import Job, Json, Notification, Sweep, Trial

MAX_SCORES = 8
MAX_ERROR_CHARACTERS = 1500
"""With the rest, that fits a message of Discord's, the shortest of the usual chats."""


def announce(session: Session, row: Job | Sweep) -> None:
    """Call this when its state has changed, and its error or its result is in place."""
    if not row.notify or row.state not in row.notify["when"]:
        return
    is_job, time = isinstance(row, Job), now(session)
    lines = [f"{'Job' if is_job else 'Sweep'} {row.id}, of {row.owner}"]
    if row.state is State.FAILED and row.error:
        lines.append(f"{row.error['kind']}: {row.error['message']}"[:MAX_ERROR_CHARACTERS])
    else:
        lines += _scores(row) if isinstance(row, Job) else _winner(session, row)
    if isinstance(row, Job) and row.warnings:
        lines.append(f"Warning: {row.warnings[-1]['message']}"[:MAX_ERROR_CHARACTERS])
    text = {"title": f"{row.name}: {row.state}", "body": "\n".join(lines), "state": row.state}
    session.add(Notification(channel=row.notify["channel"], subject=row.id, **text, created_at=time, due_at=time))


def _scores(job: Job) -> list[str]:
    values: Json = {name: each for name, each in job.metrics.items() if name.startswith("test/")}
    values |= job.best_metrics or job.metrics
    held_out = {name: each for name, each in values.items() if name.startswith(("val/", "test/"))}
    shown = [f"{name} {each:.4g}" for name, each in (held_out or values).items() if each is not None]
    return [", ".join(shown[:MAX_SCORES])] if shown else []


def _winner(session: Session, sweep: Sweep) -> list[str]:
    if sweep.best_trial is None:
        return []
    trial = session.get_one(Trial, (sweep.id, sweep.best_trial))
    settings = ", ".join(f"{path} = {value}" for path, value in trial.parameters.items())
    value = f"{sweep.spec['sweep']['metric']} {trial.values[-1]:.4g}"
    return [f"Trial {trial.number} is the best, with {value}", settings[:MAX_ERROR_CHARACTERS]]
