"""The prediction workload within a rank. A step is a row, and the checkpoint is the files that have been written."""

import itertools
import math
import os
import resource
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from paceline.formats.checkpoint import MAX_FILES, CheckpointError, StoredFile
from paceline.formats.files.streams import DataError
from paceline.formats.pretrained import PretrainedError
from paceline.formats.tables.predictions import FOLDER
from paceline.plane.records import Values
from paceline.spec import PredictSpec, SpecError
from paceline.spec.decisions import Decision
from paceline.spec.training.pretrained import BASE
from paceline.states import Outcome
from paceline_trainers import UnknownValuesWarning, load
from paceline_trainers.data.advice import CutTextsWarning
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.streaming.index import patiently
from paceline_trainers.engine.errors import PeerLostError, TrainingError
from paceline_trainers.inference.evaluation import Evaluation
from paceline_trainers.inference.predicting import BatchPrediction
from paceline_worker import messages
from paceline_worker.messages import Ended
from paceline_worker.processes import Rank
from paceline_worker.workloads.training import ChannelReporter, ending_for, join_group, location_of

FILE_ROWS, FILE_BYTES = 1 << 17, 32 << 20
PROGRESS_SECONDS = 0.5
MOST_WARNINGS = 50
EVALUATED = "evaluated"
"""Beside each part of the predictions, what the scores need of its rows. The last checkpoint has the scores instead."""


def predict(rank: Rank) -> Ended:
    launch, spec = rank.launch, PredictSpec.model_validate(rank.launch.spec)
    wanted, reporter = spec.predict, ChannelReporter(rank)
    dataset = Fetched(replace(location_of(launch, "data"), frugal=True), reporter.alive)
    assert launch.warm_start
    try:
        group = join_group(rank)
        base = location_of(launch, BASE) if BASE in launch.datasets else None
        # A job that has begun and has no precision is of a release that had only fp32.
        asked = "fp32" if launch.resume and wanted.precision == "auto" else wanted.precision
        model = load(launch.warm_start, trust_code=wanted.trust_code, base=base, device=group.device, precision=asked)
        if wanted.precision == "auto":
            reason = "suits the model's size and the kind of device"
            reporter.decided({"predict.precision": Decision(value=model.precision, reason=reason)})
        with warnings.catch_warnings():
            warnings.simplefilter("always", UnknownValuesWarning)
            warnings.showwarning = _teller(reporter, 0 if launch.resume else MOST_WARNINGS)
            with model.batch_prediction(dataset, wanted.keep, group, wanted.max_new_tokens) as prediction:
                return _Predicting(rank, spec, prediction, reporter).run()
    except (DataError, CheckpointError, PretrainedError, SpecError) as error:
        return Ended(outcome=Outcome.FAILED, error_kind="data", message=str(error))
    except (PeerLostError, TrainingError) as error:
        return ending_for(error, rank.number)


def _teller(reporter: ChannelReporter, most: int) -> Callable[..., None]:
    """Makes events of the first warnings about the data. Each piece of a streamed dataset may bring more."""
    told = itertools.count()

    def tell(message: Warning | str, category: type[Warning], *_: object) -> None:
        if category in (UnknownValuesWarning, CutTextsWarning) and next(told) < most:
            reporter.event("warning", str(message))

    return tell


class _Predicting:
    def __init__(self, rank: Rank, spec: PredictSpec, prediction: BatchPrediction, reporter: ChannelReporter) -> None:
        self._rank, self._spec, self._prediction, self._reporter = rank, spec, prediction, reporter
        self._resumed = resumed = rank.launch.resumed
        self._row = self._written = resumed.step
        self._last_saved: list[Path] = []
        self._pending: list[NumpyArray] = []
        self._files, self._saves = dict(resumed.files), 0
        self._folder = rank.launch.scratch / "unsaved"
        self._evaluation = None
        # A job that began under a release without scores has rows behind it that were not evaluated.
        if rank.number == 0 and prediction.scorer and (not resumed.step or resumed.details.get(EVALUATED)):
            self._evaluation = Evaluation(prediction.scorer, rank.launch.scratch / EVALUATED)
        self._began = self._saved_at = self._told_at = time.monotonic()

    @property
    def _seconds(self) -> float:
        return self._resumed.seconds + time.monotonic() - self._began

    def run(self) -> Ended:
        channel, rows, limit = self._rank.channel, self._prediction.rows, self._spec.time_limit_seconds or math.inf
        every_seconds = self._spec.checkpoint.every_seconds or math.inf
        channel.send(messages.Started(progress=self._progress(), subject="Prediction"))
        self._restore()
        stop = out_of_time = False
        while self._row < rows and not (stop or out_of_time):
            waited = time.monotonic() - self._saved_at
            # A checkpoint lists every file, so those of a long job come further apart.
            flags = (
                channel.stop_requested,
                self._seconds >= limit,
                waited >= every_seconds,
                waited >= self._saves / 10,
            )
            outputs, (stop, out_of_time, due, may_save) = self._prediction.outputs(self._row, flags)
            self._pending.append(outputs)
            self._row += len(outputs)
            self._reporter.alive()
            must_save = stop or out_of_time or due or self._row == rows
            if must_save or self._is_full(outputs):
                self._write_file()
                if must_save or may_save:
                    self._save(self._score() if self._row == rows else {})
            if must_save or time.monotonic() - self._told_at > PROGRESS_SECONDS:
                self._told_at = time.monotonic()
                channel.send(self._progress())
        if self._row == rows:
            return Ended(outcome=Outcome.FINISHED)
        if out_of_time:
            message = f"It reached its limit of {limit:g} s after {self._row:,} rows. Resume it with a larger one."
            return Ended(
                outcome=None if self._rank.number else Outcome.FAILED, error_kind="time_limit", message=message
            )
        return Ended(outcome=Outcome.STOPPED)

    def _restore(self) -> None:
        if self._evaluation and (folder := self._rank.launch.resume):
            for path in sorted(folder.glob(f"{EVALUATED}/*")):
                with np.load(path) as arrays:
                    self._evaluation.add(arrays)
                self._reporter.alive()

    def _score(self) -> Values:
        if not (evaluation := self._evaluation):
            return {}
        scores, events = patiently(lambda: evaluation.finish(self._row), self._reporter.alive)
        self._files = {name: file for name, file in self._files.items() if not name.startswith(EVALUATED)}
        for kind, message in events:
            self._reporter.event(kind, message)
        if scores:
            self._rank.channel.send(messages.SummaryReport(values=scores))
        return scores

    def _is_full(self, outputs: NumpyArray) -> bool:
        rows = self._row - self._written
        return rows >= FILE_ROWS or rows * outputs.nbytes >= FILE_BYTES * len(outputs)

    def _progress(self) -> messages.ProgressReport:
        rows, speed = self._prediction.rows, (self._row - self._resumed.step) / (time.monotonic() - self._began)
        pace = {"samples_per_second": speed, "eta_seconds": (rows - self._row) / speed} if speed else {}
        peak = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
        return messages.ProgressReport(step=self._row, total_steps=rows, peak_memory_bytes=peak, **pace)

    def _write_file(self) -> None:
        if self._rank.number == 0:
            if len(self._files) >= MAX_FILES:
                raise DataError(f"the predictions would take over {MAX_FILES:,} files; split the dataset")
            with self._part(FOLDER, self._spec.predict.format) as path:
                self._prediction.write(path, np.concatenate(self._pending))
            if (evaluated := self._prediction.evaluated()) and self._evaluation:
                self._evaluation.add(evaluated)
                with self._part(EVALUATED, "npz") as path:
                    np.savez(path, **evaluated)  # type: ignore[arg-type]
        self._pending, self._written = [], self._row

    @contextmanager
    def _part(self, folder: str, ending: str) -> Iterator[Path]:
        path = self._folder / (name := f"{folder}/part-{self._written:012}.{ending}")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        self._files[name] = StoredFile.of(path)

    def _save(self, scores: Values) -> None:
        """Each worker reports a shard of the checkpoint, and rank 0's has all the files."""
        launch, self._saves, self._saved_at = self._rank.launch, self._saves + 1, time.monotonic()
        if self._rank.number != min(launch.devices):
            return
        (folder := launch.checkpoints / f"save-{self._saves}").mkdir()
        if self._rank.number == 0:  # those of earlier attempts are stored already
            # The worker deletes the latest save only once it has stored it, and its files then need no more room.
            for path in () if (launch.checkpoints / f"save-{self._saves - 1}").exists() else self._last_saved:
                path.unlink()
            self._last_saved = list(self._folder.glob("*/*"))
            shutil.copytree(self._folder, folder, copy_function=os.link, dirs_exist_ok=True)
        shard = messages.ShardOfCheckpoint(serial=self._saves, untouched=[])
        files = self._files if self._rank.number == 0 else {}
        details = {EVALUATED: True} if self._evaluation else {}
        report = messages.CheckpointReport(
            folder=folder,
            files=files,
            step=self._row,
            seconds=self._seconds,
            metrics=scores,
            details=details,
            shard=shard,
        )
        self._rank.channel.send(report)
