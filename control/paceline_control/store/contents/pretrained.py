"""Base models. Each is a dataset: a folder that was uploaded, or a hub's model that a worker stored as ID@COMMIT."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.formats.architecture import Architecture
from paceline.formats.pretrained import PretrainedError, used_files
from paceline.spec import JobSpec, SpecError, WorkloadSpec
from paceline.spec.training.pretrained import BASE_FIELD, PretrainedSpec
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.models import Dataset, Job
from paceline_control.store.prepared import spec_of


def stored(session: Session, owner: str, prefix: str) -> dict[str, Dataset]:
    """A user's base models whose names begin so, by name."""
    query = select(Dataset).where(Dataset.owner == owner, Dataset.name.startswith(prefix, autoescape=True))
    # A commit never changes, so its first copy counts. Of a folder that was uploaded again, the last does.
    order = Dataset.number.desc() if "@" in prefix else Dataset.number
    found = session.scalars(query.order_by(order))
    return {each.name: each for each in found if each.inspection.get("form") == "model"}


def find(session: Session, owner: str, network: PretrainedSpec) -> Dataset | None:
    """The files that a job of this owner's stands on, if the service has them and that user may see them."""
    if network.parent:
        return None
    if network.is_uploaded:
        return session.scalar(select(Dataset).where(Dataset.id == network.pretrained, seen_by(session, owner, Dataset)))
    return stored(session, owner, network.pretrained).get(network.pretrained) if network.revision else None


def architecture(session: Session, owner: str, network: PretrainedSpec) -> Architecture | None:
    """For a hub's model whose commit is not stored, that of the last one that is."""
    if not (dataset := find(session, owner, network)) and not network.is_uploaded:
        commits = stored(session, owner, f"{network.repository}@").values()
        dataset = max(commits, key=lambda each: each.number, default=None)
    return architecture_of(dataset) if dataset else None


def architecture_of(dataset: Dataset) -> Architecture | None:
    return Architecture(**found) if (found := dataset.inspection.get("architecture")) else None


def pin(session: Session, spec: WorkloadSpec, owner: str) -> None:
    """Change a spec so that a warm start keeps the earlier job's base, and an uploaded model goes by its id."""
    if not isinstance(spec, JobSpec):
        return
    query = select(Job).where(Job.id == (spec.warm_start and spec.warm_start.job), seen_by(session, owner, Job))
    earlier = spec_of(session, job).base_model() if spec.warm_start and (job := session.scalar(query)) else None
    if earlier and spec.kind == "supervised" and spec.trainer.network_name == "auto":
        spec.trainer = spec.trainer.replace(network=earlier)
    if not (network := spec.base_model()) or network.parent:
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
