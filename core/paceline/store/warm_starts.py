"""Pins the checkpoint that a job begins from, so that neither retention nor deleting its job can take it away."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.spec import SpecError
from paceline.spec.workload import WarmStartSpec
from paceline.store import checkpoints, garbage
from paceline.store.lifecycle import find_job
from paceline.store.models import WarmStart
from paceline.store.users import seen_by


def pin(session: Session, spec: WarmStartSpec, owner: str) -> WarmStart:
    """A row that lacks only its job. The checkpoint's id is written into `spec`."""
    # A spec that is posted again still works when another job's pin is all that is left of the checkpoint.
    same = select(WarmStart).where(WarmStart.source_job_id == spec.job, WarmStart.checkpoint_id == spec.checkpoint)
    if kept := session.scalar(same.where(seen_by(owner, WarmStart.owner)).limit(1).with_for_update(read=True)):
        prefix, files, size = kept.prefix, kept.files, kept.size
    else:
        field = "job"
        try:
            find_job(session, spec.job, caller=owner, lock=True)  # whoever removes a checkpoint holds this lock
            field = "checkpoint"
            found, _ = checkpoints.find(session, spec.job, spec.checkpoint)
        except NotFoundError as error:
            advice = "; give its id, as `paceline jobs` lists it" if field == "job" else ""
            raise SpecError({f"warm_start.{field}": f"{error}{advice}"}) from None
        spec.checkpoint, prefix, size = found.id, found.prefix, found.size
        if missing := [name for name in spec.needed_files if name not in found.files]:
            raise SpecError({"warm_start.checkpoint": f"has no {missing[0]} to start from"})
        files = {name: found.files[name] for name in spec.needed_files}
    source = {"source_job_id": spec.job, "checkpoint_id": spec.checkpoint}
    return WarmStart(**source, owner=owner, prefix=prefix, files=files, size=size)


def release(session: Session, job_id: str) -> None:
    """The job is being deleted. The janitor spares the files if anything else still refers to them."""
    if pinned := session.get(WarmStart, job_id):
        garbage.discard_files(session, pinned.prefix, pinned.files)
