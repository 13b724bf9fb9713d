"""Writes a fine-tuned model as transformers or peft would have, so that it loads with no Paceline."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from paceline.formats.checkpoint import CheckpointError
from paceline.spec import JobSpec
from paceline_trainers.data.description import Description
from paceline_trainers.data.targets import Target
from paceline_trainers.families.supervised.thresholds import THRESHOLD, threshold_of
from paceline_trainers.pretrained.networks import Tuning
from paceline_trainers.pretrained.reading import quietly

LABELS = "labels.json"


def save(tuning: Tuning, reader: Any, spec: JobSpec, data: Description, folder: Path, adapter_only: bool) -> None:
    """`reader` is the tokenizer or the image processor."""
    base, network = data.base, spec.base_model()
    assert base
    assert network
    if adapter_only and not tuning.adapted:
        raise CheckpointError("only a job with trainer.network.lora has an adapter; use the format huggingface")
    whole = copy.deepcopy(tuning.adapted or tuning.model)
    model = whole.get_base_model() if tuning.adapted else whole
    if data.target and data.target.task == "regression":
        _give_units(model, base.head, data.target.mean, data.target.std)
    if (threshold := threshold_of(model)) is not None:
        delattr(model, THRESHOLD)
        assert data.target
        _move_threshold(model, base.head, data.target, threshold)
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


@torch.no_grad()
def _give_units(model: Any, head: list[str], mean: list[float], std: list[float]) -> None:
    """Undo the scaling of the targets in the head's last layer."""
    last = _last_trained(model, head)
    last.weight.mul_(torch.tensor(std)[:, None])
    if last.bias is not None:
        last.bias.mul_(torch.tensor(std)).add_(torch.tensor(mean))


@torch.no_grad()
def _move_threshold(model: Any, head: list[str], target: Target, threshold: torch.Tensor) -> None:
    """transformers decides at one half, so the head's bias moves that point to where the threshold was."""
    if (shift := threshold.double().logit(eps=1e-12).float()).any():
        if (bias := _last_trained(model, head).bias) is None:
            raise CheckpointError(
                f"transformers would ignore trainer.threshold and give other labels, as the head of a "
                f"{model.config.model_type} model has no bias to hold it. Use the format onnx, or train with "
                "trainer.balance_classes in its place"
            )
        (bias if target.task == "multilabel" else bias[target.positive : target.positive + 1]).sub_(shift)
    model.config.update({THRESHOLD: [0.5] * len(threshold), "threshold_in_bias": threshold.tolist()})


def _last_trained(model: Any, head: list[str]) -> torch.nn.Linear:
    """The head's last layer. With LoRA, that is the last of the head's copies."""
    layers = model.get_submodule(head[-1]).modules()
    *_, last = (each for each in layers if isinstance(each, torch.nn.Linear) and each.weight.requires_grad)
    return last
