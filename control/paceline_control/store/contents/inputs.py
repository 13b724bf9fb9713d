"""What each job and sweep reads, as rows. They say what a worker may fetch, and what must not be deleted."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.formats.roles import BUILTINS
from paceline.spec import WorkloadSpec
from paceline.spec.image import IMAGE
from paceline.spec.training.pretrained import BASE_FIELD
from paceline.states import LIVE
from paceline_control.store.accounts.projects import readers_of, sees
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import pretrained
from paceline_control.store.models import Dataset, Input, InputKind, Job, Sweep

_KINDS = {"code": InputKind.CODE, BASE_FIELD: InputKind.BASE, IMAGE: InputKind.IMAGE}
_IS_OWN = Input.source_job_id.is_(None)


def named_in(spec: WorkloadSpec) -> set[tuple[str, str]]:
    """Each dataset's field and id, in a spec that has been pinned."""
    return {(spec.field_of(role), each) for role, each in spec.named_datasets().items() if each not in BUILTINS}


def row(owner: str, field: str, dataset_id: str, **columns: object) -> Input:
    return Input(owner=owner, field=field, kind=_KINDS.get(field, InputKind.DATA), dataset_id=dataset_id, **columns)


def record(session: Session, job: Job, spec: WorkloadSpec) -> None:
    """Make the job's rows those of this spec. What it has from another job stays."""
    session.execute(delete(Input).where(Input.job_id == job.id, Input.dataset_id.is_not(None), _IS_OWN))
    named, network = dict(named_in(spec)), spec.base_model()
    if network and (base := pretrained.find(session, job.owner, network)):
        named[BASE_FIELD] = base.id
    for field, dataset_id in named.items():
        lasting = bool(field == BASE_FIELD and network and network.keeps_base)
        session.add(row(job.owner, field, dataset_id, job_id=job.id, lasting=lasting))


def find(session: Session, job_id: str, field: str) -> tuple[Input, Dataset | None] | None:
    """None if there is none, if its dataset was deleted, or while the job's owner may not read it."""
    if not (found := session.scalar(select(Input).where(Input.job_id == job_id, Input.field == field))):
        return None
    dataset = session.scalar(select(Dataset).where(Dataset.id == found.dataset_id)) if found.dataset_id else None
    return (found, dataset) if (dataset or not found.dataset_id) and _may_read(session, found, dataset) else None


def pinned(session: Session, job: Job) -> Sequence[Input]:
    """The rows of other jobs' checkpoints."""
    return session.scalars(select(Input).where(Input.job_id == job.id, Input.checkpoint_id.is_not(None))).all()


def bases_of(session: Session, job_id: str | None, field: str) -> dict[str, Input]:
    """The model at `field` and those below it, by what their fields add: nothing, `.base`, `.base.base` and so on."""
    is_below = (Input.field == field) | Input.field.startswith(f"{field}.", autoescape=True)
    rows = session.scalars(select(Input).where(Input.job_id == job_id, is_below))
    return {each.field.removeprefix(field): each for each in rows}


def base_of(session: Session, job: Job) -> list[tuple[Input, Dataset | None]]:
    """Its base model and, if that is a checkpoint with a base of its own, each one below it."""
    endings = () if job.kind == "predict" else sorted(bases_of(session, job.id, BASE_FIELD))
    found = [each for ending in endings if (each := find(session, job.id, BASE_FIELD + ending))]
    if not found or len(found) < len(endings) or found[0][0].awaited:
        raise NotFoundError(f"the job {job.id} has no stored base model, or it is no longer shared with {job.owner}")
    return found


def _may_read(session: Session, found: Input, dataset: Dataset | None) -> bool:
    """A base model that came with a checkpoint may be read with it, whoever owns the dataset."""
    giver = found.through_job_id or found.source_job_id
    guard = session.scalar(select(Job).where(Job.id == giver)) if giver else dataset
    return not guard or sees(session, found.owner, guard)


def known_as(session: Session, job: Job | Sweep, caller: str) -> str:
    """What may follow its id in a message to `caller`."""
    other = "the administrator" if job.owner == ADMIN else job.owner
    return f'("{job.name}")' if sees(session, caller, job) else f"of {other}"


def check_unused(session: Session, dataset: Dataset, caller: str) -> None:
    """Refuse to delete a dataset that is still needed. Only those who may read it can keep it."""
    theirs = Input.owner.in_(readers_of(session, dataset))
    is_needed = Job.state.in_(LIVE) | Input.lasting
    needs = select(Input, Job).join(Job).where(Input.dataset_id == dataset.id, is_needed)
    if direct := session.execute(needs.where(theirs, _IS_OWN).limit(1)).first():
        found, job = direct
        if found.kind is InputKind.BASE:
            raise ConflictError(f"this is the base model of the job {job.id}; delete that job first")
        raise ConflictError(f"the {job.state} job {job.id} {known_as(session, job, caller)} uses this dataset")
    for found, job in session.execute(needs.where(~_IS_OWN)).all():
        if _may_read(session, found, dataset):
            use = "predicts with" if job.kind == "predict" else "builds on"
            remedy = "; delete that job first" if found.lasting else ", and has not ended"
            raise ConflictError(f"the job {job.id} {use} this base model{remedy}")
    sweeps = select(Sweep.id).join(Input).where(Input.dataset_id == dataset.id, Sweep.state.in_(LIVE), theirs)
    if sweep_id := session.scalar(sweeps.limit(1)):
        raise ConflictError(f"{sweep_id} has not ended, and uses this dataset")
