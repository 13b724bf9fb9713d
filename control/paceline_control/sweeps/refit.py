"""The job that a cross-validated sweep delivers: its winner, trained once more, on the rows of all the folds."""

import statistics
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.spec import JobSpec, SpecError, parse_job
from paceline.spec.overrides import overridden
from paceline.spec.training.schedules import PlateauSchedule
from paceline_control.store.models import Json, Metrics

Epoch = tuple[int, Json]
"""Its number and its metrics."""


def best_epoch(session: Session, job_id: str, metric: str, mode: str) -> Epoch:
    query = select(Metrics.epoch, Metrics.values).where(Metrics.job_id == job_id).order_by(Metrics.number)
    scored = [(epoch or 1, values) for epoch, values in session.execute(query) if values.get(metric) is not None]
    return (max if mode == "max" else min)(scored, key=lambda each: each[1][metric])


def refit_document(fold: Json, best: Sequence[Epoch]) -> tuple[Json, str]:
    """From a fold's spec and each fold's best epoch: the job's spec, and what to tell its user.

    With no validation rows, what those decided for a fold comes from the folds: when to stop, and the threshold.
    """
    spec = parse_job(fold)
    assert isinstance(spec, JobSpec)
    split = {key: value for key, value in fold["data"]["split"].items() if value and key not in ("folds", "fold")}
    epochs = min(float(spec.epochs), statistics.median_high(epoch for epoch, _ in best))
    changes: Json = {"data.split": None, "data.validation_fraction": 0, "epochs": epochs}
    changes |= dict.fromkeys(("best", "early_stopping", "validate_every_steps"))
    if thresholds := [values["val/threshold"] for _, values in best if values.get("val/threshold") is not None]:
        changes["trainer.threshold"] = statistics.median(thresholds)
    try:
        parse_job(document := overridden(fold, changes))
        why = "a plateau schedule needs them" * any(
            isinstance(each, PlateauSchedule) for each in spec.watches().values()
        )
    except SpecError as error:
        why = str(error)
    if not why:
        length = f"It trains for {epochs:g} epoch{'s' * (epochs != 1)}, the median of the folds' best."
        return document, f"This is the sweep's winner, on every row. {length} Its score is that of the folds."
    ordinary = overridden(
        fold, {"data.split": split or None, "data.validation_fraction": spec.data.validation_fraction or None}
    )
    return ordinary, f"This is the sweep's winner. It holds out validation rows, and does not train on them: {why}."
