"""Packed text, and the loss in pieces. What is expected comes from transformers alone, a document at a time."""

from collections import Counter
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.spec import SpecError
from paceline_trainers import pretrained_files
from paceline_trainers.data.text.packing import Documents, Packing, rows_for
from paceline_trainers.engine import Group, TrainingError
from paceline_trainers.engine.run import Run
from paceline_trainers.pretrained import loss
from paceline_trainers.pretrained.attention import end_to_end, keeps_documents_apart
from tests.harness.results import largest_difference
from tests.trainers.pretrained.test_architectures import saved
from tests.trainers.pretrained.tiny import SIZES, chats, lines, sentences, spec_of, texts, tune
from tests.trainers.ranks import assert_same_training, first_rank
from tests.trainers.sharding import assert_all_same, sharded_runs
from tests.trainers.streaming.shards import narrow, sharded

TEXTS = [text for text, _ in sentences(60)]
SMALL = SIZES | {"vocab_size": 101, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # its output layer has a bias
}
LENGTHS = [9, 5, 5, 1, 12]


@pytest.fixture(autouse=True)
def small_pieces():
    with mock.patch.dict(loss.PIECE_LOGITS, cpu=101 * 7, cuda=101 * 7):
        yield


def model_of(kind, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS.get(kind, {}) | more)
    return AutoModelForCausalLM.from_config(config).eval()


def both_ways(model, lengths=LENGTHS, half=False):
    """Each token's loss and the gradient: of each document alone, and of all end to end."""
    device, weights = model.device, [each for each in model.parameters() if each.requires_grad]
    documents = [torch.randint(3, 101, (length + 1,), device=device) for length in lengths]
    ids, targets = (torch.cat([each[part] for each in documents]) for part in (slice(-1), slice(1, None)))
    with torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False):
        logits = torch.cat([model(input_ids=each[None, :-1]).logits[0] for each in documents])
        alone = functional.cross_entropy(logits.float(), targets, reduction="none")
        with end_to_end(model, ids, lengths) as inputs:
            places = torch.arange(len(ids), device=device)
            packed = loss.token_losses(model, places, targets, inputs)
    return [
        (each.detach(), torch.cat([part.flatten() for part in torch.autograd.grad(3 * mean, weights)]))
        for each, mean in ((alone, alone.mean()), (packed.each, packed.mean))
    ]


def assert_near(alone, packed, share):
    for expected, found in zip(alone, packed, strict=True):
        assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("kind", MODELS)
def test_packed_documents_have_the_losses_and_the_gradient_of_each_alone(kind):
    model = model_of(kind)
    assert keeps_documents_apart(model)
    assert_near(*both_ways(model), 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("modules", [None, ["lm_head"], ["embed_tokens", "q_proj"]], ids=str)
@pytest.mark.parametrize(("half", "share"), [(False, 1e-5), (True, 0.02)], ids=["fp32", "bf16"])
def test_so_they_do_with_lora_on_either_end_of_tied_embeddings_and_in_bf16(modules, half, share):
    model = model_of("llama")
    if modules:
        model.to(torch.bfloat16 if half else torch.float32)
        peft.get_peft_model(model, peft.LoraConfig(target_modules=modules, init_lora_weights=False))
    assert_near(*both_ways(model, half=half), share)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "granite"])
@pytest.mark.parametrize(("half", "share"), [(False, 1e-4), (True, 0.04)], ids=["fp32", "bf16"])
def test_so_they_do_on_a_gpu_where_bf16_takes_one_flash_kernel_for_all(kind, half, share):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = both_ways(model_of(kind).cuda(), [300, 5, 5, 1, 140], half)
    assert_near(*found, share)
    calls = Counter(each.name for each in profile.events())
    # The documents alone may reach the same kernel, through torch's own choice.
    ours = calls["aten::_flash_attention_forward"] - calls["aten::_scaled_dot_product_flash_attention"]
    assert ours == (SIZES["num_hidden_layers"] if half and kind != "gemma2" else 0)


@pytest.mark.gpu
def test_packed_text_resumes_with_the_same_bits_on_a_gpu(tiny, tmp_path):
    """GPT-2 has dropout in its attention."""
    spec = job(tiny("gpt2"), tmp_path, batch_size=2, chunk_size=1, epochs=2, precision="bf16")
    whole, paused = (tune(spec, tmp_path, Group(torch.device("cuda", 0)), stop_at=each) for each in (None, 1))
    assert not paused.epochs
    assert_same_training(whole, tune(spec, tmp_path, Group(torch.device("cuda", 0)), paused.latest))
    assert whole.epochs[1]["val/loss"] < whole.epochs[0]["val/loss"]


def test_no_tensor_has_a_chunk_s_logits_or_all_its_pairs_of_tokens_and_no_logit_is_computed_twice():
    model, ids, made = model_of("gemma2"), torch.randint(101, (150,)), []
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.shape[1]))
    with torch.profiler.profile(record_shapes=True) as profile, end_to_end(model, ids, [25] * 6) as inputs:
        loss.token_losses(model, torch.arange(150), ids, inputs).mean.backward()
    shapes = {tuple(shape) for each in profile.events() for shape in each.input_shapes}
    assert (6, 2, 25, 25) in shapes
    assert not [shape for shape in shapes if shape.count(150) > 1 or {150, 101} <= set(shape)]
    assert (max(made), sum(made)) == (7, 150 + 1)  # one token shows what the model does to its logits


@pytest.mark.parametrize("kind", ["mamba", "jamba", "qwen3_next", "recurrent_gemma", "bloom", "roberta", "llama4_text"])
def test_a_model_whose_tokens_meet_in_other_ways_is_known_by_its_marks(kind):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4)
        assert not keeps_documents_apart(AutoModelForCausalLM.from_config(config))


@settings(max_examples=50)
@given(st.lists(st.integers(2, 50), min_size=1, max_size=60), st.integers(0, 8))
def test_no_row_is_empty_or_overflows(lengths, fewest):
    filled = np.bincount(rows_for(np.array(lengths), 50, fewest), lengths)
    assert 0 < filled.min() <= filled.max() <= 50
    assert len(filled) >= min(fewest, len(lengths))


@pytest.mark.parametrize(("median", "spread"), [(30, 0.5), (300, 1.0), (1200, 0.0)])
def test_rows_come_out_full_and_a_streamed_batch_seldom_overflows(median, spread):
    chance = np.random.default_rng(0)
    lengths = chance.lognormal(np.log(median), spread, 20_000).clip(2, 2048).astype(int)
    assert not spread or lengths.sum() / 2048 / (rows_for(lengths, 2048).max() + 1) > 0.98
    batches = chance.choice(lengths, (50, Packing(2048, 16).records_a_batch(lengths)))
    assert np.mean([rows_for(each, 2048, 16).max() >= 16 for each in batches]) < 0.3
    assert batches.sum(1).mean() > (0.85 if spread else 0.5) * 16 * 2048


def job(model, folder, rows=TEXTS, data=None, network=None, **more):
    path = sharded(folder, {"text": rows}, 9, "jsonl")
    return spec_of("language_model", model, path, network, {"max_tokens": 48} | (data or {}), **more)


def tune_on(group, spec, folder, resume=None, stop_at=None):
    with narrow(lanes=3):
        return tune(spec, folder, group, resume, stop_at)


def batches_of(spec, folder):
    batches, update = [], Run.update
    with mock.patch.object(Run, "update", lambda *given: batches.append(given[2]) or update(*given)):
        return batches, tune_on(None, spec, folder)


@pytest.mark.parametrize("stream", [False, True])
def test_an_epoch_trains_every_token_once_and_the_model_gets_no_padding(stream, tiny, tmp_path):
    rows = [*TEXTS, " ".join(TEXTS), " ".join(TEXTS[:9])]
    spec = job(tiny("llama"), tmp_path, rows, {"stream": stream, "validation_fraction": 0}, batch_size=4)
    batches, found = batches_of(spec, tmp_path)
    chunks, tokenizer = list(map(Documents.of, batches)), AutoTokenizer.from_pretrained(tiny("llama"))
    expected = Counter(each for text in rows for each in tokenizer(text + "</s>").input_ids[1:])
    assert Counter(torch.cat([each.targets for each in chunks]).tolist()) == expected
    assert sum(len(each.input_ids) for each in chunks) == expected.total()
    filled = torch.cat([each.lengths.sum(1) for each in batches])
    assert filled.max() <= 48
    assert stream or filled.float().mean() > 0.9 * 48
    assert len(filled) < len(rows)
    assert found.spec["data"]["pack"] is True


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_step_and_the_validation_loss_are_those_of_each_document_alone_packed_or_not(kind, tiny, tmp_path):
    folder, rows = tiny(kind) if kind == "llama" else saved(kind, tmp_path / kind), TEXTS[:14]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )

    def plain_loss():
        documents = [tokenizer(text + "</s>", return_tensors="pt").input_ids for text in rows]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents)
        return total / sum(ids.numel() - 1 for ids in documents)

    (before := plain_loss()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    sgd = {"optimizer": {"name": "SGD", "lr": 0.1}, "schedule": "constant", "clip_norm": None, "batch_size": 14}
    data = {"validation": lines(tmp_path / "rows.jsonl", ({"text": text} for text in rows))}
    found = tune(job(folder, tmp_path, rows, data, chunk_size=2, **sgd), tmp_path)
    (epoch,) = found.epochs
    assert (epoch["train/loss"], epoch["val/loss"]) == pytest.approx((before.item(), plain_loss().item()), rel=1e-5)
    assert largest_difference(found.weights, {f"model.{k}": v.detach() for k, v in model.named_parameters()}) < 1e-5
    assert found.spec["data"]["pack"] is (kind == "llama")
    assert ("cannot keep the documents of one row apart" in "".join(found.events)) is (kind == "mamba")
    assert all(f"{each.prompt}{each.expected}"[3:] in rows for each in found.figures["completions"].items)


@pytest.mark.parametrize("stream", [False, True])
def test_packed_text_has_the_same_bits_after_a_resume_on_three_ranks_with_layers_run_again(stream, tiny, tmp_path):
    more = {"batch_size": 4, "chunk_size": 1, "epochs": 2, "resources": {"max_threads": 1}}
    spec = job(tiny("gpt2"), tmp_path, data={"stream": stream}, **more)
    whole, paused = tune_on(None, spec, tmp_path), tune_on(None, spec, tmp_path, stop_at=1)
    spec["trainer"]["network"]["gradient_checkpointing"] = True
    assert_same_training(whole, first_rank(3, tune_on, spec, tmp_path, paused.latest, forked=True))


@pytest.mark.slow
def test_packed_text_and_its_pieces_have_the_same_bits_with_sharded_weights(tiny, tmp_path):
    more = {"batch_size": 3, "chunk_size": 1, "resources": {"max_threads": 1}}
    lora = {"lora": {"modules": ["lm_head", "v_proj"], "dropout": 0.1}}
    full = job(tiny("llama"), tmp_path, TEXTS[:40], **more)
    specs = {"full": full, "lora": job(tiny("llama"), tmp_path, TEXTS[:40], network=lora, precision="bf16", **more)}
    for runs in sharded_runs(tune_on, specs, tmp_path, sizes=(), moves=(2, 3), forked=True).values():
        assert_all_same(*runs)


def test_a_job_from_before_packing_goes_on_unpacked_and_with_its_loss_whole(tiny, tmp_path):
    spec = job(tiny("gpt2"), tmp_path, batch_size=20)
    with mock.patch.object(pretrained_files, "RULES", 3):
        whole, paused = tune(spec, tmp_path), tune(spec, tmp_path, stop_at=1)
    with mock.patch.object(loss, "_in_pieces", None):
        resumed = tune(spec, tmp_path, resume=paused.latest)
    assert_same_training(whole, resumed)
    assert resumed.epochs[0]["step"] == 3  # 54 documents, 20 at a time


def test_a_small_dataset_gets_short_rows_so_that_it_still_has_steps_enough(tiny, tmp_path):
    rows = lines(tmp_path / "rows.jsonl", ({"text": text} for text, _ in sentences(1500)))
    spec = spec_of("language_model", tiny("llama"), rows, data={"validation_fraction": 0})
    found = tune({key: spec[key] for key in ("trainer", "data")}, tmp_path, stop_at=1)
    assert found.spec["data"]["max_tokens"] == 32
    assert 120 <= found.last_progress.total_steps < 240


def test_chats_are_packed_only_on_request_and_then_have_the_same_loss(tiny, tmp_path):
    rows = chats(tmp_path / "rows.jsonl", 9)
    usual, packed = (
        tune(spec_of("language_model", tiny("llama"), rows, data={"validation_fraction": 0} | each), tmp_path)
        for each in ({}, {"pack": True, "max_tokens": 128})
    )
    assert (usual.spec["data"]["pack"], "packed into" in "".join(packed.events)) == (False, True)
    assert packed.epochs[0]["train/loss"] == pytest.approx(usual.epochs[0]["train/loss"], rel=1e-5)


def test_a_request_to_pack_what_cannot_be_is_refused(tiny, tmp_path):
    with pytest.raises(TrainingError, match=r"data\.pack: mamba cannot keep the documents of one row apart"):
        tune(job(saved("mamba", tmp_path / "mamba"), tmp_path, data={"pack": True}), tmp_path)
    with pytest.raises(SpecError, match=r"data\.pack: is for the kind `language_model`"):
        tune(spec_of("supervised", tiny("bert"), texts(tmp_path / "rows.csv", 9), data={"pack": True}), tmp_path)
