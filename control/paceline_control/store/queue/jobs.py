"""What users do with jobs. Before any call that names a job, `get` says whether the caller may see it."""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python
from sqlalchemy import delete, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import InstrumentedAttribute, Session, defer

from paceline.errors import ConflictError, LimitError
from paceline.settings import Settings
from paceline.spec import JobChanges, SpecError, WorkloadSpec, parse_job
from paceline.spec.decisions import Decision, Decisions, decided_between, joined, without
from paceline.spec.labels import LABELS, LabelChanges
from paceline.spec.overrides import overridden
from paceline.spec.resources import ResourcesSpec
from paceline.spec.training.pretrained import BASE_FIELD
from paceline.spec.workload import ResumePoint
from paceline.states import AT_REST, ENDED, State, Stop
from paceline_control.store.accounts import quotas, secrets, usage
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import ADMIN, find_user
from paceline_control.store.contents import checkpoints, datasets, garbage, inputs, parents, reading
from paceline_control.store.contents.outputs import Inspector
from paceline_control.store.database import Database, now
from paceline_control.store.models import Figure, Input, Job, Json, Metrics, Sweep, User, new_id
from paceline_control.store.pages import Page, Window, equal_to, read_page
from paceline_control.store.prepared import Transactions, note_spec, prepared, spec_of
from paceline_control.store.queue import disk_fit, labels, lifecycle, memory_fit, waiting
from paceline_control.store.queue.lifecycle import add_event, find_job, move, set_spec
from paceline_control.store.registry import holds, named_models


class Admitted(NamedTuple):
    """A spec that has passed every check that can be made yet."""

    spec: WorkloadSpec
    parents: list[Input]
    """These rows lack only their job."""
    decided: Decisions


class Jobs:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._max_queued = settings.max_queued_jobs
        self._allow_user_code = settings.allow_user_code
        self._own_code_may_span = (settings.allow_user_code, settings.sandbox_network) != ("sandboxed", "own")
        self._inspector = Inspector(settings)

    def dry_run(self, owner: str, spec: WorkloadSpec) -> WorkloadSpec:
        return self.rehearse(Transactions(self._database), owner, spec).spec

    def rehearse(
        self, transactions: Transactions, owner: str, spec: WorkloadSpec, coming: Collection[str] = ()
    ) -> Admitted:
        """`coming` has the ids of what is to be submitted with it."""
        return transactions.read(lambda session: self._admit(session, find_user(session, owner), spec, coming))

    def submit(
        self, owner: str, spec: WorkloadSpec, idempotency_key: str | None = None, given: Json | None = None
    ) -> Job:
        """`given` is the document that `spec` was made from."""
        key, request = idempotency_key, request_hash(given or spec.model_dump(mode="json"))

        def submit(session: Session) -> Job:
            if key and (earlier := session.scalar(select(Job).where(Job.idempotency_key == key, Job.owner == owner))):
                if earlier.request_sha256 not in (request, None):
                    raise ConflictError(f"this Idempotency-Key was used for another spec, in job {earlier.id}")
                return earlier
            return self.add(session, owner, spec, given, idempotency_key=key, request_sha256=request)

        try:
            return Transactions(self._database).write(submit)
        except IntegrityError:  # the same key, sent twice at once
            return Transactions(self._database).write(submit)

    def add(self, session: Session, owner: str, spec: WorkloadSpec, given: Json | None, **columns: str | None) -> Job:
        """A refusal comes before anything is changed."""
        self.check_queue(session)
        user = find_user(session, owner)
        asked, spec = spec, (admitted := self._admit(session, user, spec)).spec
        quotas.admit_job(session, user)
        job = Job(owner=owner, name=spec.name, **({"id": new_id("job")} | columns), **labels.columns(spec))
        job.state, job.folded_name, job.given = State.QUEUED, labels.folded(job.name), given
        job.created_at = job.submitted_at = job.queued_at = now(session)
        _take_spec(job, admitted)
        session.add(job)
        session.flush()
        note_spec(session, job, spec)
        if spec.tags:
            labels.index_tags(session, Job.id == job.id, spec.tags)
        add_event(session, job, "submitted", "Submitted.")
        for sentence in named_models.pins(session, asked, spec):
            add_event(session, job, "model", sentence)
        if note := quotas.priority_note(user, spec):
            add_event(session, job, "warning", note)
        _take_inputs(session, job, admitted)
        return job

    def release(self, session: Session, job_id: str) -> None:
        """A parent has ended. If it was the last, the job is checked as if it were submitted now, and may run."""
        job = find_job(session, job_id, lock=True)
        if job.state is not State.QUEUED or not job.waits or _holds_back(session, job):
            return
        try:
            admitted = self._admit(session, find_user(session, job.owner), spec_of(session, job), has_waited=True)
        except SpecError as error:
            lifecycle.fail(session, job, waiting.kind_of(error), str(error))
            return
        session.execute(delete(Input).where(Input.job_id == job.id))
        job.reason, job.queued_at = None, now(session)
        _take_spec(job, admitted)
        if not job.waits:
            given = [f"{each.field} is {each.checkpoint_id} of {each.source_job_id}" for each in _direct(admitted)]
            add_event(session, job, "released", "; ".join(["All that it waited for has succeeded", *given]) + ".")
        _take_inputs(session, job, admitted)

    def check_queue(self, session: Session) -> None:
        if session.scalar(select(Job.number).where(Job.state == State.QUEUED).offset(self._max_queued - 1).limit(1)):
            raise LimitError(f"the queue holds its limit of {self._max_queued:,} jobs; submit this one later")

    def get(self, job_id: str, caller: str = ADMIN) -> Job:
        with self._database.read() as session:
            return find_job(session, job_id, caller=caller)

    def page(
        self,
        caller: str,
        window: Window,
        search: str | None = None,
        fold: bool = False,
        tags: Sequence[str] = (),
        **equal: str | None,
    ) -> Page[Job]:
        conditions = [*equal_to(Job, equal), *map(labels.has_tag, tags)]
        if fold:
            conditions.append(~Job.folded)
        if search:
            conditions.append(labels.matches(search))
        with self._database.read() as session:
            conditions.append(seen_by(session, caller, Job))
            return read_page(session, Job.number, conditions, window, newest_first=True)

    def history(
        self, job_id: str, key: InstrumentedAttribute[int], window: Window, newest_first: bool = False
    ) -> Page[Any]:
        """A page of the job's metrics, events, log lines or attempts, in the order of `key`."""
        with self._database.read() as session:
            of_job = key.class_.job_id == find_job(session, job_id).id
            return read_page(session, key, [of_job], window, newest_first=newest_first, plain=True)

    def figures(self, job_id: str) -> Sequence[Figure]:
        """Without their data."""
        with self._database.read() as session:
            query = select(Figure).where(Figure.job_id == find_job(session, job_id).id).options(defer(Figure.data))
            return session.scalars(query.order_by(Figure.name)).all()

    def figure(self, job_id: str, name: str) -> Figure | None:
        with self._database.read() as session:
            return session.get(Figure, (find_job(session, job_id).id, name))

    def relabel(self, job_id: str, caller: str, changes: LabelChanges) -> Job:
        with self._database.write() as session:
            job = find_job(session, job_id, lock=True)
            if job.sweep and "project" in changes.model_fields_set and changes.project != job.project:
                raise ConflictError(f"the job belongs to {job.sweep}; move that, and its jobs go with it")
            labels.change(session, caller, job, changes)
            job.folded_name = labels.folded(job.name)
            labels.index_tags(session, Job.id == job.id, job.tags)
            usage.follow_projects(session, Job.id == job.id)
            return job

    def cancel(self, job_id: str) -> Job:
        with self._database.write() as session:
            job = find_job(session, job_id, lock=True)
            if job.state in ENDED:
                raise ConflictError(f"the job has already ended: it is {job.state}")
            lifecycle.cancel(session, job)
            return job

    def pause(self, job_id: str) -> Job:
        with self._database.write() as session:
            job = find_job(session, job_id, lock=True)
            if job.state in AT_REST or job.stop is Stop.CANCEL:
                state = "being cancelled" if job.stop else job.state
                raise ConflictError(f"the job is {state}; only a queued or running job can be paused")
            lifecycle.pause(session, job)
            return job

    def resume(self, job_id: str, changes: JobChanges) -> Job:
        def resume(session: Session) -> Job:
            job = find_job(session, job_id, lock=True)
            if job.state not in AT_REST:
                raise ConflictError(f"the job is {job.state}; only a paused or ended job can be resumed")
            self.go_on(session, job, changes)
            if not job.sweep or session.scalar(select(Sweep.state).where(Sweep.id == job.sweep)) in ENDED:
                job.pause_at = None
            return job

        return Transactions(self._database).write(resume)

    def go_on(self, session: Session, job: Job, changes: JobChanges) -> None:
        """Queue a job that is at rest. A refusal comes before anything is changed."""
        stored = checkpoints.of_job(session, job.id)
        latest = ResumePoint(stored[-1].step, stored[-1].seconds, stored[-1].details) if stored else None
        if changes.code:
            changes = changes.replace(code=datasets.id_of(session, changes.code, job.owner, field="code"))
        after, notes = prepared(session, _resumed, job.spec, changes, latest, job.state is State.SUCCEEDED)
        try:
            datasets.pin(session, after, job.owner)
        except SpecError as error:
            if changes.code and "code" in error.problems:
                raise
            raise ConflictError(
                "the job cannot be resumed: a dataset that it reads was deleted, or is no longer shared"
            ) from None
        user = find_user(session, job.owner)
        quotas.check_spec(user, after)
        quotas.admit_job(session, user)
        reason = waiting.again(session, job) if job.waits else None

        step = latest.step if latest else 0
        if notes:  # steps past the checkpoint were trained under the old spec, and may not come again
            session.execute(delete(Metrics).where(Metrics.job_id == job.id, Metrics.step > step))
            job.decided = without(job.decided, changes.model_dump(exclude_none=True))
        if notes and job.given:
            changed = {key: getattr(after, key, value) for key, value in changes.model_dump(exclude_none=True).items()}
            paths = {key: value for key, value in changed.items() if key not in ResourcesSpec.model_fields}
            if changed.keys() & ResourcesSpec.model_fields.keys():
                paths |= {
                    f"resources.{key}": each
                    for key, each in after.resources.model_dump(exclude={"accelerator"}).items()
                }
            job.given = as_given(
                job.given, {path: value for path, value in paths.items() if path != "git" or "git" in job.given}
            )
        is_estimated = memory_fit.has_estimates(job) or not stored  # one that has trained without them needs none
        set_spec(job, after)
        if is_estimated:
            memory_fit.measure(session, job, after)
        inputs.record(session, job, after)
        move(session, job, State.QUEUED, "resumed", f"Resumed, from step {step}.")
        job.error, job.failures, job.turn, job.submitted_at, job.reason = None, 0, None, job.queued_at, reason
        for note in notes:
            add_event(session, job, "changed", f"From step {step}, {note}.", step=step)
        # It waits if it does not fit: its owner may have just made room, which no worker has reported yet.
        shards = stored[-1].details.get("sharding", {}).get("ranks", 1) if stored else 1  # a worker may get only one
        disk_fit.measure(session, job, after, 2 * stored[-1].size // shards if stored else 0)

    def delete(self, job_id: str, caller: str = ADMIN) -> None:
        with self._database.write() as session:
            job = find_job(session, job_id, lock=True)
            if job.state not in ENDED:
                raise ConflictError(f"the job is {job.state}; cancel it before deleting it")
            if job.sweep and session.scalar(select(Sweep.state).where(Sweep.id == job.sweep)) not in ENDED:
                raise ConflictError(f"the job belongs to {job.sweep}, which has not ended; cancel that first")
            holds.check_deletable(session, [job.id], caller)
            parents.check_unneeded(session, job, caller)
            remove_job(session, job)
            if job.sweep and not job.folded:  # another of its jobs stands for the sweep in a list
                following = select(Job).where(Job.sweep == job.sweep).order_by(Job.number).limit(1)
                for other in session.scalars(following).all():
                    other.folded = False

    def _check_own_code(self, session: Session, owner: str, spec: WorkloadSpec) -> None:
        if spec.factories() and not self._allow_user_code:
            refusal = (
                "names your own code, which this service runs only with PACELINE_ALLOW_USER_CODE=true or sandboxed"
            )
            raise SpecError(dict.fromkeys(spec.factories(), refusal))
        if fault := secrets.missing(session, owner, spec.secrets):
            raise SpecError({"secrets": fault})
        if fault := secrets.missing(session, owner, spec.needed_secrets() - set(spec.secrets)):
            raise SpecError({"image_secret": fault})

    def _admit(
        self, session: Session, user: User, asked: WorkloadSpec, coming: Collection[str] = (), has_waited: bool = False
    ) -> Admitted:
        labels.check(session, user.name, asked)
        spec = parents.resolved(session, asked, user.name)
        if (start := spec.starts_from()) and (source_job := parents.source_of(session, start, user.name)):
            spec = spec.given_source(source_job)
        self._check_own_code(session, user.name, spec)
        quotas.check_spec(user, spec)
        spec = datasets.pin(session, spec, user.name).model_copy(update={"name": spec.name or spec.default_name})
        rows = parents.Binder(session, user.name, self._inspector, coming, has_waited).bind(spec)
        decided = reading.settle(session, spec, rows)
        if spec.factories() and not self._own_code_may_span:
            spec = spec.replace(resources=spec.resources.replace(max_workers=1))
            reason = "this service keeps each job with own code in a network of its own, on one worker"
            decided["resources.max_workers"] = Decision(value=1, reason=reason)
        if spec.starts_from():
            inherited = decided_between(asked, spec, "as in the job whose checkpoint it starts from")
            decided = without(inherited, ["name", *pins_of(spec)]) | decided
        return Admitted(spec, rows, decided)


def _direct(admitted: Admitted) -> list[Input]:
    return [each for each in admitted.parents if each.checkpoint_id and not each.through_job_id]


def _take_spec(job: Job, admitted: Admitted) -> None:
    pins, trainer = pins_of(admitted.spec), (job.given or {}).get("trainer")
    if not (isinstance(trainer, dict) and "pretrained" in (trainer.get("network") or ())):
        pins.pop(BASE_FIELD, None)  # it came with a warm start, and to name it would bring other defaults
    job.given = job.given and as_given(job.given, pins)
    job.decided = joined(job.decided or {}, to_jsonable_python(admitted.decided))
    job.waits = any(each.awaited for each in admitted.parents)
    set_spec(job, admitted.spec)


def _take_inputs(session: Session, job: Job, admitted: Admitted) -> None:
    inputs.record(session, job, spec := admitted.spec)
    for each in admitted.parents:
        each.job_id = job.id
        session.add(each)
    memory_fit.measure(session, job, spec)
    as_datasets = set(map(spec.field_of, spec.uploads()))
    size = sum(each.size for each in admitted.parents if each.field not in as_datasets)
    if job.waits:
        _holds_back(session, job)
    elif shortage := disk_fit.measure(session, job, spec, size):
        lifecycle.fail(session, job, "data", shortage)


def _holds_back(session: Session, job: Job) -> bool:
    """Say what the job still waits for, or fail it. Returns False if all of its parents have succeeded."""
    try:
        reason = waiting.reason(session, job)
    except waiting.DependencyError as error:
        lifecycle.fail(session, job, "dependency", str(error))
        return True
    if reason and reason != job.reason:
        add_event(session, job, "waiting", f"W{reason[1:]}.")
    job.reason = reason
    return bool(reason)


def _resumed(
    spec: Json, changes: JobChanges, latest: ResumePoint | None, succeeded: bool
) -> tuple[WorkloadSpec, list[str]]:
    return parse_job(spec).resumed(changes, latest, succeeded)


def request_hash(document: object) -> str:
    """By this, a request that is sent again is known, whatever the defaults have become."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def pins_of(stored: WorkloadSpec) -> Json:
    """By their fields' paths, the ids that names such as `best` were found to mean."""
    pins: Json = {stored.field_of(role): dataset for role, dataset in stored.named_datasets().items()}
    for field, parent in stored.parents().items():
        if field == BASE_FIELD and (network := stored.base_model()):
            pins[field] = network.pretrained
        elif parent.use != "after":
            pins |= {f"{field}.job": parent.job, f"{field}.checkpoint": parent.checkpoint}
    return pins


def as_given(document: Json, changes: Json) -> Json:
    """A user's document, fit to be stored."""
    kept = {key: value for key, value in overridden(document, changes).items() if key not in LABELS}
    return dict(to_jsonable_python(kept, inf_nan_mode="strings"))


def remove_job(session: Session, job: Job) -> None:
    parents.let_go(session, job)
    session.delete(job)
    garbage.discard(session, garbage.job_prefix(job.id))
