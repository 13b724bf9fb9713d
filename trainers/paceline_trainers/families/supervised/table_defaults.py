"""The network and the training that suit a table of a given size. `benchmarks.quality.table_quality` measures them."""

import math

from paceline.spec import BestSpec, JobSpec
from paceline.spec.decisions import Deciding
from paceline.spec.training.networks import AutoNetwork, TabularSpec
from paceline.spec.training.watches import EarlyStoppingSpec
from paceline_trainers.data.description import Description

BATCH_SIZES = {0: 32, 500: 64, 1500: 128, 50_000: 256, 200_000: 512}
"""From so many training rows on."""
SMALL, LARGE = 1500, 50_000
EMBEDDED_WIDTH = 256
"""The first layer takes most of a step, so many columns share about this many inputs."""
WIDE = 400
"""From so many columns on, each has one input, and the ensemble is half the size."""


def choose_tabular(given: TabularSpec | AutoNetwork, data: Description) -> TabularSpec:
    assert data.tabular
    spec = given if isinstance(given, TabularSpec) else TabularSpec(dropout=given.dropout)
    columns = len(data.tabular.scales) + len(data.tabular.choices)
    return spec.replace(bins=data.tabular.bins).fill(
        hidden=[128 if data.train_rows < LARGE else 256] * 2,
        members=8 if columns < WIDE else 4,
        embedding=max(1, min(8, EMBEDDED_WIDTH // max(columns, 1))),
        activation="silu" if data.train_rows < SMALL else "relu",  # the one is smoother, and the other fits more
        dropout=0.1,
    )


def size_job(job: Deciding[JobSpec], data: Description) -> None:
    if not data.tabular:
        return
    rows, steps = data.train_rows, max(600, 32 * math.sqrt(data.train_rows))
    suits = f"suits a table of {rows:,} training rows"
    job.fill(suits, batch_size=max(size for least, size in BATCH_SIZES.items() if rows >= least))
    epochs = min(100, max(3, round(steps / math.ceil(rows / job.spec.decided_batch_size))))
    job.fill(f"about {steps:,.0f} steps for {rows:,} training rows, within 3 to 100 epochs", epochs=float(epochs))
    # A job that stops early has had no decay of its rate to settle its weights.
    job.fill(suits, ema_decay=round(1 - 30 / steps, 4))
    if job.spec.trainer.is_validated(job.spec.data):
        patience = max(4, round(float(job.spec.epochs) / 3))
        job.fill("a third of the epochs, and at least 4", early_stopping=EarlyStoppingSpec(patience=patience))
    else:
        job.fill("there are no validation rows", early_stopping=None)
    if data.target and data.target.task == "classification" and data.outputs > 2:
        # A few confident mistakes make the loss rise long before the predictions stop getting better.
        job.fill("there are more than two classes", best=BestSpec(metric="val/brier"))
    if (optimizer := job.spec.optimizer).name == "AdamW":
        optimizer = optimizer.with_rate(_rate(data)) if optimizer.awaits_default else optimizer
        job.take(job.spec.replace(optimizer=optimizer.replace(args={"weight_decay": 0.1} | optimizer.args)), suits)


def _rate(data: Description) -> float:
    assert data.tabular
    if data.train_rows < SMALL:  # a few rows' classes are learnt by heart far sooner than their numbers are fitted
        return 0.003 if data.target and data.target.classes and not data.tabular.bags else 0.01
    many_columns = len(data.tabular.scales) + len(data.tabular.choices) > EMBEDDED_WIDTH / 8
    return 0.005 if many_columns or data.train_rows >= LARGE else 0.02
