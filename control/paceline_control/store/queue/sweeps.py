"""What users do with sweeps. Before any call that names a sweep, `get` says whether the caller may see it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, delete, exists, func, select, true, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, LimitError, NotFoundError
from paceline.spec import SpecError, WorkloadSpec, validate
from paceline.spec.labels import LABELS, LabelChanges, LabelsSpec
from paceline.spec.sweep import parse_sweep
from paceline.states import AT_REST, ENDED, LIVE, State, Stop, TrialState
from paceline_control.store.accounts import notifications, usage
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import inputs, parents
from paceline_control.store.database import Database, now
from paceline_control.store.models import Input, Job, Json, Metrics, Sweep, Trial, new_id
from paceline_control.store.pages import Page, Window, equal_to, read_page
from paceline_control.store.prepared import Transactions, prepared
from paceline_control.store.queue import labels, waiting
from paceline_control.store.queue.jobs import Jobs, as_given, pins_of, remove_job, request_hash
from paceline_control.store.queue.lifecycle import find_job
from paceline_control.store.registry import holds

MAX_LIVE_SWEEPS = 100
"""Of one user."""
MAX_CURVE_POINTS = 200
_SOURCE = ("field", "kind", "source_job_id", "source_sweep_id", "checkpoint_id", "awaited")

_THEIRS = Job.sweep == Sweep.id
_ON_DEVICES = (State.RUNNING, State.STOPPING)
_WAITS_FOR = func.coalesce(
    Sweep.reason,
    select(Job.reason)
    .where(_THEIRS, Job.state == State.QUEUED, Job.reason.is_not(None))
    .order_by(Job.number)
    .limit(1)
    .scalar_subquery(),
)
# With no reason, one that has begun is only between two trials.
_WAITS = (
    (Sweep.state == State.RUNNING)
    & ~exists().where(_THEIRS, Job.state.in_(_ON_DEVICES))
    & (_WAITS_FOR.is_not(None) | ~exists().where(_THEIRS, Job.attempt > 0))
)
"""A sweep is stored as running while it is carried on, and users see it as queued while none of its jobs runs."""


class Standing(NamedTuple):
    state: State
    reason: str | None
    counts: Counter[TrialState]
    waiting: set[int]
    """The trials that are stored as running, and whose jobs have no device yet."""
    best_value: float | None


def is_in(state: str | None) -> ColumnElement[bool]:
    """The sweeps that users see in this state."""
    if state == State.QUEUED:
        return (Sweep.state == state) | _WAITS
    return (Sweep.state == state) & ~_WAITS if state else true()


def find_sweep(session: Session, sweep_id: str, *, caller: str = ADMIN, lock: bool = False) -> Sweep:
    """A sweep's lock is taken before that of any of its jobs."""
    query = select(Sweep).where(Sweep.id == sweep_id, seen_by(session, caller, Sweep))
    if not (sweep := session.scalar(query.with_for_update(key_share=True) if lock else query)):
        raise NotFoundError(f'no sweep "{sweep_id}"')
    return sweep


def move_sweep(session: Session, sweep: Sweep, state: State, stop: Stop | None = None) -> None:
    sweep.state, sweep.stop, sweep.reason, sweep.awaited = state, stop, None, None
    sweep.finished_at = now(session) if state in ENDED else None
    sweep.revision = (sweep.revision or 0) + 1
    if state in ENDED and sweep.waits:
        waiting.set_awaited(session, sweep, False)
    notifications.announce(session, sweep)


def _waiting_trials(session: Session, sweep: Sweep) -> set[int]:
    live = dict(
        session.execute(select(Job.id, Job.state).where(Job.sweep == sweep.id, Job.state.in_(LIVE - AT_REST))).all()
    )
    running = select(Trial).where(Trial.sweep_id == sweep.id, Trial.state == TrialState.RUNNING)
    return {
        trial.number
        for trial in session.scalars(running)
        if (states := {live[each] for each in trial.jobs if each in live}) == {State.QUEUED}
        or (not states and (trial.owed or not trial.jobs))
    }


class CheckedSweep(NamedTuple):
    spec: Json
    datasets: set[tuple[str, str]]
    """The field and the id of each that its trials read."""
    parents: Iterable[Json]
    """The columns of their rows, with no files: each trial pins those for itself."""


def _take_checked(session: Session, sweep: Sweep, checked: CheckedSweep) -> None:
    sweep.spec = {key: value for key, value in checked.spec.items() if key not in LABELS} | {"name": sweep.name}
    sweep.waits = any(each["awaited"] for each in checked.parents)
    session.add_all(inputs.row(sweep.owner, *each, sweep_id=sweep.id) for each in sorted(checked.datasets))
    session.add_all(Input(owner=sweep.owner, sweep_id=sweep.id, **each) for each in checked.parents)
    if sweep.waits:
        _is_held_back(session, sweep)


def _is_held_back(session: Session, sweep: Sweep) -> bool:
    try:
        sweep.reason = waiting.reason(session, sweep)
    except waiting.DependencyError as error:
        fail_waiting(session, sweep, "dependency", str(error))
        return True
    return bool(sweep.reason)


def fail_waiting(session: Session, sweep: Sweep, kind: str, message: str) -> None:
    sweep.error = {"kind": kind, "message": message}
    move_sweep(session, sweep, State.FAILED)


class Sweeps:
    def __init__(self, database: Database, jobs: Jobs) -> None:
        self._database = database
        self._jobs = jobs

    def dry_run(self, owner: str, document: object) -> Json:
        """The spec as it would be stored: as it was given, with ids for its datasets and the sweep's defaults."""
        return self.checked(owner, document).spec

    def checked(self, owner: str, document: object, coming: Collection[str] = ()) -> CheckedSweep:
        """`coming` has the ids of what is to be submitted with it."""
        named: set[tuple[str, str]] = set()
        sources: dict[object, Json] = {}
        transactions = Transactions(self._database)

        def check(spec: WorkloadSpec) -> WorkloadSpec:
            # Each check has its own transaction, as it locks the datasets and the job that the spec names.
            spec, rows, _ = self._jobs.rehearse(transactions, owner, spec, coming)
            named.update(inputs.named_in(spec))
            for row in (each for each in rows if not each.through_job_id):
                sources[row.field, row.source_job_id, row.source_sweep_id] = {key: getattr(row, key) for key in _SOURCE}
            return spec

        job, sweep, example = parse_sweep(document, check)
        swept = tuple(f"{path.removesuffix('.job')}." for path in sweep.parameters)
        job = as_given(job, {path: each for path, each in pins_of(example).items() if not f"{path}.".startswith(swept)})
        job |= example.model_dump(mode="json", include=set(LABELS))
        return CheckedSweep(
            job | {"name": example.name, "sweep": sweep.model_dump(mode="json")}, named, sources.values()
        )

    def submit(self, owner: str, document: object, idempotency_key: str | None = None) -> Sweep:
        try:
            return self._submit(owner, document, idempotency_key)
        except IntegrityError:  # the same key, sent twice at once
            return self._submit(owner, document, idempotency_key)

    def _submit(self, owner: str, document: object, key: str | None) -> Sweep:
        request = request_hash(document)
        with self._database.read() as session:
            if key and (
                earlier := session.scalar(select(Sweep).where(Sweep.idempotency_key == key, Sweep.owner == owner))
            ):
                if earlier.request_sha256 != request:
                    raise ConflictError(f"this Idempotency-Key was used for another spec, in sweep {earlier.id}")
                return earlier
        checked = self.checked(owner, document)
        with self._database.write() as session:
            return self.add(session, owner, checked, idempotency_key=key, request_sha256=request)

    def add(self, session: Session, owner: str, checked: CheckedSweep, **columns: str | None) -> Sweep:
        labelled = validate(LabelsSpec, {field: checked.spec[field] for field in LABELS & checked.spec.keys()})
        labels.check(session, owner, labelled)
        live = select(func.count()).where(Sweep.owner == owner, Sweep.state.in_(LIVE))
        if session.scalars(live).one() >= MAX_LIVE_SWEEPS:
            raise LimitError(f"a user may have {MAX_LIVE_SWEEPS} sweeps that have not ended; cancel one")
        sweep = Sweep(owner=owner, **({"id": new_id("sweep")} | columns), **labels.columns(labelled))
        sweep.name, sweep.spec, sweep.state, sweep.created_at = checked.spec["name"], {}, State.QUEUED, now(session)
        session.add(sweep)
        session.flush()
        _take_checked(session, sweep, checked)
        return sweep

    def release(self, session: Session, sweep_id: str) -> None:
        """As for a job. It has no trial until then, so that all of them get the same checkpoints."""
        sweep = find_sweep(session, sweep_id, lock=True)
        if sweep.state is not State.QUEUED or not sweep.waits or _is_held_back(session, sweep):
            return
        try:
            checked = prepared(session, self.checked, sweep.owner, sweep.spec)
        except SpecError as error:
            fail_waiting(session, sweep, waiting.kind_of(error), str(error))
            return
        session.execute(delete(Input).where(Input.sweep_id == sweep.id))
        move_sweep(session, sweep, State.QUEUED)
        _take_checked(session, sweep, checked)

    def get(self, sweep_id: str, caller: str = ADMIN) -> Sweep:
        with self._database.read() as session:
            return find_sweep(session, sweep_id, caller=caller)

    def page(
        self,
        caller: str,
        window: Window,
        search: str | None,
        tags: Sequence[str],
        state: str | None,
        **equal: str | None,
    ) -> Page[Sweep]:
        with self._database.read() as session:
            conditions = [seen_by(session, caller, Sweep), is_in(state), *equal_to(Sweep, equal)]
            if search or tags:
                conditions.append(Sweep.id.in_(labels.find_sweeps(session, caller, search, tags)))
            return read_page(session, Sweep.number, conditions, window, newest_first=True)

    def trials(self, sweep_id: str) -> Sequence[Any]:
        with self._database.read() as session:
            return session.execute(
                select(Trial.__table__).where(Trial.sweep_id == sweep_id).order_by(Trial.number)
            ).all()

    def job_ids(self, sweep_id: str) -> set[str]:
        with self._database.read() as session:
            return set(session.scalars(select(Job.id).where(Job.sweep == sweep_id)))

    def standing(self, sweep: Sweep) -> Standing:
        with self._database.read() as session:
            by_state = select(Trial.state, func.count()).where(Trial.sweep_id == sweep.id).group_by(Trial.state)
            counts = Counter(dict(session.execute(by_state).all()))
            best = None if sweep.best_trial is None else session.get(Trial, (sweep.id, sweep.best_trial))
            state, reason, idle = sweep.state, sweep.reason, set()
            if state is State.RUNNING:
                if found := session.execute(select(_WAITS_FOR).where(Sweep.id == sweep.id, _WAITS)).first():
                    state, reason = State.QUEUED, found[0]
                idle = _waiting_trials(session, sweep)
            moved = min(len(idle), counts[TrialState.RUNNING])  # a trial may have begun between the two reads
            counts.update({TrialState.RUNNING: -moved, TrialState.QUEUED: moved})
            return Standing(state, reason, +counts, idle, best.values[-1] if best else None)

    def curves(self, sweep_id: str) -> dict[str, list[list[int | float | None]]]:
        """For each job, some points of the sweep's metric: by epoch if each has its own, and else by step."""
        points: dict[str, list[Any]] = defaultdict(list)
        with self._database.read() as session:
            metric = find_sweep(session, sweep_id).spec["sweep"]["metric"] or ""
            columns = Metrics.job_id, Metrics.epoch, Metrics.step, Metrics.values[metric].as_float()
            query = select(*columns).join(Job).where(Job.sweep == sweep_id, columns[-1].is_not(None))
            for job_id, *point in session.execute(query.order_by(Metrics.job_id, Metrics.number)):
                points[job_id].append(point)
        by_epoch = all(len({epoch for epoch, *_ in each} - {None}) == len(each) for each in points.values())
        thinned = {job: each[:: -(len(each) // MAX_CURVE_POINTS + 1)][::-1] for job, each in points.items()}
        return {
            job: [[epoch if by_epoch else step, value] for epoch, step, value in each] for job, each in thinned.items()
        }

    def relabel(self, sweep_id: str, caller: str, changes: LabelChanges) -> Sweep:
        """Its jobs get its project and its tags too."""
        with self._database.write() as session:
            labels.change(session, caller, sweep := find_sweep(session, sweep_id, lock=True), changes)
            passed_on = {field: getattr(sweep, field) for field in changes.model_fields_set - {"name"}}
            session.execute(update(Job).where(Job.sweep == sweep.id).values(**passed_on, revision=Job.revision + 1))
            usage.follow_projects(session, Job.sweep == sweep.id)
            if "tags" in passed_on:
                labels.index_tags(session, Job.sweep == sweep.id, sweep.tags)
            return sweep

    def stop(self, sweep_id: str, stop: Stop) -> Sweep:
        with self._database.write() as session:
            sweep = find_sweep(session, sweep_id, lock=True)
            if sweep.state in ENDED or (
                stop is Stop.PAUSE and (sweep.state is State.PAUSED or sweep.stop is Stop.CANCEL)
            ):
                raise ConflictError(f"the sweep is {sweep.state}, so there is nothing to {stop}")
            move_sweep(session, sweep, State.STOPPING, stop)
            return sweep

    def resume(self, sweep_id: str) -> Sweep:
        with self._database.write() as session:
            sweep = find_sweep(session, sweep_id, lock=True)
            if sweep.waits and sweep.state in AT_REST:
                reason, sweep.error = waiting.again(session, sweep), None
                move_sweep(session, sweep, State.QUEUED)
                sweep.reason = reason
                return sweep
            if sweep.state not in (State.PAUSED, State.CANCELLED) and not (
                sweep.state is State.RUNNING and sweep.reason
            ):
                raise ConflictError(f"the sweep is {sweep.state}; only a paused or cancelled one can be resumed")
            trials = session.scalars(select(Trial).where(Trial.sweep_id == sweep.id)).all()
            jobs = set(session.scalars(select(Job.id).where(Job.sweep == sweep.id)))
            if any(job_id not in jobs for trial in trials for job_id in trial.jobs):
                raise ConflictError("the sweep cannot be resumed: one of its jobs was deleted")
            for trial in (each for each in trials if each.state is TrialState.RUNNING):
                trial.owed = trial.jobs
            move_sweep(session, sweep, State.RUNNING)
            return sweep

    def delete(self, sweep_id: str, caller: str = ADMIN) -> None:
        """A few jobs at a time, so that a large sweep holds up no other writer."""
        while True:
            with self._database.write() as session:
                sweep = find_sweep(session, sweep_id, lock=True)
                if sweep.state not in ENDED:
                    raise ConflictError(f"the sweep is {sweep.state}; cancel it before deleting it")
                theirs = select(Job.id).where(Job.sweep == sweep.id)
                if live := session.scalar(theirs.where(Job.state.in_(LIVE))):
                    raise ConflictError(f"its job {live} has been resumed; cancel that first")
                parents.check_unneeded(session, sweep, caller)
                if not (job_ids := session.scalars(theirs.order_by(Job.number.desc()).limit(50)).all()):
                    session.delete(sweep)
                    return
                jobs = [find_job(session, job_id, lock=True) for job_id in job_ids]
                holds.check_deletable(session, theirs, caller)
                for job in jobs:
                    remove_job(session, job)
