"""Writes a fine-tuned model as transformers or peft would have, so that it loads with no Paceline."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from paceline.formats.bases import CONFIG, is_weights
from paceline.formats.checkpoint import MANIFEST, CheckpointError
from paceline.spec import JobSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.families.thresholds import THRESHOLD, threshold_of
from paceline_trainers.pretrained.networks import Tuning
from paceline_trainers.pretrained.reading import quietly

ADAPTER_CONFIG = "adapter_config.json"
LABELS = "labels.json"


def save(tuning: Tuning, reader: Any, spec: JobSpec, data: Description, folder: Path, adapter_only: bool) -> None:
    """`reader` is the tokenizer or the image processor."""
    base, network = data.base, spec.base_model()
    assert base
    assert network
    if adapter_only and not tuning.adapted:
        raise CheckpointError("only a job with trainer.network.lora has an adapter; use the format huggingface")
    _check_folder(folder, base.folder, CONFIG if adapter_only else ADAPTER_CONFIG)
    whole = copy.deepcopy(tuning.adapted or tuning.model)
    model = whole.get_base_model() if tuning.adapted else whole
    if data.target and data.target.task == "regression":
        _give_units(model, base.head, data.target.mean, data.target.std)
    if (threshold := threshold_of(model)) is not None:
        delattr(model, THRESHOLD)
        setattr(model.config, THRESHOLD, threshold.tolist())
    with quietly(), warnings.catch_warnings(action="ignore"):
        if adapter_only:
            config = whole.active_peft_config
            model.name_or_path = model.config.name_or_path = base.name if network.is_uploaded else network.repository
            config.base_model_name_or_path, config.revision = model.name_or_path, network.revision
            whole.save_pretrained(folder, save_embedding_layers=False)
            if data.target:  # a config.json here would make transformers take the folder for a whole model
                (folder / LABELS).write_text(
                    json.dumps(list(model.config.id2label.values()), ensure_ascii=False), "utf-8"
                )
        else:
            (whole.merge_and_unload() if tuning.adapted else whole).save_pretrained(folder)
        reader.save_pretrained(folder)


def _check_folder(folder: Path, base: Path, other_format: str) -> None:
    if folder.is_file() or (folder / MANIFEST).exists() or (folder / other_format).exists():
        raise CheckpointError(f"{folder} is a file, a checkpoint, or a model in another format; give a new folder")
    for weights in (each for each in base.iterdir() if is_weights(each.name)):
        if (folder / weights.name).exists() and weights.samefile(folder / weights.name):
            raise CheckpointError(f"{folder} holds the base model, which the checkpoint needs; give a new folder")


@torch.no_grad()
def _give_units(model: Any, head: list[str], mean: list[float], std: list[float]) -> None:
    """Undo the scaling of the targets in the head's last layer. With LoRA, that is the last of the head's copies."""
    layers = model.get_submodule(head[-1]).modules()
    *_, last = (each for each in layers if isinstance(each, torch.nn.Linear) and each.weight.requires_grad)
    last.weight.mul_(torch.tensor(std)[:, None])
    if last.bias is not None:
        last.bias.mul_(torch.tensor(std)).add_(torch.tensor(mean))
