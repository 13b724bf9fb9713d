"""Builds a base model for a task, and decides which of its weights train: all, the head's, or those of LoRA."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.formats.checkpoint import WEIGHTS, CheckpointError
from paceline.formats.pretrained import INDEX, is_model
from paceline.spec.training.pretrained import PretrainedSpec
from paceline_trainers.data.description import some
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.engine import Part
from paceline_trainers.engine.deferred import DEFERRING, Deferred, Span, materialize
from paceline_trainers.engine.tensor_files import read_tensors
from paceline_trainers.pretrained.lora import add_lora, holds_experts, merge_lora
from paceline_trainers.pretrained.reading import LOCAL_AND_SAFE, explained, refusal


def outline(base: PretrainedBase, auto: Any, config: Any) -> Any:
    """The model with no weights, which takes no time and no memory. `auto` is a class such as AutoModelForCausalLM."""
    with explained(base, "a config"), torch.device("meta"):
        return auto.from_config(config, trust_remote_code=False)


def head_of(model: Any) -> list[str]:
    """The modules that a classifier adds to its base model, after the pooler if it is one of text."""
    added = [name for name, each in model.named_children() if each is not model.base_model and _has_weights(each)]
    pooler = getattr(model.base_model, "pooler", None)
    # Many checkpoints lack the pooler, and in others it was never trained.
    has_pooler = model.main_input_name == "input_ids" and pooler is not None and _has_weights(pooler)
    return [f"{model.base_model_prefix}.pooler"] * has_pooler + added


def last_layer(model: Any, head: list[str]) -> nn.Linear | None:
    layers = [each for name in head for each in model.get_submodule(name).modules() if isinstance(each, nn.Linear)]
    return layers[-1] if layers else None


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def load_model(base: PretrainedBase, auto: Any, config: Any) -> Any:
    """Weights that train are in fp32. With `base.half`, frozen ones are in bf16.

    Weights are deferred within `deferring`, or if a checkpoint is about to replace them all. The head's never are.
    """
    head = tuple(f"{name}." for name in base.head)
    has_weights = is_model([each.name for each in base.folder.iterdir()])  # or else a checkpoint has all of them
    with explained(base, "weights"):
        weights = None
        if DEFERRING.get() or not has_weights:
            outlined = outline(base, auto, copy.deepcopy(config))
            auto, config = type(outlined), outlined.config  # an Auto class takes only a folder
            weights = _deferred_weights(base.folder) if has_weights else _blanks(outlined, head)
        model, found = auto.from_pretrained(
            base.folder if weights is None else None,
            config=config,
            state_dict=weights,
            dtype=torch.bfloat16 if base.half and base.needed else torch.float32,
            use_safetensors=True,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **LOCAL_AND_SAFE,
        )
    unfilled = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if random := sorted(key for key in unfilled if not key.startswith(head) and "num_batches_tracked" not in key):
        raise refusal(base, f"lacks weights that {type(model).__name__} needs, or has other shapes: {some(random)}")
    if not has_weights:
        model._weight_conversions = None  # as none was needed, an export would keep transformers' inner names
        return model
    materialize(model.buffers())
    for name in base.head:
        materialize(model.get_submodule(name).parameters())
        model.get_submodule(name).float()
    return model


def _deferred_weights(folder: Path) -> dict[str, Tensor]:
    index = folder / INDEX
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else [WEIGHTS]
    return {key: each for name in names for key, each in read_tensors(folder / name).items()}


def _blanks(outlined: Any, head: tuple[str, ...]) -> dict[str, Tensor]:
    def unfilled(_: Span) -> Tensor:
        raise CheckpointError("the checkpoint lacks some of its model's weights")

    untied = dict([*outlined.named_parameters(), *outlined.named_buffers()]).keys() & outlined.state_dict().keys()
    return {
        key: Deferred(outlined.get_parameter_or_buffer(key), unfilled) for key in untied if not key.startswith(head)
    }


def router_weight(model: Any) -> float:
    """Of the loss that balances a mixture's experts. DeepSeek's have none, and nor have Granite's dense models."""
    weight = getattr(model, "router_aux_loss_coef", None) or getattr(model, "aux_loss_coef", None)
    return float(weight) if weight and any(map(holds_experts, model.modules())) else 0.0


class Tuning:
    """A model as it is trained. Its weights keep the names that transformers gives them."""

    def __init__(self, model: Any, spec: PretrainedSpec, base: PretrainedBase, task_type: str | None) -> None:
        self.model = model
        self.adapted: Any = None
        """With LoRA, the PeftModel around `model`."""
        if spec.frozen:
            model.requires_grad_(False)
            for name in base.head:
                model.get_submodule(name).requires_grad_(True)
        elif spec.lora:
            self.adapted = add_lora(model, spec.lora, base, task_type)
        if spec.gradient_checkpointing and not spec.frozen:
            if not model.supports_gradient_checkpointing:
                raise refusal(base, "does not support trainer.network.gradient_checkpointing")
            model.activation_checkpointing_enable({"use_reentrant": False})
        # Batch statistics would make a row's loss depend on its chunk. A frozen model needs no dropout either.
        norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        self._in_eval_mode = [*norms, *([model.base_model] if spec.frozen else [])]
        embeddings = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
        self._embeddings = embeddings if isinstance(embeddings, nn.Embedding) else None
        # Tied weights are listed once. The buffers of a frozen model never change.
        kept = {name for name, each in model.named_parameters() if each.requires_grad}
        kept |= set() if spec.keeps_base else {name for name, _ in model.named_buffers()}
        self.part = Part(model, omitted=frozenset(model.state_dict()) - kept)

    def merge(self) -> None:
        """Once the weights are final. Prediction is then faster, and rounds as the exported model does."""
        if self.adapted:
            merge_lora(self.adapted)

    def begin_step(self, device: torch.device, packed: bool = False) -> None:
        for module in self._in_eval_mode:
            if module.training:
                module.eval()
        if self._embeddings is not None:
            # On a CPU, filling a dense gradient of the whole vocabulary takes as long as the rest of a short chunk.
            # Packed chunks are long, and a sparse gradient would cost them one more copy of all gradients.
            self._embeddings.sparse = device.type == "cpu" and not packed
        if device.type == "cuda" and self._embeddings is not None:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and texts have many
