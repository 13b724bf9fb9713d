"""The estimate counts what transformers builds, and what autograd keeps."""

import json

import peft
import pytest
import torch
import transformers

from paceline.formats.architecture import Architecture
from paceline.spec.training.estimate import ALLOCATOR, estimate
from tests.core.spec.test_memory_estimate import LORA, use_of
from tests.trainers.pretrained.configs import CONFIGS, llama

LANGUAGE_MODELS = "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 phi3 gpt2 gpt_neox gpt_oss opt falcon olmo2"


def architecture(config):
    return Architecture.of(json.loads(config.to_json_string()))


@pytest.mark.parametrize("kind", [*LANGUAGE_MODELS.split(), "bert", "distilbert", "modernbert", "vit", "dinov2"])
def test_the_parameters_are_those_that_transformers_builds(kind):
    config, writes = transformers.AutoConfig.for_model(kind), kind in LANGUAGE_MODELS.split()
    with torch.device("meta"):
        model = (transformers.AutoModelForCausalLM if writes else transformers.AutoModel).from_config(config)
    assert architecture(config).parameters(writes) == pytest.approx(model.num_parameters(), rel=0.025)


@pytest.mark.parametrize(
    ("sizes", "changes"),
    [
        (llama(64, 24, 4, 2, 224, 32, True), {"precision": "fp32"}),
        (llama(64, 24, 4, 2, 224, 32, True), {"precision": "bf16"}),
        (llama(64, 24, 4, 2, 224, 32, True), {"precision": "bf16"} | LORA),
        (CONFIGS["GPT-2"] | {"n_embd": 64, "n_layer": 24, "n_head": 4, "vocab_size": 32}, {"precision": "fp32"}),
    ],
)
def test_the_activations_are_those_that_autograd_keeps(sizes, changes):
    config, is_half = transformers.AutoConfig.for_model(**sizes), changes["precision"] == "bf16"
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if LORA.items() <= changes.items():
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(target_modules="all-linear"))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None), torch.autocast("cpu", enabled=is_half):
        model(input_ids=torch.zeros(2, 64, dtype=torch.long), use_cache=False)
    weights = {each.data_ptr() for each in model.parameters()}
    saved = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    use = use_of(changes | {"batch_size": 2, "chunk_size": 2, "data.max_tokens": 64})
    assert estimate(use, architecture(config), "cpu").activations / ALLOCATOR["cpu"] == pytest.approx(saved, rel=0.15)
