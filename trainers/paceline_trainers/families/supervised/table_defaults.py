"""The network and the training that suit a table of a given size. `benchmarks.quality.table_quality` measures them."""

import math
from collections.abc import Collection

from paceline.spec import BestSpec, JobSpec, TrainingSpec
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


def size_job(spec: JobSpec, left_out: Collection[str], data: Description) -> JobSpec:
    """A field that no longer has the general default was changed after the spec was stored, and stays."""
    general, rows = TrainingSpec(resources=spec.resources), data.train_rows

    def is_open(name: str) -> bool:
        return name in left_out and getattr(spec, name) == getattr(general, name)

    sized = spec
    if is_open("batch_size"):
        sized = sized.replace(batch_size=max(size for least, size in BATCH_SIZES.items() if rows >= least))
        if is_open("chunk_size"):
            sized = sized.replace(chunk_size=math.ceil(sized.batch_size / spec.resources.devices))
    if is_open("epochs"):
        steps = max(600, 32 * math.sqrt(rows))
        epochs = min(100, max(3, round(steps / math.ceil(rows / sized.batch_size))))
        sized = sized.replace(epochs=float(epochs))
        if is_open("ema_decay"):  # a job that stops early has had no decay of its rate to settle its weights
            sized = sized.replace(ema_decay=round(1 - 30 / steps, 4))
        if is_open("early_stopping") and spec.trainer.is_validated(spec.data):
            sized = sized.replace(early_stopping=EarlyStoppingSpec(patience=max(4, round(epochs / 3))))
    if is_open("best") and data.target and data.target.task == "classification" and data.outputs > 2:
        # A few confident mistakes make the loss rise long before the predictions stop getting better.
        sized = sized.replace(best=BestSpec(metric="val/brier"))
    optimizer = spec.optimizer
    if "lr" in left_out and (optimizer.name, optimizer.lr) == (general.optimizer.name, general.optimizer.lr):
        sized = sized.replace(optimizer=optimizer.replace(lr=_rate(data), args={"weight_decay": 0.1} | optimizer.args))
    return sized


def _rate(data: Description) -> float:
    assert data.tabular
    if data.train_rows < SMALL:  # a few rows' classes are learnt by heart far sooner than their numbers are fitted
        return 0.003 if data.target and data.target.classes and not data.tabular.bags else 0.01
    many_columns = len(data.tabular.scales) + len(data.tabular.choices) > EMBEDDED_WIDTH / 8
    return 0.005 if many_columns or data.train_rows >= LARGE else 0.02
