"""Models that are not a plain Llama: Phi, Mamba, mixtures of experts, and those with only a SentencePiece file."""

import io
import json
import shutil

import peft
import pytest
import sentencepiece
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline_trainers import export, load
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.pretrained.tiny import SIZES, TEMPLATE, byte_tokenizer, chats, lines, sentences, spec_of, tune
from tests.trainers.ranks import assert_same_training, first_rank

HEADS = SIZES | {"num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
CONFIGS = {
    "phi3": HEADS | {"pad_token_id": 1},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "granitemoehybrid": HEADS | {"num_local_experts": 0, "layer_types": ["attention"] * 2, "mamba_n_heads": 2},
    "mixtral": HEADS | EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": HEADS | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}


def saved(kind, folder):
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(adds_start=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer) + 8, "bos_token_id": 0, "eos_token_id": 1}
    AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind], **ids)).save_pretrained(
        folder
    )
    return folder


def job(model, folder, lora, rows=None, **more):
    rows = rows or chats(folder / "rows.jsonl", 8)
    more = {"batch_size": 4, "optimizer": {"lr": 0.01}, "schedule": "constant"} | more
    return spec_of("language_model", model, rows, {"lora": lora}, {"validation_fraction": 0}, **more)


def assert_exports_agree(found, model, folder):
    """Merged, and as an adapter on the untouched base, transformers gives the logits of the model that was trained."""
    ids, ours = torch.arange(6, 18)[None], load(found.latest)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    untuned, logits = base(ids).logits, ours.trainer.model(ids).logits
    assert (logits - untuned).abs().max() > 0.01
    export(ours, folder / "merged", "huggingface", dtype="fp32")
    export(ours, folder / "adapter", "peft")
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    for theirs in (merged, peft.PeftModel.from_pretrained(base, folder / "adapter")):
        assert (theirs(ids).logits - logits).abs().max() < 1e-4


def trained_layers(found):
    """Those whose adapter has moved from the zeros that it begins with."""
    zeros = {key: each for key, each in found.weights.items() if ".lora_B" in key or ".lora_embedding_A" in key}
    assert all(each.any() for each in zeros.values())
    return {key.partition(".lora_")[0].removesuffix(".base_layer").rpartition(".")[2] for key in zeros}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "modules"), [("llama", ["q_proj", "embed_tokens", "lm_head"]), ("gpt2", ["lm_head", "c_attn"])]
)
def test_lora_trains_embeddings_that_are_tied(kind, modules, tiny, tmp_path):
    rows = lines(tmp_path / "rows.jsonl", ({"text": text} for text, _ in sentences(8)))
    found = tune(job(tiny(kind), tmp_path, {"modules": modules}, rows), tmp_path)
    assert trained_layers(found) == set(modules)
    assert_exports_agree(found, tiny(kind), tmp_path)


def test_lora_on_mamba_takes_the_layers_that_its_mixer_calls(tmp_path):
    model = saved("mamba", tmp_path / "mamba")
    found = tune(job(model, tmp_path, True), tmp_path)
    assert trained_layers(found) == {"in_proj", "x_proj"}
    assert_exports_agree(found, model, tmp_path)
    with pytest.raises(TrainingError, match='uses the weights of "dt_proj" directly'):
        tune(job(model, tmp_path, {"modules": ["in_proj", "dt_proj"]}), tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_lora_trains_the_experts_of_a_mixture(kind, tmp_path):
    model = saved(kind, tmp_path / kind)
    found = tune(job(model, tmp_path, True), tmp_path)
    assert {"q_proj", "experts"} <= trained_layers(found)
    assert_exports_agree(found, model, tmp_path)
    before, after = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (model, tmp_path / "merged"))
    stacks = [key for key, each in before.items() if each.ndim == 3]
    assert [torch.equal(before[key], after[key]) for key in stacks] == [False] * 4
    with pytest.raises(TrainingError, match=r"lora\.dropout: the adapters of the experts"):
        tune(job(model, tmp_path, {"dropout": 0.1}), tmp_path)


def test_a_mixture_takes_the_step_of_a_plain_loop_with_the_router_loss_of_transformers(tmp_path):
    folder, texts = saved("mixtral", tmp_path / "mixtral"), [text for text, _ in sentences(4)]
    rows = lines(tmp_path / "rows.jsonl", ({"text": text} for text in texts))
    sgd = {"optimizer": {"name": "SGD", "lr": 0.1}, "clip_norm": None, "chunk_size": 4}
    found = tune(job(folder, tmp_path, None, rows, **sgd), tmp_path)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([f"{text}</s>" for text in texts], padding=True, padding_side="right", return_tensors="pt")
    mask = batch.attention_mask[:, 1:].bool()
    output = model(batch.input_ids[:, :-1], attention_mask=mask, output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits[mask], batch.input_ids[:, 1:][mask]) + 0.5 * output.aux_loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert found.epochs[0]["train/router_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert largest_difference(found.weights, {f"model.{k}": v.detach() for k, v in model.named_parameters()}) < 1e-5


def test_a_dense_model_of_a_family_of_mixtures_has_no_router_loss(tmp_path):
    (epoch,) = tune(job(saved("granitemoehybrid", tmp_path / "dense"), tmp_path, True), tmp_path).epochs
    assert "train/loss" in epoch
    assert "train/router_loss" not in epoch


def tune_on(group, spec, folder, resume=None):
    return tune(spec, folder, group, resume)


def test_a_mixture_has_the_same_bits_when_it_resumes_on_three_ranks(tmp_path):
    spec = job(saved("mixtral", tmp_path / "mixtral"), tmp_path, True, chunk_size=2, epochs=2)
    paused = tune(spec, tmp_path, stop_at=1)
    assert_same_training(first_rank(3, tune_on, spec, tmp_path, paused.latest, forked=True), tune(spec, tmp_path))


def test_a_model_that_names_code_which_transformers_has_itself_trains_without_that_code(tmp_path):
    model = saved("phi3", tmp_path / "phi")
    auto_map = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
        "AutoTokenizer": "someone/gpt-4o",
    }
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"auto_map": auto_map})
    )
    for name in ("configuration_phi3.py", "modeling_phi3.py"):
        (model / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_exports_agree(tune(job(model, tmp_path, True), tmp_path), model, tmp_path)
    assert "auto_map" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer"}], ids=["bare", "with settings"])
def test_a_sentencepiece_file_alone_gives_the_tokens_that_sentencepiece_does(settings, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    texts, written = [text for text, _ in sentences(100)], io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 60, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=written, **options)
    (model / "tokenizer.model").write_bytes(written.getvalue())
    if settings:
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = lines(tmp_path / "rows.jsonl", ({"text": text} for text in texts[:4]))
    export(load(tune(job(model, tmp_path, True, rows), tmp_path).latest), tmp_path / "out", "huggingface")
    ours = AutoTokenizer.from_pretrained(tmp_path / "out")(texts, add_special_tokens=False).input_ids
    assert ours == sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode(texts)
