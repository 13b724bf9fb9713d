"""For every causal language model in transformers: do packed documents get the losses that each has alone?

Each is built tiny, with random weights. The loss is taken in pieces, whether or not the model can be packed.
"""

import sys
import warnings
from collections import defaultdict
from contextlib import nullcontext
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from paceline_trainers.pretrained import loss
from paceline_trainers.pretrained.attention import end_to_end, keeps_documents_apart
from paceline_trainers.pretrained.reading import quietly

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 16, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "sliding_window": 4, "pad_token_id": 0}
SMALL |= {"vocab_size_per_layer_input": 99, "ffn_dim": 32, "word_embed_proj_dim": 64, "initializer_range": 0.2}
SMALL |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"), 16)
SMALL |= {"logits_scaling": 3.0, "logit_scale": 0.5, "final_logit_softcapping": 2.0}
SMALL |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8) | {"num_experts_per_tok": 2}
SMALL |= {"num_hidden_layers": 6, "n_group": 1, "topk_group": 1, "mamba_chunk_size": 8, "chunk_size": 8}
MOST_PARAMETERS, LENGTHS = 30e6, [9, 5, 5, 2]


def smaller(config):
    own = {name: value for name, value in SMALL.items() if name in config.to_dict() or name in config.attribute_map}
    own |= {"num_kv_shared_layers": 0} if "num_kv_shared_layers" in config.to_dict() else {}
    return own | {name: smaller(each) for name in config.sub_configs if (each := getattr(config, name))}


def tiny(kind):
    config = transformers.AutoConfig.for_model(kind, **smaller(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise MemoryError
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def outcome(kind):
    torch.manual_seed(0)
    documents = [torch.randint(3, 99, (length + 1,)) for length in LENGTHS]
    try:
        model = tiny(kind)
        alone = [model(input_ids=each[None, :-1], use_cache=False).logits[0].float() for each in documents]
        targets = torch.cat([each[1:] for each in documents])
        expected = torch.nn.functional.cross_entropy(torch.cat(alone), targets, reduction="none")
    except Exception as error:
        print(f"  {error!r:.150}")
        return "could not be built tiny"
    packs = keeps_documents_apart(model)
    try:
        ids = torch.cat([each[:-1] for each in documents[: None if packs else 1]])
        with end_to_end(model, ids, LENGTHS) if packs else nullcontext({"input_ids": ids[None]}) as inputs:
            found = loss.token_losses(model, torch.arange(len(ids)), targets[: len(ids)], inputs).each
    except Exception as error:
        return f"FAILED with {error!r:.150}"
    if not torch.allclose(found, expected[: len(found)], atol=2e-3):
        return f"FAILED by {(found - expected[: len(found)]).abs().max():.1g}, {packs=}"
    return "packed, with the same losses" if packs else "not packed, with the same losses"


outcomes = defaultdict(list)
with mock.patch.dict(loss.PIECE_LOGITS, cpu=400), quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad():
    # ProphetNet predicts several tokens at each place, and Paceline cannot train it.
    for name in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"prophetnet"}):
        outcomes[found := outcome(name)].append(name)
        print(f"{name}: {found}", flush=True)
for what, names in outcomes.items():
    print(len(names), what)
sys.exit(any(what.startswith("FAILED") for what in outcomes))
