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
        self._forward, self._decisions = model.forward, model.decisions
        self.decides = bool(model.threshold is not None or (model.target and model.target.task == "multilabel"))
        """Whether the likeliest class is not the prediction, which is then an output of its own."""

    def forward(self, rows: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        outputs = self._forward(Batch(inputs=self.encoder(rows)))
        return (outputs, self._decisions(outputs)) if self.decides else outputs


def export(model: Model, path: PathLike) -> None:
    """The graph takes `input`, which is what `model.inputs` gives. Its metadata lists the columns and the classes."""
    model.check_takes_rows()
    if not model.data.shape:
        raise CheckpointError("only a model whose batches have one tensor called `inputs` can be exported")
    whole, example = _Whole(model).eval(), model.data.inputs.example()
    whole(example)  # any error of the model's own comes out here, and not wrapped in the exporter's
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                (example,),
                input_names=["input"],
                output_names=["probabilities", "prediction"][: 1 + whole.decides] if model.classes else ["prediction"],
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CheckpointError(f"torch cannot export this network: {error.__cause__ or error}") from error
    assert program
    program.model.metadata_props.update({name: json.dumps(value) for name, value in _metadata(model).items()})
    program.save(Path(path))


def _metadata(model: Model) -> dict[str, object]:
    inputs, target = model.data.inputs, model.target
    entries: dict[str, object] = {
        "classes": model.classes,
        "targets": target and target.names,
        "threshold": model.threshold,
    }
    if target and isinstance(model.threshold, float):
        entries["positive_class"] = target.classes[target.positive]
    if isinstance(inputs, TableInputs):
        entries["columns"] = [
            each.model_dump(include={"name", "kind", "categories"})
            | each.model_dump(include={"notation", "width"}, exclude_defaults=True)
            for each in sorted(inputs.features, key=lambda each: each.kind == "text")
        ]
    return {name: value for name, value in entries.items() if value not in (None, [])}
