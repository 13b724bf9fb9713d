"""What a job was made from, and what was made from it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paceline.formats.files.digests import dataset_sha256
from paceline.formats.lineage import Ingredient, Lineage
from paceline.formats.roles import BUILTINS
from paceline.spec.data import ROLES
from paceline.spec.image import IMAGE, Reference
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.contents import checkpoints
from paceline_control.store.database import Database
from paceline_control.store.models import Checkpoint, Dataset, Input, Job, Json, ModelVersion, NamedModel, Sweep
from paceline_control.store.queue.lifecycle import find_job

MAX_CHILDREN = 1000
_PARENTS_TABLES: tuple[Any, ...] = (Job, Sweep, Dataset)


def of_job(session: Session, job: Job) -> Lineage:
    """As things stand. A checkpoint keeps a copy, as the job may go on with other code, and data may be deleted."""
    rows = select(Input, Dataset.sha256).outerjoin(Dataset, Dataset.id == Input.dataset_id)
    own = Input.job_id == job.id, Input.through_job_id.is_(None)  # what came with a parent is in the parent's
    found = [_ingredient(*each) for each in session.execute(rows.where(*own))]
    parents = sorted([*found, *_without_rows(job)], key=lambda each: each.field)
    latest = select(Checkpoint.lineage).where(Checkpoint.job_id == job.id).order_by(Checkpoint.number.desc()).limit(1)
    current = {(each.field, each.id): each for each in parents}
    for each in Lineage(**earlier).parents if (earlier := session.scalar(latest)) else ():
        if same := current.get((each.field, each.id)):
            same.sha256 = same.sha256 or each.sha256
        elif each.kind == "code":
            parents.append(each.model_copy(update={"replaced": True}))
    return Lineage(job=job.id, parents=parents)


def _ingredient(row: Input, sha256: str | None) -> Ingredient:
    if row.dataset_id:
        return Ingredient.model_validate({"kind": row.kind, "field": row.field, "id": row.dataset_id, "sha256": sha256})
    sha256 = dataset_sha256({name: file["sha256"] for name, file in row.files.items()}) if row.files else None
    source = row.source_job_id or row.source_sweep_id or ""
    return Ingredient(kind="job", field=row.field, id=source, checkpoint=row.checkpoint_id, sha256=sha256)


def _without_rows(job: Job) -> Iterator[Ingredient]:
    """Built-in datasets, and a registry's image."""
    for section, keys in (("data", ROLES), ("predict", ["data"])):
        for key in keys:
            if isinstance(name := job.spec.get(section, {}).get(key), str) and name in BUILTINS:
                yield Ingredient(kind="data", field=f"{section}.{key}", id=name)
    if Reference.parse(image := job.spec.get(IMAGE) or ""):
        digest = job.image_digest and job.image_digest.removeprefix("sha256:")
        yield Ingredient(kind="image", field=IMAGE, id=image, sha256=digest)


def of_checkpoint(session: Session, job: Job, checkpoint: Checkpoint | None) -> Lineage:
    """Its job's stands in, if it is gone or was stored by a release that kept none."""
    return Lineage(**checkpoint.lineage) if checkpoint and checkpoint.lineage else of_job(session, job)


def for_next_checkpoint(session: Session, job: Job) -> Json:
    """Nothing of it changes within an attempt."""
    same = select(Checkpoint.lineage).where(Checkpoint.job_id == job.id, Checkpoint.attempt == job.attempt)
    return session.scalar(same.limit(1)) or of_job(session, job).model_dump(exclude_defaults=True)


def ancestry(session: Session, job: Job, checkpoint: Checkpoint) -> set[str]:
    """The ids of all that made a checkpoint, however far back. None can be deleted until the transaction ends."""
    subjects, waiting = {job.id, checkpoint.id}, list(of_checkpoint(session, job, checkpoint).parents)
    while waiting:
        if (each := waiting.pop()).kind != "job":
            subjects.update(session.scalars(select(Dataset.id).where(Dataset.id == each.id).with_for_update(read=True)))
        elif each.checkpoint and each.checkpoint not in subjects:  # a job that it only came after gave it nothing
            subjects.add(each.checkpoint)
            if parent := session.scalar(select(Job).where(Job.id == each.id).with_for_update(read=True)):
                subjects.add(parent.id)
                read = session.scalar(select(Checkpoint).where(Checkpoint.id == each.checkpoint))
                waiting += of_checkpoint(session, parent, read).parents
    return subjects


class Relatives(NamedTuple):
    """All but `parents` has only what one user may see."""

    job: Job
    parents: list[Ingredient]
    known: dict[str, Any]
    """The parents' rows, by their ids."""
    children: list[tuple[Job, list[str]]]
    """The newest, each with the fields in which it names the job."""
    child_count: int
    versions: list[tuple[NamedModel, ModelVersion]]


def relatives_of(database: Database, job_id: str, which: str | None, caller: str) -> Relatives:
    with database.read() as session:
        job = find_job(session, job_id)
        checkpoint = checkpoints.find(session, job.id, which)[0] if which else None
        parents = of_checkpoint(session, job, checkpoint).parents
        known: dict[str, Any] = {}
        for table in _PARENTS_TABLES:
            named = select(table).where(table.id.in_([each.id for each in parents]), seen_by(session, caller, table))
            known |= {row.id: row for row in session.scalars(named)}

        reads_it = [Input.source_job_id == job.id, Input.through_job_id.is_(None)]
        made = ModelVersion.job_id == job.id, seen_by(session, caller, NamedModel)
        versions = select(NamedModel, ModelVersion).join(ModelVersion).where(*made).order_by(ModelVersion.number)
        if checkpoint:
            reads_it.append(Input.checkpoint_id == checkpoint.id)
            versions = versions.where(ModelVersion.checkpoint_id == checkpoint.id)
        is_child = Job.id.in_(select(Input.job_id).where(*reads_it)), seen_by(session, caller, Job)
        jobs = session.scalars(select(Job).where(*is_child).order_by(Job.number.desc()).limit(MAX_CHILDREN)).all()
        fields: dict[str | None, list[str]] = {each.id: [] for each in jobs}
        for child, field in session.execute(select(Input.job_id, Input.field).where(*reads_it).order_by(Input.field)):
            fields.get(child, []).append(field)
        count = session.scalars(select(func.count()).select_from(Job).where(*is_child)).one()
        children = [(each, fields[each.id]) for each in jobs]
        return Relatives(job, parents, known, children, count, list(session.execute(versions)))
