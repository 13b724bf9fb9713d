"""The loaders of rows: from arrays, tables and image files, or from the user's own Dataset."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.formats.files.streams import DataError
from paceline.spec import DataSpec, JobSpec
from paceline.spec.data import SplitSpec
from paceline.spec.families.kind import KindSpec, Labels
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.description import Description, some
from paceline_trainers.data.fitting import conform, fit_inputs, keep_warm_scaling
from paceline_trainers.data.images.augment import Augment
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.labels import encode_targets, split_and_fit
from paceline_trainers.data.loading import DataContext, Loader
from paceline_trainers.data.own import DatasetSource, OwnInputs, open_dataset, targets_of
from paceline_trainers.data.reading import DatasetReader, Fitted, Reading
from paceline_trainers.data.splits.holdout import picks_split
from paceline_trainers.data.splits.ties import Ties, ties_of_array, ties_of_table
from paceline_trainers.data.streaming import census
from paceline_trainers.data.streaming.images import ImageBlocks
from paceline_trainers.data.streaming.own import OrderedDatasetSource, OwnBlocks
from paceline_trainers.data.streaming.rows import Decoding, Sampled, StreamedRows, with_samples
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.tables import VIEWS, TableBlocks
from paceline_trainers.data.streaming.withholding import Sides
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.matching import Picker
from paceline_trainers.data.tables.selection import choose_features
from paceline_trainers.data.tables.table import Table
from paceline_trainers.data.targets import labelled, labels_of
from paceline_trainers.engine import Source, Splits, TensorSource
from paceline_trainers.families.representation.views import PairedSource

CLASSES_RECORDED = 1000
ROWS_FOR_RANGE = 256
"""An unsupervised trainer takes the range of an own Dataset's values from this many rows."""

Views = list[tuple[Reading, Fitted]]


class RowLoader(Loader):
    """Loads the rows of `data.train`, or of `data.dataset`, and those that are scored."""

    def open_files(self, spec: JobSpec, data: Description) -> "FileRows":
        return FileRows(spec, self.context, data)

    def describe(self, spec: JobSpec, options: KindSpec) -> Description:
        self._data = data = super().describe(spec, options)
        if spec.data.dataset or spec.data.train:
            self._rows = self._open(spec, data)
            data.train_rows = len(self._rows.training)
        return data

    def _open(self, spec: JobSpec, data: Description) -> "FileRows | StreamedRows | _OwnRows":
        if spec.data.dataset:
            return _OwnRows(spec, self.context, data)
        sampled = Sampled(spec, self.context, data) if self.context.locations["train"].ranged else None
        self.context = with_samples(spec, sampled.context if sampled else self.context, data.streamed)
        rows = self.open_files(spec, data)
        return StreamedRows(spec, sampled, rows, data) if sampled else rows

    def load(self, spec: JobSpec, options: KindSpec) -> Splits:
        if not (spec.data.dataset or spec.data.train):
            return Splits(None)
        sources = self._rows.training_sources(spec)
        sources |= {role: self._rows.source(spec, role) for role in spec.data.datasets() if role != "train"}
        self._data.validation_rows = len(sources["validation"])
        self.context.event(self._data.summary(options.labels))
        return Splits(sources["train"], sources["validation"] or None, sources.get("test"))


class FileRows:
    """Reads the training set, and fits `data` on it. Each of `data.views` is read and fitted by itself."""

    def __init__(self, spec: JobSpec, context: DataContext, data: Description) -> None:
        self._context, self._data = context, data
        self._blocks: ImageBlocks | None = None
        section, earlier = spec.data, context.warm and context.warm.inputs
        if isinstance(earlier, ArrayInputs) and earlier.layout != "flat":
            has_images = context.locations["train"].form() == "images"
            section = section.fill(image_size=earlier.network_shape[1:]) if has_images else section
        first, *others = section.by_view()
        reading = self._read("train", first, spec.trainer.labels, None)
        ties = self._ties(spec, reading)
        self.training, self._held_out, data.target = split_and_fit(
            spec, len(reading), reading.target, reading.target_name, context, data, ties, reading.split_by
        )
        self._sides = Sides(self.training, self._held_out, spec.data.split or SplitSpec(), ties, data.held_out)
        if not isinstance(inputs := data.inputs, Fitted):
            data.inputs = inputs = self._fit(spec, reading)
        self._record(spec, "train", reading)
        self._views = [(reading, inputs)]
        for view in others:
            second = self._read("train", view, "unused", None)
            if not isinstance(data.second, Fitted):
                data.second = fit_inputs(spec, second, self.training, None, context)
            self._views.append((second, data.second))
        targets = reading.target_names
        data.detected = {"target": targets if len(targets) > 1 else targets[0] if targets else None}
        if reading.images:
            data.detected = {"image_size": reading.images.pixels.values.shape[1:3]} | (data.detected if targets else {})
        else:
            features = inputs.columns if isinstance(inputs, TableInputs) else [inputs.array]
            data.detected["features"] = None if others else features

    def training_sources(self, spec: JobSpec) -> dict[str, Source]:
        augment = Augment(spec.data.augment) if spec.data.augment else None
        train = self._source(spec, "train", self._views, self.training, augment)
        return {"train": train, "validation": self._source(spec, "train", self._views, self._held_out)}

    def source(self, spec: JobSpec, role: str) -> Source:
        labels = "needed" if self._views[0][0].target and spec.trainer.labels != "partial" else spec.trainer.labels
        views = [
            (self._read(role, view, labels, fitted), fitted)
            for view, (_, fitted) in zip(spec.data.by_view(), self._views, strict=True)
        ]
        self._record(spec, role, views[0][0])
        target = views[0][0].target
        return self._source(spec, role, views, target.rows if target else None)

    def fit_to_stream(self, spec: JobSpec, stream: Stream) -> None:
        (reading, fitted), target, sample = self._views[0], self._data.target, self._context.locations["train"]
        if reading.images and len(reading) < stream.index.rows:
            self._image_blocks(spec, stream).complete()
        has_classes = (
            target and spec.trainer.labels != "partial" and (target.task == "classification" or target.separator)
        )
        may_lack_some = has_classes and len(reading.target_names) == 1 and len(reading) < stream.index.rows
        if target and may_lack_some and isinstance(fitted, TableInputs):
            census.complete(target, stream, sample, fitted.reading(reading.target_names), self._context.alive)

    def _image_blocks(self, spec: JobSpec, stream: Stream) -> ImageBlocks:
        reader = self._reader("train", spec.data, spec.trainer.labels, None)
        self._blocks = self._blocks or ImageBlocks(
            spec, stream, reader, self._views[0][0], self._data.target, self._sides
        )
        return self._blocks

    def decoding(self, spec: JobSpec, stream: Stream) -> Decoding:
        if isinstance(fitted := self._views[0][1], ArrayInputs):
            encoder = fitted.encoder(Augment(spec.data.augment) if spec.data.augment else None)
            return self._image_blocks(spec, stream).decoding(encoder)
        blocks = TableBlocks(
            spec, stream, self._context.locations["train"], self._views, self._data.target, self._sides
        )
        return Decoding(
            blocks, blocks.key, {name: each.encoder() for name, (_, each) in zip(VIEWS, self._views, strict=False)}
        )

    def _ties(self, spec: JobSpec, reading: Reading) -> Ties | None:
        context, location = self._context, self._context.locations["train"]
        if not (location.files and picks_split(spec, context)):  # a built-in set has no copies, and never grows
            return None
        if isinstance(inputs := reading.inputs, Table):
            assert reading.columns
            features = choose_features(inputs, reading.columns, grouped=False)[0]
            target = None if spec.trainer.labels == "partial" else reading.target
            return ties_of_table(
                inputs, reading.columns, features, target, context.alive, (location.whole_rows or 0) > len(reading)
            )
        return ties_of_array(inputs, location, context.alive)

    def _fit(self, spec: JobSpec, reading: Reading) -> Fitted:
        fitted = fit_inputs(spec, reading, self.training, spec.trainer.network_name, self._context)
        return keep_warm_scaling(fitted, self._context)

    def _read(self, role: str, view: DataSpec, labels: Labels, like: Fitted | None) -> Reading:
        return self._reader(role, view, labels, like).read()

    def _reader(self, role: str, view: DataSpec, labels: Labels, like: Fitted | None) -> DatasetReader:
        context = self._context
        location, window = context.locations[role], context.window
        return DatasetReader(location, view, role, labels, like, context.rules, window, context.alive)

    def _record(self, spec: JobSpec, role: str, reading: Reading) -> None:
        if reading.target and reading.target.rows is not None:
            self._context.event(_left_out_rows(reading.target, len(reading)))
        if reading.target and self._data.target and self._data.target.task == "classification":
            known = labelled(reading.target)[1] if spec.trainer.labels == "partial" else reading.target
            labels, counts = np.unique(labels_of(known) if len(known.values) else [], return_counts=True)
            reading.contents["classes"] = dict(zip(map(str, labels[:CLASSES_RECORDED]), counts.tolist(), strict=False))
        if reading.images and reading.images.others:
            self._context.event(f"Left out, as they are not images: {some(reading.images.others)}.")
        if (whole := self._context.locations[role].whole_rows) and whole > len(reading):
            reading.contents = {name: each for name, each in reading.contents.items() if name != "classes"} | {
                "rows": whole
            }
        self._context.reporter.contents(role, reading.contents)

    def _source(
        self, spec: JobSpec, role: str, views: Views, rows: NumpyArray | None, augment: Augment | None = None
    ) -> Source:
        sources: list[Source] = []
        for reading, fitted in views:
            tensor, picker = conform(fitted, reading)
            encoder = fitted.encoder(augment) if isinstance(fitted, ArrayInputs) else fitted.encoder()
            targets = encode_targets(spec, self._data.target, reading.target, len(reading))
            for warning in picker.warnings() if role != "train" and isinstance(picker, Picker) else ():
                self._context.reporter.event("warning", warning)
            source = TensorSource(
                {"inputs": tensor} | ({} if targets is None else {"targets": targets}),
                subset=None if rows is None or len(rows) == len(tensor) else torch.from_numpy(rows),
                encoder=encoder if isinstance(picker, nn.Identity) else nn.Sequential(picker, encoder),
                place=reading.inputs.place if isinstance(reading.inputs, Table) else None,
                names=reading.images.names if reading.images else (),
            )
            sources.append(source)
        return reduce(PairedSource, sources)


def _left_out_rows(target: Decoded, rows: int) -> str:
    assert target.rows is not None
    first = target.place(int(np.setdiff1d(np.arange(rows), target.rows, assume_unique=True)[0]))
    counted = f"Left out {rows - len(target.rows):,} of {rows:,} rows, as they have no target in {target.origin}"
    advice = " If a word such as NA is a class, list the column in data.categories." * (target.values.dtype.kind == "U")
    return f"{counted}; the first is {first}.{advice}"


class _OwnRows:
    """A built-in trainer has its targets mapped and scaled. A custom trainer gets its rows as they are."""

    def __init__(self, spec: JobSpec, context: DataContext, data: Description) -> None:
        self._context, self._data = context, data
        dataset, targets = self._open(spec, "train")
        self.training, held_out, data.target = split_and_fit(
            spec, len(dataset), targets, "targets", context, data, None
        )
        encoded = encode_targets(spec, data.target, targets, len(dataset))
        workers = spec.data.workers or 0
        if spec.data.stream is True:
            self.training, held_out = (blocks := OwnBlocks(dataset, spec.seed)).bounded(self.training, held_out)
            self._train: DatasetSource = OrderedDatasetSource(dataset, self.training, encoded, workers, blocks)
        else:
            self._train = DatasetSource(dataset, self.training, encoded, workers)
        self._validation = DatasetSource(dataset, held_out, encoded, workers)
        seen = min(len(self._train), ROWS_FOR_RANGE if spec.trainer.unsupervised else 1)
        if (inputs := self._train.fetch(torch.arange(seen)).get("inputs")) is not None and not context.resumed:
            data.inputs = OwnInputs.like(inputs)

    def training_sources(self, spec: JobSpec) -> dict[str, Source]:
        return {"train": self._train, "validation": self._validation}

    def source(self, spec: JobSpec, role: str) -> Source:
        dataset, targets = self._open(spec, role)
        encoded = encode_targets(spec, self._data.target, targets, len(dataset))
        return DatasetSource(dataset, np.arange(len(dataset)), encoded, spec.data.workers or 0)

    def _open(self, spec: JobSpec, role: str) -> tuple[Any, Decoded | None]:
        factory, labels, alive = spec.data.dataset, spec.trainer.labels, self._context.alive
        assert factory
        dataset = open_dataset(factory, self._context.locations.get(role), alive)
        workers = spec.data.workers or 0
        targets = targets_of(dataset, factory.factory, alive, workers) if labels in ("needed", "partial") else None
        if labels == "needed" and not targets:
            raise DataError(f"each row of {factory.factory} must be a pair of inputs and a target")
        return dataset, targets
