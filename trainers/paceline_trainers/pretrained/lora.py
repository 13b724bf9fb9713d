"""Chooses the layers that get a LoRA adapter, and has peft add and merge them."""

import warnings
from collections.abc import Iterable
from typing import Any

import peft
from torch import nn
from transformers.pytorch_utils import Conv1D

from paceline.errors import unknown
from paceline.formats.rules import Since
from paceline.spec.training.pretrained import ALL_LINEAR, LoraSpec
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained.reading import explained

_FIELD = "trainer.network.lora"
_READ_BY_MAMBA = ("dt_proj", "out_proj")
"""Mamba's mixer hands the weights of these to its scan, which would pass an adapter by."""


def add_lora(model: Any, spec: LoraSpec, base: PretrainedBase, task_type: str | None) -> Any:
    """The PeftModel around `model`."""
    apart, modules = tuple(f"{name}." for name in base.head), dict(model.named_modules())
    layers = {
        name: each
        for name, each in modules.items()
        if isinstance(each, nn.Linear | Conv1D | nn.Conv2d | nn.Embedding) and not f"{name}.".startswith(apart)
    }
    stacks, bypassed = (_expert_stacks(modules), _bypassed(modules)) if base.rules >= Since.EXPERTS else ([], [])
    if spec.modules == [ALL_LINEAR]:
        output = model.get_output_embeddings()
        linear = [name for name, each in layers.items() if isinstance(each, nn.Linear | Conv1D) and each is not output]
        targets = [name for name in linear if name not in bypassed] + stacks
    else:
        targets = [name for wanted in spec.modules for name in _named(wanted, [*layers, *stacks], bypassed, base)]
    in_stacks, in_layers = ([name for name in targets if name in kind] for kind in (set(stacks), layers))
    if in_stacks and spec.dropout:
        raise TrainingError(
            "data",
            f"{_FIELD}.dropout: the adapters of the experts of {base.name} can have none. Leave it out; or name "
            f"only other layers in {_FIELD}.modules, such as [q_proj, v_proj]",
        )
    config = peft.LoraConfig(
        r=spec.rank,
        lora_alpha=spec.alpha,
        lora_dropout=spec.dropout,
        target_modules=in_layers,
        target_parameters=in_stacks or None,
        fan_in_fan_out=any(isinstance(layers[name], Conv1D) for name in in_layers),
        modules_to_save=base.head or None,
        task_type=task_type,
    )
    with explained(base, "layers for LoRA"), warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, config)


def _named(wanted: str, names: list[str], bypassed: list[str], base: PretrainedBase) -> list[str]:
    found = [name for name in names if f".{name.removesuffix('.weight')}".endswith(f".{wanted}")]
    if not found:
        fault = unknown("layer", wanted, _endings(name for name in names if name not in bypassed))
        raise TrainingError("data", f"{_FIELD}.modules: {base.name} has {fault}")
    if not (usable := [name for name in found if name not in bypassed]):
        fault = f'Mamba uses the weights of "{wanted}" directly, so an adapter there would do nothing; leave it out'
        raise TrainingError("data", f"{_FIELD}.modules: {fault}")
    return usable


def _endings(names: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)


def holds_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _expert_stacks(modules: dict[str, nn.Module]) -> list[str]:
    """A mixture holds each linear layer of all its experts as one weight: (experts, outputs, inputs)."""
    return [
        f"{path}.{name}"
        for path, module in modules.items()
        if holds_experts(module)
        for name, each in module.named_parameters(recurse=False)
        if each.ndim == 3
    ]


def _bypassed(modules: dict[str, nn.Module]) -> list[str]:
    mixers = [path for path, each in modules.items() if hasattr(each, "A_log") and hasattr(each, "ssm_state_size")]
    return [f"{path}.{name}" for path in mixers for name in _READ_BY_MAMBA]


def merge_lora(adapted: Any) -> None:
    """Embeddings that are tied get weights of their own first, if an adapter changes either of them."""
    model = adapted.get_base_model()
    if (output := model.get_output_embeddings()) is not None:
        wrapped = [model.get_input_embeddings(), output]
        first, last = bare = [getattr(each, "base_layer", each) for each in wrapped]
        if bare != wrapped and first.weight is last.weight:
            last.weight = nn.Parameter(first.weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings(action="ignore"):
        adapted.merge_adapter()
