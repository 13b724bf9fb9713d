"""Writes a fine-tuned model as transformers or peft would have, so that it loads with no Paceline."""

import copy
import json
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.pretrained import INDEX
from paceline.spec import JobSpec
from paceline_trainers.data.description import Description
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.targets import Target
from paceline_trainers.engine.deferred import Deferred, Span, materialize, read_rows
from paceline_trainers.engine.tensor_files import write_tensors
from paceline_trainers.families.supervised.thresholds import THRESHOLD, threshold_of
from paceline_trainers.pretrained.networks import Tuning
from paceline_trainers.pretrained.reading import quietly, read_config

LABELS = "labels.json"
MAX_FILE_BYTES = 2_000_000_000
"""Unless one tensor is larger."""
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}


def save(
    tuning: Tuning, reader: Any, spec: JobSpec, data: Description, folder: Path, adapter_only: bool, dtype: str | None
) -> None:
    """`reader` is the tokenizer or the image processor."""
    base, network = data.base, spec.base_model()
    assert base
    assert network
    if adapter_only and not tuning.adapted:
        raise CheckpointError("only a job with trainer.network.lora has an adapter; use the format huggingface")
    is_regression = bool(data.target and data.target.task == "regression")  # in bf16, the year 2005 would be 2008
    chosen = _dtype_named(dtype) if dtype else torch.float32 if adapter_only or is_regression else _dtype_of(base)
    whole = _deferred_copy(tuning.adapted or tuning.model)
    model = whole.get_base_model() if tuning.adapted else whole
    materialize(each for name in base.head for each in model.get_submodule(name).parameters())
    if data.target and data.target.task == "regression":
        _give_units(model, base.head, data.target.mean, data.target.std)
    if (threshold := threshold_of(model)) is not None:
        delattr(model, THRESHOLD)
        assert data.target
        _move_threshold(model, base.head, data.target, threshold)
    with quietly(), warnings.catch_warnings(action="ignore"):
        if adapter_only:
            config = whole.active_peft_config
            model.name_or_path = model.config.name_or_path = network.repository if network.is_on_hub else base.name
            config.base_model_name_or_path = model.name_or_path
            config.revision = network.revision if network.is_on_hub else None
            trained = {key: _cast(each, chosen) for key, each in whole.named_parameters() if each.requires_grad}
            state = whole.state_dict() | {key: read_rows(each) for key, each in trained.items()}
            whole.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
            if data.target:  # a config.json here would make transformers take the folder for a whole model
                (folder / LABELS).write_text(
                    json.dumps(list(model.config.id2label.values()), ensure_ascii=False), "utf-8"
                )
        else:
            _save_model(whole.merge_and_unload() if tuning.adapted else whole, folder, chosen)
        reader.save_pretrained(folder)


def _dtype_named(name: str) -> torch.dtype:
    if (dtype := _DTYPES.get(name.lower().removeprefix("torch."))) is None:
        raise CheckpointError(f'there is no dtype "{name}"; choose bf16, fp16 or fp32')
    return dtype


def _dtype_of(base: PretrainedBase) -> torch.dtype:
    """The one in which transformers loads it. Configs that name none are from when every model had fp32."""
    config = read_config(base)
    dtype = config.dtype or config.get_text_config().dtype
    return dtype if dtype in _DTYPES.values() else torch.float32


def _deferred_copy(model: nn.Module) -> Any:
    """It takes no memory, and changing it leaves the model as it is."""
    materialize(model.buffers())
    stand_ins = {id(each): nn.Parameter(Deferred.of(each), each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, stand_ins)


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    def read(rows: Span) -> Tensor:
        cast = (exact := source.recipe.read(rows)).to(dtype)
        if dtype is torch.float16 and not torch.equal(cast.isinf(), exact.isinf()):
            raise CheckpointError("some weights are too large for fp16; give the dtype bf16 or fp32")
        return cast

    source = Deferred.of(weight)
    return Deferred(torch.empty(weight.shape, dtype=dtype, device="meta"), read)


def _save_model(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """The files of `save_pretrained`, which would hold all of a file's tensors in memory."""
    with torch.device("meta"):  # this also writes the type into the config
        outlined = type(model)._from_config(model.config, dtype=dtype)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)

    # Some models keep some layers in fp32, whatever type they are loaded in.
    dtypes, exact = {key: each.dtype for key, each in outlined.state_dict().items()}, model._get_dtype_plan(dtype)
    untied = dict([*model.named_parameters(), *model.named_buffers()]).keys() - set(model._keys_to_ignore_on_save or ())
    weights = {
        key: _cast(each, torch.float32 if any(fnmatch(key, f"*{name}*") for name in exact) else dtypes[key])
        for key, each in model.state_dict().items()
        if key in untied
    }
    weights = revert_weight_conversion(model, weights)
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda each: each.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for name, keys in split.filename_to_tensors.items():
        write_tensors(folder / name, {key: weights[key] for key in keys})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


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
