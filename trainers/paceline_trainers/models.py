"""A downloaded checkpoint, ready to predict, sample or solve with no service."""

import csv
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from paceline.formats.checkpoint import CODE, WEIGHTS, CheckpointError, read_manifest
from paceline.formats.instances import Instance, Solution
from paceline.formats.local import local_files
from paceline.formats.roles import BUILTINS
from paceline.formats.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.routing import SearchKind
from paceline.spec.unsupervised import UnsupervisedSpec
from paceline_trainers import own_code
from paceline_trainers.datasets.cache import Decoded, Location, NumpyArray
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.features import TableInputs
from paceline_trainers.datasets.loading import conform
from paceline_trainers.datasets.own import DatasetSource, OwnInputs, open_dataset
from paceline_trainers.datasets.reading import Reading, read_inputs
from paceline_trainers.datasets.targets import Label
from paceline_trainers.engine import Batch, Rows, Source, TensorSource
from paceline_trainers.engine.checkpoints import load_state, load_weights
from paceline_trainers.families import FAMILIES
from paceline_trainers.families.generative import Generative
from paceline_trainers.families.off_policy.trainer import OffPolicy
from paceline_trainers.families.representation import Representation
from paceline_trainers.families.routing.trainer import Routing
from paceline_trainers.sampling import Sampler
from paceline_trainers.solver import Solver, instances_at

PathLike = str | os.PathLike[str]


class Model:
    def __init__(self, folder: Path, trust_code: bool = False) -> None:
        self.manifest = read_manifest(folder, needed=(WEIGHTS,))
        try:
            self.spec = JobSpec.model_validate(self.manifest.spec)
            self.data = Description.model_validate(self.manifest.data)
        except ValidationError:
            raise CheckpointError(f"{folder} was not made from a job spec of this release") from None
        if self.spec.factories() and not trust_code:
            raise CheckpointError(
                f"loading {folder} runs the code that it names, with all your rights. If you trust whoever made it, "
                "pass --trust-code, or trust_code=True"
            )
        if self.spec.code:
            read_manifest(folder, needed=(CODE,))
            self._code = tempfile.TemporaryDirectory()
            own_code.unpack(Location(CODE, Path(self._code.name), {CODE: folder / CODE}))
        with torch.random.fork_rng(devices=[]):
            self.trainer = FAMILIES[self.spec.trainer.kind](self.spec.trainer, self.data)
        load_weights(self.trainer.parts, folder)
        self.modules = nn.ModuleList(part.module for part in self.trainer.parts.values())
        if self.spec.trainer.kind == "custom" and self.trainer.state:  # it may predict with a moving average
            read_manifest(folder)
            for name, state in load_state(folder)["trainer"].items():
                self.trainer.state[name].load_state_dict(state)
            self.modules.extend(each for each in self.trainer.state.values() if isinstance(each, nn.Module))
        self.target = None if isinstance(self.spec.trainer, UnsupervisedSpec) else self.data.target
        """What `predict` gives, where that is not a code or an energy."""
        if isinstance(self.trainer, Generative):
            self.modules.append(self.trainer.space)
        if isinstance(self.trainer, OffPolicy):
            self.modules.append(self.trainer.frame)
        self.modules.eval()

    def sample(self, rows: int, *, seed: int = 0, label: Label | None = None) -> NumpyArray:
        """New rows in the data's own shape and units. A table's are records, as `pandas.DataFrame` takes them.

        A conditional model draws the class `label`, or else each class as often as training had it.
        """
        return self.sampler().draw(rows, seed, label)

    def sampler(self) -> Sampler:
        if not isinstance(self.trainer, Generative):
            kinds = "vae, gan, vae_gan and energy can"
            raise CheckpointError(f"a {self.spec.trainer.kind} model cannot draw samples; {kinds}")
        return Sampler(self.trainer, self.data)

    def solve(
        self,
        instance: PathLike | Instance,
        search: SearchKind | None = None,
        *,
        samples: int | None = None,
        seed: int = 0,
    ) -> Solution:
        """Feasible routes for a VRPLIB file. By default the best of the eight symmetries, or else of the `samples`."""
        solver = self.solver(search, samples, seed)
        first, *others = [instance] if isinstance(instance, Instance) else instances_at(Path(instance))
        if others:
            raise DataError(f"{instance} holds {len(others) + 1:,} instances; solve one at a time")
        return solver.solve(first)

    def solver(self, search: SearchKind | None, samples: int | None, seed: int) -> Solver:
        if not isinstance(self.trainer, Routing):
            raise CheckpointError(f"only a routing model searches for routes, and this is {self.spec.trainer.kind}")
        return Solver(self.trainer.policy, search, samples, seed)

    def check_takes_rows(self) -> None:
        if isinstance(self.trainer, Routing):
            use = "use `paceline predict` on a VRPLIB file, or `solve`"
            raise CheckpointError(f"a routing model takes no rows, as it builds routes stop by stop; {use}")

    def predict(self, rows: Any) -> NumpyArray:
        """Predictions in the user's own labels or units.

        `rows` is an array like the training one. For a table, it is a DataFrame or a dict of columns.
        """
        self.check_takes_rows()
        if isinstance(self.data.inputs, TableInputs):
            with _as_csv(rows) as path:
                return self.predict_dataset(path)
        values = np.array(rows, order="C")
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size or not np.isfinite(values).all():
            raise DataError("the input must be an array of finite numbers, with at least one row")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if isinstance(inputs := self.data.inputs, OwnInputs):
            source = TensorSource({"inputs": torch.from_numpy(values).to(inputs.example().dtype)})
        else:
            source = self._source(Reading(Decoded(values, "the input")), encode=True)
        return self._predictions(self._outputs(source))

    def predict_dataset(self, dataset: PathLike) -> NumpyArray:
        """Predictions for a file, a folder or a `builtin:` set, as training would read it. Targets are ignored."""
        with self._open(dataset, encode=True) as (source, _):
            return self._predictions(self._outputs(source))

    def report(self, dataset: PathLike) -> dict[str, NumpyArray]:
        """The columns that `paceline predict` writes: each image's file, the prediction, and the probabilities."""
        with self._open(dataset, encode=True) as (source, names):
            outputs = self._outputs(source)
        predictions = self._predictions(outputs)
        columns = {"file": np.array(names)} if names else {}
        if predictions.ndim == 1 or (self.data.world and self.data.world.acted == 1):
            columns["prediction"] = predictions.ravel()
        else:
            columns |= {
                f"prediction_{index}": each for index, each in enumerate(predictions.reshape(len(outputs), -1).T)
            }
        classes = self.target.classes if self.target else []
        return columns | {f"probability_{label}": outputs[:, index] for index, label in enumerate(classes)}

    def inputs(self, dataset: PathLike) -> NumpyArray:
        """A dataset's rows as the exported model takes them."""
        with self._open(dataset, encode=False) as (source, _):
            return Rows.of(source).chunk(0, len(source)).inputs.to(self.data.inputs.example().dtype).numpy()

    def forward(self, batch: Batch) -> Tensor:
        """For an encoded batch: probabilities, numbers in the user's units, or the trainer's own outputs."""
        outputs = self.trainer.predict(batch)
        target = self.target
        if target and outputs.shape[1:] != (target.outputs,):
            raise CheckpointError(
                f"predict gives rows of shape {tuple(outputs.shape[1:])}, for {target.outputs} outputs"
            )
        return target.finish(outputs) if target else outputs.float() if outputs.is_floating_point() else outputs

    @contextmanager
    def _open(self, dataset: PathLike, encode: bool) -> Iterator[tuple[Source, list[str]]]:
        """A dataset's rows and, if they are image files, their names."""
        self.check_takes_rows()
        label = os.fspath(dataset)
        with tempfile.TemporaryDirectory() as cache:
            location = Location(label, Path(cache), {} if label in BUILTINS else local_files([Path(label)]))
            if factory := self.spec.data.dataset:
                own = open_dataset(factory, location, lambda: None)
                yield DatasetSource(own, np.arange(len(own)), None), []
            elif isinstance(self.data.inputs, OwnInputs):
                raise CheckpointError("this model was trained with no dataset, so it has no way to read one")
            else:
                reading = read_inputs(location, self.data.inputs)
                yield self._source(reading, encode), reading.images.names if reading.images else []

    def _source(self, reading: Reading, encode: bool) -> TensorSource:
        fitted = self.data.inputs
        assert not isinstance(fitted, OwnInputs)
        tensor, picker = conform(fitted, reading)
        return TensorSource({"inputs": tensor}, encoder=nn.Sequential(picker, fitted.encoder()) if encode else picker)

    @torch.no_grad()
    def _outputs(self, source: Source) -> NumpyArray:
        # In fp32 whatever training used, like the exported model.
        rows, size = Rows.of(source), self.spec.rows_a_chunk
        return torch.cat([self.forward(rows.chunk(at, at + size)) for at in range(0, rows.rows, size)]).numpy()

    def _predictions(self, outputs: NumpyArray) -> NumpyArray:
        if self.target and self.target.classes:
            return np.asarray(np.array(self.target.classes)[outputs.argmax(1)])
        one_number = outputs.shape[1:] == (1,) and not isinstance(self.trainer, Representation | OffPolicy)
        return outputs[:, 0] if one_number else outputs


@contextmanager
def _as_csv(columns: Any) -> Iterator[str]:
    """Columns in memory go through the reader of files, so that the two cannot disagree."""
    if not hasattr(columns, "items"):
        raise DataError("this model was trained on a table; give a DataFrame, or a dict of columns")
    names, values = zip(*columns.items(), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "the input")).open("w", encoding="utf-8-sig", newline="") as file:
            rows = (["NA" if cell is None else str(cell) or "NA" for cell in row] for row in zip(*values, strict=True))
            csv.writer(file, delimiter="\t").writerows([names, *rows])
        yield str(path)


def load(folder: PathLike, *, trust_code: bool = False) -> Model:
    """Load a checkpoint's folder, after checking the weights against their SHA-256.

    One from a job with own code runs that code, and so needs `trust_code`.
    """
    return Model(Path(folder), trust_code)
