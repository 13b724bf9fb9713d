"""A model as ONNX, with its scaling inside and any number of rows."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from paceline.formats.checkpoint import CheckpointError
from paceline_trainers.datasets.features import TableInputs
from paceline_trainers.engine import Batch
from paceline_trainers.models import Model, PathLike


class _Whole(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder = model.data.inputs.encoder()
        self.networks = model.modules
        self._forward = model.forward

    def forward(self, rows: Tensor) -> Tensor:
        return self._forward(Batch(inputs=self.encoder(rows)))


def export(model: Model, path: PathLike) -> None:
    """The graph takes `input`, which is what `model.inputs` gives. Its metadata lists the columns and the classes."""
    model.check_takes_rows()
    inputs, target = model.data.inputs, model.target
    if not model.data.shape:
        raise CheckpointError("only a model whose batches have one tensor called `inputs` can be exported")
    whole, example = _Whole(model).eval(), inputs.example()
    whole(example)  # any error of the model's own comes out here, and not wrapped in the exporter's
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                (example,),
                input_names=["input"],
                output_names=["probabilities" if target and target.classes else "prediction"],
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CheckpointError(f"torch cannot export this network: {error.__cause__ or error}") from error
    assert program
    if target and target.classes:
        program.model.metadata_props["classes"] = json.dumps(target.classes)
    if isinstance(inputs, TableInputs):
        columns = [each.model_dump(include={"name", "kind", "categories"}) for each in inputs.features]
        program.model.metadata_props["columns"] = json.dumps(columns)
    program.save(Path(path))
