"""Turns a trained trainer's outputs into predictions. A family overrides what differs for it."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from paceline.formats.checkpoint import CheckpointError
from paceline.names import SearchKind
from paceline.spec import JobSpec
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.inference import Fetched, Preprocessor, open_rows, rows_in_memory
from paceline_trainers.engine import Batch, Source, Trainer
from paceline_trainers.families.generative.sampling import Sampler
from paceline_trainers.families.routing.solver import Solver
from paceline_trainers.families.scorer import RowScorer
from paceline_trainers.families.seats import Seat
from paceline_trainers.families.supervised.thresholds import decide

TABULAR_CHUNK = 512
"""A small table trains in batches that would be slow for predicting a large one."""


def beside(kept: dict[str, Any], columns: dict[str, NumpyArray]) -> dict[str, Any]:
    """The input's columns, and then the model's. Yesterday's predictions may be today's input."""
    return {f"input_{name}" if name in columns else name: each for name, each in kept.items()} | columns


class Predictor:
    needs_state: ClassVar[bool] = False
    """Whether it predicts with the trainer's `state`, which is then loaded with the weights."""
    buffers: ClassVar[tuple[str, ...]] = ()
    """The entries of that `state` that prediction uses, and that need no loading."""
    squeezes: ClassVar[bool] = True
    """Whether outputs of shape (rows, 1) are given as (rows,)."""
    preprocessor: Preprocessor | None = None
    seat = Seat()

    def __init__(self, trainer: Trainer, spec: JobSpec, data: Description) -> None:
        self.trainer, self.spec, self.data = trainer, spec, data
        self.target = None if spec.trainer.unsupervised else data.target
        state = [each for name, each in trainer.state.items() if self.needs_state or name in self.buffers]
        modules = [*(part.module for part in trainer.parts.values()), *state]
        self.modules = nn.ModuleList(each for each in modules if isinstance(each, nn.Module)).eval()

    def move_to(self, seat: Seat) -> None:
        self.seat = seat
        seat.take(self.modules, is_pretrained=bool(self.data.base))

    def open(
        self, rows: Any, encode: bool, keep: Sequence[str]
    ) -> AbstractContextManager[tuple[Source, dict[str, Any]]]:
        """The rows of a path or of something in memory, and the columns in `keep`."""
        if isinstance(rows := os.fspath(rows) if isinstance(rows, os.PathLike) else rows, str | Fetched):
            return open_rows(rows, self.spec.data, self.data.inputs, encode, keep, self.preprocessor)
        return rows_in_memory(rows, self.spec.data, self.data.inputs, encode, keep, self.preprocessor)

    def graph_inputs(self, batch: Batch | None = None) -> dict[str, Tensor]:
        """A batch that is not encoded, or else two made-up rows, as the ONNX graph takes them."""
        if not self.data.shape:
            raise CheckpointError("only a model whose batches have one tensor called `inputs` can be exported")
        example = self.data.inputs.example()
        return {"input": example if batch is None else batch.inputs.to(example.dtype)}

    def complete(self, source: Source, indices: Tensor, max_new_tokens: int) -> NumpyArray:
        raise CheckpointError(f"only a language model writes tokens, and this is {self.spec.kind}")

    def save_pretrained(self, folder: Path, adapter_only: bool, dtype: str | None) -> None:
        raise CheckpointError("only a model that began as a pretrained one has a format of transformers; use onnx")

    def forward(self, batch: Batch) -> Tensor:
        outputs, target = self._unfinished(batch), self.target
        return target.finish(outputs) if target else outputs.float() if outputs.is_floating_point() else outputs

    def _unfinished(self, batch: Batch) -> Tensor:
        outputs, target = self.trainer.predict(batch), self.target
        if target and (shape := tuple(outputs.shape[1:])) != (target.outputs,):
            raise CheckpointError(f"predict gives rows of shape {shape}, for {target.outputs} outputs")
        return outputs

    def logits(self, source: Source, indices: Tensor) -> Tensor:
        """A block's outputs before its target has made probabilities of them, or numbers in the user's units."""
        return self._unfinished(source.fetch(indices))

    def scorer(self, max_new_tokens: int | None) -> RowScorer | None:
        """For a prediction job, if rows can have a right answer."""
        return None

    @property
    def block_rows(self) -> int:
        """Rows go through in blocks of so many, here as in a prediction job, which so gives the same values."""
        return max(self.spec.rows_a_chunk, TABULAR_CHUNK if self.data.tabular else 1)

    @torch.no_grad()
    def outputs(self, source: Source, rows: range, max_new_tokens: int | None = None) -> NumpyArray:
        """`forward` for each of these rows, in the seat's precision, whatever training used."""
        run = self.block if max_new_tokens is None else partial(self.complete, max_new_tokens=max_new_tokens)
        with self.seat.computing():
            return np.concatenate(
                [run(source, each) for each in torch.arange(rows.start, rows.stop).split(self.block_rows)]
            )

    def block(self, source: Source, indices: Tensor) -> NumpyArray:
        return self.forward(source.fetch(indices)).cpu().numpy()

    @property
    def threshold(self) -> Tensor | None:
        """The probability from which the rarer of two classes, or each label, is predicted."""
        return None

    def decisions(self, outputs: Tensor) -> Tensor:
        """From probabilities, each row's class number, or a 0 or a 1 for each label."""
        assert self.target
        return decide(self.target, outputs, None if self.threshold is None else self.threshold.to(outputs.device))

    def predictions(self, outputs: NumpyArray) -> NumpyArray:
        if self.target and self.target.classes:
            decided = self.decisions(torch.from_numpy(outputs)).numpy()
            return decided if self.target.task == "multilabel" else np.asarray(np.array(self.target.classes)[decided])
        return outputs[:, 0] if self.squeezes and outputs.shape[1:] == (1,) else outputs

    def columns(self, outputs: NumpyArray) -> dict[str, NumpyArray]:
        """The predictions and each class's probability, by the names that `paceline predict` gives them."""
        predictions, target = self.predictions(outputs), self.target
        classes = target.classes if target else []
        if target and target.separator:
            labels = np.array(classes, str)
            predictions = np.array([target.separator.join(labels[row > 0]) for row in predictions])
        flat = predictions.reshape(len(outputs), -1).T
        names = classes or (target and target.names) or range(len(flat))
        several = {f"prediction_{name}": each for name, each in zip(names, flat, strict=False)}
        columns = {"prediction": predictions} if predictions.ndim == 1 else several
        return columns | {f"probability_{label}": outputs[:, index] for index, label in enumerate(classes)}

    def check_takes_rows(self) -> None:
        """Raise CheckpointError if the model cannot predict for rows."""

    def sampler(self) -> Sampler:
        raise CheckpointError(f"a {self.spec.kind} model cannot draw samples; a generative one, such as a vae, can")

    def solver(self, search: SearchKind | None, samples: int | None, seed: int) -> Solver:
        raise CheckpointError(f"only a routing model searches for routes, and this is {self.spec.kind}")
