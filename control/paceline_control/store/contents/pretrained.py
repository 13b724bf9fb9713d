"""Base models. Each is a dataset: a folder that was uploaded, or a hub's model that a worker stored as ID@COMMIT."""

from sqlalchemy import ColumnElement, Text, cast, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.formats.pretrained import PretrainedError, used_files
from paceline.spec import JobSpec, SpecError, WorkloadSpec
from paceline.spec.training.pretrained import BASE_FIELD, PretrainedSpec
from paceline.states import LIVE
from paceline_control.store.accounts.projects import readers_of, seen_by, sees
from paceline_control.store.models import Dataset, Job, WarmStart
from paceline_control.store.prepared import spec_of


def stored(session: Session, owner: str, prefix: str) -> dict[str, Dataset]:
    """A user's base models whose names begin so, by name."""
    query = select(Dataset).where(Dataset.owner == owner, Dataset.name.startswith(prefix, autoescape=True))
    # A commit never changes, so its first copy counts. Of a folder that was uploaded again, the last does.
    order = Dataset.number.desc() if "@" in prefix else Dataset.number
    return {each.name: each for each in session.scalars(query.order_by(order)) if each.survey.get("form") == "model"}


def find(session: Session, owner: str, network: PretrainedSpec) -> Dataset | None:
    """The files that a job of this owner's stands on, if the service has them and that user may see them."""
    if network.is_uploaded:
        return session.scalar(select(Dataset).where(Dataset.id == network.pretrained, seen_by(session, owner, Dataset)))
    return stored(session, owner, network.pretrained).get(network.pretrained) if network.revision else None


def of_job(session: Session, job: Job) -> Dataset:
    if (network := spec_of(session, job).base_model()) and (dataset := find(session, job.owner, network)):
        return dataset
    raise NotFoundError(f"the job {job.id} has no stored base model, or it is no longer shared with {job.owner}")


def pin(session: Session, spec: WorkloadSpec, owner: str) -> None:
    """Change a spec so that a warm start keeps the earlier job's base, and an uploaded model goes by its id."""
    if not isinstance(spec, JobSpec):
        return
    query = select(Job).where(Job.id == (spec.warm_start and spec.warm_start.job), seen_by(session, owner, Job))
    earlier = spec_of(session, job).base_model() if spec.warm_start and (job := session.scalar(query)) else None
    if earlier and spec.kind == "supervised" and spec.trainer.network_name == "auto":
        spec.trainer = spec.trainer.replace(network=earlier)
    if not (network := spec.base_model()):
        return
    if earlier and network.pretrained == earlier.repository:
        network.pretrained = earlier.pretrained
    elif not (network.revision or "/" in network.pretrained):
        upload = stored(session, owner, network.pretrained).get(network.pretrained)
        network.pretrained = upload.id if upload else network.pretrained
    uploaded = select(Dataset).where(Dataset.id == network.pretrained, seen_by(session, owner, Dataset))
    if network.is_uploaded and (dataset := session.scalar(uploaded)):
        if dataset.source:
            raise SpecError({BASE_FIELD: "is a registered dataset, and a model's files must be uploaded"})
        try:
            used_files(dataset.name, [file["name"] for file in dataset.files])
        except PretrainedError as error:
            zipped = dataset.file_count == 1 and dataset.files[0]["name"].endswith(".zip")
            advice = ". Upload its files loose, with no zip and no subfolder; or name the folder in the spec" * zipped
            raise SpecError({BASE_FIELD: f"{error}{advice}"}) from None


def may_need(session: Session, dataset: Dataset) -> ColumnElement[bool]:
    """The jobs whose specs may name a dataset in a way that keeps it. Only those who may see it can keep it."""
    spec, theirs = cast(Job.spec, Text), Job.owner.in_(readers_of(session, dataset))
    if dataset.survey.get("form") == "model":
        return theirs & (spec.contains(dataset.id) | spec.contains(dataset.name))
    return theirs & spec.contains(dataset.id) & Job.state.in_(LIVE)


def check_unneeded(session: Session, dataset: Dataset) -> None:
    """Refuse to delete a base while a job may still train from it, or has checkpoints that lack its weights."""
    if dataset.survey.get("form") != "model":
        return
    predicting = select(WarmStart).join(Job).where(WarmStart.base == dataset.id, Job.state.in_(LIVE))
    for pinned in session.scalars(predicting).all():
        source = session.scalar(select(Job).where(Job.id == pinned.source_job_id))
        if not source or sees(session, pinned.owner, source):
            raise ConflictError(f"the job {pinned.job_id} predicts with this base model, and has not ended")
    for job in session.scalars(select(Job).where(may_need(session, dataset))).all():
        network = spec_of(session, job).base_model()
        if (
            network
            and (network.keeps_base or job.state in LIVE)
            and _id(find(session, job.owner, network)) == dataset.id
        ):
            raise ConflictError(f"this is the base model of the job {job.id}; delete that job first")


def _id(dataset: Dataset | None) -> str | None:
    return dataset.id if dataset else None
