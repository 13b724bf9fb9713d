"""Pins the checkpoint that a job begins from, so that neither retention nor deleting its job can take it away."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.spec import SpecError
from paceline.spec.workload import SourceJob, WarmStartSpec
from paceline_control.store.accounts.projects import sees
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import checkpoints, garbage, pretrained, privacy
from paceline_control.store.models import Job, WarmStart
from paceline_control.store.prepared import spec_of
from paceline_control.store.queue.lifecycle import find_job

_BY_ID = "; give its id, as `paceline jobs` lists it"


def source_of(session: Session, spec: WarmStartSpec, owner: str) -> SourceJob | None:
    """None if there is no such job. One that has only ceased to be shared with `owner` is refused."""
    if not session.scalar(select(Job.id).where(Job.id == spec.job)):
        return None
    try:
        job = find_job(session, spec.job, caller=owner)
    except NotFoundError as error:
        raise SpecError({f"{spec.field}.job": f"{error}{_BY_ID}"}) from None
    return SourceJob(spec_of(session, job), job.packages, is_own=job.owner == owner)


def pin(session: Session, spec: WarmStartSpec, owner: str) -> WarmStart:
    """A row that lacks only its job. The checkpoint's id is written into `spec`."""
    # A spec that is posted again still works when another job's pin is all that is left of the checkpoint.
    same = select(WarmStart).where(WarmStart.source_job_id == spec.job, WarmStart.checkpoint_id == spec.checkpoint)
    pins = session.scalars(
        (same if owner == ADMIN else same.where(WarmStart.owner == owner)).with_for_update(read=True)
    )
    whole = (each for each in pins if not spec.is_input or each.size == sum(f["size"] for f in each.files.values()))
    if kept := next((each for each in whole if each.owner == owner or not privacy.has_private(each.files)), None):
        prefix, files, size, base = kept.prefix, kept.files, kept.size, kept.base
    else:
        field = "job"
        try:
            job = find_job(session, spec.job, caller=owner, lock=True)  # whoever removes a checkpoint holds this lock
            field = "checkpoint"
            found, _ = checkpoints.find(session, spec.job, spec.checkpoint)
        except NotFoundError as error:
            raise SpecError({f"{spec.field}.{field}": f"{error}{_BY_ID if field == 'job' else ''}"}) from None
        spec.checkpoint, prefix, size = found.id, found.prefix, found.size
        if missing := [name for name in spec.needed_files if name not in found.files]:
            raise SpecError({f"{spec.field}.checkpoint": f"has no {missing[0]} to start from"})
        files = found.files if spec.is_input else {name: found.files[name] for name in spec.needed_files}
        if private := privacy.withheld(job, files, owner):
            raise SpecError({f"{spec.field}.checkpoint": privacy.refusal(job, min(private.values()))})
        network = spec_of(session, job).base_model()
        try:
            base = pretrained.of_job(session, job).id if spec.is_input and network and network.keeps_base else None
        except NotFoundError as error:
            raise SpecError({f"{spec.field}.job": str(error)}) from None
    source = {"source_job_id": spec.job, "checkpoint_id": spec.checkpoint}
    return WarmStart(**source, owner=owner, prefix=prefix, files=files, size=size, base=base)


def of_job(session: Session, job_id: str) -> WarmStart | None:
    """None also while the job's owner may not see the job that the checkpoint is of."""
    if not (pinned := session.get(WarmStart, job_id)):
        return None
    source = session.scalar(select(Job).where(Job.id == pinned.source_job_id))
    return None if source and not sees(session, pinned.owner, source) else pinned


def release(session: Session, job: Job) -> None:
    """The job is being deleted. The janitor spares the files if anything else still refers to them."""
    if pinned := session.get(WarmStart, job.id):
        garbage.discard_files(session, pinned.prefix, pinned.files)
    # With the job goes all that says who may see it, so those who may not lose their pins now.
    for other in session.scalars(select(WarmStart).where(WarmStart.source_job_id == job.id)).all():
        if not sees(session, other.owner, job):
            session.delete(other)
