"""Pins the checkpoint that a job begins from, so that neither retention nor deleting its job can take it away."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.formats.checkpoint import MANIFEST, WEIGHTS, files_for
from paceline.spec import SpecError
from paceline.spec.training.pretrained import BASE_FIELD
from paceline.spec.workload import SourceJob, WarmStartSpec
from paceline_control.store.accounts.projects import sees
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import checkpoints, garbage, inputs, privacy
from paceline_control.store.models import Input, InputKind, Job, Json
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


def pin(session: Session, spec: WarmStartSpec, owner: str) -> list[Input]:
    """Rows that lack only their job: the checkpoint, and any base that it needs. Its id is written into `spec`."""
    # A spec that is posted again still works when another job's pin is all that is left of the checkpoint.
    same = select(Input).where(Input.source_job_id == spec.job, Input.checkpoint_id == spec.checkpoint)
    pins = session.scalars((same if owner == ADMIN else same.where(Input.owner == owner)).with_for_update(read=True))
    whole = (each for each in pins if not spec.is_input or each.field == spec.field)
    if kept := next((each for each in whole if each.owner == owner or not privacy.has_private(each.files)), None):
        beside = (Input.job_id == kept.job_id, Input.source_job_id == spec.job, Input.kind == InputKind.BASE)
        files, size = kept.files, kept.size
        base = session.scalar(select(Input.dataset_id).where(*beside)) if spec.is_input else None
    else:
        files, size, base = _from_its_job(session, spec, owner)
    source = {"source_job_id": spec.job, "checkpoint_id": spec.checkpoint, "files": files, "size": size}
    checkpoint = Input(owner=owner, field=spec.field, kind=InputKind.CHECKPOINT, **source)
    return [
        checkpoint,
        *([inputs.row(owner, BASE_FIELD, base, source_job_id=spec.job, through_job_id=spec.job)] if base else []),
    ]


def _from_its_job(session: Session, spec: WarmStartSpec, owner: str) -> tuple[Json, int, str | None]:
    field = "job"
    try:
        job = find_job(session, spec.job, caller=owner, lock=True)  # whoever removes a checkpoint holds this lock
        field = "checkpoint"
        found, _ = checkpoints.find(session, spec.job, spec.checkpoint)
    except NotFoundError as error:
        raise SpecError({f"{spec.field}.{field}": f"{error}{_BY_ID if field == 'job' else ''}"}) from None
    spec.checkpoint = found.id
    needed = files_for((WEIGHTS, MANIFEST), found.files)
    if missing := [name for name in needed if name not in found.files]:
        raise SpecError({f"{spec.field}.checkpoint": f"has no {missing[0]} to start from"})
    files = found.files if spec.is_input else {name: found.files[name] for name in needed}
    if private := privacy.withheld(job, files, owner):
        raise SpecError({f"{spec.field}.checkpoint": privacy.refusal(job, min(private.values()))})
    network = spec_of(session, job).base_model()
    try:
        base = inputs.base_of(session, job).id if spec.is_input and network and network.keeps_base else None
    except NotFoundError as error:
        raise SpecError({f"{spec.field}.job": str(error)}) from None
    return files, sum(file["size"] for file in files.values()), base


def release(session: Session, job: Job) -> None:
    """The job is being deleted. The janitor spares the files if anything else still refers to them."""
    for files in session.scalars(select(Input.files).where(Input.job_id == job.id)).all():
        garbage.discard_files(session, files)
    # With the job goes all that says who may see it, so those who may not lose their pins now.
    for other in session.scalars(select(Input).where(Input.source_job_id == job.id)).all():
        if not sees(session, other.owner, job):
            session.delete(other)
