"""A downloaded checkpoint, ready to predict, sample or solve with no service."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.formats.checkpoint import CODE, MANIFEST, CheckpointError, read_manifest
from paceline.formats.files.replacing import staged
from paceline.formats.files.streams import DataError
from paceline.formats.files.unpacking import unpack_checkpoint
from paceline.formats.instances import Instance, Solution
from paceline.formats.lineage import LINEAGE
from paceline.formats.pretrained import CONFIG, LINK, PretrainedError, is_checkpoint, is_model, is_weights
from paceline.formats.tables.frames import frame_like, is_frame
from paceline.names import Precision, SearchKind
from paceline_trainers import own_code
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.inference import Fetched
from paceline_trainers.data.targets import Label
from paceline_trainers.engine import Batch, Group, Rows, Source, Trainer
from paceline_trainers.engine.checkpoints import load_state, load_weights
from paceline_trainers.engine.deferred import defer, deferring
from paceline_trainers.families.family import family_of
from paceline_trainers.families.generative.sampling import Sampler
from paceline_trainers.families.predictor import beside
from paceline_trainers.families.routing.solver import Solver, instances_at
from paceline_trainers.families.seats import Seat
from paceline_trainers.inference.predicting import BatchPrediction
from paceline_trainers.pretrained_files import GivenBase, gather_base
from paceline_trainers.stored import StoredModel

PathLike = str | os.PathLike[str]


class Model(StoredModel):
    """A trained model. `load` makes one.

    Attributes:
        manifest: The checkpoint's step, epoch, metrics and files.
        spec: The job's spec, with nothing left `auto`.
        data: The description of the training data: its shapes, columns, scaling and classes.
        target: What `predict` gives, or None if that is an embedding, an energy or an action.
        modules: The torch modules that prediction uses, in eval mode.
        device: Where those are, and `predict` runs.
        precision: `fp32` or `bf16`, in which `predict` computes.
    """

    def __init__(
        self,
        folder: Path,
        trust_code: bool = False,
        base: GivenBase | None = None,
        device: str | torch.device = "cpu",
        precision: Precision = "fp32",
        unread: bool = False,
    ) -> None:
        """A pretrained model that stays `unread` takes no memory, and can only `save_pretrained`."""
        self._load_on_cpu = partial(Model, folder.absolute(), trust_code, base)
        self._scratch = tempfile.TemporaryDirectory()
        if folder.is_file():
            folder = unpack_checkpoint(folder, Path(self._scratch.name, "checkpoint"))
        if is_saved := is_model([each.name for each in folder.glob("*")]):
            from paceline_trainers.pretrained.saved import describe

            self.manifest, self.spec, self.data = describe(folder, Path(self._scratch.name, "base"))
        else:
            super().__init__(folder)
        if self.spec.factories() and not trust_code:
            raise CheckpointError(
                f"loading {folder} runs the code that it names, with all your rights. If you trust whoever made it, "
                "pass --trust-code, or trust_code=True"
            )
        if self.spec.code:
            read_manifest(folder, needed=(CODE,))
            own_code.unpack(Location(CODE, Path(self._scratch.name), {CODE: folder / CODE}))
        seat = Seat.choose(device, precision, self.data.base)
        self.device, self.precision = seat.device, seat.precision
        if self.data.base:
            if not is_saved:
                gather_base(self, folder, base, Path(self._scratch.name, "base"), exported)
            self.data.base.place(self.data.base.folder, half=seat.is_half)
        family = family_of(self.spec)
        with torch.random.fork_rng(devices=[]), deferring():
            trainer = family.build(self.spec.trainer, self.data)
        for part in trainer.parts.values() if self.data.base else ():
            defer(part.module.parameters())  # an adapter is then merged into each weight as that is read
        if not is_saved:
            load_weights(trainer.parts, folder)
        if family.predictor.needs_state and trainer.state:
            read_manifest(folder)
            for name, state in load_state(folder)["trainer"].items():
                trainer.state[name].load_state_dict(state)
        self._predictor = family.predictor(trainer, self.spec, self.data)
        if not unread:
            self._predictor.move_to(seat)
        self.target, self.modules = self._predictor.target, self._predictor.modules

    def on_cpu(self) -> "Model":
        """The same checkpoint on the CPU in fp32. That is exported, and it draws the same for a seed on any machine."""
        return self if self._predictor.seat == Seat() else self._twin

    @cached_property
    def _twin(self) -> "Model":
        return self._load_on_cpu()

    @property
    def trainer(self) -> Trainer:
        """The family's trainer, whose `parts` hold the trained networks."""
        return self._predictor.trainer

    @trainer.setter
    def trainer(self, trainer: Trainer) -> None:
        self._predictor.trainer = trainer

    def sample(self, rows: int, *, seed: int = 0, label: Label | None = None) -> NumpyArray:
        """New rows in the data's own shape and units. A table's are records, as `pandas.DataFrame` takes them.

        A conditional model draws the class `label`, or else each class as often as training had it.
        """
        return self.sampler().draw(rows, seed, label)

    def sampler(self) -> Sampler:
        """For a generative model, what `sample` draws with. It also writes .npy, .png and .csv files."""
        return self.on_cpu()._predictor.sampler()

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
        """For a routing model, what `solve` searches with. It also writes .sol files."""
        return self.on_cpu()._predictor.solver(search, samples, seed)

    def check_takes_rows(self) -> None:
        """Raise CheckpointError if the model cannot predict for rows, as a routing model cannot."""
        self._predictor.check_takes_rows()

    @property
    def classes(self) -> list[Label]:
        """The classes or labels, in the order of their probabilities. Other models have none."""
        return self.target.classes if self.target else []

    @property
    def threshold(self) -> float | dict[Label, float] | None:
        """If the job had one: the threshold for the rarer of two classes, or each label's by its name."""
        if (threshold := self._predictor.threshold) is None or not self.target:
            return None
        by_label = self.target.task == "multilabel"
        return dict(zip(self.classes, threshold.tolist(), strict=True)) if by_label else threshold.item()

    def predict(self, rows: Any, *, max_new_tokens: int | None = None) -> NumpyArray:
        """Predictions in the user's own labels or units. With several labels a row, a 0 or a 1 for each of `classes`.

        `rows` is an array like the training one. For a table, it is a pandas or Polars frame, a dict of columns or a
        list of dicts. It may also be a path. A model of text also takes a list of strings.

        A language model gives each row's greedy completion, of up to `max_new_tokens`.
        """
        return self._predictor.predictions(self._outputs(rows, (), max_new_tokens)[0])

    def predict_proba(self, rows: Any) -> NumpyArray:
        """The probability of each of `classes`, as (rows, classes). `rows` is as for `predict`."""
        if not self.classes:
            raise CheckpointError("only a model of classes or labels gives probabilities; use predict")
        return self._outputs(rows)[0]

    def predict_dataset(self, dataset: PathLike) -> NumpyArray:
        """Predictions for a file, a folder or a `builtin:` set, as training would read it. Targets are ignored."""
        return self.predict(os.fspath(dataset))

    def report(self, dataset: Any, keep: str | Sequence[str] = (), *, max_new_tokens: int | None = None) -> Any:
        """The columns that `paceline predict` writes: those in `keep`, the prediction, and the probabilities.

        `dataset` is as for `predict`. A frame gives a frame with the same index, and all else a dict of arrays.
        """
        outputs, kept = self._outputs(dataset, [keep] if isinstance(keep, str) else keep, max_new_tokens)
        columns = beside(kept, self._predictor.columns(outputs))
        return frame_like(dataset, columns) if is_frame(dataset) else columns

    def batch_prediction(
        self, dataset: Fetched, keep: Sequence[str], group: Group, max_new_tokens: int | None = None
    ) -> AbstractContextManager[BatchPrediction]:
        """What a prediction job works with."""
        self.check_takes_rows()
        return closing(BatchPrediction(self._predictor, dataset, keep, group, max_new_tokens))

    def inputs(self, dataset: Any) -> Any:
        """Rows as the exported model takes them. `dataset` is a path or, for a table, as for `predict`.

        That is one array, or the tokenizer's arrays by name for a pretrained model of text.
        """
        with self._open(dataset, encode=False) as (source, _):
            tensors = self.graph_inputs(Rows.of(source).chunk(0, len(source)))
        arrays = {name: each.numpy() for name, each in tensors.items()}
        return arrays.get("input", arrays)

    def graph_inputs(self, batch: Batch | None = None) -> dict[str, Tensor]:
        """The ONNX graph's inputs by name, for a batch that is not encoded, or else for two made-up rows."""
        return self._predictor.graph_inputs(batch)

    def save_pretrained(
        self, folder: PathLike, *, adapter_only: bool = False, dtype: str | None = None, force: bool = False
    ) -> None:
        """Write a folder for transformers' `from_pretrained`, with any LoRA merged; or else the adapter, for peft.

        `dtype` is bf16, fp16 or fp32. By default it is the base's, or fp32 for an adapter or a regression.

        Without `force`, it replaces only files that Paceline wrote and that are unchanged, or else writes nothing.
        """
        folder = Path(folder)
        weights = [each for each in folder.glob("model*") if is_weights(each.name)]
        if self.data.base:
            _check_folder(folder, weights, self.data.base.folder, CONFIG if adapter_only else "adapter_config.json")
        with staged(folder, force, outdated=weights) as draft:  # old weights in other shards could be the ones loaded
            self.write_pretrained(draft, adapter_only, dtype and str(dtype))

    def write_pretrained(self, empty: Path, adapter_only: bool = False, dtype: str | None = None) -> None:
        """The files of `save_pretrained`, straight into an empty folder."""
        exact = self if self._predictor.seat == Seat() else self._load_on_cpu(unread=True)
        exact._predictor.save_pretrained(empty, adapter_only, dtype)
        if self.manifest.lineage:
            (empty / LINEAGE).write_bytes(self.manifest.lineage.as_file())

    def forward(self, batch: Batch) -> Tensor:
        """For an encoded batch: probabilities, numbers in the user's units, or the trainer's own outputs."""
        return self._predictor.forward(batch)

    def decisions(self, probabilities: Tensor) -> Tensor:
        """Each row's position among `classes`, or a 0 or a 1 for each label."""
        return self._predictor.decisions(probabilities)

    def _outputs(
        self, rows: Any, keep: Sequence[str] = (), max_new_tokens: int | None = None
    ) -> tuple[NumpyArray, dict[str, Any]]:
        with self._open(rows, encode=True, keep=keep) as (source, kept):
            source.to(self.device)
            return self._predictor.outputs(source, range(len(source)), max_new_tokens), kept

    def _open(
        self, rows: Any, encode: bool, keep: Sequence[str] = ()
    ) -> AbstractContextManager[tuple[Source, dict[str, Any]]]:
        self.check_takes_rows()
        return self._predictor.open(rows, encode, keep)


def export_checkpoint(sources: Mapping[str, Path], folder: Path) -> None:
    """`sources` are as `sources_of` names them. No code of the job's runs, and nothing is unpickled."""
    below = {name.removeprefix(f"{LINK}/"): path for name, path in sources.items() if name.startswith(f"{LINK}/")}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint = Path(scratch, "checkpoint")
        for name in (each for each in sources if not each.startswith(f"{LINK}/")):
            (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
            (checkpoint / name).symlink_to(sources[name].absolute())
        Model(checkpoint, base=Location(LINK, Path(scratch), below), unread=True).write_pretrained(folder)


def exported(base: Location) -> Location:
    """The base as transformers reads it. One that is another job's checkpoint is exported, once for each cache."""
    if not is_checkpoint(base.files):
        return base
    try:
        folder = base.decoded(["export", sorted(map(str, base.files.values()))], partial(export_checkpoint, base.files))
    except CheckpointError as error:
        raise PretrainedError(f"{base.name} cannot be exported: {error}") from None
    return replace(base, files={path.name: path for path in folder.rglob("*") if path.is_file()}, made_from=base.files)


def _check_folder(folder: Path, weights: list[Path], base: Path, other_format: str) -> None:
    if folder.is_file() or (folder / MANIFEST).exists() or (folder / other_format).exists():
        raise CheckpointError(f"{folder} is a file, a checkpoint, or a model in another format; give a new folder")
    if any((base / each.name).exists() and each.samefile(base / each.name) for each in weights):
        raise CheckpointError(f"{folder} holds the base model, which the checkpoint needs; give a new folder")


def load(
    folder: PathLike,
    *,
    trust_code: bool = False,
    base: PathLike | GivenBase | None = None,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
) -> Model:
    """Load a checkpoint's folder or its tar, after checking the weights against their SHA-256.

    The folder may also be a causal language model's, as transformers' `save_pretrained` writes it.

    One from a job with own code runs that code, and so needs `trust_code`. `base` is the folder of a pretrained model's
    frozen weights, or its files by name, if they are not where `paceline download` has put them.

    By default it predicts on a GPU that has room for it, where a large pretrained model does so in bf16.
    """
    base = Path(base) if isinstance(base, str | os.PathLike) else base
    return Model(Path(folder), trust_code, base, device, precision)
