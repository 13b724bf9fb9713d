"""A model as ONNX, with its scaling inside and any number of rows; or in the formats of Hugging Face."""

import json
import logging
import warnings
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.files.replacing import staged
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.engine import Batch
from paceline_trainers.inference.loading import Model, PathLike


class _Whole(nn.Module):
    def __init__(self, model: Model, names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.encoder = model.data.inputs.encoder() if names == ["input"] else None
        self.networks = model.modules
        self._forward, self._decisions = model.forward, model.decisions
        self.decides = bool(model.threshold is not None or (model.target and model.target.task == "multilabel"))
        """Whether the likeliest class is not the prediction, which is then an output of its own."""

    def forward(self, rows: list[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        batch = (
            Batch(inputs=self.encoder(*rows)) if self.encoder is not None else Batch(zip(self.names, rows, strict=True))
        )
        outputs = self._forward(batch)
        return (outputs, self._decisions(outputs)) if self.decides else outputs


def export(
    model: Model,
    path: PathLike,
    format: Literal["onnx", "huggingface", "peft"] = "onnx",
    *,
    dtype: str | None = None,
    force: bool = False,
) -> None:
    """An ONNX graph takes what `model.inputs` gives. Its metadata lists the columns, the classes and the lineage.

    The other formats are folders, for a model that began as a pretrained one, and `dtype` is their weights' type.
    Without `force`, it replaces only files that Paceline wrote and that are unchanged, or else writes nothing.
    """
    if format not in ("onnx", "huggingface", "peft"):
        raise CheckpointError(f'there is no format "{format}"; choose onnx, huggingface or peft')
    if format != "onnx":
        return model.save_pretrained(path, adapter_only=format == "peft", dtype=dtype, force=force)
    if dtype:
        raise CheckpointError("an ONNX graph is always in fp32; a dtype goes with the formats huggingface and peft")
    model.check_takes_rows()
    model = model.on_cpu()
    inputs = model.graph_inputs()
    whole, example = _Whole(model, list(inputs)).eval(), list(inputs.values())
    axes = {0: torch.export.Dim("rows")} if "input" in inputs else {0: "rows", 1: "tokens"}
    whole(example)  # any error of the model's own comes out here, and not wrapped in the exporter's
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                (example,),
                input_names=list(inputs),
                output_names=["probabilities", "prediction"][: 1 + whole.decides] if model.classes else ["prediction"],
                dynamic_shapes=([axes] * len(example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CheckpointError(f"torch cannot export this network: {error.__cause__ or error}") from error
    assert program
    program.model.metadata_props.update({name: json.dumps(value) for name, value in _metadata(model).items()})
    with staged(Path(path).parent, force) as draft:  # a large model's weights go into a second file
        program.save(draft / Path(path).name)


def _metadata(model: Model) -> dict[str, object]:
    inputs, target = model.data.inputs, model.target
    entries: dict[str, object] = {
        "classes": model.classes,
        "targets": target and target.names,
        "threshold": model.threshold,
        "lineage": (lineage := model.manifest.lineage) and lineage.model_dump(exclude_defaults=True),
    }
    if target and isinstance(model.threshold, float):
        entries["positive_class"] = target.classes[target.positive]
    if isinstance(inputs, TableInputs) and (base := model.data.base):
        entries |= {"text": inputs.columns, "tokenizer": base.name, "max_tokens": model.spec.data.max_tokens}
    elif isinstance(inputs, TableInputs):
        entries["columns"] = [
            each.model_dump(include={"name", "kind", "categories"})
            | each.model_dump(include={"notation", "width"}, exclude_defaults=True)
            for each in sorted(inputs.features, key=lambda each: each.kind == "text")
        ]
    return {name: value for name, value in entries.items() if value not in (None, [])}
