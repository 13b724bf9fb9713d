"""What would keep a valid spec from being accepted or from starting, as things stand now."""

from collections.abc import Iterator

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import LimitError, NoRoomError
from paceline.formats.architecture import Architecture
from paceline.spec import WorkloadSpec
from paceline.spec.parents import BEST
from paceline.states import ENDED, State
from paceline_control.scheduler.fleet import Fleet
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Sweep
from paceline_control.store.queue import disk_fit, memory_fit
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.lifecycle import set_spec


def warnings_for(
    database: Database, jobs: Jobs, owner: str, stored: WorkloadSpec, model: Architecture | None
) -> list[str]:
    with database.read() as session:
        found = [*_of_parents(session, stored), *_why_it_would_wait(session, stored, model)]
        try:
            jobs.check_queue(session)
            quotas.admit_job(session, find_user(session, owner))
        except (LimitError, NoRoomError) as error:
            found.insert(0, f"It would be refused now: {error}.")
        return found


def _of_parents(session: Session, stored: WorkloadSpec) -> Iterator[str]:
    """To wait for a parent is what it asks for, and so only one that has ended badly counts."""
    awaited = [each.job for each in stored.parents().values() if each.checkpoint in (BEST, "latest")]
    for table in (Job, Sweep):
        ended = select(table.id).where(table.id.in_(awaited), table.state.in_(ENDED - {State.SUCCEEDED}))
        yield from (f"It would fail, as {each} has not succeeded; resume that." for each in session.scalars(ended))


def _why_it_would_wait(session: Session, spec: WorkloadSpec, model: Architecture | None) -> list[str]:
    set_spec(job := Job(project=spec.project), spec)
    memory_fit.keep(job, memory_fit.estimates(spec, model))
    if shortage := disk_fit.measure(session, job, spec):
        return [f"It would fail, as {shortage}"]
    if not (found := Fleet(session).hindrance(job)):
        return []
    if (most := found.most) is None:
        return [f"It would wait, as {'it ' * found.reason.startswith('needs')}{found.reason}."]
    wanted = spec.resources
    kind = "" if wanted.accelerator == "auto" else f"{wanted.accelerator} "
    if not most:
        other = ", or change resources.accelerator" if kind else ""
        return [f"It would wait, as no worker offers a {kind}device. Connect or undrain one{other}."]
    advice = f"Set resources.{'min_' * bool(wanted.min_devices)}devices to {most} or fewer, or connect more workers."
    return [f"It would wait, as it needs {wanted.fewest} {kind}devices and the most available is {most}. {advice}"]
