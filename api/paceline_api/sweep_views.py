"""What the API answers about sweeps."""

from collections import Counter
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from paceline.spec.sweep import SweepSpec
from paceline.states import State, TrialState
from paceline_api.views import ErrorView, LabelledView, View
from paceline_control.store.models import Sweep
from paceline_control.store.queue.sweeps import Sweeps

_UNFINISHED = (TrialState.QUEUED, TrialState.RUNNING, TrialState.PAUSED)


class TrialView(View):
    number: int
    parameters: dict[str, Any]
    jobs: list[str] = Field(description="One for each fold.")
    state: TrialState
    value: float | None = Field(None, description="Its best so far, as of the last rung that it reached.")
    values: list[float] = Field(description="Its value at each rung that it reached, and at its end.")
    spread: float | None = Field(description="With folds, the standard deviation of which `value` is the mean.")
    error: ErrorView | None


class SweepView(LabelledView):
    state: State
    reason: str | None
    error: ErrorView | None
    rungs: list[int] = Field([], description="With halving, the epochs at which trials are compared.")
    counts: dict[TrialState, int] = Field({}, description="The trials so far, by their states.")
    best_trial: int | None = Field(description="Its number. Until the sweep has succeeded, the best so far.")
    best_job: str | None
    best_value: float | None = None
    trials: list[TrialView] | None = Field(None, description="Null in a list of sweeps.")
    deleted_jobs: list[str] | None = Field(None, description="Those that it names, and that are gone. Null likewise.")
    created_at: datetime
    finished_at: datetime | None

    @classmethod
    def read(cls, sweeps: Sweeps, sweep: Sweep, with_trials: bool = True) -> Self:
        view, standing = cls.of(sweep), sweeps.standing(sweep)
        view.state, view.reason, view.best_value = standing.state, standing.reason, standing.best_value
        view.rungs, view.counts = SweepSpec.model_validate(sweep.spec["sweep"]).rungs, Counter()
        for state, count in standing.counts.items():
            view.counts[view._shown(state)] += count
        if with_trials:
            view.trials = [TrialView.of(row) for row in sweeps.trials(sweep.id)]
            named = {job_id for trial in view.trials for job_id in trial.jobs} | {view.best_job}
            view.deleted_jobs = sorted(filter(None, named - sweeps.job_ids(sweep.id)))
            for trial in view.trials:
                waits = trial.state is TrialState.RUNNING and trial.number in standing.waiting
                trial.state = TrialState.QUEUED if waits else view._shown(trial.state)
                trial.value = trial.values[-1] if trial.values and trial.state is not TrialState.FAILED else None
        return view

    def _shown(self, state: TrialState) -> TrialState:
        """A trial keeps its place in the database while its sweep is at rest, as the sweep may be resumed."""
        if state in _UNFINISHED and self.state in (State.PAUSED, State.CANCELLED, State.FAILED):
            return TrialState.PAUSED if self.state is State.PAUSED else TrialState.CANCELLED
        return state


class SweepAnalysis(BaseModel):
    importances: dict[str, float] = Field(description="Shares that add up to 1, from the values at the first rung.")
    curves: dict[str, list[list[int | float | None]]] = Field(description="By job, [epoch or step, value] pairs.")
