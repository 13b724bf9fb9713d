"""Finds the jobs that a spec names, and pins their checkpoints, so that neither retention nor deletion takes those."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.formats.checkpoint import MANIFEST, STATE, WEIGHTS, files_for
from paceline.formats.files.streams import DataError, ExpansionError
from paceline.formats.pretrained import PretrainedError, saved_model
from paceline.names import is_model_reference, is_sweep_id
from paceline.spec import SpecError, WorkloadSpec
from paceline.spec.parents import BEST, Parent
from paceline.spec.training.pretrained import BASE_FIELD
from paceline.spec.workload import SourceJob, WarmStartSpec
from paceline.states import ENDED, LIVE, State
from paceline_control.store.accounts.projects import readers_of, sees
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import checkpoints, garbage, inputs, outputs, privacy
from paceline_control.store.models import Checkpoint, Input, InputKind, Job, Json, Sweep
from paceline_control.store.prepared import prepared, spec_of
from paceline_control.store.registry import named_models

_STARTS = ("warm_start", "predict")


def resolve(session: Session, parent: Parent, owner: str) -> Parent:
    """With a job's id in place of whatever stands for one. A sweep has no winner until it has succeeded."""
    if is_model_reference(parent.job):
        if parent.checkpoint != BEST:
            raise NotFoundError(f"{parent.job} is one checkpoint, so leave out `checkpoint`")
        version = named_models.resolve(session, parent.job, owner)
        return parent._replace(job=version.job_id, checkpoint=version.checkpoint_id)
    if is_sweep_id(parent.job) and parent.use != "after":
        sweep = _source(session, parent.job, owner)
        if isinstance(sweep, Sweep) and sweep.state is State.SUCCEEDED and sweep.best_job:
            return parent._replace(job=sweep.best_job)
    return parent


def resolved(session: Session, spec: WorkloadSpec, owner: str) -> WorkloadSpec:
    spec = spec.model_copy(deep=True)
    for field, parent in spec.parents().items():
        try:
            spec.set_parent(field, resolve(session, parent, owner))
        except NotFoundError as error:
            raise _refusal(field, "job", error) from None
    return spec


def source_of(session: Session, spec: WarmStartSpec, owner: str) -> SourceJob | None:
    job = session.scalar(select(Job).where(Job.id == spec.job))
    if not (job and sees(session, owner, job)):
        return None
    return SourceJob(spec_of(session, job), job.packages, is_own=job.owner == owner)


def files_of(session: Session, parent: Parent) -> Json:
    """For one that has been through a `Binder`. Empty while it is awaited, or if only pins are left of it."""
    pinned = select(Checkpoint.files).where(Checkpoint.job_id == parent.job, Checkpoint.id == parent.checkpoint)
    return session.scalar(pinned) or {}


def _source(session: Session, source_id: str, owner: str) -> Job | Sweep | None:
    """None if it never was or was deleted. Until the transaction ends, it neither moves nor loses a checkpoint."""
    table: Any = Sweep if is_sweep_id(source_id) else Job
    query = select(table).where(table.id == source_id).with_for_update(read=True)
    found: Job | Sweep | None = session.scalar(query.execution_options(populate_existing=True))
    if found and not sees(session, owner, found):
        raise _missing(source_id)
    return found


def _missing(source_id: str) -> NotFoundError:
    what = "sweep" if is_sweep_id(source_id) else "job"
    return NotFoundError(f'no {what} "{source_id}"; give its id, as `paceline {what}s` lists it')


def _refusal(field: str, key: str, fault: object) -> SpecError:
    is_section = field != BASE_FIELD and not field.startswith("after.")
    return SpecError({f"{field}.{key}" if is_section else field: str(fault)})


@dataclass
class Binder:
    """Makes the rows for a spec's parents."""

    session: Session
    owner: str
    inspector: outputs.Inspector
    coming: Collection[str] = ()
    """The ids of jobs and sweeps that are submitted with this one, and may not be stored yet."""
    has_waited: bool = False

    def bind(self, spec: WorkloadSpec) -> list[Input]:
        """They lack only their job. Each is `awaited` or pinned, and its checkpoint's id is written into `spec`."""
        rows = []
        for field, parent in spec.parents().items():
            try:
                rows += (found := self._rows(field, parent))
            except NotFoundError as error:
                raise _refusal(field, "job", error) from None
            if not (row := found[0]).checkpoint_id:
                continue
            spec.set_parent(field, parent._replace(checkpoint=row.checkpoint_id))
            if field == BASE_FIELD and (network := spec.base_model()):
                for each in found:
                    each.lasting = network.keeps_base
                if config := outputs.config_of(row.files):
                    row.inspection = prepared(self.session, self.inspector.model, config)
            elif parent.use == "files" and not spec.reads_own_data:
                try:
                    row.inspection = prepared(self.session, self.inspector.data, row.files)
                except ExpansionError as error:
                    raise SpecError({field: str(error)}) from None
        return rows

    def _rows(self, field: str, parent: Parent) -> list[Input]:
        kind = InputKind.AFTER if parent.use == "after" else InputKind.CHECKPOINT
        row = Input(owner=self.owner, field=field, kind=kind, path=parent.path, files={}, size=0, awaited=False)
        setattr(row, "source_sweep_id" if is_sweep_id(parent.job) else "source_job_id", parent.job)
        source = _source(self.session, parent.job, self.owner)
        if parent.use == "model" and isinstance(source, Job):
            self._check_model(field, source)
        if self._is_unfinished(parent, source) if source else parent.job in self.coming:
            row.awaited = True
        elif parent.use != "after" and not isinstance(source, Sweep):
            return self._pinned(row, parent, source)
        elif not source:
            raise _missing(parent.job)
        return [row]

    def _is_unfinished(self, parent: Parent, source: Job | Sweep) -> bool:
        if source.state is State.SUCCEEDED or isinstance(source, Sweep):
            return source.state is not State.SUCCEEDED
        if parent.checkpoint not in (BEST, "latest"):
            return False
        # Whoever stops a job, and then predicts with it or goes on from it, means what it had got to.
        is_cut_short = source.state in ENDED and parent.use in _STARTS and not self.has_waited
        return not (is_cut_short and self.session.scalar(select(exists().where(Checkpoint.job_id == source.id))))

    def _check_model(self, field: str, job: Job) -> None:
        if job.kind != "script" and not spec_of(self.session, job).base_model():
            raise _refusal(field, "job", f"{job.id} is a {job.kind} job with no pretrained model of transformers")

    def _pinned(self, row: Input, parent: Parent, job: Job | None) -> list[Input]:
        try:
            if not job:
                raise _missing(parent.job)
            found, _ = checkpoints.find(self.session, job.id, parent.checkpoint)
        except NotFoundError as error:
            if not (kept := self._kept(row.field, parent)):
                raise _refusal(row.field, "checkpoint" if job else "job", error) from None
            row.checkpoint_id, row.files, row.size = kept.checkpoint_id, kept.files, kept.size
            bases = inputs.bases_of(self.session, kept.job_id, _base_field(kept.field))
            return [row, *self._carried(row.field, parent, bases)]
        row.checkpoint_id, row.files = found.id, self._files(row.field, parent, job, found.files)
        row.size = sum(file["size"] for file in row.files.values())
        network = spec_of(self.session, job).base_model() if parent.use in ("predict", "model") else None
        if not (network and network.keeps_base):
            return [row]
        if not inputs.find(self.session, job.id, BASE_FIELD):
            raise NotFoundError(f"{job.id} has no stored base model, or it is no longer shared with {job.owner}")
        return [row, *self._carried(row.field, parent, inputs.bases_of(self.session, job.id, BASE_FIELD))]

    def _kept(self, field: str, parent: Parent) -> Input | None:
        """A spec that is posted again still works when another job's pin is all that is left of the checkpoint."""
        same = select(Input).where(
            Input.source_job_id == parent.job,
            Input.checkpoint_id == parent.checkpoint,
            Input.job_id.is_not(None),
            Input.through_job_id.is_(None),
            Input.field.in_(_STARTS if field == "warm_start" else [field]),
            Input.path.is_not_distinct_from(parent.path),
        )
        theirs = same if self.owner == ADMIN else same.where(Input.owner == self.owner)
        pins = self.session.scalars(theirs.with_for_update(read=True))
        return next((each for each in pins if each.owner == self.owner or not privacy.has_private(each.files)), None)

    def _files(self, field: str, parent: Parent, job: Job, files: Json) -> Json:
        """Those of a checkpoint that this use of it needs."""
        try:
            wanted = outputs.within(files, parent.path) if parent.path else files
            if job.kind == "script" and parent.use in ("predict", "model"):
                saved_model(job.id, wanted)
        except (DataError, PretrainedError) as error:
            raise _refusal(field, "path" if parent.path else "job", error) from None
        if parent.use == "warm_start" or (job.kind != "script" and parent.use != "files"):
            needed = files_for((WEIGHTS, MANIFEST), wanted)
            if missing := [name for name in needed if name not in wanted]:
                raise _refusal(field, "checkpoint", f"has no {missing[0]} to start from")
            names = {"warm_start": needed, "model": wanted.keys() - files_for([STATE], wanted)}.get(parent.use, wanted)
            wanted = {name: wanted[name] for name in sorted(names)}
        if private := privacy.withheld(job, wanted, self.owner):
            raise _refusal(field, "checkpoint", privacy.refusal(job, min(private.values())))
        return wanted

    def _carried(self, field: str, parent: Parent, bases: dict[str, Input]) -> list[Input]:
        """The base model that the checkpoint lacks, which may itself be a checkpoint that lacks one."""
        if parent.use not in ("predict", "model"):
            return []
        if any(each.owner != self.owner and privacy.has_private(each.files) for each in bases.values()):
            raise _refusal(field, "job", f"the base model of {parent.job} may hold one of its owner's secrets")
        same = ("kind", "dataset_id", "checkpoint_id", "path", "files", "size")
        return [
            Input(
                owner=self.owner,
                field=_base_field(field) + ending,
                source_job_id=each.source_job_id if each.checkpoint_id else parent.job,
                through_job_id=parent.job,
                **{column: getattr(each, column) for column in same},
            )
            for ending, each in bases.items()
        ]


def _base_field(field: str) -> str:
    return BASE_FIELD if field == "predict" else f"{field}.base"


def check_unneeded(session: Session, source: Job | Sweep, caller: str) -> None:
    """Refuse to delete a parent, or a sweep with one, before its children end. Only those who see it can keep it."""
    named = Input.source_job_id == source.id
    if isinstance(source, Sweep):
        its_jobs = select(Job.id).where(Job.sweep == source.id)
        named = Input.source_job_id.in_(its_jobs) | (Input.source_sweep_id == source.id)
    theirs = (named, Input.through_job_id.is_(None), Input.owner.in_(readers_of(session, source)))
    is_read = (Input.kind != InputKind.AFTER) & Input.field.not_in(_STARTS)
    for table in (Job, Sweep):
        children = select(table).join(Input).where(*theirs, table.state.in_(LIVE), table.waits | is_read)
        child: Any = session.scalar(children.limit(1))
        if child:
            what = f"the {child.state} {table.__name__.lower()} {child.id} {inputs.known_as(session, child, caller)}"
            raise ConflictError(f"{what} needs {source.id}; wait for its end, or cancel it")


def let_go(session: Session, job: Job) -> None:
    """The job is being deleted. The janitor spares the files if anything else still refers to them."""
    for files in session.scalars(select(Input.files).where(Input.job_id == job.id)).all():
        garbage.discard_files(session, files)
    # With the job goes all that says who may see it, so those who may not lose their pins now.
    pinned = (Input.source_job_id == job.id) & Input.through_job_id.is_(None) & Input.checkpoint_id.is_not(None)
    for other in session.scalars(select(Input).where(pinned | (Input.through_job_id == job.id))).all():
        if not sees(session, other.owner, job):
            garbage.discard_files(session, other.files)
            session.delete(other)
