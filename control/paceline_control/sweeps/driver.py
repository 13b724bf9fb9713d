"""Carries sweeps on. Each step is one transaction under the sweep's lock, so any API can take the next."""

import logging
import statistics
from collections.abc import Sequence
from functools import partial

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, LimitError, NoRoomError, PacelineError, unknown
from paceline.spec import JobChanges, JobSpec, SpecError, parse_job
from paceline.spec.sweep import SweepSpec, trial_document
from paceline.states import AT_REST, ENDED, LIVE, State, Stop, TrialState
from paceline_control.store.contents import checkpoints
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Json, Sweep, Trial
from paceline_control.store.prepared import Transactions, prepared
from paceline_control.store.queue import lifecycle
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.sweeps import find_sweep, move_sweep
from paceline_control.sweeps import refit, search
from paceline_control.sweeps.scores import ranked, score

log = logging.getLogger(__name__)

STEPS_A_TURN = 20
"""Then the other sweeps have theirs."""
HOPELESS = (5, 10)
"""A sweep fails when so many of its first trials all have; the second number is for those that diverge."""
_ACTIVE = LIVE - AT_REST
_ITS_ACTIVE = select(func.count()).where(Job.sweep == Sweep.id, Job.state.in_(_ACTIVE)).scalar_subquery()
_IS_WAITING = Sweep.waits & (Sweep.state == State.QUEUED)
_DUE = select(Sweep.id).where(Sweep.state.in_(_ACTIVE), Sweep.awaited.is_distinct_from(_ITS_ACTIVE), ~_IS_WAITING)


def advance(database: Database, jobs: Jobs) -> bool:
    """Give each sweep a turn if one of its jobs has come to rest, and say whether anything was done."""
    with database.read() as session:
        due = session.scalars(_DUE).all()
    stepped = False
    for sweep_id in due:
        try:
            transactions = Transactions(database)
            for _ in range(STEPS_A_TURN):
                if not transactions.write(partial(_take_step, sweep_id, jobs)):
                    break
                stepped = True
        except PacelineError:
            raise
        except Exception as error:  # one sweep must not hold up the others
            log.exception("Could not carry on %s", sweep_id)
            with database.write() as session:
                _fail(session, find_sweep(session, sweep_id, lock=True), "internal", f"{type(error).__name__}: {error}")
    return stepped


def _take_step(sweep_id: str, jobs: Jobs, session: Session) -> bool:
    return _Step(session, find_sweep(session, sweep_id, lock=True), jobs).take()


def _fail(session: Session, sweep: Sweep, kind: str, message: str) -> None:
    sweep.error = sweep.error or {"kind": kind, "message": message}
    move_sweep(session, sweep, State.STOPPING, Stop.CANCEL)


def _as_released(spec: JobSpec, rules: int) -> JobSpec:
    """A trial with the defaults of release 0.2.0, under which its sweep began, so that all can be compared."""
    spec, optimizer = spec.replace(data=spec.data.replace(rules=rules)), spec.optimizer
    if spec.epochs != "auto":
        spec = spec.replace(**{name: None for name in ("early_stopping", "ema_decay") if getattr(spec, name) == "auto"})
    may_be_tabular = spec.kind == "supervised" and spec.trainer.network_name in ("auto", "tabular")
    if may_be_tabular and optimizer.name == "AdamW" and not optimizer.awaits_default:
        spec = spec.replace(optimizer=optimizer.replace(args={"weight_decay": 0.01} | optimizer.args))
    return spec


class _Step:
    """Each of its methods that returns True has changed something, and the transaction then ends."""

    def __init__(self, session: Session, sweep: Sweep, jobs: Jobs) -> None:
        self._session, self._sweep, self._jobs = session, sweep, jobs
        self._spec = prepared(session, SweepSpec.model_validate, sweep.spec["sweep"])
        self._document = {key: value for key, value in sweep.spec.items() if key != "sweep"}
        self._reason: str | None = None
        self._refused = False
        """One of its owner's limits has refused a job."""

    def take(self) -> bool:
        sweep = self._sweep
        if sweep.state not in _ACTIVE or (sweep.waits and sweep.state is State.QUEUED):
            return False
        # Counted first: a job that comes to rest during this step then makes the sweep due again.
        awaited = self._session.scalar(select(func.count()).where(Job.sweep == sweep.id, Job.state.in_(_ACTIVE)))
        running = self._trials(TrialState.RUNNING)
        if sweep.state is State.STOPPING:
            changed = self._wind_down()
        else:
            changed = any(map(self._judge, running)) or any(map(self._launch, running)) or self._admit(len(running))
            changed = changed or self._tidy() or (not running and self._close_rung())
        if not changed:
            sweep.reason = self._reason
        sweep.awaited = None if changed or self._reason or not awaited else awaited
        return changed

    def _trials(self, *states: TrialState, limit: int | None = None) -> Sequence[Trial]:
        query = select(Trial).where(Trial.sweep_id == self._sweep.id, Trial.state.in_(states or list(TrialState)))
        return self._session.scalars(query.order_by(Trial.number).limit(limit)).all()

    def _locked(self, job_id: str) -> Job:
        return lifecycle.find_job(self._session, job_id, lock=True)

    @property
    def _rung(self) -> int | None:
        """The epoch that trials now run to, or None for their end."""
        rungs = self._spec.rungs
        return rungs[self._sweep.rung] if self._sweep.rung < len(rungs) else None

    def _admit(self, running: int) -> bool:
        """Start a trial that was promoted, or a new one."""
        sweep, spec = self._sweep, self._spec
        if running >= spec.parallel or self._refused:
            return False
        for trial in self._trials(TrialState.QUEUED, limit=1):
            trial.state, trial.owed = TrialState.RUNNING, trial.jobs
            return True
        if (number := sweep.trial_count) >= (spec.trials or 0):
            return False
        query = select(Trial.parameters, Trial.values, Trial.state).where(Trial.sweep_id == sweep.id)
        earlier = self._session.execute(
            query.where(Trial.number < search.informed_by(spec, number)).order_by(Trial.number)
        ).all()
        if any(state is TrialState.RUNNING for *_, state in earlier):
            return False
        tried = [(each, values[0] if values else None) for each, values, _ in earlier]
        parameters = prepared(self._session, search.suggest, spec, number, tried)
        self._session.add(Trial(sweep_id=sweep.id, number=number, parameters=parameters, state=TrialState.RUNNING))
        sweep.trial_count += 1
        move_sweep(self._session, sweep, State.RUNNING)
        return True

    def _launch(self, trial: Trial) -> bool:
        """Submit or resume one of a trial's jobs, within its owner's limits."""
        pause_at = {"epoch": self._rung, "metric": self._spec.metric} if self._rung else None
        if self._refused or (not trial.owed and len(trial.jobs) == (self._spec.folds or 1)):
            return False
        try:
            if trial.owed:
                if (job := self._locked(trial.owed[0])).state in (State.PAUSED, State.CANCELLED):
                    self._jobs.go_on(self._session, job, JobChanges())
                trial.owed = trial.owed[1:]
            else:
                job = self._submit(trial)
                trial.jobs = [*trial.jobs, job.id]
            job.pause_at = pause_at
        except (LimitError, NoRoomError) as error:
            self._reason, self._refused = str(error), True
            return False
        except (SpecError, ConflictError) as error:
            self._end_trial(trial, TrialState.FAILED, {"kind": "user_code", "message": str(error)})
        return True

    def _submit(self, trial: Trial) -> Job:
        sweep, fold = self._sweep, len(trial.jobs)
        name = f"{sweep.name[:170]}-{trial.number}" + (f"-fold-{fold}" if self._spec.folds else "")
        return self._add(trial_document(self._document, self._spec, trial.parameters, fold) | {"name": name})

    def _add(self, document: Json) -> Job:
        sweep = self._sweep
        follows = self._session.scalar(select(Job.id).where(Job.sweep == sweep.id).limit(1))
        spec = prepared(self._session, parse_job, document | {"tags": sweep.tags})
        if sweep.rules and isinstance(spec, JobSpec) and spec.trainer.reads not in ("transitions", "instances"):
            spec = _as_released(spec, sweep.rules)
        job = self._jobs.add(self._session, sweep.owner, spec, document)
        job.sweep, job.folded, job.project = sweep.id, bool(follows), sweep.project
        return job

    def _judge(self, trial: Trial) -> bool:
        """Once its jobs are at rest, give a trial its value at this rung."""
        if trial.owed or len(trial.jobs) < (self._spec.folds or 1):
            return False
        if not self._spec.metric and trial is not self._trials(TrialState.RUNNING, limit=1)[0]:
            return False
        states = self._session.scalars(select(Job.state).where(Job.id.in_(trial.jobs))).all()
        if any(state not in AT_REST for state in states):
            return False
        jobs = [lifecycle.find_job(self._session, job_id) for job_id in trial.jobs]
        metric, mode = self._objective(jobs[0])
        scores = [score(self._session, job.id, metric, mode, self._rung) for job in jobs]
        for job, found in zip(jobs, scores, strict=True):
            if job.state is not State.SUCCEEDED and not found.reached and job.state is not State.PAUSED:
                return self._end_trial(trial, TrialState(job.state), job.error)
        for job, found in zip(jobs, scores, strict=True):
            if job.state is State.PAUSED and not found.reached:
                self._reason = f"{job.id} is paused; resume it, or the sweep"
                return False
            if metric not in found.names:
                message = f"its trials report {unknown('metric', metric, sorted(found.names))}"
                message = message if metric else f"is required. Choose from: {', '.join(sorted(found.names))}"
                if trial.number == 0:
                    _fail(self._session, self._sweep, "user_code", f"sweep.metric: {message}")
                return self._end_trial(trial, TrialState.FAILED, {"kind": "user_code", "message": message})
            if found.best is None or not found.is_finite:
                return self._end_trial(
                    trial, TrialState.FAILED, {"kind": "diverged", "message": f"{metric} is not finite"}
                )
        values = [found.best or 0.0 for found in scores]
        trial.values, trial.spread = (
            [*trial.values, statistics.fmean(values)],
            statistics.stdev(values) if values[1:] else None,
        )
        trial.state = TrialState.PAUSED if self._rung else TrialState.SUCCEEDED
        self._choose_best([trial, *self._best_so_far()])
        return True

    def _objective(self, job: Job) -> tuple[str, str]:
        """Where the spec leaves it open, it is the metric that the first trial has chosen its best epoch by."""
        saved = [] if self._spec.metric else checkpoints.of_job(self._session, job.id)
        if best := saved and saved[-1].details.get("best"):
            self._spec = self._spec.replace(metric=best["metric"], mode=self._spec.mode or best["mode"])
            self._sweep.spec = self._sweep.spec | {"sweep": self._spec.model_dump(mode="json")}
        return self._spec.metric or "", self._spec.mode or "min"

    def _best_so_far(self) -> list[Trial]:
        number = self._sweep.best_trial
        return [] if number is None else [self._session.get_one(Trial, (self._sweep.id, number))]

    def _choose_best(self, trials: Sequence[Trial]) -> None:
        best = next(iter(ranked(trials, self._spec.mode)), None)
        self._sweep.best_trial, self._sweep.best_job = (best.number, best.jobs[0]) if best else (None, None)

    def _end_trial(self, trial: Trial, state: TrialState, error: Json | None) -> bool:
        trial.state, trial.error, trial.untidy = state, error, True
        if trial.number == self._sweep.best_trial:
            self._choose_best(self._trials())
        first = self._trials(limit=HOPELESS[1]) if trial.number < HOPELESS[1] else []
        for count, excused in zip(HOPELESS, ("diverged", None), strict=True):
            errors = [each.error for each in first[:count] if each.error and each.error["kind"] != excused]
            if len(errors) == count and not self._sweep.rung:
                message = f"Its first {count} trials all failed. Trial 0: {errors[0]['message']}"
                _fail(self._session, self._sweep, errors[0]["kind"], message)
        return True

    def _tidy(self) -> bool:
        """End the jobs of a trial that is out. A pruned one also gives up its checkpoints."""
        untidy = select(Trial).where(Trial.sweep_id == self._sweep.id, Trial.untidy).limit(1)
        if not (trial := self._session.scalar(untidy)):
            return False
        jobs, pruned = list(map(self._locked, trial.jobs)), trial.state is TrialState.PRUNED
        for job in (job for job in jobs if job.state not in ENDED):
            lifecycle.cancel(self._session, job, "Pruned by its sweep." if pruned else "Cancelled with its trial.")
        if any(job.state not in ENDED for job in jobs):
            self._reason = f"waiting for the jobs of trial {trial.number} to end"
            return False
        for job in jobs if pruned else ():
            checkpoints.remove(self._session, job, checkpoints.of_job(self._session, job.id))
            job.reason = "pruned by its sweep" if job.state is State.CANCELLED else None
        for job in jobs:
            job.pause_at = None
        trial.untidy = False
        return True

    def _close_rung(self) -> bool:
        """Every trial has its value, so the best go on, or the sweep is over."""
        sweep, spec = self._sweep, self._spec
        if self._reason:
            return False
        waiting = ranked(self._trials(TrialState.PAUSED), spec.mode)
        if spec.halving and waiting:
            sweep.rung += 1
            places = max(1, (spec.trials or 0) // spec.halving.factor**sweep.rung)
            for place, trial in enumerate(waiting):
                trial.state, trial.untidy = (TrialState.QUEUED, False) if place < places else (TrialState.PRUNED, True)
            return True
        if last := self._refit():
            return self._await_refit(last)
        self._choose_best(self._trials(TrialState.SUCCEEDED))
        if sweep.best_trial is not None:
            if spec.folds and "trainer" in self._document:
                return self._submit_refit(self._best_so_far()[0])
            move_sweep(self._session, sweep, State.SUCCEEDED)
            return True
        failed = next((each for each in self._trials(TrialState.FAILED) if each.error), None)
        cause = f" Trial {failed.number}: {failed.error['message']}" if failed and failed.error else ""
        kind = failed.error["kind"] if failed and failed.error else "user_code"
        _fail(self._session, sweep, kind, f"No trial reached its end.{cause}")
        return True

    def _refit(self) -> Job | None:
        """The job that trains the winner of a cross-validation on every row. It belongs to no trial."""
        job_id = self._sweep.best_job
        if job_id and all(job_id not in trial.jobs for trial in self._best_so_far()):
            return self._session.scalar(select(Job).where(Job.id == job_id))
        return None

    def _submit_refit(self, winner: Trial) -> bool:
        session, sweep, fold = self._session, self._sweep, lifecycle.find_job(self._session, winner.jobs[0])
        best = [refit.best_epoch(session, job_id, *self._objective(fold)) for job_id in winner.jobs]
        document, news = prepared(session, refit.refit_document, fold.spec, best)
        try:
            job = self._add(document | {"name": f"{sweep.name[:170]}-{winner.number}-refit"})
        except (LimitError, NoRoomError) as error:
            self._reason = str(error)
            return False
        except (SpecError, ConflictError) as error:
            _fail(session, sweep, "user_code", f"The winner could not be trained on every row: {error}")
            return True
        lifecycle.add_event(session, job, "refit", news)
        sweep.best_job = job.id
        return True

    def _await_refit(self, job: Job) -> bool:
        (winner,) = self._best_so_far()
        if winner.owed:
            try:
                if self._locked(job.id).state in (State.PAUSED, State.CANCELLED):
                    self._jobs.go_on(self._session, job, JobChanges())
            except (LimitError, NoRoomError) as error:
                self._reason = str(error)
                return False
            except (SpecError, ConflictError) as error:
                _fail(self._session, self._sweep, "user_code", f"{job.id} cannot go on: {error}")
            winner.owed = []
        elif job.state is State.SUCCEEDED:
            move_sweep(self._session, self._sweep, State.SUCCEEDED)
        elif job.state in ENDED:
            cause = job.error or {"kind": "user_code", "message": "it was cancelled"}
            message = f"{job.id} was to train the winner on every row, and did not: {cause['message']}"
            _fail(self._session, self._sweep, cause["kind"], message)
        else:
            self._reason = f"{job.id} is paused; resume it" if job.state is State.PAUSED else None
            return False
        return True

    def _wind_down(self) -> bool:
        sweep, cancelling = self._sweep, self._sweep.stop is Stop.CANCEL
        if last := self._refit():  # so that it goes on if the sweep does
            self._best_so_far()[0].owed = [last.id]
        unsettled = (Job.sweep == sweep.id, Job.state.in_(LIVE if cancelling else _ACTIVE))
        asked = (Stop.CANCEL,) if cancelling else (Stop.CANCEL, Stop.PAUSE)
        unasked = (
            select(Job.id).where(*unsettled, Job.stop.is_(None) | Job.stop.not_in(asked)).order_by(Job.id).limit(50)
        )
        if job_ids := self._session.scalars(unasked).all():
            for job in map(self._locked, job_ids):
                if cancelling and job.state not in ENDED:
                    lifecycle.cancel(self._session, job, "Cancelled with its sweep.")
                elif job.state not in AT_REST and job.stop is not Stop.CANCEL:
                    lifecycle.pause(self._session, job)
            return True
        if self._session.scalar(select(Job.id).where(*unsettled).limit(1)):
            return False
        move_sweep(
            self._session, sweep, State.FAILED if sweep.error else State.CANCELLED if cancelling else State.PAUSED
        )
        return True
