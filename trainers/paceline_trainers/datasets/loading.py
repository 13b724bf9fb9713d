"""A job's datasets as the engine's sources, with their description."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.formats.streams import DataError
from paceline.spec import DataSpec, JobSpec
from paceline.spec.code import FactorySpec
from paceline.spec.kind import Labels
from paceline.spec.routing import RoutingSpec
from paceline.spec.trainers import CustomSpec, SupervisedSpec
from paceline.spec.unsupervised import UnsupervisedSpec
from paceline_trainers.datasets.augment import Augment
from paceline_trainers.datasets.cache import Alive, Decoded, Location, NumpyArray
from paceline_trainers.datasets.description import Description, some
from paceline_trainers.datasets.features import TableInputs, choose_features
from paceline_trainers.datasets.inputs import MAX_CHANNELS, ArrayInputs, are_greys, image_layout
from paceline_trainers.datasets.own import DatasetSource, OwnInputs, open_dataset, targets_of
from paceline_trainers.datasets.reading import Fitted, Reading, read, table_options
from paceline_trainers.datasets.splits import split_rows
from paceline_trainers.datasets.tables import Table
from paceline_trainers.datasets.targets import UNLABELLED, Target, guess_task, labelled, labels_of
from paceline_trainers.datasets.views import PairedSource
from paceline_trainers.engine import Reporter, Source, Splits, TensorSource

CLASSES_RECORDED = 1000
ROWS_FOR_RANGE = 256
"""Of a Dataset of the user's own, in which an unsupervised trainer looks for the range of the values."""


class Loader:
    """`locations` is keyed by the fields of `spec.data`. A resumed job passes the description that it has, and a
    warm start that of the `earlier` job, whose scaling is kept where it suits the data.

    What the spec left to the data, such as the columns to use, is written into `spec`.
    """

    def __init__(
        self,
        spec: JobSpec,
        locations: Mapping[str, Location],
        reporter: Reporter,
        alive: Alive,
        known: Description | None = None,
        earlier: Description | None = None,
    ) -> None:
        self._spec = spec
        self._locations = locations
        self._known = known
        self._earlier = earlier
        self._alive = alive
        self._reporter = reporter
        self._labels = spec.trainer.labels
        self.description = known or Description()

    def load(self) -> Splits:
        data = self._spec.data
        if not (data.train or data.dataset):
            return Splits(None)
        sources = self._load_own(data.dataset) if data.dataset else self._load_files()
        train, validation = sources["train"], sources["validation"]
        self.description.train_rows, self.description.validation_rows = len(train), len(validation)
        self._reporter.event("data", self.description.summary(self._labels))
        return Splits(train, validation or None, sources.get("test"))

    def _split(self, rows: int, targets: Decoded | None, name: str) -> tuple[NumpyArray, NumpyArray]:
        """The training and the held-out rows. The target is fitted on the first."""
        spec, fraction = self._spec, self._spec.data.validation_fraction or 0.0
        if targets and self._labels == "partial":
            self._fit_partial(targets, name)
        if targets is None or self._labels == "partial":  # whose labels must not change the model, even by the split
            return split_rows(rows, fraction, spec.seed, None)
        if isinstance(spec.trainer, SupervisedSpec | CustomSpec):
            spec.trainer.task = task = guess_task(targets) if spec.trainer.task == "auto" else spec.trainer.task
        elif (task := guess_task(targets)) == "regression":
            advice = "if its numbers are classes, list it in data.categories"
            raise DataError(f"a conditional model needs classes, and {targets.origin} holds quantities; {advice}")
        training, held_out = split_rows(
            rows, fraction, spec.seed, labels_of(targets) if task == "classification" else None
        )
        if not self.description.target:
            self.description.target = target = Target.fit(name, targets, training, task)
            earlier = self._earlier.target if self._earlier else None
            if earlier and (earlier.task, earlier.name, earlier.outputs) == (task, name, target.outputs):
                target.mean, target.std = earlier.mean, earlier.std
        return training, held_out

    def _fit_partial(self, targets: Decoded, name: str) -> None:
        _, known = labelled(targets)
        if len(known.values) and guess_task(known) == "classification" and len(np.unique(labels_of(known))) > 1:
            self.description.target = Target.fit(name, known, np.arange(len(known.values)), "classification")
        else:
            self._reporter.event("data", f"There is no probe, as {targets.origin} does not hold two or more classes.")

    def _encoded(self, targets: Decoded | None) -> Tensor | None:
        if not targets or not (target := self.description.target):
            return None
        if self._labels != "partial":
            return target.encode(targets)
        rows, known = labelled(targets)
        encoded = torch.full([len(rows)], UNLABELLED)
        return encoded.masked_scatter(torch.from_numpy(rows), target.encode(known)) if rows.any() else encoded

    def _other_roles(self) -> list[str]:
        return [role for role in self._spec.data.datasets() if role != "train"]

    def _load_files(self) -> dict[str, Source]:
        data = self._spec.data
        earlier = self._earlier.inputs if self._earlier else None
        if (
            isinstance(earlier, ArrayInputs)
            and earlier.layout != "flat"
            and self._locations["train"].form() == "images"
        ):
            _, height, width = earlier.network_shape
            data.image_size = data.image_size or (height, width)
        first, *second = data.by_view()
        reading = read(self._locations["train"], first, "train", self._labels, None, self._alive)
        training, held_out = self._split(len(reading), reading.target, reading.target_name)
        known = self._known.inputs if self._known else None
        fitted = known if isinstance(known, Fitted) else self._as_earlier(self._fit(reading, training))
        self.description.inputs = fitted
        self._record("train", reading)
        if reading.images:
            data.image_size = reading.images.pixels.values.shape[1:3]
        else:
            first.features = (
                [each.name for each in fitted.features] if isinstance(fitted, TableInputs) else [fitted.array]
            )
            data.target = reading.target_name if reading.target else None

        sources = {"train": self._source(reading, fitted, training, augmented=True)}
        sources["validation"] = self._source(reading, fitted, held_out)
        labels: Labels = "needed" if reading.target and self._labels != "partial" else self._labels
        for role in self._other_roles():
            other = read(self._locations[role], first, role, labels, fitted, self._alive)
            self._record(role, other)
            sources[role] = self._source(other, fitted, None)
        for view in second:
            others = self._load_second(view, training, held_out)
            sources = {role: PairedSource(source, others[role]) for role, source in sources.items()}
        return sources

    def _load_second(self, view: DataSpec, training: NumpyArray, held_out: NumpyArray) -> dict[str, Source]:
        reading = read(self._locations["train"], view, "train", "unused", None, self._alive)
        known = self.description.second
        self.description.second = fitted = (
            known if isinstance(known, Fitted) else self._fit(reading, training, second=True)
        )
        sources = {"train": self._source(reading, fitted, training)}
        sources["validation"] = self._source(reading, fitted, held_out)
        for role in self._other_roles():
            other = read(self._locations[role], view, role, "partial", fitted, self._alive)
            sources[role] = self._source(other, fitted, None)
        return sources

    def _as_earlier(self, fitted: Fitted) -> Fitted:
        if not self._earlier:
            return fitted
        earlier, before = self._earlier.inputs, fitted
        if isinstance(fitted, ArrayInputs) and isinstance(earlier, ArrayInputs):
            same_units = fitted.layout == "flat" or fitted.dtype == earlier.dtype
            if same_units and fitted.network_shape == earlier.network_shape:
                fitted = fitted.model_copy(update={"mean": earlier.mean, "std": earlier.std})
        elif isinstance(fitted, TableInputs) and isinstance(earlier, TableInputs):
            ours, theirs = ({each.name: each.kind for each in inputs.features} for inputs in (fitted, earlier))
            if ours == theirs:
                fitted = fitted.model_copy(update={"features": earlier.features})
        differ = "differ from the earlier job's in their columns, shape or type, and so are scaled anew"
        kept = "are scaled, and any categories numbered, as in the earlier job"
        self._reporter.event("warm_start", f"The inputs {differ if fitted is before else kept}.")
        return fitted

    def _fit(self, reading: Reading, rows: NumpyArray, second: bool = False) -> Fitted:
        trainer = self._spec.trainer
        network = None if isinstance(trainer, CustomSpec | RoutingSpec) or second else trainer.network.name
        need = (
            f"the {network} network"
            if network in ("cnn", "resnet")
            else "data.augment"
            if self._spec.data.augment
            else None
        )
        inputs, shape = reading.inputs, reading.inputs.values.shape[1:]
        if need and image_layout(shape) == "flat":
            origin = inputs.file if isinstance(inputs, Table) else inputs.origin
            advice = "; use mlp" if network in ("cnn", "resnet") else ""
            raise DataError(f"{need} needs images, but {origin} has rows of shape {shape}{advice}")
        if isinstance(inputs, Decoded):
            channels = min(shape[0], shape[2]) if len(shape) == 3 else 1
            pixels = inputs.values.dtype == np.uint8 or (isinstance(trainer, UnsupervisedSpec) and are_greys(inputs))
            images = bool(need) or (pixels and channels <= MAX_CHANNELS)
            return ArrayInputs.fit(reading.inputs_name, inputs, rows, images, self._alive)
        assert reading.columns
        names, left_out = choose_features(inputs, reading.columns)
        reading.contents["left_out"] = left_out
        if left_out:
            self._reporter.event("data", f"Left out: {some([f'{name} ({why})' for name, why in left_out.items()])}.")
        used = (inputs.columns[name] for name in filter(None, [*names, reading.columns.target]))
        if merged := [f'"{word}" as "{label}"' for column in used for word, label in column.respelled.items()]:
            self._reporter.event(
                "data", f"Read {some(merged)}. To keep them apart, list the column in data.categories."
            )
        most = self._locations["train"].limits.max_categories
        fitted = TableInputs.fit(inputs, names, table_options(self._spec.data), rows, most, self._alive)
        order = list(inputs.columns)
        fitted.target_position = sum(order.index(name) < order.index(reading.columns.target or name) for name in names)
        if reading.target and reading.target.values.dtype.kind == "U":
            fitted.options.categories.append(reading.target_name)
        return fitted

    def _record(self, role: str, reading: Reading) -> None:
        contents: dict[str, Any] = reading.contents
        if reading.target and self.description.target and self.description.target.classes:
            known = labelled(reading.target)[1] if self._labels == "partial" else reading.target
            labels, counts = np.unique(labels_of(known) if len(known.values) else [], return_counts=True)
            contents["classes"] = dict(zip(map(str, labels[:CLASSES_RECORDED]), counts.tolist(), strict=False))
        if reading.images and reading.images.others:
            self._reporter.event("data", f"Left out, as they are not images: {some(reading.images.others)}.")
        self._reporter.contents(role, contents)

    def _source(self, reading: Reading, fitted: Fitted, rows: NumpyArray | None, augmented: bool = False) -> Source:
        tensor, picker = conform(fitted, reading)
        augment = self._spec.data.augment
        encoder = (
            fitted.encoder(Augment(augment))
            if augmented and augment and isinstance(fitted, ArrayInputs)
            else fitted.encoder()
        )
        targets = self._encoded(reading.target)
        return TensorSource(
            {"inputs": tensor} | ({} if targets is None else {"targets": targets}),
            subset=None if rows is None or len(rows) == len(tensor) else torch.from_numpy(rows),
            encoder=encoder if isinstance(picker, nn.Identity) else nn.Sequential(picker, encoder),
            names=reading.images.names if reading.images else (),
        )

    def _load_own(self, factory: FactorySpec) -> dict[str, Source]:
        # A built-in trainer has its targets mapped and scaled. A custom trainer gets its rows as they are.
        def open_one(role: str) -> tuple[Any, Decoded | None]:
            dataset = open_dataset(factory, self._locations.get(role), self._alive)
            wanted = self._labels in ("needed", "partial")
            targets = targets_of(dataset, factory.factory, self._alive) if wanted else None
            if self._labels == "needed" and not targets:
                raise DataError(f"each row of {factory.factory} must be a pair of inputs and a target")
            return dataset, targets

        dataset, targets = open_one("train")
        training, held_out = self._split(len(dataset), targets, "targets")
        train = DatasetSource(dataset, training, self._encoded(targets))
        seen = min(len(train), ROWS_FOR_RANGE if isinstance(self._spec.trainer, UnsupervisedSpec) else 1)
        if (inputs := train.fetch(torch.arange(seen)).get("inputs")) is not None and not self._known:
            self.description.inputs = OwnInputs.like(inputs)
        sources: dict[str, Source] = {"train": train}
        sources["validation"] = DatasetSource(dataset, held_out, self._encoded(targets))
        for role in self._other_roles():
            dataset, targets = open_one(role)
            sources[role] = DatasetSource(dataset, np.arange(len(dataset)), self._encoded(targets))
        return sources


def conform(fitted: Fitted, reading: Reading) -> tuple[Tensor, nn.Module]:
    """A reading's rows, and a module that puts a chunk of them into the form that the fitted encoder takes."""
    return fitted.conform(reading.inputs)  # type: ignore[arg-type]  # the reading has checked that the forms match
